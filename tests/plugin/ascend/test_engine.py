"""The real engine on the emulated NPU matches transformers, through the vendor's operators."""

from collections import Counter
from contextlib import contextmanager
from functools import cache

import pytest
import torch
import transformers
from vllm import SamplingParams

from tests.support.ascend.state import RefusedError, npu_state
from tests.support.checkpoints import CONFIGS, random_prompts, write_checkpoint
from tests.support.engines import engine, generate, preemptions, tokens_of, worker_of
from tests.support.formats import dequantized_model, quantized_checkpoint
from tests.support.npu import DTYPES, fresh_npu, no_references, use_chip, vendor_calls  # noqa: F401
from tests.support.oracle import Oracle, assert_within_twice_its_own_error
from tests.support.processors import Echo
from vllm_piton.devices.ascend import attention_tasks, copies, moe
from vllm_piton.devices.ascend.timeline import Timeline
from vllm_piton.errors import StartupError
from vllm_piton.quant import online
from vllm_piton.selftest import checkpoints

pytestmark = pytest.mark.ascend
full = pytest.mark.full

# Five requests, so that every decode step is padded. One grows into its second block.
LENGTHS = 1, 2, 31, 123, 150
DENSE, MOE, DEEPSEEK = (
    f"modelslim-{case}-wide"
    for case in ("w8a8-qwen2", "w8a8-dynamic-qwen3moe", "published-deepseek")
)
BODY = "rms_norm add_rms_norm mrope swiglu scatter_pa_kv_cache fused_infer_attention_score_v2"
BODY_310P = (
    "rms_norm add_rms_norm reshape_and_cache paged_attention paged_attention_splitfuse format_cast"
)
EXPERTS = (
    "moe_gating_top_k moe_init_routing_v2 grouped_matmul_swiglu_quant_v2 grouped_matmul "
    "moe_token_unpermute dynamic_quant"
)
NORMS, FIA = "rms_norm add_rms_norm", "fused_infer_attention_score_v2"
CALLS = {
    (DENSE, "A2"): f"{BODY} quantize quant_matmul add_rms_norm_quant",
    (MOE, "A2"): f"{NORMS} {FIA} {EXPERTS} quant_matmul add_rms_norm_dynamic_quant "
    "qkv_rms_norm_rope_cache scatter_pa_kv_cache",
    (DEEPSEEK, "A2"): f"{NORMS} {FIA} {EXPERTS} quantize quant_matmul transpose_batchmatmul "
    "add_rms_norm_quant add_rms_norm_dynamic_quant dequant_swiglu_quant kv_rmsnorm_rope_cache "
    "interleave_rope",
    (DENSE, "310P"): f"{BODY_310P} quantize quant_matmul",
    (MOE, "310P"): f"{BODY_310P} weight_quant_batchmatmul moe_init_routing_v2 grouped_matmul",
}


# For each fused operator, what runs in its place: without a graph, and then on an A5.
UNFUSED = {
    "add_rms_norm_quant": "",
    "add_rms_norm_dynamic_quant": "",
    "dequant_swiglu_quant": "swiglu",
    "qkv_rms_norm_rope_cache": "mrope",
    "kv_rmsnorm_rope_cache": "scatter_pa_kv_cache",
    "interleave_rope": "mrope",
}
UNFUSED_ON_A5 = dict.fromkeys(("dequant_swiglu_quant", "grouped_matmul_swiglu_quant_v2"), "swiglu")


@contextmanager
def on_npu(model, chip="A2", settings=(), **options):
    """Yield an in-process engine on the emulated `chip`, with the NPU's counters reset."""
    use_chip(chip)
    defaults = {
        "dtype": DTYPES[chip],
        "block_size": None,
        "max_num_batched_tokens": 100,
        "kv_cache_memory_bytes": 8 << 20,
        "additional_config": {"enable_cpu_binding": False, **dict(settings)},
    }
    with engine(str(model), **defaults | options) as llm:
        npu_state.reset_counters()
        yield llm


def served(llm):
    return generate(llm, random_prompts(*LENGTHS), prompt_logprobs=2)


def assert_agrees(outputs, case, dtype):
    exact = Oracle(dequantized_model(case, round_activations=False))
    assert_within_twice_its_own_error(outputs, exact, Oracle(dequantized_model(case, dtype)))


def assert_floats_agree(outputs, folder, dtype=torch.bfloat16):
    assert_within_twice_its_own_error(outputs, Oracle(folder), Oracle(folder, dtype))


