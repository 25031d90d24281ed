"""Authentication for KV transfer: the shared transfer token, and all that is derived from it."""

import base64
import ipaddress
import os
import secrets
import tempfile
from array import array
from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from cryptography.hazmat.primitives.kdf.scrypt import Scrypt

from vllm_piton.errors import StartupError, TransferError
from vllm_piton.kv_transfer import wire
from vllm_piton.kv_transfer.messages import EngineToken
from vllm_piton.kv_transfer.settings import TransferSettings

TOKEN_VARIABLE = "PITON_TRANSFER_TOKEN"
# A local store is private by its files' mode, and must outlive a container's home folder.
_LOCAL_TOKEN = "vllm-piton disk store"
_MIN_TOKEN_CHARS, _MAX_ENGINE_TOKEN_CHARS = 16, 1024
Mark = tuple[int, str]


def is_loopback(host: str) -> bool:
    """Return whether only this host can reach an address or a name."""
    with suppress(ValueError):
        return ipaddress.ip_address(host).is_loopback
    return host == "localhost"


def _default_token_file() -> Path:
    """Return the token file that one user's servers on one host share, creating it if needed."""
    folder = Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config", "vllm-piton")
    if not (file := folder / "transfer-token").exists():
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile("w", dir=folder) as new, suppress(FileExistsError):
            print(secrets.token_hex(32), file=new, flush=True)
            os.link(new.name, file)
    return file


def _read_text(file: Path) -> str:
    content = file.read_bytes()
    return content.decode("utf-16" if content[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig")


def _find_token(settings: TransferSettings) -> str:
    if settings.token_file:
        return _read_text(Path(settings.token_file))
    if token := os.environ.get(TOKEN_VARIABLE):
        return token
    if settings.local:
        return _LOCAL_TOKEN
    hosts = {"host": settings.host}
    if settings.has_store:
        hosts["store"] = settings.store_address[0]
    # A pool is of use even if only this host's servers can read what they put there.
    for setting, host in () if settings.transport == "mooncake_store" else hosts.items():
        if not is_loopback(host):
            raise StartupError(
                f"In kv_connector_extra_config, {setting} is {getattr(settings, setting)!r}, which "
                "other hosts can reach, so it needs a token. Give all servers the same one in "
                f"{TOKEN_VARIABLE}, or in the file that token_file names."
            )
    return _read_text(_default_token_file())


def require_token(settings: TransferSettings) -> str:
    """Return the transfer token, or raise StartupError if there is no usable one.

    The sources are, in order: `token_file`, `PITON_TRANSFER_TOKEN`, and on loopback only, a file
    in the user's config folder. A local store needs no secret.
    """
    try:
        token = _find_token(settings).strip()
    except (OSError, UnicodeError) as error:
        raise StartupError(
            f"The KV transfer token cannot be read ({error}). Set {TOKEN_VARIABLE}, or name a "
            "readable file as token_file."
        ) from None
    if len(token) < _MIN_TOKEN_CHARS:
        raise StartupError(f"The KV transfer token needs {_MIN_TOKEN_CHARS} characters or more.")
    return token


class TokenChain:
    """Tokens, with a chained hash for each segment of `segment_size` of them.

    A hash covers the root, and all tokens and marks up to its segment's end. The last segment may
    be short. A *mark* is a position, and the hash of the image that begins there.
    """

    def __init__(
        self, root: bytes, token_ids: Sequence[int], segment_size: int, marks: Iterable[Mark]
    ) -> None:
        self.token_ids, self._root, self._segment_size = token_ids, root, segment_size
        self._marks: dict[int, list[Mark]] = defaultdict(list)
        for mark in marks:
            self._marks[mark[0] // segment_size].append(mark)
        self.hashes: list[bytes] = []
        for start in range(0, len(token_ids), segment_size):
            self.hashes.append(self.last_hash(min(len(token_ids), start + segment_size)))

    def last_hash(self, num_tokens: int) -> bytes:
        """Return the last hash of the chain of only the first `num_tokens`."""
        index = (num_tokens - 1) // self._segment_size
        if index < len(self.hashes) and not num_tokens % self._segment_size:
            return self.hashes[index]
        segment = array("q", self.token_ids[index * self._segment_size : num_tokens])
        marks = (ascii(mark).encode() for mark in self._marks[index] if mark[0] < num_tokens)
        parent = self.hashes[index - 1] if index else self._root
        return wire.keyed_hash(parent, segment.tobytes(), *marks)

    def hashes_of(self, num_tokens: int) -> list[bytes]:
        """Return all hashes of the chain of only the first `num_tokens`."""
        return [*self.hashes[: (num_tokens - 1) // self._segment_size], self.last_hash(num_tokens)]


class Secret(NamedTuple):
    """The 32-byte root key that the prefill and decode servers of one deployment share.

    The labels passed to `derive_key`, such as `b"card"`, are part of the wire format.
    """

    key: bytes

    @staticmethod
    def from_settings(settings: TransferSettings) -> "Secret":
        """Derive the root key from the transfer token. Raises StartupError if there is none."""
        # Anyone who sees a frame or an engine token can test guesses, so scrypt makes each costly.
        kdf = Scrypt(b"vllm-piton transfer token", length=32, n=1 << 15, r=8, p=1)
        key = kdf.derive(os.fsencode(require_token(settings)))
        if settings.local:
            key = wire.keyed_hash(key, b"release", settings.local.release.encode())
        return Secret(key)

    def derive_key(self, *parts: wire.Bytes) -> bytes:
        """Return a 32-byte key for the purpose that `parts` name."""
        return wire.keyed_hash(self.key, *parts)

    def token_chain(
        self, token_ids: Sequence[int], segment_size: int, salt: bytes, marks: Iterable[Mark] = ()
    ) -> TokenChain:
        """Hash a prefix by segments. `salt` and `marks` are all else that shapes its KV cache."""
        return TokenChain(self.derive_key(b"prompt", salt), token_ids, segment_size, marks)

    def seal_engine_token(self, engine_token: EngineToken) -> str:
        """Encrypt an engine token into the string that clients pass as `remote_engine_id`.

        The string is the same on every rank, and after a restart at the same address.
        """
        frame = wire.encode_deterministic(self.derive_key(b"card"), engine_token)
        return base64.urlsafe_b64encode(frame).decode()

    def open_engine_token(self, sealed: str, transport: str) -> EngineToken:
        """Decrypt a `remote_engine_id` into the engine token that it holds.

        Raises TransferError unless it was sealed under this secret and names `transport`.
        """
        try:
            frame = base64.urlsafe_b64decode(sealed[:_MAX_ENGINE_TOKEN_CHARS])
            engine_token = wire.decode(self.derive_key(b"card"), frame).expect(EngineToken)
        except (ValueError, TransferError) as error:
            raise TransferError(
                "remote_engine_id is not that of a prefill server with this server's transfer "
                f"token ({error})"
            ) from None
        if engine_token.transport != transport:
            raise TransferError(
                f"the prefill server's transport is {engine_token.transport}, and this one's "
                f"{transport}"
            )
        return engine_token
