"""P/D disaggregation of MindSpore Cells, through a real openYuanrong datasystem worker."""

import pytest

from benchmarks.engines import download
from tests.support.checkpoints import random_prompts
from tests.support.disaggregation import GREEDY, pd_pair, transport_setup
from tests.support.engines import SMOL, tokens_of
from tests.support.oracle import FLOAT32_BOUND, Oracle
from tests.support.server import wait_for

pytestmark, full = pytest.mark.mindspore, pytest.mark.full
MINDSPORE = {"model_impl": "mindspore"}
MINDSPORE_TP2 = MINDSPORE | {"tp": 2}
# A Cell's prefill can outlast the short default timeouts, which the fault tests need.
LONG_TIMEOUTS = {"timeout": 60, "lease": 60}


@pytest.mark.parametrize(
    ("family", "prefill", "decode"),
    [
        ("deepseek_v3", MINDSPORE_TP2, {}),
        pytest.param(SMOL, MINDSPORE, MINDSPORE, marks=full),
        pytest.param("qwen2", MINDSPORE_TP2, MINDSPORE_TP2, marks=full),
        pytest.param("deepseek_v3", MINDSPORE_TP2, MINDSPORE_TP2, marks=full),
        pytest.param("qwen2", MINDSPORE, MINDSPORE, marks=full),
        pytest.param(SMOL, MINDSPORE, {}, marks=full),
        pytest.param("qwen2", {}, MINDSPORE_TP2, marks=full),
        pytest.param("deepseek_v3", MINDSPORE, MINDSPORE, marks=full),
    ],
    ids=str,
)
def test_disaggregated_output_equals_one_servers(tiny, family, prefill, decode):
    model, prompts = download(SMOL) if family == SMOL else tiny(family), random_prompts(2, 33, 130)
    with (
        transport_setup("datasystem", "DLLMDsConnector", **LONG_TIMEOUTS) as setup,
        pd_pair(model, setup, prefill, decode, "fail") as servers,
    ):
        for server, options in ((servers.prefill, prefill), (servers.decode, decode)):
            assert (set(server.ask("class_of_model")) == {"MindSporeModel"}) == bool(options)
        outputs = servers.generate_concurrently(prompts)
        computed = "prompt_tokens_by_source", ("source", "local_compute")
        wait_for(lambda: servers.decode.metric(*computed) == len(prompts), 5)
        assert servers.decode.metric("piton_transfer_received_bytes") > 0
        assert tokens_of(outputs) == tokens_of(servers.prefill.generate(prompts, **GREEDY))
        assert all(servers.prefill.ask("announces_each_layer"))
    assert Oracle(model).worst_error(outputs) < FLOAT32_BOUND


@full
@pytest.mark.parametrize("transport", ["tcp", "mooncake"])
def test_the_other_transports_load_beside_mindspore(tiny, transport):
    with (
        transport_setup(transport, **LONG_TIMEOUTS) as setup,
        pd_pair(tiny("qwen2"), setup, policy="fail", **MINDSPORE) as servers,
    ):
        outputs = servers.generate_concurrently(random_prompts(70))
    assert Oracle(tiny("qwen2")).worst_error(outputs) < FLOAT32_BOUND
