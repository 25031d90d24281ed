"""Context parallelism (PCP and DCP) matches transformers, with the expected collectives."""

import pytest
import transformers

from tests.support.checkpoints import CONFIGS, random_prompts, write_checkpoint
from tests.support.cluster import cluster, without_memfd
from tests.support.contexts import Boundaries, in_every_situation
from tests.support.engines import SMOL
from tests.support.formats import CASES, dequantized_model, quantized_checkpoint
from tests.support.oracle import FLOAT32_BOUND, Oracle, assert_within_twice_its_own_error
from tests.support.served import PROMPTS, served

full = pytest.mark.full
RING, SEQUENCE = "backbone for prompts", {"enable_flashcomm1": True}
EPLB = {
    "enable_eplb": True,
    "eplb_config": {"num_redundant_experts": 4, "step_interval": 4, "window_size": 4},
}


@pytest.fixture(scope="module")
def model_of(tiny, tmp_path_factory):
    def llama(heads, kv_heads):
        sizes = {"num_attention_heads": heads, "num_key_value_heads": kv_heads, "head_dim": 12}
        config = transformers.LlamaConfig.from_dict(CONFIGS["llama"]().to_dict() | sizes)
        return write_checkpoint(config, tmp_path_factory.mktemp("llama"))

    others = {"smol": SMOL, "two KV heads": llama(8, 2), "one KV head": llama(8, 1)}
    return lambda name: others.get(name) or tiny(name)


def case(family, quick=False, **options):
    name = "-".join([family, *(f"{key}={value}" for key, value in options.items())])
    return pytest.param(family, options, id=name[:70], marks=() if quick else full)


@pytest.mark.parametrize(
    ("family", "options"),
    [
        case("smol", pcp=2, dcp=2),
        case("deepseek_v3", pcp=3, dcp=3, ep=True, cp_kv_cache_interleave_size=8, quick=True),
        case("smol", pcp=3, dcp=3, cp_kv_cache_interleave_size=32),
        case("smol", pcp=4, dcp=4),
        case("deepseek_v3", pcp=2, dcp=2),
        case("deepseek_v3", pcp=4, dcp=4, dcp_kv_cache_interleave_size=4),
        *(case("smol", pcp=ranks) for ranks in (2, 3, 4)),
        *(case("deepseek_v3", pcp=ranks, ep=True) for ranks in (2, 3, 4)),
        case("deepseek_v3", tp=2, dcp=2),
        case("deepseek_v3_wide", tp=2, pcp=2, dcp=4),
        case("two KV heads", tp=4, dcp=2),
        case("one KV head", tp=4, dcp=4),
    ],
)
def test_context_parallelism_matches_transformers_in_every_situation(model_of, family, options):
    model, shards = model_of(family), options.get("dcp", 1)
    boundaries = Boundaries(32 * shards, 50)
    with cluster(model, **options, **boundaries.options) as ranks:
        outputs = in_every_situation(ranks, boundaries, 32)
        facts = ranks.ask("facts")
    assert Oracle(model).worst_error(outputs) < FLOAT32_BOUND
    assert not any(rank.on_host for rank in facts)


