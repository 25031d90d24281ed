"""Spoils what a prefill rank sends."""

import random
import time
from unittest import mock

from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from vllm_piton.kv_transfer import wire
from vllm_piton.kv_transfer.chunks import RankKVCache
from vllm_piton.kv_transfer.messages import Parcel, Pending


def encrypt_frame(key, message, payload=b"", salt=bytes(16)):
    """Any bytes as a rightly encrypted frame of version 2, without the product's encoder."""
    head = wire.HEADER.pack(b"PITN", 2, len(message) + 16, len(payload) + 16, salt)
    cipher = AESGCM(wire.keyed_hash(key, b"frame", salt))
    parts = enumerate((message, payload))
    return head + b"".join(cipher.encrypt(nth.to_bytes(12), part, head) for nth, part in parts)


def spoil(worker, kinds=(), chance=1.0, seconds=0.0):
    """From now on, a parcel is corrupted, dropped or delayed with this chance."""
    mock.patch.stopall()
    dice, encode, read = random.Random(0), wire.encode, RankKVCache.read

    def strikes(kind):
        return kind in kinds and dice.random() < chance

    def encoding(key, frame):
        data = bytearray(encode(key, frame))
        if isinstance(frame.message, Parcel):
            data[-1] ^= strikes("corrupt")
            time.sleep(seconds * strikes("delay"))
        return bytes(data)

    def reading(*arguments):
        return wire.Frame(Pending()) if strikes("drop") else read(*arguments)

    mock.patch.object(wire, "encode", encoding).start()
    mock.patch.object(RankKVCache, "read", reading).start()


def note_registrations(prepare):
    """For `prepare`: Mooncake's real engine, under a class that notes what it is given."""
    from vllm_piton.kv_transfer import mooncake

    class Noting(mooncake.TransferEngine):
        ranges = ()

        def register_memory(self, *own):
            Noting.ranges += (own,)
            return super().register_memory(*own)

    prepare()
    mooncake.TransferEngine = Noting
