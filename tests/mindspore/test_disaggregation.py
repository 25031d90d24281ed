"""Cells prefill and decode on separate servers, through a real datasystem worker."""

import pytest

from benchmarks.engines import download
from tests.support.checkpoints import random_prompts
from tests.support.disaggregation import GREEDY, pd_pair, transport_setup
from tests.support.engines import SMOL, tokens_of
from tests.support.oracle import FLOAT32_BOUND, Oracle
from tests.support.server import wait_for

pytestmark, full = pytest.mark.mindspore, pytest.mark.full
OWN = {"model_impl": "mindspore"}
TWO = OWN | {"tp": 2}
# A Cell's prefill can outlast the short limits that the tests of faults need.
PATIENT = {"timeout": 60, "lease": 60}


@pytest.mark.parametrize(
    ("family", "prefill", "decode"),
    [
        ("deepseek_v3", TWO, {}),
        pytest.param(SMOL, OWN, OWN, marks=full),
        pytest.param("qwen2", TWO, TWO, marks=full),
        pytest.param("deepseek_v3", TWO, TWO, marks=full),
        pytest.param("qwen2", OWN, OWN, marks=full),
        pytest.param(SMOL, OWN, {}, marks=full),
        pytest.param("qwen2", {}, TWO, marks=full),
        pytest.param("deepseek_v3", OWN, OWN, marks=full),
    ],
    ids=str,
)
def test_the_text_is_that_of_one_server(tiny, family, prefill, decode):
    model, prompts = download(SMOL) if family == SMOL else tiny(family), random_prompts(2, 33, 130)
    with (
        transport_setup("datasystem", "DLLMDsConnector", **PATIENT) as over,
        pd_pair(model, over, prefill, decode, "fail") as own,
    ):
        for server, given in ((own.prefill, prefill), (own.decode, decode)):
            assert (set(server.ask("class_of_model")) == {"MindSporeModel"}) == bool(given)
        outputs = own.generate_concurrently(prompts)
        computed = "prompt_tokens_by_source", ("source", "local_compute")
        wait_for(lambda: own.decode.metric(*computed) == len(prompts), 5)
        assert own.decode.metric("piton_transfer_received_bytes") > 0
        assert tokens_of(outputs) == tokens_of(own.prefill.generate(prompts, **GREEDY))
        assert all(own.prefill.ask("announces_each_layer"))
    assert Oracle(model).worst_error(outputs) < FLOAT32_BOUND


@full
@pytest.mark.parametrize("transport", ["tcp", "mooncake"])
def test_the_other_transports_load_beside_mindspore(tiny, transport):
    with (
        transport_setup(transport, **PATIENT) as over,
        pd_pair(tiny("qwen2"), over, policy="fail", **OWN) as own,
    ):
        outputs = own.generate_concurrently(random_prompts(70))
    assert Oracle(tiny("qwen2")).worst_error(outputs) < FLOAT32_BOUND
