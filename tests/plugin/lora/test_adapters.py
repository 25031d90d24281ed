"""LoRA matches PEFT, and a bad adapter fails only its own requests."""

import json
import shutil
from functools import partial
from pathlib import Path

import openai
import pytest
import torch
from safetensors.torch import save_file
from vllm.lora.request import LoRARequest

from tests.support.checkpoints import random_prompts
from tests.support.cluster import cluster
from tests.support.engines import SMOL
from tests.support.families import checkpoint, oracle, spellings
from tests.support.families.adapters import LoraCase, make_lora
from tests.support.formats import dequantized_model, quantized_checkpoint, source_model
from tests.support.oracle import FLOAT32_BOUND, Oracle
from tests.support.server import serve

full = pytest.mark.full
NGRAM = {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_min": 1}
LORA = {"enable_lora": True, "max_loras": 2, "max_lora_rank": 16}
PROMPTS = random_prompts(1, 31, 101, 70)
MLA_MODULES = ["q_a_proj", "q_b_proj", "kv_a_proj_with_mqa", "o_proj"]


def assert_requests_use_their_adapters(ranks, base, adapters):
    """Send the same prompts with each adapter and with none. There are more adapters than slots."""
    requests = [(adapter, x) for x in PROMPTS for adapter in (*adapters, LoraCase(None, base))]
    outputs = ranks.generate(
        [adapter.asking(prompt) for adapter, prompt in requests], together=True
    )
    for (adapter, _), output in zip(requests, outputs, strict=True):
        assert adapter.oracle.worst_error([output]) < FLOAT32_BOUND
        assert (base.worst_error([output]) > 0.05) == bool(adapter.request)
    assert not any(work for rank in ranks.ask("host_work") for work in rank.values())


def three_adapters(base, everywhere="all-linear", somewhere=("q_proj", "v_proj")):
    """Return a plain adapter, an rsLoRA one, and one with per-module ranks and alphas."""
    patterns = {"rank_pattern": {somewhere[0]: 16}, "alpha_pattern": {somewhere[1]: 9}}
    return [
        make_lora(base, target_modules=everywhere),
        make_lora(base, r=3, target_modules=list(somewhere), use_rslora=True),
        make_lora(base, target_modules=everywhere, **patterns),
    ]


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("llama", {}),
        pytest.param("qwen2", {"tp": 2}, marks=full),
        pytest.param("llama", {"tp": 2, "settings": {"enable_flashcomm1": True}}, marks=full),
        pytest.param("qwen3", {"pp": 2}, marks=full),
        pytest.param("qwen3", {"pcp": 2}, marks=full),
        pytest.param("gemma3", {"enforce_eager": True}, marks=full),
        pytest.param(
            "llama",
            {
                "speculative_config": {
                    "method": "ngram",
                    "num_speculative_tokens": 3,
                    "prompt_lookup_min": 1,
                }
            },
            marks=full,
        ),
    ],
    ids=str,
)
def test_several_adapters_share_a_batch(tiny, family, options):
    base = Oracle(tiny(family))
    with cluster(tiny(family), **LORA | options) as ranks:
        assert_requests_use_their_adapters(ranks, base, three_adapters(base))


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("qwen3_moe", {}),
        pytest.param("qwen3_moe", {"tp": 2}, marks=full),
        pytest.param("qwen3_moe", {"tp": 2, "ep": True}, marks=full),
        pytest.param("gpt_oss", {"pp": 2}, marks=full),
        pytest.param("mixtral", {"enforce_eager": True}, marks=full),
        pytest.param("qwen3_moe", {"tp": 2, "settings": {"enable_flashcomm1": True}}, marks=full),
        pytest.param("qwen3_moe", {"speculative_config": NGRAM}, marks=full),
    ],
    ids=str,
)
def test_lora_on_the_embedding_the_lm_head_and_the_routed_experts(tiny, family, options):
    base, stacks = Oracle(tiny(family)), ["experts.gate_up_proj", "experts.down_proj"]
    adapters = [
        make_lora(base, True, target_modules=["embed_tokens", "lm_head", "q_proj"], lora_alpha=1),
        make_lora(base, target_modules=["o_proj"], target_parameters=stacks, r=4, lora_alpha=16),
        make_lora(base, target_modules=["lm_head"], target_parameters=stacks[1:], r=16),
    ]
    with cluster(tiny(family), **LORA | options) as ranks:
        assert_requests_use_their_adapters(ranks, base, adapters)


