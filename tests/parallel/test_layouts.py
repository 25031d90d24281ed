"""TP, PP, DP, EP and SP match transformers, with the expected weight shards and collectives."""

import os
import re

import pytest
import transformers
from vllm import SamplingParams
from vllm.sampling_params import StructuredOutputsParams

from tests.support.checkpoints import CONFIGS, EXPERT_CONFIGS, random_prompts, write_checkpoint
from tests.support.cluster import cluster, without_memfd
from tests.support.engines import SMOL, engine, generate, preemptions, tokens_of
from tests.support.oracle import FLOAT32_BOUND, Oracle
from tests.support.served import PROMPTS, served
from vllm_piton import ops

full = pytest.mark.full
ATTENTION, ALL_TO_ALL = "model.layers.1.self_attn", "backbone by all-to-all"


def on_every_rank(model, **options):
    """Serve a model, check that all ranks are alike and replay natively, and return their facts."""
    (first, *others), _ = served(model, **options)
    for other in others:
        assert (other.shapes, other.collectives) == (first.shapes, first.collectives)
    assert not first.on_host
    return first


@pytest.fixture(scope="module")
def eight_heads(tmp_path_factory):
    """Write a Llama with 8 query heads, 2 KV heads, a tied lm_head and MLP biases."""
    sizes = {"num_attention_heads": 8, "head_dim": 12}
    config = transformers.LlamaConfig.from_dict(CONFIGS["llama"]().to_dict() | sizes)
    return write_checkpoint(config, tmp_path_factory.mktemp("eight_heads"))


