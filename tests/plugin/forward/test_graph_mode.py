"""Graph mode in a real engine. The other engine tests run in it too, since it is the default."""

import gzip
import json
import random

import pytest
from vllm import ModelRegistry, SamplingParams
from vllm.model_executor.models.qwen3 import Qwen3ForCausalLM

from tests.support.checkpoints import VOCAB_SIZE, random_prompts
from tests.support.engines import SMOL, engine, generate, worker_of
from tests.support.oracle import FLOAT32_BOUND, Oracle, reported

full = pytest.mark.full
# The test engines' max_num_batched_tokens.
MAX_NUM_TOKENS = 50


def graphs_of(llm):
    return worker_of(llm).runner.forward.graphs


@pytest.mark.parametrize(
    "family",
    [
        "llama",
        "gemma3",
        *(pytest.param(x, marks=full) for x in ("qwen2", "qwen3", "mistral", "gemma2")),
    ],
)
def test_a_captured_graph_has_its_fusions_and_no_host_node(tiny, family):
    with engine(tiny(family), dtype="bfloat16") as llm:
        graphs, layers = graphs_of(llm), llm.model_config.hf_config.num_hidden_layers
    for graphed in graphs.values():
        assert graphed.replayable.all()
        assert graphed.host_nodes == []
    names = [node.name for node in graphs["backbone"].replay.replay_nodes]
    assert names.count("piton::gated_linear") == names.count("piton::rope_write_kv_cache") == layers
    assert names.count("piton::add_rms_norm") == 2 * layers


def test_a_model_with_operators_that_piton_lacks_replays_and_agrees(tiny):
    with engine(tiny("cohere")) as llm:
        assert graphs_of(llm)["backbone"].replayable.all()
        assert graphs_of(llm)["backbone"].host_nodes
        outputs = generate(llm, random_prompts(1, 70))
    assert Oracle(tiny("cohere")).worst_error(outputs) < FLOAT32_BOUND


def churn(llm, before_step=lambda: None):
    """Run a seeded mix of arrivals, finishes, aborts and preemptions, and return all logprobs."""
    rng, engine, runner = random.Random(0), llm.llm_engine, worker_of(llm).runner
    results, token_counts, live, preempted = {}, set(), [], 0
    prepare_inputs = runner.forward.prepare_inputs

    def counting(step):
        token_counts.add(step.num_tokens)
        before_step()
        return prepare_inputs(step)

    def add(length, max_tokens):
        params = SamplingParams(seed=length, max_tokens=max_tokens, logprobs=2, ignore_eos=True)
        prompt = {"prompt_token_ids": [rng.randrange(VOCAB_SIZE) for _ in range(length)]}
        live.append(name := f"{len(results)}")
        results[name] = None
        engine.add_request(name, prompt, params)

    def step():
        nonlocal preempted
        for output in engine.step():
            results[output.request_id] = [
                {token: entry.logprob for token, entry in row.items()}
                for row in output.outputs[0].logprobs
            ]
            if output.finished:
                live.remove(output.request_id)
                preempted += output.metrics.num_preemptions

    runner.forward.prepare_inputs = counting
    for length in range(1, MAX_NUM_TOKENS + 1):
        add(length, 1)
        while live:
            step()
    aborted = 0
    for _ in range(400):
        if rng.random() < 0.1:
            add(rng.randint(1, 100), rng.randint(1, 90))
        if live and rng.random() < 0.02:
            engine.abort_request([live.pop(rng.randrange(len(live)))])
            aborted += 1
        if live:
            step()
    assert token_counts == set(range(1, MAX_NUM_TOKENS + 1))
    assert preempted
    assert aborted
    return results


@pytest.mark.parametrize(
    ("family", "dtype"),
    [
        ("gemma3", "bfloat16"),
        pytest.param("llama", "bfloat16", marks=full),
        pytest.param("llama", "float32", marks=full),
        pytest.param("qwen3", "float16", marks=full),
        pytest.param("gemma2", "bfloat16", marks=full),
        pytest.param("cohere", "bfloat16", marks=full),
    ],
)
def test_replay_is_bit_identical_to_eager_mode_even_on_a_poisoned_arena(tiny, family, dtype):
    options = {"dtype": dtype, "num_gpu_blocks_override": 18 if "gemma" in family else 10}
    with engine(tiny(family), enforce_eager=True, **options) as llm:
        assert not graphs_of(llm)
        expected = churn(llm)
    with engine(tiny(family), **options) as llm:
        graphs = graphs_of(llm).values()
        assert all(graphed.replayable.all() for graphed in graphs)
        assert churn(llm, lambda: [graphed.plan.arena.fill_(255) for graphed in graphs]) == expected


