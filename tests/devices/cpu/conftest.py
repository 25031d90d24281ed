"""Runs each test that takes `device` on every instruction set of this CPU."""

import pytest

from tests.support.kernels import INSTRUCTION_SETS, cpu


@pytest.fixture(scope="session", params=INSTRUCTION_SETS)
def device(request):
    return cpu(request.param)
