"""Finds the proxy's servers: in its flags, in a watched file, and in DNS."""

import asyncio
import logging
import socket
from pathlib import Path

import msgspec
from yarl import URL

from vllm_piton.errors import StartupError
from vllm_piton.proxy.servers import Address
from vllm_piton.proxy.settings import DNS_PREFIX, MIB, ProxySettings, parse_server_url

INTERVAL_SECONDS = 2
# The resolver's answers that a name has no address. Any other error says nothing about the name.
_NO_ADDRESS = socket.EAI_NONAME, socket.EAI_NODATA
_logger = logging.getLogger("piton.proxy")


class _ServersFile(msgspec.Struct, forbid_unknown_fields=True):
    decode: list[str]
    prefill: list[str] = []


def _read_servers_file(path: Path) -> _ServersFile:
    """Raises ValueError, with a message for the operator, if the file cannot be used."""
    try:
        if not path.is_file() or path.stat().st_size > MIB:
            raise ValueError("it is not a file of at most 1 MiB")
        listed = msgspec.json.decode(path.read_text("utf-8-sig"), type=_ServersFile)
        return _ServersFile(*([*map(parse_server_url, x)] for x in (listed.decode, listed.prefill)))
    except (OSError, ValueError, msgspec.MsgspecError) as error:
        raise ValueError(
            f"--servers-file {str(path)!r} cannot be used: {error}. It must hold "
            '{"prefill": [URL, ...], "decode": [URL, ...]}.'
        ) from None


class _Name:
    """A `dns+` URL, and the servers that it last resolved to."""

    def __init__(self, url: str) -> None:
        self._url, self._error = URL(url.removeprefix(DNS_PREFIX)), ""
        self.addresses = list[Address]()
        self.lookup = asyncio.create_task(self._resolve())

    def refresh(self) -> None:
        """Start another lookup, unless the last one is still waiting."""
        if self.lookup.done():
            self.lookup = asyncio.create_task(self._resolve())

    async def _resolve(self) -> None:
        name, loop = self._url.raw_host, asyncio.get_running_loop()
        try:
            found = await loop.getaddrinfo(name, None, type=socket.SOCK_STREAM)
        except OSError as error:
            if str(error) != self._error:
                _logger.warning("The name %r does not resolve: %s", name, error)
            self._error = str(error)
            if error.errno in _NO_ADDRESS:
                self.addresses = []
            return
        # A server with an address of each family would count twice.
        found = [entry for entry in found if entry[0] == socket.AF_INET] or found
        tls_name = name if self._url.scheme == "https" else None
        urls = {str(self._url.with_host(str(entry[4][0]))).rstrip("/") for entry in found}
        self.addresses, self._error = [Address(url, tls_name) for url in sorted(urls)], ""


class Discovery:
    """Gives the current servers of both roles. A source that fails keeps its last answer."""

    def __init__(self, settings: ProxySettings) -> None:
        """Raises StartupError if `--servers-file` cannot be used."""
        self._settings, self._names = settings, dict[str, _Name]()
        self._listed, self._file_error = _ServersFile([]), ""
        if settings.servers_file:
            try:
                self._listed = _read_servers_file(settings.servers_file)
            except ValueError as error:
                raise StartupError(str(error)) from None

    async def servers(self) -> tuple[list[Address], list[Address]]:
        """Read the file and DNS again, and return the prefill and the decode servers."""
        await self._reread_file()
        prefill = [*self._settings.prefill, *self._listed.prefill]
        decode = [*self._settings.decode, *self._listed.decode]
        names = {url for url in prefill + decode if url.startswith(DNS_PREFIX)}
        self._names = {url: self._names.get(url) or _Name(url) for url in names}
        for name in self._names.values():
            name.refresh()
        if lookups := [name.lookup for name in self._names.values()]:
            await asyncio.wait(lookups, timeout=INTERVAL_SECONDS)
        return self._addresses(prefill), self._addresses(decode)

    def _addresses(self, urls: list[str]) -> list[Address]:
        found = (self._names[x].addresses if x in self._names else [Address(x)] for x in urls)
        return [address for addresses in found for address in addresses]

    async def _reread_file(self) -> None:
        if not (path := self._settings.servers_file):
            return
        try:
            self._listed, self._file_error = await asyncio.to_thread(_read_servers_file, path), ""
        except ValueError as error:
            if str(error) != self._file_error:
                _logger.warning("%s The servers stay as they were.", error)
            self._file_error = str(error)
