"""Each pair of features agrees with transformers, or is refused at start-up with its reason."""

import random
import subprocess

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
from vllm_piton.settings import NOTES

_NUM_ROTATING = 4


def _cases_in_rotation():
    """Shuffle the engines by the commit's hash, so that each commit serves other ones.

    `make test` serves the first, `make test-pairs` the next four, and `make test-full` all.
    """
    commit = subprocess.getoutput("git rev-parse HEAD")
    cases = random.Random(commit).sample(design.cases(), len(design.cases()))
    for index, case in enumerate(cases):
        marks = [pytest.mark.full] if index else []
        if 0 < index <= _NUM_ROTATING:
            marks.append(pytest.mark.rotating)
        yield pytest.param(case, id=design.name_of(case), marks=marks)


@pytest.mark.parametrize("case", list(_cases_in_rotation()))
def test_an_engine_agrees_with_the_oracle(case):
    assert_works(case)


_REFUSED = {design.name_of(case): case for case in design.refused().values()}


@pytest.mark.full
@pytest.mark.parametrize("name", _REFUSED)
def test_a_conflict_ends_the_start_up_or_gets_a_note_with_its_reason(name):
    case = _REFUSED[name]
    # An encoder has no drafter to name.
    options = options_of(case | {"spec": "suffix"} if case["spec"] != "none" else case)
    options |= TransportSetup({}, {}).role("kv_both") if case["pd"] != "off" else {}
    model = model_of(case["family"]).served
    arguments = EngineArgs(**engine_options(model, **options))
    if conflicts_in(case)[0].kind is ConflictKind.NO_EFFECT:
        notes = "".join(arguments.create_engine_config().additional_config[NOTES])
        # `enable_dsa_cp` turns on SP by itself, and so the conflict may be with that.
        with_sp = case | {"sp": "on"} if case["dsa cp"] == "on" else case
        assert any(conflict.reason in notes for conflict in conflicts_in(with_sp))
        return
    with pytest.raises((StartupError, ValueError)) as refusal:
        arguments.create_engine_config()
    if isinstance(refusal.value, StartupError):
        assert any(conflict.reason in str(refusal.value) for conflict in conflicts_in(case))
    else:
        assert ConflictKind.VLLM in {conflict.kind for conflict in conflicts_in(case)}


def test_the_docs_have_the_current_tables():
    assert matrix.PAGE.read_text() == matrix.page(), "run `python -m tests.pairwise.matrix`"
