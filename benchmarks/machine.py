"""Measure the machine's peak FLOP rate and memory read bandwidth, with the loops of limits.cpp."""

import ctypes
import os
import subprocess
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from vllm_piton.devices import open_device
from vllm_piton.devices.cpu.memory import map_bytes
from vllm_piton.settings import Settings

# (streams, bytes prefetched ahead). Which is fastest differs between CPUs.
READ_PATTERNS = [(1, 0), (1, 3072), (2, 0), (4, 0), (4, 1024), (8, 0)]


def seconds(run: Callable[[], object]) -> float:
    """Call `run` once, and return the elapsed wall-clock time."""
    start = time.perf_counter()
    run()
    return time.perf_counter() - start


def processor() -> str:
    """Return the CPU's model name and family."""
    lines = (line.partition(":") for line in Path("/proc/cpuinfo").read_text().splitlines())
    fields = {name.strip(): value.strip() for name, _, value in lines}
    return f"{fields.get('model name', 'unknown')} (family {fields.get('cpu family', 'unknown')})"


class Machine:
    """The hardware's limits, which kernels and engines are compared with."""

    def __init__(self, threads: int) -> None:
        with tempfile.TemporaryDirectory() as folder:
            source, library = Path(__file__).with_name("limits.cpp"), f"{folder}/limits.so"
            flags = ["-std=gnu++20", "-O2", "-march=native", "-shared", "-fPIC"]
            subprocess.run(
                [os.environ.get("CXX", "c++"), *flags, source, "-o", library], check=True
            )
            self._limits = ctypes.CDLL(library)
        self._limits.multiply.restype = ctypes.c_double
        self._pool, self._threads = ThreadPoolExecutor(threads), threads
        # Each thread gets several parts, so that a slower core takes fewer of them.
        self._parts = map_bytes(2**30).fill_(1).split(2**25)
        self._pattern = max(
            READ_PATTERNS, key=lambda pattern: max(self._read(*pattern) for _ in range(5))
        )

    def describe(self) -> str:
        """Return the CPU, the number of cores and Piton's instruction set, as one line."""
        instruction_set = open_device("cpu", Settings()).describe()["instruction set"]
        return f"{processor()}, {self._threads} cores, {instruction_set}"

    def multiply_rate(self) -> float:
        """Return the peak FLOP/s of all threads: in bfloat16 if the CPU has it, else in float32."""
        start, rounds = time.perf_counter(), [ctypes.c_int64(40_000_000)] * self._threads
        return sum(self._pool.map(self._limits.multiply, rounds)) / (time.perf_counter() - start)

    def read_rate(self) -> float:
        """Return the bytes per second at which all threads read 1 GiB of huge pages, at best."""
        return self._read(*self._pattern)

    def _read(self, streams: int, ahead: int) -> float:
        def read(part):
            address, size = ctypes.c_void_p(part.data_ptr()), ctypes.c_int64(part.nbytes)
            self._limits.read_through(address, size, streams, ahead)

        elapsed = seconds(lambda: list(self._pool.map(read, self._parts)))
        return sum(part.nbytes for part in self._parts) / elapsed