@full
def test_an_adapter_may_name_each_expert(tiny, tmp_path):
    """peft saves this layout for a model whose experts are modules, as in transformers 4."""
    adapted, tensors = Oracle(tiny("qwen3_moe")), {}
    experts, generator = adapted.model.model.layers[1].mlp.experts, torch.Generator().manual_seed(0)
    for index in range(0, len(experts.down_proj), 2):
        weights = *experts.gate_up_proj.data[index].chunk(2), experts.down_proj.data[index]
        for part, weight in zip(("gate", "up", "down"), weights, strict=True):
            lora_a, lora_b = (torch.randn(4, x, generator=generator) / 5 for x in weight.T.shape)
            weight += 2 * lora_b.T @ lora_a
            name = f"base_model.model.model.layers.1.mlp.experts.{index}.{part}_proj"
            tensors |= {f"{name}.lora_A.weight": lora_a, f"{name}.lora_B.weight": lora_b.T}
    save_file(
        {k: x.contiguous() for k, x in tensors.items()}, tmp_path / "adapter_model.safetensors"
    )
    config = {"r": 4, "lora_alpha": 8, "target_modules": ["gate_proj", "up_proj", "down_proj"]}
    (tmp_path / "adapter_config.json").write_text(json.dumps(config))
    adapter = LoraCase(LoRARequest("by expert", 998, str(tmp_path)), adapted)
    with cluster(tiny("qwen3_moe"), **LORA) as ranks:
        assert_requests_use_their_adapters(ranks, Oracle(tiny("qwen3_moe")), [adapter])


@full
@pytest.mark.parametrize(("name", "tp"), [("llama4", 1), ("llama4", 2), ("mistral_layout", 1)])
def test_lora_on_queries_and_keys_whose_rows_vllm_reorders(tmp_path, name, tp):
    folder, oracle, _ = spellings.write(name, tmp_path)
    adapters = [make_lora(oracle(), target_modules=["q_proj", "k_proj", "v_proj", "down_proj"])]
    with cluster(folder, tp, **LORA) as ranks:
        assert_requests_use_their_adapters(ranks, oracle(), adapters)


@full
def test_lora_on_a_tied_embedding_leaves_the_lm_head_alone(tiny):
    base = Oracle(tiny("llama"))
    adapters = [
        make_lora(base, target_modules=[x], lora_alpha=1)
        for x in ("embed_tokens", "lm_head", "q_proj")
    ]
    with cluster(tiny("llama"), **LORA | {"tp": 2}) as ranks:
        assert_requests_use_their_adapters(ranks, base, adapters)


@full
def test_lora_on_mla_and_on_an_ssm_hybrid(tiny):
    hybrid = ["in_proj_qkv", "in_proj_z", "in_proj_a", "out_proj", "q_proj", "up_proj"]
    for model, base, targets in (
        (tiny("deepseek_v3"), Oracle(tiny("deepseek_v3")), MLA_MODULES),
        (checkpoint("qwen3_5"), oracle("qwen3_5"), hybrid),
    ):
        with cluster(model, **LORA) as ranks:
            assert_requests_use_their_adapters(
                ranks, base, three_adapters(base, targets, targets[:2])
            )


@full
@pytest.mark.parametrize("case", ["awq-w4-llama", "fp8-block-llama"])
def test_lora_on_a_quantized_base_model(case):
    base = Oracle(dequantized_model(case))
    with cluster(quantized_checkpoint(case), **LORA) as ranks:
        assert_requests_use_their_adapters(ranks, base, three_adapters(base))


def assert_only_unchanged_copies_are_accepted(ranks, *originals):
    for base in map(Oracle, originals):
        adapt = partial(make_lora, base, True, target_modules=["embed_tokens", "lm_head"])
        assert ranks.engine("add_lora", adapt().request)
        for layer in (base.model.get_input_embeddings(), base.model.lm_head):
            row = layer.weight.data[7].clone()
            layer.weight.data[7] += 0.3 * row.roll(1)
            with pytest.raises(Exception, match="weights of its own"):
                ranks.engine("add_lora", adapt().request)
            layer.weight.data[7] = row


@pytest.mark.parametrize("tp", [1, pytest.param(2, marks=full)])
def test_a_retrained_copy_of_a_quantized_embedding_or_lm_head_is_refused(tp):
    case = "ct-w4a16-vocab-qwen2"
    with cluster(quantized_checkpoint(case), tp=tp, **LORA) as ranks:
        assert_only_unchanged_copies_are_accepted(
            ranks, source_model(case), dequantized_model(case)
        )


@full
def test_a_retrained_copy_is_refused_if_the_base_model_is_in_bin_files(tiny, tmp_path):
    shutil.copy(Path(tiny("qwen3"), "config.json"), tmp_path)
    model = Oracle(tiny("qwen3")).model
    torch.save(model.state_dict(), tmp_path / "pytorch_model.bin")
    with cluster(tmp_path, tp=2, **LORA) as ranks:
        assert_only_unchanged_copies_are_accepted(ranks, model)


