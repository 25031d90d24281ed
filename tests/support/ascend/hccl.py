"""Emulated HCCL: a torch.distributed back end that carries NPU tensors over gloo."""

import torch
from torch import distributed

from tests.support.ascend.launching import launch
from tests.support.ascend.memory import allocation_of, on_host
from tests.support.ascend.state import ND, npu_state, require
from tests.support.ascend.streams import device

# Process groups by HCCL communicator name.
groups = {}


class Options:
    """Stands in for `ProcessGroupHCCL.Options`, and records the buffer size."""

    def __setattr__(self, name, value):
        if name == "hccl_config":
            require(set(value) == {"hccl_buffer_size"}, "only the buffer's size is emulated")
            vars(self)["megabytes"] = value["hccl_buffer_size"]


class _Done(distributed.Work):
    def wait(self, timeout=None):
        return True


class Group(distributed.ProcessGroup):
    """An emulated HCCL process group, which also counts the bytes that it sends."""

    def __init__(self, backend_options, options):
        super().__init__(backend_options.group_rank, backend_options.group_size)
        self.gloo = distributed.ProcessGroupGloo(
            backend_options.store, self.rank(), self.size(), backend_options.timeout
        )
        self._name, self.megabytes = backend_options.group_id, options and options.megabytes
        self.users = set()

    def getBackendName(self):
        return "hccl"

    @property
    def group_name(self):
        return self._name

    def _get_backend(self, device):
        return self

    def get_hccl_comm_name(self, rank):
        require(
            rank == self.rank() and npu_state.opened is not None, "a rank opens its communicator"
        )
        require(not device.capturing or f"hccl_{self._name}" in groups, "it opens in a capture")
        groups[f"hccl_{self._name}"] = self
        return f"hccl_{self._name}"

    def use(self, user):
        """Record that "hccl" or "mc2" uses this group, and reject a group that both use."""
        self.users.add(user)
        require(len(self.users) == 1, "the group of dispatch and combine carries nothing else")

    def gathered(self, tensor):
        """All-gather a host tensor. During capture nothing is sent, since capture only records."""
        parts = [torch.zeros_like(tensor).contiguous() for _ in range(self.size())]
        if device.capturing:
            return [tensor] * self.size()
        self.gloo.allgather([parts], [tensor.contiguous()]).wait()
        return parts

    def _collective(self, name, target, source, result):
        def compute(tensors):
            passes = {"hccl_all_reduce": 2, "hccl_all_gather": self.size()}.get(name, 1)
            npu_state.sent += passes * (1 - 1 / self.size()) * tensors[1].nbytes
            return tensors[0].copy_(result(self.gathered(tensors[1])))

        self._require_plain(target, source)
        launch(name, compute, (target, source), [target])
        return _Done()

    def _require_plain(self, *tensors):
        self.use("hccl")
        for tensor in tensors:
            require(
                not tensor.is_cpu and tensor.is_contiguous(), "HCCL takes contiguous NPU tensors"
            )
            require(allocation_of(tensor).format == ND, "HCCL takes ND")

    def _own(self, whole):
        return whole.chunk(self.size())[self.rank()]

    def allreduce(self, tensors, options):
        require(options.reduceOp == distributed.ReduceOp.SUM, "only sums are emulated")
        return self._collective("hccl_all_reduce", *tensors, *tensors, sum)

    def broadcast(self, tensors, options):
        root = options.rootRank
        return self._collective("hccl_broadcast", *tensors, *tensors, lambda parts: parts[root])

    def all_gather_single(self, target, source, options):
        return self._collective("hccl_all_gather", target, source, torch.cat)

    def reduce_scatter_single(self, target, source, options):
        return self._collective("hccl_reduce_scatter", target, source, lambda x: self._own(sum(x)))

    def all_to_all_single(self, target, source, received, sent, options):
        if not sent:
            return self._collective(
                "hccl_all_to_all", target, source, lambda x: torch.cat(list(map(self._own, x)))
            )

        def compute(tensors):
            self.gloo.alltoall_base(*tensors, received, sent, options).wait()
            return tensors[0]

        require(not device.capturing, "an all-to-all of uneven parts is not known to be captured")
        self._require_plain(target, source)
        launch("hccl_all_to_all_v", compute, (target, source), [target])
        return _Done()

    def send(self, tensors, peer, tag):
        return self._between_two(self.gloo.send, *tensors, peer, tag)

    def recv(self, tensors, peer, tag):
        return self._between_two(self.gloo.recv, *tensors, peer, tag)

    def _between_two(self, transfer, tensor, peer, tag):
        self._require_plain(tensor)
        device.stream.synchronize()
        npu_state.calls["hccl_send_recv"] += 1
        return transfer([on_host(tensor)], peer, tag)


def register():
    """Register the "hccl" back end with torch.distributed."""
    distributed.Backend.register_backend("hccl", Group, extended_api=True, devices=["npu"])
