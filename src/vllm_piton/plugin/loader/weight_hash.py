"""Hashes every byte of a model's tensors while they load, so that P/D servers can compare models.

Each tensor is hashed as it is stored, with its type and shape. So the result depends neither on
the folder, nor on how the tensors are spread over files, nor on the parallel layout. The hash
detects mistakes, not attacks: servers that compare it already share a secret.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

from torch import Tensor
from xxhash import xxh3_128

from vllm_piton.devices.host import Host
from vllm_piton.errors import StartupError
from vllm_piton.parallel.peers import Peers
from vllm_piton.plugin.loader.copy_on_write import bytes_of
from vllm_piton.plugin.loader.mapped_files import MappedFiles
from vllm_piton.quant.checkpoint import TensorInfo

# Below this, waking a thread takes longer than the hash.
_THREADED_BYTES = 1 << 20
# Hashed between two releases of pages, where nothing else reads the tensor.
_CHUNK_BYTES = 16 << 20


def _hasher(dtype: object, shape: Iterable[int]) -> xxh3_128:
    return xxh3_128(f"{dtype} {list(shape)}".encode())


class TensorHashes:
    """One rank's share of the hashes of a model's tensors.

    Each host or container may have its own copy of the files, so its ranks hash what they load
    between them. `stage` is the ranks of a PP stage, which call `__init__` and `assign`
    together.
    """

    def __init__(self, stage: Peers) -> None:
        self._stage, self._host = stage, Host().mount_namespace()
        self._rank = stage.group.rank() if stage.group else 0
        hosts = stage.all_gather_object(self._host)
        self._neighbours = [rank for rank, host in enumerate(hosts) if host == self._host]
        self._files = MappedFiles()
        self._thread = ThreadPoolExecutor(1, "piton-hash")
        self._digests: dict[str, bytes] = {}
        self._assigned: set[str] = set()
        self._streamed = 0
        # The tensors in safetensors files that the fingerprint covers.
        self.covered: dict[str, TensorInfo] = {}

    def add_files(self, files: MappedFiles, entries: Mapping[str, TensorInfo]) -> None:
        self._files = files
        self.covered |= entries

    def add_streamed(self, name: str, tensor: Tensor) -> None:
        """Hash a borrowed tensor that every rank of the stage gets, if it is this rank's turn."""
        if self._neighbours[self._streamed % len(self._neighbours)] == self._rank:
            self.add_own(name, tensor)
        self._streamed += 1

    def add_own(self, name: str, tensor: Tensor) -> None:
        """Hash a borrowed tensor now."""
        hasher = _hasher(tensor.dtype, tensor.shape)
        hasher.update(bytes_of(tensor).numpy().data)
        self._digests[name] = hasher.digest()

    def assign(self, loaded: Iterable[str]) -> None:
        """Give each tensor to one of this host's ranks that load it, evenly by size."""
        by_rank = self._stage.all_gather_object([name for name in loaded if name in self.covered])
        readers: dict[str, list[int]] = defaultdict(list)
        for rank in self._neighbours:
            for name in by_rank[rank]:
                readers[name].append(rank)
        work: Counter[int] = Counter()
        for name, ranks in readers.items():
            rank = min(ranks, key=work.__getitem__)
            work[rank] += self.covered[name].nbytes
            if rank == self._rank:
                self._assigned.add(name)

    @contextmanager
    def while_reading(self, names: Iterable[str]) -> Iterator[None]:
        """Hash those of these tensors that are assigned to this rank, while the body reads them."""
        due = self._assigned.intersection(names)
        self._assigned -= due
        if sum(self.covered[name].nbytes for name in due) < _THREADED_BYTES:
            self._hash(due)
            yield
            return
        # Mapped here, so that only one thread uses `MappedFiles`.
        hashers = {name: self._hasher_of(name) for name in due}
        updates = [
            self._thread.submit(hasher.update, self._files.bytes_of(self.covered[name]))
            for name, hasher in hashers.items()
        ]
        yield
        for update in updates:
            update.result()
        self._digests |= {name: hasher.digest() for name, hasher in hashers.items()}

    def finish(self) -> None:
        """Hash the assigned tensors that were not read under `while_reading`."""
        self._thread.shutdown()
        self._hash(self._assigned)
        self._assigned = set()

    def _hasher_of(self, name: str) -> xxh3_128:
        return _hasher(self.covered[name].dtype, self.covered[name].shape)

    def _hash(self, names: Iterable[str]) -> None:
        for name in sorted(names, key=lambda x: (self.covered[x].file, self.covered[x].start)):
            entry, hasher = self.covered[name], self._hasher_of(name)
            for start in range(entry.start, entry.end, _CHUNK_BYTES):
                chunk = entry._replace(start=start, end=min(start + _CHUNK_BYTES, entry.end))
                hasher.update(self._files.bytes_of(chunk))
                if entry.nbytes >= _THREADED_BYTES:
                    self._files.release(chunk)
            self._digests[name] = hasher.digest()

    def hash_the_rest(self, done: Iterable[str], nth: int, count: int) -> None:
        """Hash the `nth` of `count` shares of the tensors that are not `done`."""
        self._hash(sorted(self.covered.keys() - set(done))[nth::count])
        self._files.close()

    @property
    def digests(self) -> Mapping[str, bytes]:
        return self._digests


def fingerprint(hashes: TensorHashes | None, everyone: Peers) -> str:
    """Join all ranks' hashes. All ranks call this together, with None if they lack the model.

    It also covers the checkpoint's tensors that no rank has loaded, since which those are can
    depend on the parallel layout.
    """
    shares = everyone.all_gather_object(hashes and list(hashes.digests))
    holders = [rank for rank, names in enumerate(shares) if names is not None]
    if hashes:
        nth = holders.index(everyone.group.rank() if everyone.group else 0)
        hashes.hash_the_rest((x for names in shares for x in names or ()), nth, len(holders))
    joined: dict[str, bytes] = {}
    for digests in everyone.all_gather_object(hashes.digests if hashes else {}):
        for name, digest in digests.items():
            if joined.setdefault(name, digest) != digest:
                raise StartupError(
                    f"This server's ranks have read different values for the tensor {name}. Give "
                    "every host the same copy of the checkpoint."
                )
    return xxh3_128(repr(sorted(joined.items())).encode()).hexdigest()
