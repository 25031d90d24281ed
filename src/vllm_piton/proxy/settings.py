"""The proxy's settings, and the addresses of its servers."""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import urlsplit

MIB = 1 << 20
# An address with this prefix stands for every address of its host name.
DNS_PREFIX = "dns+"


@dataclass(frozen=True)
class ProxySettings:
    """The flags of `piton proxy`, with their defaults. Times are in seconds."""

    prefill: tuple[str, ...] = ()
    decode: tuple[str, ...] = ()
    servers_file: Path | None = None
    host: str = "127.0.0.1"
    port: int = 8000
    shutdown_timeout: float = 30
    frozen_timeout: float = 60
    max_retries: int = 3
    allowed_routes: frozenset[str] = frozenset()
    max_body_bytes: int = 64 * MIB
    max_open_body_bytes: int = 256 * MIB
    prefix_affinity: bool = True


def parse_server_url(text: str) -> str:
    """Return a server's base URL, less any `/v1`. Raises ValueError unless `text` is one."""
    with suppress(ValueError):
        parts = urlsplit(text.removeprefix(DNS_PREFIX))
        is_plain = text.isprintable() and not set(text) & set(" ?#@") and parts.port != 0
        # The encoding refuses an empty or overlong label, which no resolver takes.
        if parts.scheme in ("http", "https") and (parts.hostname or "").encode("idna") and is_plain:
            return text.rstrip("/").removesuffix("/v1")
    raise ValueError(f"not a server's address, such as http://HOST:PORT: {text!r}")
