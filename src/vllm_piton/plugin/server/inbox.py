"""The socket on which an API server receives the workers' reports."""

import secrets
import socket
from collections.abc import Iterator
from contextlib import suppress

import msgspec
import zmq
from vllm.config import ParallelConfig
from vllm.utils.network_utils import get_ip

from vllm_piton.plugin.monitoring.report import Report

_MAX_REPORT_BYTES = 2**14
# So that a flood cannot hold up the event loop.
_MAX_REPORTS_AT_ONCE = 2**12


def host_for_workers(parallel: ParallelConfig) -> str | None:
    """Return the IP address at which workers reach this API server, or None if all are local."""
    has_remote_engines = parallel.data_parallel_size_local < parallel.data_parallel_size
    if has_remote_engines and not parallel.local_engines_only:
        # It may be a name, to which ZeroMQ cannot bind.
        return str(socket.getaddrinfo(parallel.data_parallel_master_ip, None)[0][4][0])
    is_on_ray = parallel.use_ray or parallel.data_parallel_backend == "ray"
    return get_ip() if is_on_ray or parallel.nnodes > 1 else None


class Inbox:
    """Listens at `address` for reports, and drops those that lack its `token`."""

    def __init__(self, host: str | None) -> None:
        """Listen on a free TCP port of `host`, or with None on an abstract Unix socket."""
        self.token = secrets.token_hex(16)
        self._context = zmq.Context()
        self._socket = pull = self._context.socket(zmq.PULL)
        pull.maxmsgsize, pull.ipv6 = _MAX_REPORT_BYTES, ":" in (host or "")
        if host:
            pull.bind(f"tcp://[{host}]:*" if pull.ipv6 else f"tcp://{host}:*")
        else:
            pull.bind(f"ipc://@piton-reports-{secrets.token_hex(8)}")
        self.address = pull.getsockopt_string(zmq.LAST_ENDPOINT)

    def take(self) -> Iterator[Report]:
        """Yield the reports that have arrived since the last call, without waiting."""
        for _ in range(_MAX_REPORTS_AT_ONCE):
            try:
                message = self._socket.recv(zmq.NOBLOCK)
            except zmq.Again:
                return
            with suppress(ValueError, msgspec.DecodeError):
                report = msgspec.msgpack.decode(message, type=Report)
                if secrets.compare_digest(report.token.encode(), self.token.encode()):
                    yield report

    def close(self) -> None:
        """Stop listening."""
        self._context.destroy(linger=0)
