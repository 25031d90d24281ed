"""Mooncake's store client, in the subprocess of a `RemoteStore`.

It may block for a minute on a peer that hangs, and it installs signal handlers of its own.
"""

import os
import socket
from typing import Any

from mooncake.store import MooncakeDistributedStore

from vllm_piton.kv_transfer.store.remote_process import serve

# Values pass through this buffer. It has room for several times the largest batch.
_BUFFER_BYTES = 256 << 20
_CONNECT_SECONDS = 5


def _require_listener(address: str) -> None:
    """Raise RuntimeError at once for a master that Mooncake would try to reach for a minute."""
    host, _, port = address.rpartition(":")
    # With a scheme, such as etcd's, it is the address of a directory of masters.
    if "://" not in host:
        try:
            socket.create_connection((host.strip("[]"), int(port)), _CONNECT_SECONDS).close()
        except (OSError, UnicodeError) as error:
            raise RuntimeError(error) from None


class MooncakeClient:
    """A `Client` of a Mooncake store. `options` are those of `MooncakeDistributedStore.setup`.

    The values live in the memory of the clients. So this one stays through a failure, and
    Mooncake connects it again.
    """

    def __init__(self, **options: Any) -> None:
        self._options, self._client = options, None
        if options["protocol"] == "tcp":
            # Otherwise, Mooncake would take an RDMA card or an NPU wherever it finds one.
            os.environ["MC_FORCE_TCP"] = "1"
        os.environ.setdefault("MC_TRANSFER_TIMEOUT", "5")

    def put(self, names: list[str], values: list[bytes]) -> None:
        if code := self._connected().put_batch(names, values):
            raise RuntimeError(f"it has refused values, with the code {code}")

    def get(self, names: list[str]) -> list[bytes | None]:
        return [value or None for value in self._connected().get_batch(names)]

    def exist(self, names: list[str]) -> list[bool]:
        codes = self._connected().batch_is_exist(names)
        if min(codes) < 0:
            raise RuntimeError(f"its master does not answer, with the code {min(codes)}")
        return list(map(bool, codes))

    def delete(self, names: list[str]) -> None:
        # Without `force`, a value that has just been read cannot be removed.
        self._connected().batch_remove(names, force=True)

    def close(self) -> None:
        if self._client:
            self._client.close()

    def _connected(self) -> Any:
        if not self._client:
            _require_listener(self._options["master_server_addr"])
            client = MooncakeDistributedStore()
            if code := client.setup(**self._options, local_buffer_size=_BUFFER_BYTES):
                raise RuntimeError(f"its client cannot join, with the code {code}")
            self._client = client
        return self._client


if __name__ == "__main__":
    serve(MooncakeClient)
