"""Hosts on one machine: network namespaces joined by a cable, each with its own /dev/shm."""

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
    name: str
    address: str
    shared_memory: Path

    @property
    def within(self):
        """The start of a command that runs there."""
        script = 'mount --bind "$0" /dev/shm && exec "$@"'
        return ["ip", "netns", "exec", self.name, "sh", "-c", script, self.shared_memory]

    @property
    def environment(self):
        network = {"VLLM_HOST_IP": self.address, "GLOO_SOCKET_IFNAME": "cable"}
        return FORKING | network | {"VLLM_WORKER_MULTIPROC_METHOD": "fork"}

    def processes(self):
        """Only the test has started any there."""
        return list(map(int, _ip("netns", "pids", self.name).split()))

    def remove(self):
        for pid in self.processes():
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        _ip("netns", "delete", self.name)


@contextmanager
def two_hosts():
    """Nothing else can be reached from them."""
    if os.geteuid():
        pytest.skip("network namespaces need root")
    with ExitStack() as stack:
        hosts = []
        for nth in (1, 2):
            folder = stack.enter_context(tempfile.TemporaryDirectory(dir="/dev/shm"))
            hosts.append(Host(f"piton-{os.getpid()}-{nth}", f"10.77.0.{nth}", Path(folder)))
            _ip("netns", "add", hosts[-1].name)
            stack.callback(hosts[-1].remove)
        first, second = (host.name for host in hosts)
        _ip("-n", first, "link", "add", "cable", "type", "veth", "peer", "cable", "netns", second)
        for host in hosts:
            _ip("-n", host.name, "address", "add", f"{host.address}/24", "dev", "cable")
            for link in ("lo", "cable"):
                _ip("-n", host.name, "link", "set", link, "up")
        yield hosts
