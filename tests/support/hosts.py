"""Two simulated hosts: network namespaces joined by a veth pair, each with its own /dev/shm."""

import os
import signal
import subprocess
import tempfile
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import pytest

from tests.support.cluster import FORKING


def _ip(*words):
    return subprocess.run(["ip", *words], check=True, capture_output=True, text=True).stdout


class Host(NamedTuple):
    """A simulated host: its namespace's name, its IP address and its /dev/shm folder."""

    name: str
    address: str
    shared_memory: Path

    @property
    def within(self):
        """The command prefix that runs a program on this host."""
        script = 'mount --bind "$0" /dev/shm && exec "$@"'
        return ["ip", "netns", "exec", self.name, "sh", "-c", script, self.shared_memory]

    @property
    def environment(self):
        """The environment variables that vLLM needs on this host."""
        network = {"VLLM_HOST_IP": self.address, "GLOO_SOCKET_IFNAME": "cable"}
        return FORKING | network | {"VLLM_WORKER_MULTIPROC_METHOD": "fork"}

    def processes(self):
        """Return the PIDs in this namespace, all of which the test has started."""
        return list(map(int, _ip("netns", "pids", self.name).split()))

    def remove(self):
        """Kill this host's processes and delete its namespace."""
        for pid in self.processes():
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        _ip("netns", "delete", self.name)


@contextmanager
def two_hosts():
    """Yield two hosts that can reach only each other. Skips the test unless run as root."""
    if os.geteuid():
        pytest.skip("network namespaces need root")
    with ExitStack() as stack:
        hosts = []
        for index in (1, 2):
            folder = stack.enter_context(tempfile.TemporaryDirectory(dir="/dev/shm"))
            hosts.append(Host(f"piton-{os.getpid()}-{index}", f"10.77.0.{index}", Path(folder)))
            _ip("netns", "add", hosts[-1].name)
            stack.callback(hosts[-1].remove)
        first, second = (host.name for host in hosts)
        _ip("-n", first, "link", "add", "cable", "type", "veth", "peer", "cable", "netns", second)
        for host in hosts:
            _ip("-n", host.name, "address", "add", f"{host.address}/24", "dev", "cable")
            for link in ("lo", "cable"):
                _ip("-n", host.name, "link", "set", link, "up")
        yield hosts
