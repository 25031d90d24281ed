"""SSM and DSA models with speculative decoding, parallelism and P/D disaggregation."""

import pytest
import torch

from tests.support.checkpoints import random_prompts
from tests.support.cluster import cluster
from tests.support.disaggregation import pd_pair, transport_setup
from tests.support.drafters.checks import (
    ACCEPTED,
    DRAFTED,
    FIXED_DRAFT_LENGTH,
    drafter_errors,
    spec_decode_cluster,
)
from tests.support.families import (
    DSA_FAMILIES,
    SSM_FAMILIES,
    caches_only_at_prompt_end,
    checkpoint,
    oracle,
)
from tests.support.families.draft import DeepseekV4MTPOracle, with_mtp_layer
from tests.support.oracle import FLOAT32_BOUND, all_tokens, reported

full = pytest.mark.full
PROMPTS = random_prompts(1, 2, 31, 62, 101, 150)
OPTIONS = {"trust_remote_code": True, "enable_prefix_caching": True}
SUFFIX = {
    "speculative_config": {"method": "suffix", "num_speculative_tokens": 4},
    "settings": FIXED_DRAFT_LENGTH,
}
DSA_CP = {"tp": 2, "settings": {"enable_flashcomm1": True, "enable_dsa_cp": True}}
OLORA = {"dp": 2, "settings": {"finegrained_tp_config": {"olora_tensor_parallel_size": 2}}}


def cases(quick, *others):
    """Return the parameters of one quick case, and of others that run only with `--full`."""
    return [quick, *(pytest.param(*case, marks=full) for case in others)]


@pytest.mark.parametrize(
    ("family", "options"),
    cases(
        ("qwen3_next", {}),
        *((x, {}) for x in (*SSM_FAMILIES[1:], *DSA_FAMILIES)),
        ("qwen3_next", {"enable_prefix_caching": False}),
        ("qwen3_next", {"async_scheduling": False}),
        ("nemotron_h", {"pp": 2}),
    ),
    ids=str,
)
def test_rejected_drafts_are_rolled_back(family, options):
    """The suffix proposer drafts earlier answers, from which a warm sampler sometimes departs."""
    with cluster(checkpoint(family), **OPTIONS | SUFFIX | options) as ranks:
        outputs = []
        for temperature in (0, 0, 0.05):
            outputs += ranks.generate(PROMPTS, max_tokens=50, temperature=temperature, seed=1)
        assert 100 < ranks.metric(ACCEPTED) < ranks.metric(DRAFTED) - 20
        # These prefix hits read SSM states that were written in the middle of a run of drafts.
        continued = ranks.generate([all_tokens(x) for x in outputs[-3:]])

    if options.get("enable_prefix_caching", True):
        assert continued[-1].num_cached_tokens >= (
            128 if caches_only_at_prompt_end(family) else 192
        )
    assert oracle(family).worst_error([*outputs, *continued]) < FLOAT32_BOUND


@pytest.mark.parametrize("layout", [{}, pytest.param({"tp": 2}, marks=full)], ids=str)
def test_deepseek_v4_drafts_with_its_mtp_layer(layout):
    with spec_decode_cluster(mtp := DeepseekV4MTPOracle(), **layout) as ranks:
        outputs = ranks.generate(PROMPTS[1::2], max_tokens=5)
        assert max(drafter_errors(ranks, mtp)) < FLOAT32_BOUND
        assert not any(ranks.ask("host_work")[0].values())
    assert oracle("deepseek_v4").worst_error(outputs) < FLOAT32_BOUND


@full
@pytest.mark.parametrize("family", ["qwen3_next", "qwen3_5", "deepseek_v32", "glm_dsa"])
def test_the_mtp_layers_of_vllms_models_run(family):
    drafter = {"method": "mtp", "num_speculative_tokens": 2}
    with cluster(
        with_mtp_layer(family), speculative_config=drafter, settings=FIXED_DRAFT_LENGTH, **OPTIONS
    ) as ranks:
        outputs = ranks.generate(PROMPTS, max_tokens=40) + ranks.generate(PROMPTS[-1:])
        assert ranks.metric(DRAFTED) > 200

    assert outputs[-1].num_cached_tokens >= 96
    assert oracle(family).worst_error(outputs) < FLOAT32_BOUND


