"""Requests stay right on the CPU while the engine has submitted their next step."""

import pytest

from tests.support import in_flight
from tests.support.engines import engine


@pytest.fixture(scope="module")
def llm(tmp_path_factory):
    model = in_flight.write_model(tmp_path_factory.mktemp("model"))
    with engine(str(model), **in_flight.OPTIONS) as llm:
        yield llm


@pytest.mark.parametrize("check", in_flight.CHECKS)
def test_with_a_step_in_flight(llm, check):
    check(llm)
