"""The secret that a deployment's servers share, and the names and cards that are made with it."""

import base64
import ipaddress
import os
import secrets
import tempfile
from array import array
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from cryptography.hazmat.primitives.kdf.scrypt import Scrypt

from vllm_piton.errors import StartupError, TransferError
from vllm_piton.kv_transfer import wire
from vllm_piton.kv_transfer.messages import Card
from vllm_piton.kv_transfer.settings import TransferSettings

TOKEN_VARIABLE = "PITON_TRANSFER_TOKEN"
_SHORTEST_TOKEN, _LONGEST_CARD = 16, 1024


def _is_loopback(host: str) -> bool:
    with suppress(ValueError):
        return ipaddress.ip_address(host).is_loopback
    return host == "localhost"


def _own_token_file() -> Path:
    """The servers of one user on one host find each other's without being told."""
    folder = Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config", "vllm-piton")
    if not (file := folder / "transfer-token").exists():
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile("w", dir=folder) as new, suppress(FileExistsError):
            print(secrets.token_hex(32), file=new, flush=True)
            os.link(new.name, file)
    return file


def _read(file: Path) -> str:
    content = file.read_bytes()
    return content.decode("utf-16" if content[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig")


def _token(settings: TransferSettings) -> str:
    if settings.token_file:
        return _read(Path(settings.token_file))
    if given := os.environ.get(TOKEN_VARIABLE):
        return given
    hosts = {"host": settings.host}
    if settings.has_store:
        hosts["store"] = settings.store_address[0]
    for setting, host in hosts.items():
        if not _is_loopback(host):
            raise StartupError(
                f"The transfer's {setting} is {getattr(settings, setting)!r}, which others can "
                f"reach, so it needs a token. Give all servers the same in {TOKEN_VARIABLE}, or "
                "in the file that token_file names."
            )
    return _read(_own_token_file())


def require_token(settings: TransferSettings) -> str:
    """The token that was given, or on loopback the user's own. Raises StartupError without one."""
    try:
        token = _token(settings).strip()
    except (OSError, UnicodeError) as error:
        raise StartupError(
            f"The transfer's token cannot be read ({error}). Set {TOKEN_VARIABLE}, or name a "
            "readable file as token_file."
        ) from None
    if len(token) < _SHORTEST_TOKEN:
        raise StartupError(f"The transfer's token needs {_SHORTEST_TOKEN} characters or more.")
    return token


class Secret(NamedTuple):
    key: bytes

    @staticmethod
    def from_settings(settings: TransferSettings) -> "Secret":
        # Anyone can try guesses at a token on a frame or a card, so scrypt makes each costly.
        stretching = Scrypt(b"vllm-piton transfer token", length=32, n=1 << 15, r=8, p=1)
        return Secret(stretching.derive(os.fsencode(require_token(settings))))

    def derive_key(self, *parts: wire.Bytes) -> bytes:
        return wire.keyed_hash(self.key, *parts)

    def prefix_hashes(self, tokens: Sequence[int], segment: int, salt: bytes) -> list[bytes]:
        """For each segment, of all the tokens up to its end. The last may be short."""
        digests = [self.derive_key(b"prompt", salt)]
        for start in range(0, len(tokens), segment):
            own = array("q", tokens[start : start + segment]).tobytes()
            digests.append(wire.keyed_hash(digests[-1], own))
        return digests[1:]

    def seal_engine_token(self, card: Card) -> str:
        """The text is the same on every rank, and after a restart at the same address."""
        frame = wire.encode_repeatably(self.derive_key(b"card"), card)
        return base64.urlsafe_b64encode(frame).decode()

    def open_engine_token(self, text: str, transport: str) -> Card:
        try:
            frame = base64.urlsafe_b64decode(text[:_LONGEST_CARD])
            card = wire.decode(self.derive_key(b"card"), frame).expect(Card)
        except (ValueError, TransferError) as error:
            raise TransferError(
                f"remote_engine_id is not that of a prefill server with this one's token ({error})"
            ) from None
        if card.transport != transport:
            raise TransferError(
                f"the prefill server's transport is {card.transport}, and this one's {transport}"
            )
        return card
