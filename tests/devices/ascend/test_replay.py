"""NPU graphs of small passes, without vLLM."""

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
    def __init__(self, function, sizes=(1, 4, 8), device=None):
        self.function, self.device = function, device or npu()
        self.x = torch.ones(CAPACITY, 32, dtype=torch.float16).to("npu")
        with ops.use_kernels(self.device.kernels):
            self.graphed = GraphedPass(
                lambda n: function(self.x[:n]), [self.x], CAPACITY, self.device
            )
            self.graphed.specialize(sizes, lambda rows: None)
        npu_state.reset_counters()

    def assert_equals_eager(self, rows):
        self.x.copy_(torch.randn(self.x.shape))
        with ops.use_kernels(self.device.kernels):
            assert torch.equal(self.graphed(rows).cpu(), self.function(self.x[:rows]).cpu())


def normed(x):
    return ops.rms_norm(x * 2, None, 1e-5) + x


def test_a_bucket_replays_a_graph_and_any_other_count_runs_the_plan():
    own = Pass(normed)
    assert [own.graphed.padded_num_tokens(rows) for rows in (1, 2, 4, 5, 9)] == [1, 4, 4, 8, 9]
    for rows, replays in ((4, 1), (1, 2), (8, 3), (4, 4), (9, 4), (CAPACITY, 4)):
        own.assert_equals_eager(rows)
        assert npu_state.replays == replays


def test_all_the_graphs_of_a_pass_share_one_pool():
    earlier = set(live_graphs())
    own = Pass(normed)
    graphs = set(live_graphs()) - earlier
    assert len(graphs) == len(own.graphed.buckets) == 3
    assert len({graph.pool for graph in graphs} - {None}) == 1 == len({g.pool for g in graphs})


def test_a_host_node_runs_between_two_graphs():
    def noted(x):
        note(y := normed(x))
        return normed(y) - y

    own = Pass(noted)
    assert [stage.name for stage in own.graphed.host_nodes] == ["ascend_test::note"]
    seen.clear()
    own.assert_equals_eager(4)
    assert npu_state.replays == 2
    assert torch.equal(*seen)


@pytest.mark.parametrize("chip", ["A2", "310P"])
def test_device_print_prints_at_each_replay_of_one_graph(capsys, chip):
    def printed(x):
        ops.device_print("first", x[:, :1] * 2)
        return x + 1

    own = Pass(printed, device=npu(chip))
    capsys.readouterr()
    for value in (3, 4):
        own.x.fill_(value)
        own.graphed(1)
        assert capsys.readouterr().out == f"first: tensor([[{2 * value}.]], dtype=torch.float16)\n"
    assert npu_state.replays == 2


def test_the_buckets_stay_within_the_chips_streams():
    def many_pieces(x):
        for _ in range(199):
            note(x := x + 1)
        return x + 1

    own = Pass(many_pieces, range(1, 9), npu("310P"))
    assert own.graphed.buckets == [1, 3, 5, 8]


@pytest.mark.parametrize(("room", "buckets"), [(5, [1, 3, 5, 8]), (0, [])])
def test_a_capture_that_runs_out_of_resources_falls_back_to_fewer_sizes(room, buckets):
    npu_state.max_graphs = len(live_graphs()) + room
    own = Pass(normed, range(1, 9))
    assert own.graphed.buckets == buckets
    assert streams.device.stream is streams.device.main
    own.assert_equals_eager(own.graphed.padded_num_tokens(3))


@pytest.mark.parametrize("most", [1, 2, 7, 14, 100])
def test_thinning_keeps_the_largest_and_pads_evenly(most):
    sizes = default_capture_sizes(5000)
    kept = thin_capture_sizes(sizes, most)
    assert len(kept) <= most and kept[-1] == 512
    worst = max(size / (below + 1) for below, size in zip([0, *kept], kept, strict=False))
    assert worst <= 2 * 512 ** (1 / most)