@pytest.mark.parametrize(
    "layout", [{"pp": 2}, *(pytest.param(x, marks=full) for x in ({}, {"tp": 2}))], ids=str
)
def test_an_adapter_that_does_not_fit_fails_only_its_own_request(tiny, tmp_path, layout):
    base = Oracle(tiny("llama"))
    good, truncated = make_lora(base), make_lora(base)
    file = Path(truncated.request.lora_path, "adapter_model.safetensors")
    file.write_bytes(file.read_bytes()[:-100])
    # As an editor on Windows would save it.
    file = Path(good.request.lora_path, "adapter_config.json")
    file.write_text(json.dumps(json.loads(file.read_text()), indent=1), "utf-8-sig", newline="\r\n")
    retrained = Oracle(tiny("llama"))
    retrained.model.get_input_embeddings().weight.data[7] *= 0.9
    causes = {
        "but this model's is": make_lora(Oracle(tiny("qwen3"))),
        "max_lora_rank": make_lora(base, r=32),
        "weights of its own for model.embed_tokens. Merge it": make_lora(
            retrained, True, target_modules=["embed_tokens"]
        ),
        "DoRA": make_lora(base, use_dora=True),
        "deserializing": truncated,
        "No adapter found": LoraCase(LoRARequest("absent", 999, str(tmp_path / "absent")), base),
    }
    with cluster(tiny("llama"), **LORA | layout) as ranks:
        *failed, served = ranks.generate(
            [adapter.asking(PROMPTS[2]) for adapter in (*causes.values(), good)]
        )
        with pytest.raises(Exception, match="cannot be used"):
            ranks.engine("add_lora", truncated.request)
        assert ranks.engine("add_lora", good.request)
        (later,) = ranks.generate([good.asking(PROMPTS[1])])

    for cause, output in zip(causes, failed, strict=True):
        assert cause in str(output) and "cannot be used" in str(output)
    assert good.oracle.worst_error([served, later]) < FLOAT32_BOUND


@full
def test_a_server_loads_and_unloads_adapters(tiny, tmp_path):
    base = Oracle(SMOL)
    tuned, newer = make_lora(base, lora_alpha=8), make_lora(base, lora_alpha=8)
    other = make_lora(Oracle(tiny("llama")))

    def post(route, **body):
        return server.http.post(f"{server.url}/v1/{route}_lora_adapter", json=body)

    def top_logprob(model):
        body = {"prompt": PROMPTS[2], "max_tokens": 1, "logprobs": 0, "temperature": 0}
        return (
            server.client.completions.create(model=model, **body)
            .choices[0]
            .logprobs.token_logprobs[0]
        )

    flags = (
        "--enable-lora",
        "--dtype=float32",
        "--max-model-len=256",
        "--kv-cache-memory-bytes=100M",
    )
    with serve(SMOL, *flags, log=tmp_path / "log", VLLM_ALLOW_RUNTIME_LORA_UPDATING="1") as server:
        refused = post("load", lora_name="other", lora_path=other.request.lora_path)
        absent = post("load", lora_name="absent", lora_path=str(tmp_path))
        folder = shutil.copytree(tuned.request.lora_path, tmp_path / "tuned")
        body = {"lora_name": "tuned", "lora_path": str(folder)}
        assert post("load", **body).is_success
        logprobs = [top_logprob("tuned"), top_logprob(SMOL)]

        shutil.copytree(newer.request.lora_path, folder, dirs_exist_ok=True)
        assert post("load", **body, load_inplace=True).is_success
        logprobs.append(top_logprob("tuned"))

        assert post("unload", lora_name="tuned").is_success
        with pytest.raises(openai.NotFoundError):
            top_logprob("tuned")
        shutil.copytree(tuned.request.lora_path, folder, dirs_exist_ok=True)
        assert post("load", **body).is_success
        logprobs.append(top_logprob("tuned"))

    assert refused.status_code == 400 and "but this model's is" in refused.text
    assert absent.status_code == 404
    oracles = tuned.oracle, base, newer.oracle, tuned.oracle
    expected = [float(x.logits(PROMPTS[2])[-1].log_softmax(0).max()) for x in oracles]
    assert logprobs == pytest.approx(expected, abs=FLOAT32_BOUND)
    assert min(abs(logprobs[0] - logprobs[1]), abs(logprobs[0] - logprobs[2])) > 0.02


@full
def test_lora_on_vocabulary_layers_that_dp_ranks_share(tiny):
    base, sizes = Oracle(tiny("qwen3_moe")), ("lmhead", "embedding")
    adapters = [make_lora(base, target_modules=["embed_tokens", "lm_head"], lora_alpha=1)]
    settings = {"finegrained_tp_config": {f"{x}_tensor_parallel_size": 2 for x in sizes}}
    with cluster(tiny("qwen3_moe"), dp=2, settings=settings, **LORA) as ranks:
        assert_requests_use_their_adapters(ranks, base, adapters)
