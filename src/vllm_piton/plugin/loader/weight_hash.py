"""Hashes every byte of a model's weights while they load, so that P/D servers can compare models.

Each tensor is hashed as it is stored, with its dtype and shape. So the fingerprint depends neither
on the folder, nor on how the tensors are spread over files, nor on the parallel layout. The hash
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
from vllm_piton.quant.checkpoint import TensorReader
from vllm_piton.quant.safetensors_reader import SafetensorsReader, TensorInfo

# Below this size, waking a thread takes longer than the hash.
_MIN_THREADED_BYTES = 1 << 20
# How much is hashed between two releases of pages, for a tensor that nothing else is reading.
_CHUNK_BYTES = 16 << 20


def _new_hasher(tensor: Tensor | TensorInfo) -> xxh3_128:
    return xxh3_128(f"{tensor.dtype} {list(tensor.shape)}".encode())


def _buffer(tensor: Tensor) -> memoryview:
    return bytes_of(tensor).numpy().data


class TensorHashes:
    """One rank's share of the hashes of a model's tensors.

    Each host or container may have its own copy of the files, so the ranks on each one split the
    tensors that they load among themselves. `covered` has the safetensors tensors to hash.
    """

    def __init__(self, stage: Peers) -> None:
        """`stage` is the ranks of a PP stage, which must all make this call together."""
        self._stage, namespace = stage, Host().mount_namespace()
        self._rank = stage.group.rank() if stage.group else 0
        namespaces = stage.all_gather_object(namespace)
        self._local_ranks = [rank for rank, x in enumerate(namespaces) if x == namespace]
        self._reader: TensorReader = SafetensorsReader()
        self._thread = ThreadPoolExecutor(1, "piton-hash")
        self._digests: dict[str, bytes] = {}
        self._assigned: set[str] = set()
        self._turn = 0
        self.covered: dict[str, TensorInfo] = {}

    @property
    def digests(self) -> Mapping[str, bytes]:
        """The hashes that this rank has computed so far, by tensor name."""
        return self._digests

    def cover(self, reader: TensorReader, tensors: Mapping[str, TensorInfo]) -> None:
        """Include safetensors tensors in the fingerprint. They are read later, with `reader`."""
        self._reader = reader
        self.covered |= tensors

    def hash_in_turn(self, name: str, tensor: Tensor) -> None:
        """Hash a tensor that all ranks of the stage get in the same order, on one rank per host."""
        if self._local_ranks[self._turn % len(self._local_ranks)] == self._rank:
            self.hash_now(name, tensor)
        self._turn += 1

    def hash_now(self, name: str, tensor: Tensor) -> None:
        """Hash a result of `borrow` on this rank."""
        hasher = _new_hasher(tensor)
        hasher.update(_buffer(tensor))
        self._digests[name] = hasher.digest()

    def assign(self, loaded: Iterable[str]) -> None:
        """Assign each tensor to a local rank that loads it, balancing bytes. A collective call."""
        by_rank = self._stage.all_gather_object([name for name in loaded if name in self.covered])
        readers: dict[str, list[int]] = defaultdict(list)
        for rank in self._local_ranks:
            for name in by_rank[rank]:
                readers[name].append(rank)
        assigned_bytes: Counter[int] = Counter()
        for name, ranks in readers.items():
            rank = min(ranks, key=assigned_bytes.__getitem__)
            assigned_bytes[rank] += self.covered[name].nbytes
            if rank == self._rank:
                self._assigned.add(name)

    @contextmanager
    def while_reading(self, names: Iterable[str]) -> Iterator[None]:
        """Hash the named tensors that are assigned to this rank, while the body reads them."""
        due = self._assigned.intersection(names)
        self._assigned -= due
        if sum(self.covered[name].nbytes for name in due) < _MIN_THREADED_BYTES:
            self._hash_stored(due)
            yield
            return
        hashers = {name: _new_hasher(self.covered[name]) for name in due}
        # The views are made here, because the reader is not thread-safe.
        updates = [
            self._thread.submit(hasher.update, _buffer(self._reader.view(self.covered[name])))
            for name, hasher in hashers.items()
        ]
        yield
        for update in updates:
            update.result()
        self._digests |= {name: hasher.digest() for name, hasher in hashers.items()}

    def finish(self) -> None:
        """Hash the assigned tensors that were not read under `while_reading`."""
        self._thread.shutdown()
        self._hash_stored(self._assigned)
        self._assigned = set()

    def hash_unloaded(self, hashed: Iterable[str], share: int, num_shares: int) -> None:
        """Hash one of `num_shares` shares of the covered tensors that are not in `hashed`."""
        self._hash_stored(sorted(self.covered.keys() - set(hashed))[share::num_shares])
        self._reader.close()

    def _hash_stored(self, names: Iterable[str]) -> None:
        for name in sorted(names, key=lambda x: (self.covered[x].file, self.covered[x].start)):
            info = self.covered[name]
            hasher = _new_hasher(info)
            for start in range(0, info.nbytes, _CHUNK_BYTES):
                end = min(start + _CHUNK_BYTES, info.nbytes)
                hasher.update(_buffer(self._reader.view(info))[start:end])
                self._reader.release(info._replace(start=info.start + start, end=info.start + end))
            self._digests[name] = hasher.digest()


def fingerprint(hashes: TensorHashes | None, world: Peers) -> str:
    """Combine all ranks' hashes into one. A collective call: ranks without the model pass None.

    The result also covers the checkpoint's tensors that no rank has loaded, since which those are
    can depend on the parallel layout.
    """
    hashed = world.all_gather_object(hashes and list(hashes.digests))
    model_ranks = [rank for rank, names in enumerate(hashed) if names is not None]
    if hashes:
        share = model_ranks.index(world.group.rank() if world.group else 0)
        hashes.hash_unloaded((x for names in hashed for x in names or ()), share, len(model_ranks))
    merged: dict[str, bytes] = {}
    for digests in world.all_gather_object(hashes.digests if hashes else {}):
        for name, digest in digests.items():
            if merged.setdefault(name, digest) != digest:
                raise StartupError(
                    f"This server's ranks have read different values for the tensor {name}. Give "
                    "every host the same copy of the checkpoint."
                )
    return xxh3_128(repr(sorted(merged.items())).encode()).hexdigest()