def body_of(llm):
    return worker_of(llm).runner.forward.graphs["backbone"]


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    """Return a function that writes, once, a checkpoint in sizes that the fused operators take."""
    configs = {
        "dense": checkpoints.dense,
        "deepseek": checkpoints.deepseek,
        "windows": lambda: transformers.Gemma3TextConfig.from_dict(
            CONFIGS["gemma3"]().to_dict() | {"head_dim": 64}
        ),
    }
    return cache(lambda name: write_checkpoint(configs[name](), tmp_path_factory.mktemp(name)))


def _cases():
    for case, base_chip in CALLS:
        for chip in ("A2", "A3", "A5") if base_chip == "A2" else [base_chip]:
            for eager in (False, True):
                quick = chip == base_chip and (not eager or case == DEEPSEEK)
                yield pytest.param(
                    case,
                    chip,
                    eager,
                    CALLS[case, base_chip],
                    marks=() if quick else full,
                    id=f"{case}-{chip}-{'eager' if eager else 'replayed'}",
                )


@pytest.mark.parametrize(("case", "chip", "eager", "calls"), list(_cases()))
def test_a_w8a8_model_agrees(case, chip, eager, calls):
    with no_references(), on_npu(quantized_checkpoint(case), chip, enforce_eager=eager) as llm:
        outputs = served(llm)
        assert eager or (body_of(llm).why_eager, body_of(llm).host_nodes) == (None, [])
    # transformers' model code spells these two as plain torch operators, which only a graph fuses.
    unfused = {"add_rms_norm", "mrope"} if eager and case == DENSE else set()
    instead = (UNFUSED if eager else {}) | (UNFUSED_ON_A5 if chip == "A5" else {})
    assert vendor_calls() == {instead.get(name, name) for name in calls.split()} - {"", *unfused}
    assert npu_state.replays == 0 if eager else npu_state.replays >= 10
    assert (
        "quant_matmul" not in calls
        or npu_state.tiled["npu_quant_matmul"] == npu_state.calls["npu_quant_matmul"]
    )
    assert_agrees(outputs, case, DTYPES[chip])


@pytest.mark.parametrize("cache", ["int8_per_token_head", pytest.param("auto", marks=full)])
def test_sliding_windows_and_an_int8_kv_cache_replay_from_acl_graphs(wide, cache):
    with no_references(), on_npu(wide("windows"), kv_cache_dtype=cache) as llm:
        outputs = served(llm)
        assert not body_of(llm).host_nodes
    assert npu_state.replays >= 10
    assert_floats_agree(outputs, wide("windows"))


def test_a_310p_runs_sliding_window_attention_between_acl_graphs(tiny):
    with no_references(), on_npu(tiny("mistral"), "310P") as llm:
        outputs = served(llm)
    assert npu_state.replays >= 30
    assert_floats_agree(outputs, tiny("mistral"), torch.float16)


@full
@pytest.mark.parametrize("bits", [8, 4])
def test_weights_that_are_quantized_at_load_agree(wide, bits):
    with no_references(), on_npu(wide("dense"), quantization=f"int{bits}") as llm:
        outputs = served(llm)
    assert "weight_quant_batchmatmul" in vendor_calls()
    oracles = Oracle(wide("dense")), Oracle(wide("dense"), torch.bfloat16)
    for name, layer in (item for oracle in oracles for item in oracle.model.named_modules()):
        if isinstance(layer, torch.nn.Linear):
            quantized_weight = online.quantize_weight(
                layer.weight.data, 8 if name == "lm_head" else bits
            )
            layer.weight.data.copy_(quantized_weight.dequantized())
    assert_within_twice_its_own_error(outputs, *oracles)


@pytest.mark.parametrize(
    "family",
    [
        "gemma2",
        *(
            pytest.param(value, marks=full)
            for value in (
                "llama",
                "mistral",
                "gemma3",
                "cohere",
                "gpt_oss",
                "qwen2_moe",
                "glm4_moe",
                "deepseek_v2",
            )
        ),
    ],
)
def test_unsupported_sizes_run_as_references_and_the_graph_says_so(tiny, family):
    with on_npu(tiny(family)) as llm:
        outputs = served(llm)
        reasons = [stage.why_on_host for stage in body_of(llm).host_nodes]
    assert all("runs as its reference" in reason for reason in reasons)
    assert bool(reasons) == ("fused_infer_attention_score_v2" not in vendor_calls())
    assert npu_state.replays >= 10
    assert_floats_agree(outputs, tiny(family))


