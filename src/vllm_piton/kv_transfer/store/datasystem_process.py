"""openYuanrong's client, in the subprocess of a `RemoteStore`. It holds the GIL in every call."""

from collections.abc import Iterator
from contextlib import contextmanager

from yr.datasystem import KVClient, WriteMode

from vllm_piton.kv_transfer.store.remote_process import serve

# Values of this size or more are stored one by one, not with `mset`.
_MSET_LIMIT_BYTES = 500_000
_TIMEOUT_MS = 3000


class DatasystemClient:
    """A `Client` of the openYuanrong worker at `host` and `port`. `lifetime` is in seconds."""

    def __init__(self, host: str, port: int, lifetime: int) -> None:
        self._address, self._lifetime = (host, port), lifetime
        self._client: KVClient | None = None

    def put(self, names: list[str], values: list[bytes]) -> None:
        options = WriteMode.NONE_L2_CACHE_EVICT, self._lifetime
        with self._connected() as client:
            if max(map(len, values)) >= _MSET_LIMIT_BYTES:
                for name, value in zip(names, values, strict=True):
                    client.set(name, value, *options)
            elif failed := client.mset(names, values, *options):
                raise RuntimeError(f"it has refused {len(failed)} values")

    def get(self, names: list[str]) -> list[bytes | None]:
        with self._connected() as client:
            try:
                return client.get(names)
            except RuntimeError as error:
                if "Key not found" not in str(error):
                    raise
                return [None] * len(names)

    def exist(self, names: list[str]) -> list[bool]:
        with self._connected() as client:
            return client.exist(names)

    def delete(self, names: list[str]) -> None:
        with self._connected() as client:
            client.delete(names)

    def close(self) -> None:
        self._client = None

    @contextmanager
    def _connected(self) -> Iterator[KVClient]:
        """Connect again after any failure: a store that has restarted does not know the client."""
        client, self._client = self._client, None
        if client is None:
            client = KVClient(*self._address, _TIMEOUT_MS, req_timeout_ms=_TIMEOUT_MS)
            client.init()
        yield client
        self._client = client


if __name__ == "__main__":
    serve(DatasystemClient)
