"""ACL graph capture and replay of small functions, without vLLM."""

import pytest
import torch

from tests.support.ascend import streams
from tests.support.ascend.state import npu_state
from tests.support.npu import fresh_npu, live_graphs, npu  # noqa: F401
from vllm_piton import ops
from vllm_piton.devices.ascend.buckets import default_capture_sizes, thin_capture_sizes
from vllm_piton.graph.replay import GraphedPass

pytestmark = pytest.mark.ascend
CAPACITY = 64
seen = []


@torch.library.custom_op("ascend_test::note", mutates_args=())
def note(x: torch.Tensor) -> None:
    seen.append(x.cpu())


class Pass:
    """Captures `function` of one input on the emulated NPU, with ACL graphs for `sizes`."""

    def __init__(self, function, sizes=(1, 4, 8), device=None):
        self.function, self.device = function, device or npu()
        self.x = torch.ones(CAPACITY, 32, dtype=torch.float16).to("npu")
        with ops.use_kernels(self.device.kernels):
            self.graphed = GraphedPass(
                lambda n: function(self.x[:n]), [self.x], CAPACITY, self.device
            )
            self.graphed.specialize(sizes, lambda num_tokens: None)
        npu_state.reset_counters()

    def assert_equals_eager(self, num_tokens):
        self.x.copy_(torch.randn(self.x.shape))
        with ops.use_kernels(self.device.kernels):
            assert torch.equal(
                self.graphed(num_tokens).cpu(), self.function(self.x[:num_tokens]).cpu()
            )


def normed(x):
    return ops.rms_norm(x * 2, None, 1e-5) + x


def test_a_capture_size_replays_and_any_other_size_launches_each_node():
    captured = Pass(normed)
    assert [captured.graphed.padded_num_tokens(num_tokens) for num_tokens in (1, 2, 4, 5, 9)] == [
        1,
        4,
        4,
        8,
        9,
    ]
    for num_tokens, replays in ((4, 1), (1, 2), (8, 3), (4, 4), (9, 4), (CAPACITY, 4)):
        captured.assert_equals_eager(num_tokens)
        assert npu_state.replays == replays


def test_all_the_graphs_of_a_pass_share_one_pool():
    earlier = set(live_graphs())
    captured = Pass(normed)
    graphs = set(live_graphs()) - earlier
    assert len(graphs) == len(captured.graphed.buckets) == 3
    assert len({graph.pool for graph in graphs} - {None}) == 1 == len({g.pool for g in graphs})


def test_a_host_node_runs_between_two_graphs():
    def noted(x):
        note(y := normed(x))
        return normed(y) - y

    captured = Pass(noted)
    assert [stage.name for stage in captured.graphed.host_nodes] == ["ascend_test::note"]
    seen.clear()
    captured.assert_equals_eager(4)
    assert npu_state.replays == 2
    assert torch.equal(*seen)


@pytest.mark.parametrize("chip", ["A2", "310P"])
def test_device_print_prints_at_each_replay_of_one_graph(capsys, chip):
    def printed(x):
        ops.device_print("first", x[:, :1] * 2)
        return x + 1

    captured = Pass(printed, device=npu(chip))
    capsys.readouterr()
    for value in (3, 4):
        captured.x.fill_(value)
        captured.graphed(1)
        assert capsys.readouterr().out == f"first: tensor([[{2 * value}.]], dtype=torch.float16)\n"
    assert npu_state.replays == 2


def test_capture_sizes_stay_within_the_chips_stream_limit():
    def many_pieces(x):
        for _ in range(199):
            note(x := x + 1)
        return x + 1

    captured = Pass(many_pieces, range(1, 9), npu("310P"))
    assert captured.graphed.buckets == [1, 3, 5, 8]


@pytest.mark.parametrize(("room", "buckets"), [(5, [1, 3, 5, 8]), (0, [])])
def test_a_capture_that_runs_out_of_resources_falls_back_to_fewer_sizes(room, buckets):
    npu_state.max_graphs = len(live_graphs()) + room
    captured = Pass(normed, range(1, 9))
    assert captured.graphed.buckets == buckets
    assert streams.device.stream is streams.device.main
    captured.assert_equals_eager(captured.graphed.padded_num_tokens(3))


@pytest.mark.parametrize("max_count", [1, 2, 7, 14, 100])
def test_thinning_keeps_the_largest_and_pads_evenly(max_count):
    sizes = default_capture_sizes(5000)
    kept = thin_capture_sizes(sizes, max_count)
    assert len(kept) <= max_count and kept[-1] == 512
    worst = max(size / (below + 1) for below, size in zip([0, *kept], kept, strict=False))
    assert worst <= 2 * 512 ** (1 / max_count)