@pytest.mark.parametrize(
    "case",
    [
        "modelslim-legacy-smooth-c8-qwen2",
        *(
            pytest.param(value, marks=full)
            for value in (
                "modelslim-c8-asym-llama",
                "modelslim-w4a8-group-qwen3moe",
                "modelslim-mixed-qkv-qwen2",
                "ct-w8a8-static-qwen3moe",
                "fp8-block-llama",
                "awq-w4-mixtral",
                "gptq-w4-actorder-mixtral",
            )
        ),
    ],
)
def test_other_formats_agree(case):
    with no_references(), on_npu(quantized_checkpoint(case)) as llm:
        outputs = served(llm)
    assert_agrees(outputs, case, torch.bfloat16)


def test_prefix_hits_preemption_padding_and_sampling(wide):
    options = {
        "num_gpu_blocks_override": 5,
        "logits_processors": [Echo],
        "logprobs_mode": "processed_logprobs",
    }
    with no_references(), on_npu(wide("dense"), **options) as llm:
        (long,) = random_prompts(150)
        generate(llm, [long])
        keys = next(iter(worker_of(llm).runner.kv_cache.layers.values())).keys
        before = keys.cpu()
        worker_of(llm).runner.probe()
        assert torch.equal(keys.cpu()[1:], before[1:])

        (repeated,) = generate(llm, [long])
        crowded = generate(llm, random_prompts(120, 121, 122, seed=1))
        assert repeated.num_cached_tokens == 128 and preemptions(crowded) > 0
        assert_floats_agree([*crowded, repeated], wide("dense"))

        sampling = {"seed": 5, "top_k": 30, "top_p": 0.9, "max_tokens": 6, "logprobs": 2}
        params = [
            SamplingParams(**sampling, repetition_penalty=1.2, logit_bias={7: 1.0}, min_tokens=6),
            SamplingParams(max_tokens=4, allowed_token_ids=[9], bad_words=[]),
            SamplingParams(max_tokens=3, extra_args={"echo": 2}),
        ]
        together = tokens_of(generate(llm, [[3, 4], [5], [11, 12]], params))
        assert together == [*tokens_of(generate(llm, [[3, 4]], params[:1])), [9] * 4, [11, 12, 11]]


def test_a_shared_prefix_may_count_for_more_blocks_than_the_kv_cache_has(wide):
    prefix, *ends = random_prompts(128, 3, 4, 5, 6)
    with no_references(), on_npu(wide("dense"), num_gpu_blocks_override=7) as llm:
        generate(llm, [prefix + ends[0]], max_tokens=1)
        npu_state.reset_counters()
        # Each request references two blocks, but together they hold only five.
        outputs = generate(llm, [prefix + end for end in ends], max_tokens=4)
        assert [output.num_cached_tokens for output in outputs] == [128] * 4
        assert not preemptions(outputs)
        steps, layers = 4, len(worker_of(llm).runner.kv_cache.layers)
        assert npu_state.calls["npu_fused_infer_attention_score_v2"] == 2 * steps * layers
    assert_floats_agree(outputs, wide("dense"))


def test_skipping_the_length_update_fails_a_check(wide, monkeypatch):
    with on_npu(wide("dense")) as llm:
        monkeypatch.setattr(
            attention_tasks.Task, "update", lambda task, on: task._updated.record(on)
        )
        with pytest.raises(AssertionError):
            assert_floats_agree(served(llm), wide("dense"))
        monkeypatch.setattr(attention_tasks.Task, "update", lambda task, on: None)
        with pytest.raises(RefusedError, match="event is not recorded"):
            served(llm)


def test_updating_tasks_without_waiting_for_the_last_replay_fails_a_check(wide, monkeypatch):
    with on_npu(wide("dense")) as llm:
        monkeypatch.setattr(Timeline, "fence_after", lambda *_: None)
        with pytest.raises(RefusedError, match="while its graph may still read it"):
            served(llm)


def test_uploading_from_one_pinned_buffer_fails_a_check(wide, monkeypatch):
    one_buffer = torch.empty(1 << 20, dtype=torch.uint8, pin_memory=True)
    pinned_like = copies.pinned_like

    def reusing(tensor):
        return one_buffer[: len(tensor)] if tensor.dtype == torch.uint8 else pinned_like(tensor)

    with on_npu(wide("dense")) as llm:
        monkeypatch.setattr(copies, "pinned_like", reusing)
        with pytest.raises(RefusedError, match="reused under an asynchronous copy"):
            served(llm)


def test_only_decodes_replay_unless_the_graph_mode_is_full(wide):
    for mode, replays in (("FULL_DECODE_ONLY", 0), ("FULL", 1)):
        with on_npu(wide("dense"), compilation_config={"cudagraph_mode": mode}) as llm:
            outputs = generate(llm, random_prompts(3, 4), max_tokens=1, prompt_logprobs=2)
            assert npu_state.replays == replays
            outputs += served(llm)
        assert_floats_agree(outputs, wide("dense"))


