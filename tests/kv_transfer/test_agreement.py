"""P/D disaggregation gives a single server's output, and decode does not recompute the prompt."""

import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from vllm.config import KVTransferConfig

from benchmarks.engines import download
from tests.support.checkpoints import random_prompts
from tests.support.cluster import cluster
from tests.support.disaggregation import GREEDY, PDPair, pd_pair, transport_setup
from tests.support.engines import SMOL
from tests.support.formats import quantized_checkpoint
from tests.support.oracle import FLOAT32_BOUND, Oracle
from tests.support.server import wait_for

full = pytest.mark.full
LENGTHS = 1, 2, 31, 32, 33, 34, 64, 65, 101, 257, 258
W8A8 = "modelslim-published-deepseek"
CASES = {
    "dense": (SMOL, {}, {}),
    "w8a8-deepseek": (W8A8, {}, {}),
    "sliding-window-tp2-to-tp1": ("gemma3", {"tp": 2}, {}),
    "tp1-to-tp2": ("llama", {}, {"tp": 2}),
    "sliding-window": ("gemma3", {"enforce_eager": True}, {"async_scheduling": False}),
    "pp-to-dcp": ("deepseek_v3", {"pp": 2}, {"tp": 2, "dcp": 2}),
    "cp-to-pp": ("llama", {"pcp": 3, "dcp": 3}, {"pp": 2, "block_size": 64}),
    "cp-to-cp": (
        "llama",
        {"pcp": 2, "dcp": 2, "cp_kv_cache_interleave_size": 8},
        {"pcp": 3, "dcp": 3},
    ),
    "int8-by-token": (
        "llama",
        *({"kv_cache_dtype": "int8_per_token_head", "tp": n} for n in (2, 1)),
    ),
    "int8-by-channel": ("modelslim-c8-asym-llama", {}, {}),
    "dp-ep": ("deepseek_v3", {"dp": 2, "ep": True}, {"dp": 2, "ep": True}),
}
IN_CI = {
    ("tcp", "pp-to-dcp"),
    ("mooncake", "w8a8-deepseek"),
    ("datasystem", "sliding-window-tp2-to-tp1"),
}


def token_ids_of(outputs):
    return [[list(x.token_ids) for x in output.outputs] for output in outputs]


@pytest.mark.parametrize(
    ("transport", "case"),
    [
        pytest.param(transport, case, marks=() if (transport, case) in IN_CI else full)
        for transport in ("tcp", "mooncake", "datasystem")
        for case in CASES
    ],
)
def test_output_matches_a_single_server(tiny, transport, case):
    name, prefill, decode = CASES[case]
    is_quantized = name.startswith("modelslim")
    # A local folder, since Mooncake's network namespace cannot reach the Hub.
    model = (
        download(SMOL)
        if name == SMOL
        else quantized_checkpoint(name)
        if is_quantized
        else tiny(name)
    )
    prompts, later = random_prompts(*LENGTHS), random_prompts(1, 97, seed=1)
    sampled, sampling = random_prompts(70, seed=2), {"n": 3, "temperature": 1, "seed": 7}
    with (
        transport_setup(transport) as setup,
        pd_pair(model, setup, prefill, decode, "fail", max_model_len=300) as pd,
    ):
        outputs = pd.generate_concurrently(prompts) + pd.generate_sequentially(later)
        computed = "prompt_tokens_by_source", ("source", "local_compute")
        wait_for(lambda: pd.decode.metric(*computed) == len(outputs), 5)
        choices = pd.generate_concurrently(sampled, **sampling)
        wait_for(lambda: pd.decode.metric(*computed) == len(outputs) + 3, 5)
        pd.wait_until_drained()
        assert pd.decode.metric("piton_transfer_received_bytes") > 0
        assert pd.prefill.metric("piton_transfer_sent_bytes") > 0
        assert pd.prefill.metric("piton_transfer_expired_leases") == 0

        assert token_ids_of(outputs) == token_ids_of(pd.prefill.generate(prompts + later, **GREEDY))
        assert token_ids_of(choices) == token_ids_of(
            pd.prefill.generate(sampled, **GREEDY | sampling)
        )
    if not is_quantized and "kv_cache_dtype" not in decode:
        assert Oracle(model).worst_error(outputs) < FLOAT32_BOUND


@pytest.fixture(scope="module")
def llama(tiny):
    with transport_setup("tcp") as setup, pd_pair(tiny("llama"), setup, policy="fail") as pd:
        yield pd


def test_decode_fetches_only_what_its_prefix_cache_lacks(llama, tiny):
    def bytes_for(prompt):
        before = llama.decode.metric("piton_transfer_received_bytes")
        assert (
            Oracle(tiny("llama")).worst_error(llama.generate_concurrently([prompt])) < FLOAT32_BOUND
        )
        return llama.decode.metric("piton_transfer_received_bytes") - before

    # Two layers of two KV heads, each with a key and a value of 16 floats.
    (prompt,), token_bytes = random_prompts(150, seed=3), 2 * 2 * 2 * 16 * 4
    assert bytes_for(prompt[:101]) == 100 * token_bytes
    assert bytes_for(prompt) == (149 - 96) * token_bytes
    assert bytes_for(prompt[:129]) == 0
    llama.wait_until_drained()
    assert llama.prefill.metric("piton_transfer_expired_leases") == 0