class BranchesOnNumTokens(Qwen3ForCausalLM):
    def forward(self, input_ids, positions, **kwargs):
        hidden_states = super().forward(input_ids, positions, **kwargs)
        return hidden_states * 2 if positions.shape[0] == 20 else hidden_states


class BranchesOnValues(Qwen3ForCausalLM):
    def forward(self, input_ids, positions, **kwargs):
        hidden_states = super().forward(input_ids, positions, **kwargs)
        return hidden_states * 2 if positions.min() >= 0 else hidden_states


@pytest.mark.parametrize(
    ("model", "replayed"), [(BranchesOnNumTokens, MAX_NUM_TOKENS - 1), (BranchesOnValues, 0)]
)
def test_a_model_that_branches_gives_what_it_gives_in_eager_mode(tiny, model, replayed):
    ModelRegistry.register_model(model.__name__, model)
    logprobs = []
    for eager in (True, False):
        overrides = {"architectures": [model.__name__]}
        with engine(tiny("qwen3"), hf_overrides=overrides, enforce_eager=eager) as llm:
            logprobs.append(reported(generate(llm, random_prompts(20))[0]).tolist())
            assert eager or graphs_of(llm)["backbone"].replayable.sum() == replayed
    assert logprobs[0] == logprobs[1]


@pytest.mark.parametrize(
    "family",
    ["gemma3", pytest.param("llama", marks=full), pytest.param(None, marks=full, id="smol")],
)
def test_batch_invariant_logprobs_are_bit_identical_across_batches_chunks_and_threads(
    tiny, monkeypatch, family
):
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", "1")
    model, (prompt, *others) = tiny(family) if family else SMOL, random_prompts(300, 7, 61, 130)
    options = {"dtype": "bfloat16", "max_model_len": 400}

    def run(llm, before=(), **sampling):
        (output,) = generate(llm, [*before, prompt], **sampling)[len(before) :]
        return output.num_cached_tokens, reported(output).tolist()

    with engine(model, max_num_batched_tokens=512, **options) as llm:
        _, alone = run(llm, prompt_logprobs=1)
        assert run(llm, others, prompt_logprobs=1) == (0, alone)
        cached, on_a_hit = run(llm)
        assert cached > 0
        assert on_a_hit == alone[-len(on_a_hit) :]
    settings = {"cpu_threads": 3, "compress_weights": False}
    with engine(model, max_num_batched_tokens=37, additional_config=settings, **options) as llm:
        assert run(llm, others, prompt_logprobs=1) == (0, alone)


@pytest.mark.parametrize(
    "family",
    ["deepseek_v3", pytest.param("qwen3_moe", marks=full), pytest.param("llama", marks=full)],
)
def test_default_settings_give_the_same_bits_on_any_number_of_threads(tiny, family):
    def run(threads):
        options = {"dtype": "bfloat16", "max_model_len": 400, "max_num_batched_tokens": 512}
        with engine(tiny(family), additional_config={"cpu_threads": threads}, **options) as llm:
            outputs = generate(
                llm, random_prompts(300, 7), prompt_logprobs=1, temperature=1, seed=3
            )
        return [reported(output).tolist() for output in outputs]

    assert run(1) == run(2) == run(7) == run(96)


def test_vllms_profiler_gives_a_trace_with_pitons_kernels(tiny, tmp_path):
    profiling = {
        "profiler": "torch",
        "torch_profiler_dir": str(tmp_path),
        "torch_profiler_with_stack": False,
    }
    with engine(tiny("llama"), profiler_config=profiling) as llm:
        llm.start_profile()
        generate(llm, random_prompts(5), max_tokens=3)
        llm.stop_profile()
    (trace,) = tmp_path.glob("*.json.gz")
    names = [
        event["name"] for event in json.loads(gzip.decompress(trace.read_bytes()))["traceEvents"]
    ]
    assert names.count("piton::paged_attention") == names.count("piton::gated_linear") == 3 * 2
    assert "piton::sample" in names
