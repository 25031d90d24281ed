"""The torch_npu emulation matches the real wheel, and rejects calls that an NPU would."""

import inspect
import mmap

import pytest
import torch
import torch_npu

from tests.support.ascend import module
from tests.support.ascend.state import NZ, RefusedError, survey
from tests.support.ascend.wheel import HERE, REAL
from tests.support.npu import fresh_npu, npu  # noqa: F401

pytestmark = pytest.mark.ascend


def ones(*shape, dtype=torch.float16):
    return torch.ones(shape, dtype=dtype).to("npu")


def attention(head_size=128, block=128, dtype=torch.float16, **changes):
    arguments = {
        "query": ones(3, 4, head_size, dtype=dtype),
        "key": ones(2, block, 2 * head_size, dtype=dtype),
        "value": ones(2, block, 2 * head_size, dtype=dtype),
        "atten_mask": torch.ones(2048, 2048).triu(1).bool().to("npu"),
        "actual_seq_qlen": [3],
        "actual_seq_kvlen": [5],
        "block_table": ones(1, 1, dtype=torch.int32),
        "num_query_heads": 4,
        "num_key_value_heads": 2,
        "input_layout": "TND",
        "sparse_mode": 3,
        "block_size": block,
    }
    return torch_npu.npu_fused_infer_attention_score_v2(**arguments | changes)


def test_the_emulation_shares_no_code_with_piton():
    assert not [file for file in HERE.rglob("*.py") if "vllm_piton" in file.read_text()]


def test_the_real_wheel_accepts_the_emulated_rotary_modes():
    with (REAL / "torch_npu/lib/libtorch_npu.so").open("rb") as file:
        library = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        assert library.find(b"rotary_mode only support half or interleave\0") >= 0


def test_the_emulation_has_only_the_names_and_parameters_of_the_real_wheel():
    def members():
        for name, member in module.NPU.items():
            yield f"npu.{name}", member
            for method in {"wait_stream", "synchronize", "record", "wait", "reset", "replay"}:
                if inspect.isclass(member) and hasattr(member, method):
                    yield f"npu.{name}.{method}", getattr(member, method)

    for name, member in members():
        real = survey["members"][name]
        if real and inspect.isfunction(member):
            emulated = list(inspect.signature(member).parameters)
            assert emulated == real[: len(emulated)], name
    with pytest.raises(AttributeError):
        torch_npu.npu_made_up()


@pytest.mark.parametrize(
    ("call", "rule"),
    [
        (lambda: attention(dtype=torch.float32), "16-bit queries"),
        (lambda: attention(input_layout="BSND"), "dimensions of the layout"),
        (lambda: attention(head_size=64), "TND has no heads"),
        (lambda: attention(block=64), "no blocks of 64"),
        (lambda: attention(atten_mask=ones(5, 5, dtype=torch.bool)), "the mask"),
        (lambda: attention(block_table=ones(1, 1, dtype=torch.int64)), "a table row each"),
        (lambda: attention(block_table=torch.ones(1, 1).int()), "wrong device"),
        (lambda: attention(query=ones(3, 4, 256)[..., :128]), "not contiguous"),
        (lambda: attention(key=torch_npu.npu_format_cast(ones(2, 128, 256), NZ)), "must be ND"),
        (lambda: attention(inner_precise=1), "not emulated"),
        (lambda: ones(2).double(), "no float64"),
        (lambda: torch.nn.functional.gelu(ones(2)), "approximate"),
    ],
)
def test_the_emulation_rejects_what_the_documentation_rules_out(call, rule):
    npu()
    attention()
    with pytest.raises(RefusedError, match=rule):
        call()


def test_the_wheels_schemas_and_shape_functions_check_each_call():
    npu()
    with pytest.raises(RuntimeError, match="Unknown keyword argument 'num_heads'"):
        attention(num_heads=4)
    meta = torch.empty(3, 8, device="meta")
    assert torch.ops.npu.npu_swiglu(meta).shape == (3, 4)


def test_host_and_npu_tensors_do_not_mix():
    npu()
    with pytest.raises(RuntimeError, match="same device"):
        ones(2) + torch.ones(2)


def test_a_310p_lacks_bfloat16_and_fia():
    npu("310P")
    with pytest.raises(RefusedError, match="no bfloat16"):
        ones(2, dtype=torch.bfloat16)
    with pytest.raises(RefusedError, match="no npu_fused_infer"):
        attention()


def test_an_acl_graph_freezes_host_values_and_rereads_npu_tensors():
    npu()
    x, factor, graph = ones(2), torch.tensor(2.0), torch.npu.NPUGraph()
    with torch.npu.graph(graph):
        y = x * factor
    x.fill_(3), factor.fill_(10)
    graph.replay()
    assert y.tolist() == [6, 6]

    del x
    with pytest.raises(RefusedError, match="freed"):
        graph.replay()


@pytest.mark.parametrize("wait", [torch.Tensor.tolist, lambda x: x.copy_(torch.ones(2))])
def test_a_capture_cannot_synchronize_with_the_npu(wait):
    npu()
    x = ones(2)
    with (
        pytest.raises(RefusedError, match="during a capture"),
        torch.npu.graph(torch.npu.NPUGraph()),
    ):
        wait(x)


def test_streams_must_wait_for_each_other():
    npu()
    x, side = ones(2) + 1, torch.npu.Stream()
    with pytest.raises(RefusedError, match="races"), torch.npu.stream(side):
        x * 2
    side.wait_stream(torch.npu.current_stream())
    with torch.npu.stream(side):
        y = x * 2
    with pytest.raises(RefusedError, match="races"):
        y + 1
    torch.npu.synchronize()


def test_an_asynchronous_copy_arrives_only_once_the_host_has_waited():
    npu()
    source, target = ones(4), torch.zeros(4, dtype=torch.float16, pin_memory=True)
    target.copy_(source, non_blocking=True)
    (event := torch_npu.npu.Event()).record()
    assert target.isnan().all() and not event.query()
    event.synchronize()
    assert target.tolist() == [1] * 4 and event.query()
