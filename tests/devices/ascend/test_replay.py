"""ACL graph capture and replay of small functions, without vLLM."""

import pytest
import torch

from tests.support.ascend import streams
from tests.support.ascend.state import npu_state
from tests.support.npu import fresh_npu, live_graphs, npu  # noqa: F401
from vllm_piton import ops
from vllm_piton.devices.ascend.buckets import default_capture_sizes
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


@pytest.mark.parametrize(("room", "buckets"), [(5, [2, 4, 6, 8]), (0, [])])
def test_a_capture_that_runs_out_of_resources_falls_back_to_fewer_sizes(room, buckets):
    npu_state.max_graphs = len(live_graphs()) + room
    captured = Pass(normed, range(1, 9))
    assert captured.graphed.buckets == buckets
    assert streams.device.stream is streams.device.main
    captured.assert_equals_eager(captured.graphed.padded_num_tokens(3))


def test_from_16_tokens_on_a_step_grows_by_at_most_a_quarter():
    for largest in (17, 100, 512, 5000):
        sizes = default_capture_sizes(largest)
        assert sizes[-1] == min(largest, 512)
        for count in range(16, sizes[-1] + 1):
            assert min(size for size in sizes if size >= count) <= 1.25 * count


def test_two_passes_of_one_npu_share_one_pool():
    earlier, device = set(live_graphs()), npu()
    passes = [Pass(normed, device=device) for _ in range(2)]
    assert len({graph.pool for graph in set(live_graphs()) - earlier}) == 1
    for captured in passes:
        captured.assert_equals_eager(4)