def test_prompts_share_attention_calls(wide):
    """Gemma's heads and MLA take the paths that copy a prompt's keys."""
    for name in ("windows", "deepseek"):
        with no_references(), on_npu(wide(name)) as llm:
            prompts = random_prompts(20, 2, 45, 1, 18)
            outputs = generate(llm, prompts, max_tokens=1, prompt_logprobs=2)
            num_layers = len(worker_of(llm).runner.kv_cache.layers)
            # One call for the short requests, and one for the long.
            assert npu_state.calls["npu_fused_infer_attention_score_v2"] == 2 * num_layers
            outputs += generate(llm, random_prompts(150))
        assert_floats_agree(outputs, wide(name))


def test_w4a8_experts_run_as_w4a8():
    case = "modelslim-w4a8-experts-deepseek"
    with on_npu(quantized_checkpoint(case)) as llm:
        outputs = served(llm)
        modules = worker_of(llm).model.modules()
        methods = [x.quant_method for x in modules if type(x).__name__ == "RoutedExperts"]
    assert {weight.format for method in methods for weight in method.weights} == {"w4a8"}
    assert_agrees(outputs, case, torch.bfloat16)


def test_experts_take_a_large_step_in_chunks(monkeypatch):
    with on_npu(quantized_checkpoint(MOE), enforce_eager=True) as llm:
        whole = served(llm)
        calls = npu_state.calls["npu_moe_init_routing_v2"]
        npu_state.reset_counters()
        monkeypatch.setattr(moe, "_MAX_SORTED_ELEMENTS", 16 << 10)
        llm.reset_prefix_cache()
        chunked = served(llm)
    assert npu_state.calls["npu_moe_init_routing_v2"] > calls
    assert [x.prompt_logprobs for x in chunked] == [x.prompt_logprobs for x in whole]


def test_shared_experts_and_prefetches_run_on_side_streams(wide, monkeypatch):
    sizes, prefetch = Counter(), torch.ops.npu.npu_prefetch
    monkeypatch.setattr(
        "torch_npu.npu_prefetch",
        lambda weight, *rest: (
            sizes.update([(*weight.shape, rest[1] / weight.nbytes)]),
            prefetch(weight, *rest),
        ),
    )
    ratios = {
        "attn": {"qkv": 0.5, "o": 0.25},
        "mlp": {"gate_up": 0, "down": 0.125},
        "moe": {"gate_up": 0.75},
    }
    settings = {"weight_prefetch_config": {"enabled": True, "prefetch_ratio": ratios}}
    with on_npu(wide("deepseek"), settings=settings) as llm:
        sizes.clear()
        generate(llm, random_prompts(20), max_tokens=1)
        # The shared experts' two GEMMs, and their activation.
        assert +npu_state.aside == {"mm": 2, "npu_swiglu": 1, "npu_prefetch": 8}
        assert sizes == {
            (256, 128 + 512 + 64, 0.5): 2,
            (128, 4 * 192, 0.5): 2,
            (4 * 128, 256, 0.25): 2,
            (384, 256, 0.125): 1,
            (16, 256, 256, 0.75): 1,
        }
        outputs = served(llm)
    assert npu_state.replays >= 10
    assert_floats_agree(outputs, wide("deepseek"))


@full
def test_side_streams_can_be_turned_off_and_vllms_capture_sizes_count(wide):
    settings = {"multistream_overlap_shared_expert": False}
    sizes = {"cudagraph_capture_sizes": [2, 6]}
    with on_npu(wide("deepseek"), settings=settings, compilation_config=sizes) as llm:
        served(llm)
        assert (body_of(llm).buckets, +npu_state.aside) == ([2, 6], {})


@pytest.mark.parametrize(
    ("family", "chip", "options", "message"),
    [
        ("deepseek", "310P", {}, "310P cannot run MLA"),
        ("dense", "310P", {"dtype": "bfloat16"}, "a model in bfloat16. Set --dtype to float16"),
        ("dense", "A2", {"dtype": "float32"}, "Set --dtype to bfloat16 or float16"),
        ("deepseek", "A5", {"kv_cache_dtype": "int8_per_token_head"}, "on an int8 KV cache"),
    ],
)
def test_a_model_that_the_chip_cannot_run_is_refused_before_it_loads(
    wide, monkeypatch, family, chip, options, message
):
    monkeypatch.delattr("vllm_piton.plugin.loader.load_model.load_model")
    with pytest.raises(StartupError, match=message), on_npu(wide(family), chip, **options):
        pass
