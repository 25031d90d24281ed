"""MiniMax M3 agrees with transformers, on contexts with more blocks than its indexer selects."""

import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.spec_decode.test_hidden_states import LAYERS, extraction_options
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
from tests.support.engines import engine, generate, preemptions, worker_of
from tests.support.families import minimax_m3 as m3
from tests.support.families.adapters import make_lora
from tests.support.families.minimax_m3 import M3Oracle, checkpoint
from tests.support.inspection import host_work
from tests.support.oracle import (
    FLOAT32_BOUND,
    ROUNDED_LENGTHS,
    Oracle,
    assert_rounds_as,
    assert_within_twice_its_own_error,
)
from vllm_piton.cli.main import main
from vllm_piton.errors import StartupError

full = pytest.mark.full
# A token attends to 3 blocks of 32. The third prompt's answer begins the fourth block.
PROMPTS = random_prompts(1, 31, 93, 150, 230)
TEXT = {"language_model_only": True, "enable_prefix_caching": True}


def served(model, prompts=PROMPTS, **options):
    with engine(str(model), **TEXT | options) as llm:
        assert not any(host_work(worker_of(llm)).values())
        return generate(llm, prompts, prompt_logprobs=2)


@pytest.mark.parametrize("eager", [False, pytest.param(True, marks=full)])
def test_it_agrees_in_chunks_after_a_prefix_and_after_preemption(eager):
    with engine(checkpoint(), enforce_eager=eager, num_gpu_blocks_override=16, **TEXT) as llm:
        assert not any(host_work(worker_of(llm)).values())
        fresh = generate(llm, PROMPTS, prompt_logprobs=2)
        generate(llm, PROMPTS[-1:])
        (repeated,) = generate(llm, PROMPTS[-1:])
        crowded = generate(llm, random_prompts(*[90] * 4, seed=1), max_tokens=50)

    assert repeated.num_cached_tokens == 224 and preemptions(crowded) > 0
    oracle = M3Oracle(checkpoint())
    assert oracle.worst_error([*fresh, repeated, *crowded]) < FLOAT32_BOUND
    # Attention to all keys would not pass.
    for indexer in oracle.indexers:
        indexer.topk_blocks = 8
    assert oracle.worst_error(fresh[:2]) < FLOAT32_BOUND < 0.1 < oracle.worst_error(fresh[3:])


@full
@pytest.mark.parametrize(
    "options",
    [
        {"dtype": "bfloat16"},
        {"kv_cache_dtype": "int8_per_token_head", "attention_config": {"indexer_kv_dtype": "int8"}},
    ],
    ids=str,
)
def test_rounded_values_are_within_twice_the_oracles_own_error(options):
    exact, rounded = (M3Oracle(checkpoint(), x) for x in (torch.float32, torch.bfloat16))
    assert_within_twice_its_own_error(served(checkpoint(), **options), exact, rounded)


@full
@pytest.mark.parametrize("block_size", [32, 128])
def test_the_published_selection_and_heads_agree(block_size):
    sizes = {"num_attention_heads": 64, "num_key_value_heads": 4, "max_position_embeddings": 4096}
    model = checkpoint(block_size=128, top_k=16, **sizes)
    limits = {"max_model_len": 4096, "max_num_batched_tokens": 700, "block_size": block_size}
    outputs = served(model, random_prompts(2430), kv_cache_memory_bytes=128 << 20, **limits)
    assert M3Oracle(model).worst_error(outputs) < FLOAT32_BOUND


@full
def test_a_language_model_that_transformers_has_saved_agrees():
    model = m3.language_model(top_k=4, num_local_blocks=2, tie_word_embeddings=True)
    assert Oracle(model).worst_error(served(model)) < FLOAT32_BOUND


@full
def test_a_config_with_only_the_language_model_agrees_and_mtp_modules_are_left_out(tmp_path):
    names = {"architectures": ["MiniMaxM3ForCausalLM"], "model_type": "minimax_m3"}
    (tmp_path / "config.json").write_text(json.dumps(m3.text_config(**names)))
    stored = load_file(Path(checkpoint(), "model.safetensors"))
    tensors = {k.removeprefix("language_model."): x for k, x in stored.items() if "language" in k}
    tensors["model.mtp.layers.0.enorm.weight"] = torch.ones(128)
    save_file(tensors, tmp_path / "model.safetensors")
    assert M3Oracle(checkpoint()).worst_error(served(tmp_path)) < FLOAT32_BOUND


@full
def test_nvfp4_experts_among_mxfp8_layers_agree():
    model, oracle = m3.in_modelopt(checkpoint())
    assert oracle.worst_error(served(model)) < FLOAT32_BOUND


@full
def test_w8a8_with_an_indexer_in_float_agrees():
    model, dequantized = m3.in_w8a8(checkpoint())
    outputs = served(model, random_prompts(*ROUNDED_LENGTHS))
    assert_rounds_as(
        outputs, m3.with_int8_activations(M3Oracle(dequantized)), M3Oracle(dequantized)
    )


@full
@pytest.mark.parametrize(
    "layout",
    [
        {"tp": 4},
        {"pp": 2},
        {"dp": 2, "ep": True},
        {"tp": 2, "ep": True, "settings": {"enable_shared_expert_dp": True}},
    ],
    ids=str,
)
def test_it_agrees_on_several_ranks(layout):
    with cluster(checkpoint(), **TEXT | layout) as ranks:
        outputs = ranks.generate(PROMPTS, prompt_logprobs=1) + ranks.generate(PROMPTS[-1:])
        assert not any(facts.on_host for facts in ranks.ask("facts"))
    assert M3Oracle(checkpoint()).worst_error(outputs) < FLOAT32_BOUND