def test_layers_are_sent_during_prefill_while_decode_serves_other_requests(llama, tiny):
    assert llama.prefill.ask("facts")[0].on_host == {
        "piton::layer_written: it notifies the KV connector"
    }
    assert not llama.decode.ask("facts")[0].on_host
    before = llama.decode.metric("piton_transfer_received_bytes")
    prefill, decode = llama.calls(random_prompts(41, seed=4))
    llama.prefill.ask("pause_around_layers", 1.5)
    with ThreadPoolExecutor() as pool:
        decoding = decode(wait=False)
        prefilling = pool.submit(prefill)
        wait_for(lambda: llama.decode.metric("piton_transfer_received_bytes") > before)
        assert llama.decode.metric("piton_transfer_received_bytes") - before == 40 * 2 * 2 * 16 * 4
        other = llama.decode.generate(random_prompts(9, seed=5))
        assert not prefilling.done()
    llama.prefill.ask("pause_around_layers", 0)
    assert Oracle(tiny("llama")).worst_error(other + decoding()) < FLOAT32_BOUND


def test_decode_computes_the_prompt_if_prompt_logprobs_are_requested(llama, tiny):
    outputs = llama.generate_concurrently(random_prompts(70, seed=6), prompt_logprobs=1)
    assert Oracle(tiny("llama")).worst_error(outputs) < FLOAT32_BOUND
    llama.wait_until_drained()
    assert llama.prefill.metric("piton_transfer_expired_leases") == 0


@full
@pytest.mark.parametrize("caching", [False, True])
def test_both_sides_may_preempt(tiny, caching):
    small = {"num_gpu_blocks_override": 14, "enable_prefix_caching": caching}
    with (
        transport_setup("tcp") as setup,
        pd_pair(tiny("llama"), setup, policy="fail", **small) as pd,
    ):
        outputs = pd.generate_concurrently(random_prompts(*[90] * 8), max_tokens=70)
        assert pd.decode.metric("num_preemptions") > 0
        pd.wait_until_drained()
    assert Oracle(tiny("llama")).worst_error(outputs) < FLOAT32_BOUND


@full
@pytest.mark.parametrize(("family", "segment"), [("gemma3", 32), ("deepseek_v3", 256)])
def test_one_server_reuses_a_prefix_that_another_has_stored(tiny, family, segment):
    model, (prompt,), options = tiny(family), random_prompts(400), {"max_model_len": 450}
    with (
        transport_setup("datasystem") as setup,
        cluster(model, **setup.role("kv_both", "fail"), **options) as first,
        cluster(model, tp=2, **setup.role("kv_both", "fail"), **options) as second,
    ):
        first.generate([prompt, prompt[::-1]])
        wait_for(lambda: first.metric("kv_cache_usage_perc") == 0)
        time.sleep(1)
        outputs = second.generate([prompt[:300], prompt[:40] + prompt[::-1]])
        assert outputs[0].num_cached_tokens == 299 // segment * segment
        assert outputs[1].num_cached_tokens == 40 // segment * segment

        # A store hit is opportunistic, so a corrupt one is recomputed under any failure policy.
        first.ask("spoil", ["corrupt"])
        first.generate(others := random_prompts(300, seed=1))
        time.sleep(1)
        outputs += second.generate(others)
        assert second.metric("piton_transfer_failures") == 1
    assert Oracle(model).worst_error(outputs) < FLOAT32_BOUND


@full
def test_a_multiconnector_combines_tcp_with_a_store_alias(tiny):
    def multi_connector_cluster(role):
        stored = {"kv_connector": "DLLMDsConnector", "kv_role": "kv_both"}
        direct = {"kv_connector": "PitonConnector", "kv_role": role, "kv_port": 0}
        parts = [stored | {"kv_connector_extra_config": {"store": setup.store.address}}, direct]
        extra = {"connectors": parts}
        config = KVTransferConfig(
            kv_connector="MultiConnector", kv_role=role, kv_connector_extra_config=extra
        )
        return cluster(tiny("gemma3"), kv_transfer_config=config)

    with (
        transport_setup("datasystem") as setup,
        multi_connector_cluster("kv_producer") as first,
        multi_connector_cluster("kv_consumer") as second,
    ):
        outputs = PDPair(first, second).generate_concurrently(random_prompts(100))
        first.generate(stored := random_prompts(90, seed=2))
        time.sleep(1)
        outputs += second.generate(stored)
        PDPair(first, second).wait_until_drained()
        assert second.metric("piton_transfer_received_bytes") > 0
    assert [x.num_cached_tokens for x in outputs] == [99, 89]
    assert Oracle(tiny("gemma3")).worst_error(outputs) < FLOAT32_BOUND
