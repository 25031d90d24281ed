"""Graph capture replays a forward pass only for the token counts at which that is valid."""

import itertools
import math

import pytest
import torch

from tests.support.graphs import CAPACITY, WIDTH, Pass

ALL_COUNTS = list(range(1, CAPACITY + 1))
SCALE = torch.tensor([3.0])
ODD = torch.rand(7 * 11 * 13)
TABLE = torch.rand(CAPACITY, WIDTH)


def branch(condition):
    """Return a forward pass that takes one of two paths, depending on `condition`."""
    return lambda x, positions: x * 2 if condition(x, positions) else x + 1


@pytest.mark.parametrize(
    "condition",
    [
        lambda x, _: x.sum() > 0,
        lambda x, _: x.max().item() > 2,
        lambda _, positions: int(positions.max()) > 100,
        lambda _, positions: max(positions.tolist()) > 100,
        lambda x, _: x.numpy().min() < 0,
        lambda x, _: torch.equal(x, x.abs()),
        lambda x, _: x[x < 0].numel(),
        lambda x, _: len((x < 0).nonzero()),
        lambda x, _: "-" in str(x.sum()),
        lambda _, positions: torch.tensor([positions.max()]) > 100,
        lambda x, positions: torch.tensor_split(x, positions.amax(0, True), dim=1)[0].shape[1],
    ],
)
def test_a_branch_on_values_is_never_replayed(condition):
    graphed = Pass(branch(condition))
    assert graphed.covered == []
    assert graphed.graphed.why_eager == "branches on the values of a tensor"


def test_a_branch_on_a_tensor_that_the_pass_changes_is_never_replayed():
    calls = torch.zeros(1)
    assert Pass(branch(lambda *_: calls.add_(1).item() > 50)).covered == []


@pytest.mark.parametrize(
    ("condition", "covered"),
    [
        (lambda x, _: x.shape[0] == 1, ALL_COUNTS[1:]),
        (lambda x, _: x.shape[0] == 40, ALL_COUNTS[:39] + ALL_COUNTS[40:]),
        (lambda x, _: x.size(0) > 64, ALL_COUNTS[:64]),
        (lambda x, _: 50 < x.size()[0] < 60, ALL_COUNTS[:50]),
        (lambda x, _: x.shape[0] % 2, ALL_COUNTS[::2]),
        (lambda x, _: x.numel() // WIDTH + 3 >= 90, ALL_COUNTS[:86]),
        (lambda x, _: 80 - x.shape[0] < 0, ALL_COUNTS[:80]),
        (lambda x, _: x.shape == (30, WIDTH), ALL_COUNTS[:29] + ALL_COUNTS[30:]),
        (lambda x, _: x.shape[0] in (2, 3), [1, *ALL_COUNTS[3:]]),
        (lambda x, p: x.shape[0] == p.shape[0] and x.shape[1] == WIDTH, ALL_COUNTS),
        (lambda x, _: x.shape[:-1].numel() == 40, ALL_COUNTS[:39] + ALL_COUNTS[40:]),
        (lambda x, _: x.squeeze().dim() == 1, ALL_COUNTS[1:]),
        (lambda x, _: x[:, :32].is_contiguous(), ALL_COUNTS[1:]),
        (lambda x, _: ODD.shape[0] == 7 * 11 * 13, ALL_COUNTS),
        (lambda x, _: x.shape[0].bit_length() == 6, []),
        (lambda x, _: len(x) == 40, []),
        (lambda x, _: x.shape[0] in {40, 41}, []),
        (lambda x, _: math.sqrt(x.shape[0]) == 6, []),
        (lambda x, _: 0.5 * x.shape[0] > 40, []),
    ],
)
def test_a_branch_on_the_token_count_is_replayed_only_where_it_goes_the_same_way(
    condition, covered
):
    graphed = Pass(branch(condition))
    assert graphed.covered == covered
    graphed.assert_replay_equals_eager()


@pytest.mark.parametrize(
    "function",
    [
        lambda x, _: torch.cat([part.cumsum(0) for part in x.split(64)]),
        lambda x, _: torch.cat([x[i : i + 64].cumsum(0) for i in range(0, x.shape[0], 64)]),
        lambda x, _: torch.stack([row * 2 for row in x]),
        lambda x, _: x + x[:4].sum(0),
        lambda x, _: x + x[-1],
        lambda x, _: x * (x.shape[0] // 64),
        lambda x, _: x / x.shape[0] ** 0.5,
        lambda x, _: (x @ x.T) @ x,
        lambda x, _: torch.cat((x, TABLE[:1])).cumsum(0)[1:],
        lambda x, _: x + TABLE[:64][: x.shape[0]].sum(0),
        lambda x, _: x * torch.tensor(x.shape[0]),
        lambda x, _: x * x.shape[0] ** -1,
        lambda x, _: (x * 2).squeeze(0).softmax(0),
        lambda x, _: torch.view_as_real(x.view(torch.cfloat) * x.view(torch.cfloat).conj()),
    ],
)
def test_other_uses_of_the_token_count_are_never_replayed_wrongly(function):
    graphed = Pass(function)
    assert graphed.graphed.why_eager
    graphed.assert_replay_equals_eager()


def test_state_in_python_is_never_replayed():
    calls = itertools.count(1)
    assert Pass(lambda x, _: x * float(next(calls))).covered == []
    means = [torch.ones(WIDTH)]
    assert Pass(lambda x, _: means.append(x.mean(0)) or x + means[-2]).covered == []


@pytest.mark.parametrize(
    "function",
    [
        lambda x, _: x * SCALE.item(),
        lambda x, _: x * (SCALE + 1).tolist()[0] if SCALE > 0 else x,
        lambda x, _: x + torch.tensor([0.5] * WIDTH),
        lambda x, _: x + TABLE[: x.shape[0]],
        lambda x, _: x + torch.arange(x.shape[0])[:, None],
        lambda x, _: x - x.mean(0),
        lambda x, _: x.masked_fill(x > 9, torch.nan),
        lambda x, _: torch.view_as_real(x.view(torch.cfloat) * 1j),
        lambda x, _: torch.tensor(1.2345) + x.bfloat16()[:, :1],
        lambda x, _: x[:, :32].contiguous() + 1,
        torch.inference_mode()(lambda x, _: x.to(torch.float16) * 2),
        torch.profiler.record_function("named")(lambda x, _: x * 2),
        lambda x, _: x.T.contiguous().sin().T + 1,
        lambda x, _: x.view(x.shape[0] * 2, -1).softmax(-1),
        lambda x, _: torch.zeros(x.shape).add_(x).mul_(x),
        lambda x, positions: TABLE[positions % CAPACITY] + x,
    ],
)
def test_a_pass_without_branches_is_replayed_at_every_token_count(function):
    graphed = Pass(function)
    assert graphed.covered == ALL_COUNTS
    graphed.assert_replay_equals_eager()
