"""A request's output does not depend on its batch, even with dynamic NTK RoPE or LongRoPE."""

from functools import cache

import pytest
import transformers
from vllm import ModelRegistry, SamplingParams
from vllm.model_executor.models.qwen3 import Qwen3ForCausalLM

from tests.conformance.configs import dynamic_rope_config
from tests.support.checkpoints import CONFIGS, VOCAB_SIZE, random_prompts, write_checkpoint
from tests.support.cluster import cluster
from tests.support.disaggregation import pd_pair, transport_setup
from tests.support.engines import core_of, engine, generate, preemptions, worker_of
from tests.support.families import new_folder
from tests.support.oracle import FLOAT32_BOUND, Oracle
from tests.support.rope import DynamicOracle, LongRopeOracle, max_logprob_diff
from vllm_piton.errors import StartupError

full = pytest.mark.full
TRAINED_LEN = 128
LONG = {"max_model_len": 512}
NGRAM = {"method": "ngram", "num_speculative_tokens": 4, "prompt_lookup_min": 1}
FIXED = {"fixed_draft_length": True}


@cache
def scaled_rope_model(family, kind):
    """Return a checkpoint with RoPE scaling of type `kind`, and its oracle.

    Llama runs on transformers' RoPE layers, and Qwen3 on vLLM's.
    """
    config = CONFIGS[family]()
    rope = config.rope_parameters.get("full_attention", config.rope_parameters)
    rope.update(rope_type=kind, factor=4.0)
    if kind == "dynamic":
        config.max_position_embeddings = TRAINED_LEN
    else:
        pairs = range(config.head_dim // 2)
        rope["short_factor"] = [1 + pair / 20 for pair in pairs]
        rope["long_factor"] = [1.0 + pair for pair in pairs]
        rope |= {"original_max_position_embeddings": TRAINED_LEN, "factor": 3.0}
    model = write_checkpoint(config, new_folder(f"{family}-{kind}"))
    return model, (DynamicOracle if kind == "dynamic" else LongRopeOracle)(model)


@pytest.mark.parametrize(
    ("family", "kind", "options"),
    [
        ("llama", "dynamic", {}),
        ("qwen3", "longrope", {}),
        *(
            pytest.param(*case, marks=full)
            for case in [
                ("qwen3", "dynamic", {}),
                ("llama", "longrope", {}),
                ("llama", "dynamic", {"enforce_eager": True}),
                ("llama", "longrope", {"async_scheduling": False}),
                ("gemma3", "dynamic", {"model_impl": "transformers"}),
            ]
        ),
    ],
    ids=str,
)
def test_scaled_rope_matches_transformers_generate_for_each_request(
    monkeypatch, family, kind, options
):
    monkeypatch.setenv("VLLM_ALLOW_LONG_MAX_MODEL_LEN", "1")
    (model, oracle), (short, long, crossing) = (
        scaled_rope_model(family, kind),
        random_prompts(60, 300, 120),
    )
    blocks = 30 if family == "gemma3" else 18
    with engine(model, num_gpu_blocks_override=blocks, **LONG | options) as llm:
        (alone,) = generate(llm, [short], prompt_logprobs=1)
        beside = generate(llm, [long, short, crossing], prompt_logprobs=1, max_tokens=12)
        assert max_logprob_diff(alone, beside[1]) < FLOAT32_BOUND
        assert oracle.worst_error([alone, *beside]) < FLOAT32_BOUND

        # The same first blocks, with the RoPE of three sequence lengths.
        prefixes = [generate(llm, [long[:n]])[0] for n in (300, 300, 200, 100, 100)]
        assert oracle.worst_error(prefixes) < FLOAT32_BOUND
        shared = 192 if kind == "longrope" else 0
        assert [x.num_cached_tokens for x in prefixes[1:]] == [288, shared, 0, 96]

        crowd = generate(llm, random_prompts(150, 120, 120, 120, seed=1), max_tokens=45)
        assert preemptions(crowd) > (3 if kind == "longrope" else 0)
        assert oracle.worst_error(crowd) < FLOAT32_BOUND

        if not options.get("enforce_eager"):
            backbone = worker_of(llm).runner.forward.graphs["backbone"]
            assert backbone.replayable.all()
            assert not backbone.host_nodes or family == "gemma3"


@full
def test_minimax_scales_from_the_length_in_its_config(tmp_path):
    model = write_checkpoint(dynamic_rope_config("MiniMaxM2ForCausalLM"), tmp_path)
    with engine(model) as llm:
        outputs = generate(llm, random_prompts(101, 31), prompt_logprobs=1)
    assert DynamicOracle(model).worst_error(outputs) < FLOAT32_BOUND


@full
def test_phimoe_has_its_short_scale_beside_a_long_request(tmp_path):
    rope = {"short_factor": [1.5] * 8, "long_factor": [4.0] * 8, "rope_type": "longrope"}
    rope |= {
        "short_mscale": 1.1,
        "long_mscale": 1.4,
        "original_max_position_embeddings": TRAINED_LEN,
    }
    config = transformers.PhimoeConfig(
        vocab_size=VOCAB_SIZE,
        hidden_size=64,
        intermediate_size=64,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        num_local_experts=4,
        max_position_embeddings=512,
        attention_bias=True,
        lm_head_bias=True,
        rope_parameters=rope | {"rope_theta": 1e4},
    )
    model = write_checkpoint(config, tmp_path)
    with engine(model, hf_overrides={"architectures": ["PhiMoEForCausalLM"]}, **LONG) as llm:
        _, short = generate(llm, random_prompts(300, 60), prompt_logprobs=1)
    assert Oracle(model).worst_error([short]) < FLOAT32_BOUND


@full
def test_a_clients_salt_cannot_reach_blocks_of_another_length():
    (model, oracle), (long,) = scaled_rope_model("llama", "dynamic"), random_prompts(300)
    with engine(model, **LONG) as llm:
        scheduler, salts = core_of(llm).scheduler, []
        add_request = scheduler.add_request
        scheduler.add_request = lambda x: (add_request(x), salts.append(x.cache_salt))
        generate(llm, [long])
        outputs = generate(llm, [{"prompt_token_ids": long[:100], "cache_salt": salts[0]}])
    assert oracle.worst_error(outputs) < FLOAT32_BOUND


@full
@pytest.mark.parametrize("kind", ["dynamic", "longrope"])
def test_a_streaming_sessions_next_turn_uses_the_rope_of_its_new_length(kind):
    (model, oracle), text = scaled_rope_model("qwen3", kind), []
    params = SamplingParams(temperature=0, max_tokens=1, logprobs=0)
    with engine(model, **LONG) as llm:
        inputs, core = llm.llm_engine.input_processor, llm.llm_engine.engine_core
        for turn in random_prompts(100, 60, 70):
            prompt = {"type": "token", "prompt_token_ids": turn}
            request = inputs.process_inputs("0", prompt, params, ("generate",), resumable=True)
            core.add_request(request)
            while not (step := core.get_output()).outputs:
                pass
            # vLLM 0.36 packs a step's logprobs, and 0.35 gives each output its own.
            sampled = getattr(step, "packed_logprobs", None) or step.outputs[0].new_logprobs
            text += turn
            expected = oracle.logits(text, text)[-1].log_softmax(0).max()
            assert abs(sampled.logprobs[0, 0] - expected) < FLOAT32_BOUND


@pytest.mark.parametrize(
    ("kind", "drafter", "asynchronous"),
    [
        ("longrope", "itself", True),
        pytest.param("longrope", "ngram", False, marks=full),
        pytest.param("dynamic", "itself", True, marks=full),
    ],
)
def test_drafts_cross_the_trained_length(kind, drafter, asynchronous):
    model, oracle = scaled_rope_model("qwen3", kind)
    itself = {"method": "draft_model", "model": model, "num_speculative_tokens": 4}
    options = {
        "speculative_config": itself if drafter == "itself" else NGRAM,
        "async_scheduling": asynchronous,
        "additional_config": FIXED,
    }
    with engine(model, **LONG | options) as llm:
        outputs = generate(llm, random_prompts(110, 116, 122, 128, 200), max_tokens=30)
        counts = {metric.name: getattr(metric, "value", 0) for metric in llm.get_metrics()}
    assert oracle.worst_error(outputs) < FLOAT32_BOUND
    drafted, accepted = (counts[f"vllm:spec_decode_num_{x}_tokens"] for x in ("draft", "accepted"))
    assert accepted > 0.9 * drafted if drafter == "itself" else drafted


@full
@pytest.mark.parametrize(
    ("kind", "layout"),
    [("dynamic", {"pcp": 2}), ("longrope", {"pp": 2}), ("dynamic", {"tp": 2})],
    ids=str,
)
def test_scaled_rope_on_several_ranks(kind, layout):
    model, oracle = scaled_rope_model("qwen3", kind)
    with cluster(model, **LONG | layout) as ranks:
        outputs = ranks.generate(random_prompts(300, 60, 122))
    assert oracle.worst_error(outputs) < FLOAT32_BOUND


@full
@pytest.mark.parametrize("kind", ["dynamic", "longrope"])
def test_scaled_rope_in_pd_disaggregation(kind):
    model, oracle = scaled_rope_model("qwen3", kind)
    with transport_setup("tcp") as setup, pd_pair(model, setup, policy="fail", **LONG) as servers:
        outputs = servers.generate_concurrently(random_prompts(300, 60, 122, 128, 129))
    assert oracle.worst_error(outputs) < FLOAT32_BOUND


class ScalesByLongest(Qwen3ForCausalLM):
    """Scales RoPE by the batch's last position, as older remote code does.

    That shows only in the attention scores.
    """

    def forward(self, input_ids, positions, **kwargs):
        return super().forward(input_ids, positions // (1 + positions.max() // 128), **kwargs)


class ScalesByBatch(Qwen3ForCausalLM):
    def forward(self, input_ids, positions, **kwargs):
        hidden_states = super().forward(input_ids, positions, **kwargs)
        return hidden_states - hidden_states.mean(0)


@pytest.mark.parametrize(
    ("model", "options"),
    [
        (ScalesByLongest, {}),
        pytest.param(ScalesByLongest, {"dtype": "bfloat16"}, marks=full),
        pytest.param(ScalesByBatch, {"enforce_eager": True}, marks=full),
    ],
)
def test_a_model_that_mixes_requests_is_refused(tiny, model, options):
    ModelRegistry.register_model(model.__name__, model)
    overrides = {"architectures": [model.__name__]}
    with (
        pytest.raises(StartupError, match="mixes the tokens of a batch"),
        engine(tiny("qwen3"), hf_overrides=overrides, **options),
    ):
        pass
