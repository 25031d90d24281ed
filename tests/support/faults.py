"""Fault injection for KV transfer: corrupts, drops or delays what a producer rank sends."""

import random
import time
from unittest import mock

from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from vllm_piton.kv_transfer import wire
from vllm_piton.kv_transfer.chunks import PendingFrame, RankKVCache
from vllm_piton.kv_transfer.messages import KVChunk, Pending


def encrypt_frame(key, message, payload=b"", salt=bytes(16)):
    """Encrypt any bytes as a valid frame of wire version 2, without `wire.encode`."""
    header = wire.HEADER.pack(b"PITN", 2, len(message) + 16, len(payload) + 16, salt)
    cipher = AESGCM(wire.keyed_hash(key, b"frame", salt))
    parts = enumerate((message, payload))
    return header + b"".join(cipher.encrypt(i.to_bytes(12), part, header) for i, part in parts)


def spoil(worker, kinds=(), probability=1.0, seconds=0.0):
    """From now on, "corrupt", "drop" or "delay" each KV chunk with the given probability.

    Without `kinds`, the faults are switched off.
    """
    mock.patch.stopall()
    rng, encode, read = random.Random(0), wire.encode, RankKVCache.read

    def occurs(kind):
        return kind in kinds and rng.random() < probability

    def faulty_encode(key, frame):
        data = bytearray(encode(key, frame))
        if isinstance(frame.message, KVChunk):
            data[-1] ^= occurs("corrupt")
            time.sleep(seconds * occurs("delay"))
        return bytes(data)

    def faulty_read(*arguments):
        return PendingFrame(Pending()) if occurs("drop") else read(*arguments)

    mock.patch.object(wire, "encode", faulty_encode).start()
    mock.patch.object(RankKVCache, "read", faulty_read).start()


def record_registrations(prepare):
    """As a `prepare` hook: make Mooncake's real transfer engine record the memory it registers."""
    from vllm_piton.kv_transfer import mooncake

    class RecordingEngine(mooncake.TransferEngine):
        ranges = ()

        def register_memory(self, *memory_range):
            RecordingEngine.ranges += (memory_range,)
            return super().register_memory(*memory_range)

    prepare()
    mooncake.TransferEngine = RecordingEngine
