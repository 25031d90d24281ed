"""What the private names of torch mean. See docs/internals/vllm-internals.md."""

from copy import copy

import torch
from torch import distributed, nn
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

aten = torch.ops.aten


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.operators = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.operators.append(func)
        return func(*args, **kwargs or {})


def test_a_dispatch_mode_sees_each_operator():
    x = torch.ones(2, 2)
    with Recorder() as recorder:
        x.to(torch.float16)
        x.copy_(x)
        x.T.reshape(4)
    expected = {aten._to_copy.default, aten.copy_.default, aten._unsafe_view.default}
    assert expected <= set(recorder.operators)


def test_dispatch_modes_can_be_paused():
    x = torch.ones(2)
    with Recorder() as recorder:
        with _disable_current_modes():
            x.neg()
        x.abs()
    assert recorder.operators == [aten.abs.default]


def test_an_unsafe_view_shares_its_storage():
    x = torch.ones(4)
    assert aten._unsafe_view(x, [2, 2]).data_ptr() == x.data_ptr()


def test_a_composite_operator_decomposes_under_the_mode():
    x, composite = torch.ones(2, 2), torch._C.DispatchKey.CompositeImplicitAutograd
    with Recorder() as recorder:
        aten.matmul.default._op_dk(composite, x, x)
    assert recorder.operators == [aten.mm.default]


def test_a_schema_tells_which_arguments_are_written():
    schema = aten.copy_.default._schema
    written = [x.name for x in schema.arguments if x.alias_info and x.alias_info.is_write]
    assert schema.is_mutable and written == ["self"]
    assert not aten.add.Tensor._schema.is_mutable


def test_a_view_has_a_base():
    x = torch.ones(4)
    assert x[1:]._base is x and x._base is None


def test_tree_leaves_flattens_nested_results():
    assert tree_leaves((1, [2, {"key": 3}])) == [1, 2, 3]


def test_swapping_a_data_pointer_moves_every_view():
    original = bytearray(b"\1\2\3\4")
    tensor = torch.frombuffer(original, dtype=torch.uint8)
    view, storage = tensor[2:], tensor.untyped_storage()
    storage._swap_data_ptr_(storage.clone())
    view.zero_()
    assert tensor.tolist() == [1, 2, 0, 0] and original == b"\1\2\3\4"


def test_a_module_reads_its_tensors_from_two_dicts():
    module, weight, mean = nn.BatchNorm1d(2), nn.Parameter(torch.ones(2)), torch.ones(2)
    module._parameters["weight"] = weight
    shallow = copy(module)
    vars(shallow)["_buffers"] = {"running_mean": mean}
    assert module.weight is weight
    assert shallow.running_mean is mean and module.running_mean is not mean


def test_an_instance_attribute_replaces_forward():
    module = nn.GELU()
    vars(module)["forward"] = lambda x: "replaced"
    assert module(torch.ones(1)) == "replaced"


def test_the_profiler_flag_is_set_only_while_profiling():
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]):
        assert torch.autograd.profiler._is_profiler_enabled
    assert not torch.autograd.profiler._is_profiler_enabled


def test_a_process_group_is_found_by_name_and_has_a_backend():
    is_ours = not distributed.is_initialized()
    if is_ours:
        distributed.init_process_group("gloo", store=distributed.HashStore(), rank=0, world_size=1)
    group = distributed.new_group(backend="gloo")
    try:
        assert distributed.distributed_c10d._resolve_process_group(group.group_name) is group
        assert isinstance(group._get_backend(torch.device("cpu")), distributed.ProcessGroupGloo)
    finally:
        distributed.destroy_process_group(None if is_ours else group)