def test_tp_with_more_ranks_than_kv_heads(eight_heads):
    rank_facts = on_every_rank(eight_heads, tp=4)
    assert rank_facts.shapes[f"{ATTENTION}.qkv_proj"] == ((2 + 1 + 1) * 12, 96)
    assert rank_facts.shapes["model.layers.1.mlp.down_proj"] == (96, 40)
    assert rank_facts.shapes["lm_head"] == (384 // 4, 96)
    assert rank_facts.collectives == {
        "backbone": {"all_reduce tensor": 5},
        "lm_head": {"all_gather tensor": 1},
    }


def test_pp_with_uneven_stages(tiny):
    facts, _ = served(tiny("deepseek_v3"), pp=2)
    layers = [{name.split(".")[2] for name in rank.shapes if "layers" in name} for rank in facts]
    assert layers == [{"0", "1"}, {"2"}]
    assert ["lm_head" in rank.shapes for rank in facts] == [False, True]
    assert not any(rank.on_host for rank in facts)


@full
def test_dense_dp_replicas_split_the_cores_and_do_not_communicate(tiny):
    (first, second), steps = served(tiny("qwen3"), dp=2)
    cores = os.sched_getaffinity(0)
    assert first.cpus | second.cpus == cores and (
        first.cpus.isdisjoint(second.cpus) or len(cores) < 2
    )
    assert not first.syncs_num_tokens and not first.collectives["backbone"]
    assert all(num_tokens == padded for _, num_tokens, padded in (*steps[0], *steps[1]))


def test_dp_without_ep_slices_every_expert(tiny):
    rank_facts = on_every_rank(tiny("deepseek_v3"), dp=2)
    assert set(rank_facts.experts.values()) == {(12, 20)}
    assert rank_facts.collectives["backbone"] == {"all_gather data": 6, "reduce_scatter data": 2}


def test_ep_with_uneven_expert_counts(tiny):
    facts, _ = served(tiny("mixtral"), tp=2, ep=True)
    assert [set(rank.experts.values()) for rank in facts] == [{(3, 160)}, {(2, 160)}]
    assert facts[0].collectives["backbone"] == {"all_reduce tensor": 5}


@pytest.mark.parametrize("eager", [False, pytest.param(True, marks=full)])
def test_all_ranks_choose_the_same_moe_exchange_by_token_count(tiny, eager):
    facts, steps = served(tiny("deepseek_v3"), tp=2, dp=2, ep=True, enforce_eager=eager)
    assert all(set(rank.experts.values()) == {(3, 40)} for rank in facts)
    assert (
        len({tuple((name, padded) for name, _, padded in rank_steps) for rank_steps in steps}) == 1
    )
    assert {(name, padded > 30) for name, _, padded in steps[0]} == {
        ("backbone", False),
        (ALL_TO_ALL, True),
    }
    # While one DP rank decodes, the other runs a dummy step.
    assert [rank_steps[0] for rank_steps in steps] == [("backbone", 0, 1)] * 2 + [
        ("backbone", 1, 1)
    ] * 2
    assert eager or facts[0].collectives[ALL_TO_ALL] == {
        "all_reduce tensor": 7,
        "all_gather experts": 4,
        "dispatch experts": 2,
        "combine experts": 2,
    }


@full
def test_a_pp_stage_without_moe_does_not_sync_token_counts(tiny):
    stages = {"VLLM_PP_LAYER_PARTITION": "1,2"}
    facts, steps = served(tiny("deepseek_v3"), pp=2, dp=2, ep=True, environment=stages)
    assert [rank.syncs_num_tokens for rank in facts] == [False, True] * 2
    assert all(max(num_tokens, 1) == padded for _, num_tokens, padded in steps[0])
    assert any(0 < num_tokens < padded for _, num_tokens, padded in (*steps[1], *steps[3]))


@full
def test_dp_ranks_do_not_sync_token_counts_when_only_one_is_possible(tiny):
    sizes = {"max_num_batched_tokens": 2, "max_num_seqs": 2}
    facts, _ = served(
        tiny("deepseek_v3"), tp=2, dp=2, settings={"enable_flashcomm1": True}, **sizes
    )
    assert not any(rank.syncs_num_tokens for rank in facts)


@pytest.mark.parametrize(
    ("family", "options", "reductions"),
    [
        pytest.param("llama", {"settings": {"enable_sp_by_pass": True}}, 5, marks=full),
        ("deepseek_v3", {"ep": True, "environment": {"VLLM_ASCEND_ENABLE_FLASHCOMM1": "1"}}, 7),
        pytest.param(
            "qwen3_moe", {"dp": 2, "settings": {"enable_flashcomm1": True}}, 5, marks=full
        ),
    ],
)
def test_sequence_parallelism(tiny, family, options, reductions):
    facts, steps = served(tiny(family), tp=2, **options)
    for rank_facts in facts:
        calls = rank_facts.collectives["backbone"]
        assert calls["reduce_scatter tensor"] == calls["all_gather tensor"] == reductions
        assert "all_reduce tensor" not in calls and not rank_facts.on_host
        assert rank_facts.norm_shares["backbone"] == [0.5] * (reductions - 1)
    assert ("backbone", 1, 2) in steps[-1]


def test_shared_expert_dp_replicates_shared_experts_and_splits_tokens(tiny):
    rank_facts = on_every_rank(
        tiny("deepseek_v3"), tp=2, ep=True, settings={"enable_shared_expert_dp": True}
    )
    assert rank_facts.shapes["model.layers.1.mlp.shared_experts.down_proj"] == (96, 80)
    # The two MoE layers need no TP collective.
    calls = rank_facts.collectives[ALL_TO_ALL]
    assert calls["reduce_scatter tensor"] == calls["all_gather tensor"] == 7 - 2


FINEGRAINED_TP = {
    "lmhead": ("lm_head", (192, 96), "lm_head", {"all_gather head": 1, "all_to_all head": 1}),
    "embedding": (
        "model.embed_tokens",
        (192, 96),
        "backbone",
        {"all_gather embedding": 1, "reduce_scatter embedding": 1},
    ),
    "oproj": (
        f"{ATTENTION}.o_proj",
        (96, 72),
        "backbone",
        {"all_to_all o_proj": 3, "reduce_scatter o_proj": 3},
    ),
    "mlp": (
        "model.layers.0.mlp.down_proj",
        (96, 80),
        "backbone",
        {"all_gather mlp": 1, "reduce_scatter mlp": 1},
    ),
}


@pytest.mark.parametrize(
    ("kinds", "options"),
    [
        (list(FINEGRAINED_TP), {"dp": 2}),
        *(pytest.param([kind], {"dp": 2}, marks=full) for kind in FINEGRAINED_TP),
        pytest.param(list(FINEGRAINED_TP), {"dp": 4, "ep": True}, marks=full),
    ],
)
def test_finegrained_tp_shards_layers_over_dp_ranks(tiny, kinds, options):
    sizes = {f"{kind}_tensor_parallel_size": 2 for kind in kinds}
    rank_facts = on_every_rank(
        tiny("deepseek_v3"), settings={"finegrained_tp_config": sizes}, **options
    )
    for kind, (layer, shape, graph, calls) in FINEGRAINED_TP.items():
        assert (rank_facts.shapes.get(layer) == shape) == (kind in kinds)
        assert (calls.items() <= rank_facts.collectives[graph].items()) == (kind in kinds)


@full
def test_finegrained_tp_splits_a_tp_shard_further(tiny):
    settings = {
        "finegrained_tp_config": {f"{kind}_tensor_parallel_size": 2 for kind in FINEGRAINED_TP}
    }
    rank_facts = on_every_rank(tiny("deepseek_v3"), tp=2, dp=2, ep=True, settings=settings)
    shapes = [rank_facts.shapes[layer] for layer, *_ in FINEGRAINED_TP.values()]
    assert shapes == [(96, 96), (96, 96), (96, 36), (96, 40)]


def test_flashcomm2_with_layer_sharding_of_o_proj(eight_heads):
    settings = {"enable_flashcomm2_parallel_size": 2, "layer_sharding": ["o_proj"]}
    rank_facts = on_every_rank(eight_heads, tp=4, settings=settings)
    assert rank_facts.shapes[f"{ATTENTION}.o_proj"] == (96, 48)
    assert rank_facts.collectives["backbone"] == {
        "all_reduce tensor": 3,
        "broadcast layer_sharding": 2,
        "all_to_all o_proj_rows": 2,
        "reduce_scatter o_proj": 2,
        "all_gather tensor": 2,
    }


@full
def test_a_sharded_layer_lives_on_one_rank_and_is_sent_a_layer_ahead(tiny):
    facts, _ = served(
        tiny("deepseek_v3"), dp=2, settings={"layer_sharding": ["q_b_proj", "o_proj"]}
    )
    for rank, rank_facts in enumerate(facts):
        for name in ("q_b_proj", "o_proj"):
            kept = [
                f"model.layers.{layer}.self_attn.{name}" not in rank_facts.in_slots
                for layer in range(3)
            ]
            assert kept == [layer % 2 == rank for layer in range(3)]
        assert rank_facts.collectives["backbone"]["broadcast layer_sharding"] == 6
        # Per broadcast: how many GEMMs of that projection run before the broadcast weight's own.
        assert sorted(rank_facts.broadcast_leads) == [0, 0, 1, 1, 1, 1]


def test_matmul_allreduce_fuses_the_gemm_with_its_all_reduce(tiny):
    rank_facts = on_every_rank(tiny("llama"), tp=2, settings={"enable_matmul_allreduce": True})
    assert rank_facts.shapes[f"{ATTENTION}.o_proj"] == (96, 48)
    assert rank_facts.collectives["backbone"] == {
        "all_reduce tensor": 1,
        "linear_all_reduce tensor": 4,
    }


SEQUENCE, SHARED = {"enable_flashcomm1": True}, {"enable_shared_expert_dp": True}
MIXES = [
    ("deepseek_v2", {"tp": 2, "pp": 2, "dp": 2, "ep": True, "settings": SHARED}),
    # A TP-sharded weight and a replicated one alternate in one layer-sharding buffer.
    (
        "deepseek_v3",
        {"tp": 2, "dp": 2, "ep": True, "settings": SHARED | {"layer_sharding": ["gate_up_proj"]}},
    ),
    ("gemma3", {"pp": 3, "async_scheduling": False}),
    ("gemma2", {"tp": 2, "pp": 2, "settings": SEQUENCE}),
    ("bloom", {"tp": 2, "settings": SEQUENCE}),
    ("cohere", {"tp": 2, "settings": SEQUENCE}),
    ("llama", {"pp": 2, "dp": 2, "enforce_eager": True}),
    ("llama", {"tp": 2, "settings": SEQUENCE | {"enable_flashcomm2_parallel_size": 1}}),
    ("gpt_oss", {"dp": 2, "ep": True}),
    ("gpt_oss", {"tp": 2, "dp": 2}),
    ("glm4_moe", {"tp": 2, "ep": True, "settings": SHARED}),
    ("qwen2_moe", {"tp": 2, "dp": 2, "ep": True, "settings": SHARED}),
    ("deepseek_v3", {"tp": 2, "ep": True, "expert_placement_strategy": "round_robin"}),
    ("mixtral", {"dp": 2, "ep": True, "model_impl": "transformers"}),
]


@full
@pytest.mark.parametrize(("family", "options"), MIXES)
def test_other_layouts_and_families_match_transformers(tiny, family, options):
    served(tiny(family), **options)


@pytest.mark.parametrize("async_scheduling", [True, pytest.param(False, marks=full)])
def test_ranks_stay_in_sync_through_sampling_failures_prefix_hits_and_preemption(
    tiny, async_scheduling
):
    model, sampling = tiny("qwen2"), {"max_tokens": 20, "ignore_eos": True}
    params = [
        SamplingParams(**sampling, seed=3, top_k=40, repetition_penalty=1.3),
        SamplingParams(**sampling, extra_args={"raise_in": "apply"}),
        SamplingParams(**sampling, extra_args={"raise_in": "add_request"}),
        SamplingParams(**sampling, extra_args={"echo": 2}),
        SamplingParams(**sampling, seed=4, n=1),
    ]
    options = {
        "logits_processors": ["tests.support.processors:Echo"],
        "num_gpu_blocks_override": 9,
        "async_scheduling": async_scheduling,
    }
    with engine(model, **options) as llm:
        expected = tokens_of(generate(llm, PROMPTS, params))
    with cluster(model, tp=2, pp=2, **options) as ranks:
        first, broken, refused, *others = ranks.generate(PROMPTS, params)
        (repeated,) = ranks.generate(PROMPTS[-1:])
        crowded = ranks.generate(
            random_prompts(60, 61, 62, seed=1), max_tokens=70, prompt_logprobs=2
        )
    assert "raised KeyError" in broken and "raised KeyError" in refused
    assert tokens_of([first, *others]) == [expected[0], *expected[3:]]
    assert repeated.num_cached_tokens >= 64 and preemptions(crowded) > 0
    assert Oracle(model).worst_error([repeated, *crowded]) < FLOAT32_BOUND


@full
def test_ranks_that_cannot_share_memory_say_so_and_use_gloo(tiny, capsys):
    finegrained_tp = {"oproj_tensor_parallel_size": 2, "lmhead_tensor_parallel_size": 2}
    settings = {"finegrained_tp_config": finegrained_tp, "layer_sharding": ["q_b_proj"]}
    options = {"settings": settings | {"enable_matmul_allreduce": True}, "prepare": without_memfd}
    facts, _ = served(tiny("deepseek_v3"), tp=2, dp=2, ep=True, **options)
    assert "cannot share memory (no memfd here), so they use gloo" in capsys.readouterr().out
    on_gloo = {reason.removesuffix(": its ranks share no memory") for reason in facts[0].on_host}
    assert on_gloo == {f"piton::{op.name}" for op in ops.COLLECTIVES} - {
        "piton::moe_all_to_all",
        "piton::ring_shift",
        "piton::start_ring_shift",
    }


@full
@pytest.mark.parametrize("stages", [1, 2])
def test_structured_output_survives_a_dummy_step_between_forward_and_sampling(tmp_path, stages):
    config = EXPERT_CONFIGS["deepseek_v3"]()
    config.vocab_size = transformers.AutoConfig.from_pretrained(SMOL).vocab_size
    model = write_checkpoint(config, tmp_path)
    digits = StructuredOutputsParams(regex="[0-9]{12}")
    params = [
        SamplingParams(temperature=0, structured_outputs=digits, logprobs=0),
        SamplingParams(logprobs=0),
    ]
    settings = {"finegrained_tp_config": {"lmhead_tensor_parallel_size": 2}}
    options = {"tokenizer": SMOL, "skip_tokenizer_init": False, "settings": settings}
    with cluster(model, dp=2, pp=stages, ep=True, **options) as ranks:
        constrained, free = ranks.generate(PROMPTS[2:4], params)
    assert re.fullmatch("[0-9]{12}", constrained.outputs[0].text)
    assert Oracle(model).worst_error([free]) < FLOAT32_BOUND


def test_a_step_that_fails_on_any_rank_ends_in_an_error(tiny, capsys):
    with cluster(tiny("deepseek_v3"), tp=2, dp=2, ep=True) as ranks:
        ranks.ask("break_the_last_rank")
        assert all("EngineDeadError" in error for error in ranks.generate(PROMPTS[:2], engines=[0]))
    assert "ZeroDivisionError" in capsys.readouterr().out