@full
@pytest.mark.parametrize("layout", [{}, {"pp": 2}], ids=str)
def test_eagle3_drafts_from_its_aux_hidden_states(layout):
    eagle3 = m3.with_eagle3(checkpoint())
    with spec_decode_cluster(eagle3, **TEXT | layout) as ranks:
        outputs = ranks.generate(PROMPTS[2:4], max_tokens=6)
        assert max(drafter_errors(ranks, eagle3)) < FLOAT32_BOUND
        assert not any(ranks.ask("host_work")[-1].values())
    assert M3Oracle(checkpoint()).worst_error(outputs) < FLOAT32_BOUND


@full
def test_its_hidden_states_can_be_extracted_to_train_a_drafter(tmp_path):
    with cluster(checkpoint(), language_model_only=True, **extraction_options(tmp_path)) as ranks:
        (output,) = ranks.generate(PROMPTS[3:4])
    saved = load_file(output.kv_transfer_params["hidden_states_path"])["hidden_states"]
    with torch.no_grad():
        result = M3Oracle(checkpoint()).model(torch.tensor(PROMPTS[3:4]), output_hidden_states=True)
    expected = torch.stack([result.hidden_states[layer][0] for layer in LAYERS], dim=1)
    torch.testing.assert_close(saved, expected, atol=1e-4, rtol=0)


@full
def test_a_decode_server_receives_both_caches_and_rolls_back_rejected_drafts():
    ngram = {"method": "ngram", "num_speculative_tokens": 5, "prompt_lookup_min": 1}
    decode = {
        "speculative_config": ngram | {"prompt_lookup_max": 2},
        "settings": FIXED_DRAFT_LENGTH,
    }
    with (
        transport_setup("tcp") as transport,
        pd_pair(checkpoint(), transport, {"tp": 2}, decode, "fail", **TEXT) as servers,
    ):
        outputs = servers.generate_concurrently(PROMPTS)
        computed = servers.decode.metric("prompt_tokens_by_source", ("source", "local_compute"))
        # With few tokens to choose from, some drafts are right and most are wrong.
        outputs += servers.decode.generate(PROMPTS[2:4], max_tokens=60, allowed_token_ids=[5, 6, 7])
        assert 10 < servers.decode.metric(ACCEPTED) < servers.decode.metric(DRAFTED) - 10
        servers.wait_until_drained()
    assert computed == len(PROMPTS)
    assert M3Oracle(checkpoint()).worst_error(outputs) < FLOAT32_BOUND


@full
def test_a_lora_adapter_agrees():
    targets = r".*language_model.*\.(q_proj|k_proj|o_proj|down_proj)"
    lora = make_lora(Oracle(M3Oracle(checkpoint()).model), seed=1, target_modules=targets)
    with cluster(checkpoint(), enable_lora=True, **TEXT) as ranks:
        outputs = ranks.generate([lora.asking(prompt) for prompt in PROMPTS])
    assert lora.oracle.worst_error(outputs) < FLOAT32_BOUND
    assert M3Oracle(checkpoint()).worst_error(outputs) > 0.1


@full
@pytest.mark.parametrize("layout", [{}, {"tp": 2}], ids=str)
def test_images_and_a_video_agree(layout):
    prompts, inputs = m3.vision_prompts()
    with cluster(checkpoint(), **m3.VISION_OPTIONS | layout) as ranks:
        outputs = ranks.generate(prompts, **m3.TEXT_TOKENS_ONLY)
    assert not [x for x in outputs if isinstance(x, str)]
    oracle = M3Oracle(checkpoint())
    for output, pixels in zip(outputs, inputs, strict=True):
        assert oracle.worst_error([output], **pixels) < FLOAT32_BOUND


@full
@pytest.mark.parametrize(
    ("text", "flags", "message"),
    [
        ({}, ["--block-size=64"], "blocks of 32 tokens, which KV cache blocks of 64 do not divide"),
        ({}, ["-tp=4", "-dcp=2"], "context parallelism (PCP or DCP) with MiniMax M3"),
        ({}, ["-pcp=2"], "context parallelism (PCP or DCP) with MiniMax M3"),
        ({}, ["--model-impl=transformers"], "MiniMax M3 with `--model-impl transformers`"),
        ({}, ['--speculative-config={"method":"mtp","num_speculative_tokens":1}'], "MTP modules"),
        ({"num_local_blocks": 0}, [], "index_local_blocks to be from 1 to index_topk_blocks"),
        ({"swiglu_alpha": 1.0}, [], "swiglu_alpha to be 1.702"),
        ({"use_gemma_norm": False}, [], "use_gemma_norm to be True"),
        ({"head_dim": 64}, [], "index_head_dim to be head_dim"),
    ],
    ids=str,
)
def test_piton_check_names_what_cannot_be_served(capsys, text, flags, message):
    m3.edit_config(model := m3.copy_of(checkpoint()), text_config=m3.text_config(**text))
    assert main(["check", model, *flags]) != 0
    assert message in " ".join(capsys.readouterr().out.split())


@full
def test_an_engine_refuses_blocks_that_span_two_selections():
    with pytest.raises(StartupError, match="Set --block-size to 32"):
        served(checkpoint(), block_size=64)


@full
@pytest.mark.parametrize("flags", [(), ("--chip=A3", "--dtype=bfloat16", "-tp=2")], ids=str)
def test_piton_check_reads_its_tensor_names(capsys, flags):
    assert main(["check", checkpoint(block_size=128), *flags]) == 0, capsys.readouterr()
    assert "Piton found no obstacle." in capsys.readouterr().out