@pytest.mark.parametrize(
    ("family", "layout"),
    cases(
        ("glm_dsa", DSA_CP),
        *((x, {"tp": 2}) for x in (*SSM_FAMILIES, *DSA_FAMILIES)),
        *((x, {"pp": 2}) for x in ("qwen3_next", "glm_dsa", "deepseek_v4")),
        *((x, {"pcp": 2}) for x in ("qwen3_next", "deepseek_v32", "deepseek_v4")),
        ("qwen3_next", {"dp": 2, "ep": True}),
        ("deepseek_v32", {"tp": 2, "dcp": 2}),
        ("deepseek_v32", {"pcp": 2, "dcp": 2}),
        ("glm_dsa", DSA_CP | {"dcp": 2}),
        ("deepseek_v4", DSA_CP),
        ("deepseek_v4", OLORA),
        ("deepseek_v4", {"dp": 2, "ep": True}),
        *(("glm5_next", x) for x in ({"pp": 2}, {"pcp": 2}, {"tp": 2, "dcp": 2}, DSA_CP)),
        ("glm5_next", {"dp": 2, "ep": True}),
    ),
    ids=str,
)
def test_a_family_agrees_on_several_ranks(family, layout):
    with cluster(checkpoint(family), **OPTIONS | layout) as ranks:
        outputs = ranks.generate(PROMPTS, prompt_logprobs=1) + ranks.generate(PROMPTS[-1:])
        facts = ranks.ask("facts")[0]

    assert not facts.on_host
    assert oracle(family).worst_error(outputs) < FLOAT32_BOUND
    if layout is OLORA:
        assert facts.shapes["layers.0.attn.grouped_output.wo_b"] == (128, 32)
    if layout is DSA_CP and family == "glm_dsa":
        assert facts.collectives["backbone"]["all_to_all tensor"]


@pytest.mark.parametrize(
    ("family", "prefill", "decode"),
    cases(
        ("qwen3_next", {"tp": 2}, SUFFIX),
        *((name, {}, {}) for name in (*SSM_FAMILIES, *DSA_FAMILIES)),
        ("nemotron_h", {"enable_prefix_caching": False}, {"tp": 2}),
        ("deepseek_v32", {}, {"tp": 2, "dcp": 2}),
    ),
    ids=str,
)
def test_a_decode_server_receives_all_caches_and_computes_one_token(family, prefill, decode):
    with (
        transport_setup("tcp") as transport,
        pd_pair(checkpoint(family), transport, prefill, decode, "fail", **OPTIONS) as servers,
    ):
        outputs = servers.generate_concurrently(PROMPTS) + servers.generate_sequentially(
            random_prompts(33, 65, seed=1)
        )
        computed = servers.decode.metric("prompt_tokens_by_source", ("source", "local_compute"))
        outputs += servers.generate_concurrently([PROMPTS[-1] + PROMPTS[2]])
        servers.wait_until_drained()

    assert computed == len(outputs) - 1
    assert oracle(family).worst_error(outputs) < FLOAT32_BOUND


@full
@pytest.mark.parametrize("family", ["deepseek_v32", "deepseek_v4"])
def test_the_kv_cache_and_the_indexer_cache_can_be_int8(family):
    exact, rounded, sizes = oracle(family), oracle(family, torch.bfloat16), []
    for cache, indexer in (("auto", "auto"), ("auto", "int8"), ("int8_per_token_head", "int8")):
        dtypes = {"kv_cache_dtype": cache, "attention_config": {"indexer_kv_dtype": indexer}}
        with cluster(checkpoint(family), **dtypes) as ranks:
            outputs = ranks.generate(PROMPTS, prompt_logprobs=1)
            sizes.append(ranks.ask("page_bytes")[0])

        truth = torch.cat(list(map(exact.expected, outputs)))
        ours, theirs = (
            (torch.cat(list(map(logprobs_of, outputs))) - truth).abs().mean()
            for logprobs_of in (reported, rounded.expected)
        )
        assert ours < 2 * theirs
    assert sizes[0] > sizes[1] > sizes[2]
