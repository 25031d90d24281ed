"""Each pair of features agrees with the oracle, or the table refuses it and says why."""

from itertools import combinations

import pytest
from vllm import EngineArgs

from tests.pairwise import design, matrix
from tests.pairwise.axes import conflicts_in
from tests.pairwise.models import model_of
from tests.pairwise.trial import assert_works, options_of
from tests.support.cluster import engine_options
from tests.support.disaggregation import TransportSetup
from vllm_piton.errors import StartupError
from vllm_piton.plugin.config.conflicts import ConflictKind

_IN_CI = 1


@pytest.mark.parametrize(
    "row",
    [
        pytest.param(row, id=design.name_of(row), marks=() if nth < _IN_CI else pytest.mark.full)
        for nth, row in enumerate(design.rows())
    ],
)
def test_an_engine_agrees_with_the_oracle(row):
    assert_works(row)


def test_every_allowed_pair_meets_in_an_engine():
    met = {pair for row in design.rows() for pair in combinations(row.items(), 2)}
    assert met == set(design.allowed())


def test_no_pair_is_refused_only_because_it_is_not_built():
    grounds = {each.kind for row in design.refused().values() for each in conflicts_in(row)}
    assert grounds == {ConflictKind.VLLM, ConflictKind.MEANINGLESS}


_REFUSED = {design.name_of(row): row for row in design.refused().values()}


@pytest.mark.full
@pytest.mark.parametrize("name", _REFUSED)
def test_a_refused_pair_ends_the_start_up_with_its_reason(name):
    row = _REFUSED[name]
    # An encoder has no drafter to name.
    options = options_of(row | {"drafts": "lookup"} if row["drafts"] != "none" else row)
    options |= TransportSetup({}, {}).role("kv_both") if row["split"] != "off" else {}
    model = model_of(row["family"]).served
    with pytest.raises((StartupError, ValueError)) as refusal:
        EngineArgs(**engine_options(model, **options)).create_engine_config()
    if refusal.type is StartupError:
        assert any(each.reason in str(refusal.value) for each in conflicts_in(row))
    else:
        assert ConflictKind.VLLM in {each.kind for each in conflicts_in(row)}


def test_the_docs_have_the_tables_of_today():
    assert matrix.PAGE.read_text() == matrix.page(), "run `python -m tests.pairwise.matrix`"
