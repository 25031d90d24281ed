"""An invalid parallel layout is refused at start-up, with the sizes that would work."""

import re

import pytest
from vllm import EngineArgs

from tests.support.checkpoints import EXPERT_CONFIGS, write_checkpoint
from tests.support.cluster import cluster
from tests.support.engines import SMOL
from vllm_piton.errors import StartupError
from vllm_piton.parallel.layout import ModelSizes, ParallelLayout, require_valid_dcp


def configure(model, tp=1, pp=1, dp=1, ep=False, cp=(1, 1, 1), **settings):
    sizes = {"tensor_parallel_size": tp, "pipeline_parallel_size": pp, "data_parallel_size": dp}
    options = {"enable_expert_parallel": ep, "additional_config": settings}
    flags = "prefill_context_parallel", "decode_context_parallel", "cp_kv_cache_interleave"
    sizes |= {f"{flag}_size": size for flag, size in zip(flags, cp, strict=True)}
    EngineArgs(model=model, **sizes, **options).create_engine_config()


def finegrained_tp(**sizes):
    return {"finegrained_tp_config": {f"{k}_tensor_parallel_size": n for k, n in sizes.items()}}


@pytest.mark.parametrize(
    ("family", "options", "message"),
    [
        (
            SMOL,
            {"tp": 2},
            "9 attention heads do not divide by 2. It can with --tensor-parallel-size 1, 3.",
        ),
        ("llama", {"tp": 3}, "2 KV heads neither divide by 3 nor go into it. It can with"),
        ("llama", {"tp": 6}, "intermediate size of 160 does not divide by 6"),
        (
            "gemma3",
            {"pp": 5},
            "4 layers are fewer than 5 PP stages. It can with --pipeline-parallel-size 1 to 4.",
        ),
        (
            "mixtral",
            {"dp": 6, "ep": True},
            "fewer than the 6 ranks that would hold them. It can with --data-parallel-size 1 to 5.",
        ),
        (
            "deepseek_v3",
            {"dp": 3},
            "without --enable-expert-parallel. It can with --data-parallel-size 1, 2, 4, 5, 8, 10.",
        ),
        (
            "gpt_oss",
            {"tp": 2, "dp": 2, "ep": True},
            "It can with --tensor-parallel-size 1 or --data-parallel-size 1.",
        ),
        (
            "deepseek_v3",
            {"cp": (3, 3, 1)},
            "can with --prefill-context-parallel-size 1, 2, 4, 5, 8",
        ),
        ("llama", {"cp": (1, 2, 1)}, "it can be 1. To shard the KV cache N ways, set both"),
        ("llama", {"tp": 2, "cp": (1, 2, 1)}, "with 2 KV heads, --tensor-parallel-size 2 and"),
        ("llama", {"tp": 2, "cp": (2, 4, 1)}, "it can be 1, 2."),
        ("deepseek_v3", {"tp": 2, "cp": (2, 3, 1)}, "it can be 1, 2, 4."),
        ("llama", {"cp": (2, 2, 24)}, "interleave-size is 24, but must divide the block size"),
        ("mistral", {"cp": (2, 2, 1)}, "`--decode-context-parallel-size` with a sliding window"),
        ("gemma3", {"cp": (2, 2, 1)}, "`--decode-context-parallel-size` with a sliding window"),
        ("deepseek_v3", {"dp": 4, **finegrained_tp(mlp=3)}, "Set it to 1, 2, 4, or leave it out"),
        (
            "deepseek_v3",
            {"dp": 2, **finegrained_tp(olora=2)},
            "with a model other than DeepSeek V4",
        ),
        ("llama", {"tp": 2, "enable_flashcomm2_parallel_size": 2}, "and be below it. Set it to 1,"),
        (
            "deepseek_v3",
            {"tp": 2, "dp": 2, "enable_flashcomm2_parallel_size": 1, **finegrained_tp(oproj=2)},
            "Each gives the output projection a group",
        ),
    ],
)
def test_an_invalid_layout_is_refused(tiny, family, options, message):
    with pytest.raises(StartupError, match=re.escape(message)):
        configure(family if family == SMOL else tiny(family), **options)


@pytest.mark.full
@pytest.mark.parametrize(
    ("family", "settings", "message"),
    [
        (
            "llama",
            {"layer_sharding": ["o_prj"]},
            "projections are: down_proj, gate_up_proj, o_proj, qkv_proj",
        ),
        ("llama", {"layer_sharding": ["o_proj"]}, "no two ranks hold the same part of it"),
    ],
)
def test_a_setting_that_does_not_apply_to_the_model_is_refused(
    tiny, capsys, family, settings, message
):
    with pytest.raises(RuntimeError), cluster(tiny(family), tp=2, settings=settings):
        pass
    assert message in capsys.readouterr().out


@pytest.mark.full
def test_dcp_refuses_alibi(tiny, capsys):
    with pytest.raises(RuntimeError), cluster(tiny("bloom"), pcp=2, dcp=2):
        pass
    assert "cannot run `--decode-context-parallel-size` with ALiBi" in capsys.readouterr().out


def test_dcp_does_not_span_ranks_with_different_kv_heads():
    """vLLM accepts this layout, although the second of its three DCP pairs spans both KV heads."""
    sizes = ModelSizes(
        num_layers=2, num_heads=12, num_kv_heads=2, vocab_size=384, o_proj_input_size=96
    )
    with pytest.raises(StartupError, match=r"it can be 1, 3\."):
        require_valid_dcp(sizes, ParallelLayout(tp_size=6, dcp_size=2))


def test_a_tied_lm_head_must_be_sharded_like_its_embedding(tmp_path):
    config = EXPERT_CONFIGS["mixtral"]()
    config.tie_word_embeddings = True
    model = write_checkpoint(config, tmp_path)
    configure(model, dp=2, **finegrained_tp(lmhead=2, embedding=2))
    with pytest.raises(StartupError, match="lm_head is tied to its embedding"):
        configure(model, dp=2, **finegrained_tp(lmhead=2))