def test_pcp_splits_prefills_and_uses_ring_attention(tiny):
    facts, steps = served(tiny("llama"), pcp=3)
    assert all(padded == -(-num_tokens // 3) for _, num_tokens, padded in steps[1])
    assert {name for name, num_tokens, _ in steps[1] if num_tokens > 8} == {RING}
    assert facts[1].collectives == {
        "backbone": {"all_gather context": 2 + 1},
        RING: {
            "start_ring_shift context": 2 * 2,
            "ring_shift context": 2 * 2,
            "all_gather context": 1,
        },
    }
    assert "lm_head" in facts[0].collectives and not facts[0].on_host


@full
@pytest.mark.parametrize("options", [{"pcp": 2, "dcp": 2}, {"pcp": 3}])
def test_a_step_full_of_short_requests(tiny, options):
    model, sizes = tiny("llama"), {"max_num_seqs": 64, "max_num_batched_tokens": 256}
    with cluster(model, **sizes, **options) as ranks:
        outputs = ranks.generate(random_prompts(*[4, 3, 5, 4] * 16), together=True, max_tokens=3)
    assert Oracle(model).worst_error(outputs) < FLOAT32_BOUND


def test_dcp_shards_the_mla_kv_cache_over_the_tp_ranks(tiny):
    (first, _), _ = served(tiny("deepseek_v3"), tp=2, dcp=2)
    calls = {"all_reduce tensor": 7, "all_gather cache": 3, "all_to_all cache": 2 * 3}
    assert first.collectives["backbone"] == first.collectives[RING] == calls


@pytest.mark.parametrize(
    ("family", "options"),
    [
        case("deepseek_v3", tp=2, pcp=2, dcp=4, ep=True, settings=SEQUENCE, quick=True),
        case("gpt_oss", pcp=2, ep=True),
        case("deepseek_v3", dp=2, pcp=2, dcp=2, ep=True, **EPLB),
        case("deepseek_v3", dp=2, tp=2, dcp=2, ep=True),
        case("deepseek_v3", pp=2, pcp=2, dcp=2),
        case("deepseek_v3", pcp=2, dcp=2, enforce_eager=True),
        case("deepseek_v3", pcp=2, settings={"layer_sharding": ["o_proj"]}),
        case(
            "deepseek_v3",
            dp=2,
            pcp=2,
            settings={
                "finegrained_tp_config": {
                    f"{kind}_tensor_parallel_size": 2 for kind in ("lmhead", "embedding", "oproj")
                }
            },
        ),
        case("llama", tp=2, pcp=2, dcp=2, settings=SEQUENCE),
        case("llama", tp=2, pcp=2, settings={"enable_flashcomm2_parallel_size": 1}),
        case("llama", dp=2, pcp=2, dcp=2),
        case("one KV head", tp=2, pcp=2, dcp=4),
        case("qwen2_moe", pcp=2, dcp=2),
        case("gemma2", pcp=3),
        case("bloom", pcp=2),
    ],
)
def test_context_parallelism_composes_with_other_features(model_of, family, options):
    facts, _ = served(model_of(family), **options)
    if "enforce_eager" not in options:
        assert (RING in facts[0].collectives) == (family not in ("gpt_oss", "gemma2", "bloom"))
    if options.get("settings") is SEQUENCE:
        assert set(facts[0].norm_shares[RING][1:]) == {0.5}


@pytest.mark.parametrize("ranks", [2, pytest.param(3, marks=full)])
def test_the_ring_runs_on_gloo_between_hosts(tiny, ranks):
    facts, _ = served(tiny("llama"), pcp=ranks, dcp=ranks, prepare=without_memfd)
    assert "piton::start_ring_shift: its ranks share no memory" in facts[0].on_host


@pytest.mark.parametrize(
    ("name", "options"),
    [
        case("modelslim-legacy-smooth-c8-qwen2", pcp=2, dcp=2),
        case("modelslim-published-deepseek", tp=2, pcp=2, dcp=4, ep=True),
        case("modelslim-w8a8-llama", pcp=3, dcp=3, kv_cache_dtype="int8_per_token_head"),
    ],
)
def test_quantized_weights_and_caches(name, options):
    with cluster(quantized_checkpoint(name), dtype="auto", **options) as ranks:
        outputs = ranks.generate(PROMPTS, prompt_logprobs=2)
    exact = Oracle(dequantized_model(name, round_activations=False))
    rounded = Oracle(dequantized_model(name, CASES[name].dtype))
    assert_within_twice_its_own_error(outputs, exact, rounded)


@full
@pytest.mark.parametrize("interleave", [1, 32])
def test_dcp_fits_a_prompt_that_is_too_long_for_one_ranks_kv_cache(tiny, capsys, interleave):
    # A token takes 1 KiB, so each rank's KV cache holds 256 tokens and the null block.
    model, (prompt,) = tiny("llama"), random_prompts(440)
    options = {"kv_cache_memory_bytes": 288 << 10, "max_model_len": 500, "pcp": 2}
    with cluster(model, dcp=2, cp_kv_cache_interleave_size=interleave, **options) as ranks:
        outputs = ranks.generate([prompt], max_tokens=1, prompt_logprobs=1)
        assert ranks.ask("cached_tokens") == {1: [220, 220], 32: [224, 216]}[interleave]
        outputs += ranks.generate([prompt])
    assert Oracle(model).worst_error(outputs) < FLOAT32_BOUND
    with pytest.raises(RuntimeError), cluster(model, **options):
        pass
    assert "max-model-len" in capsys.readouterr().out
