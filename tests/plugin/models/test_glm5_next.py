"""What GLM-5.3 has beyond the other families: its variants, its checkpoints and its drafters."""

import json
import re

import pytest
import torch

from tests.support.checkpoints import random_prompts
from tests.support.cluster import cluster
from tests.support.disaggregation import pd_pair, transport_setup
from tests.support.drafters.checks import (
    ACCEPTED,
    FIXED_DRAFT_LENGTH,
    drafter_errors,
    spec_decode_cluster,
)
from tests.support.engines import core_of, engine, generate, worker_of
from tests.support.families import assert_rounds_within_bound, checkpoint, glm5_next, images, oracle
from tests.support.families.adapters import make_lora
from tests.support.families.quantized import quantized_and_dequantized
from tests.support.inspection import host_work
from tests.support.oracle import FLOAT32_BOUND, Oracle, all_tokens
from vllm_piton.cli.main import main
from vllm_piton.errors import StartupError

pytestmark = pytest.mark.full
FAMILY = "glm5_next"
# Some end in a pool, and the last two are longer than `index_topk`.
PROMPTS = random_prompts(1, 3, 32, 101, 150)
KDA, SPARSE = "linear_attention", "deepseek_sparse_attention"
SHARED = {
    "layer_types": [KDA, SPARSE, SPARSE, KDA],
    "indexer_types": ["full", "full", "shared", "full"],
}


def served(model, **options):
    with engine(str(model), **options) as llm:
        assert not any(host_work(worker_of(llm)).values())
        return generate(llm, PROMPTS, prompt_logprobs=2)


def test_the_indexers_selection_shows_in_the_logprobs():
    """Otherwise the tests of this family could pass with dense attention."""
    sparse, dense = oracle(FAMILY), oracle(FAMILY)
    for layer in dense.model.model.language_model.layers[1::2]:
        layer.self_attn.indexer.index_topk = 256
    errors = (sparse.logits(PROMPTS[-1]) - dense.logits(PROMPTS[-1])).abs().amax(1)
    assert errors[:43].max() < FLOAT32_BOUND < errors[43:].min()


def test_the_other_values_of_the_config_agree(tmp_path):
    text = SHARED | {
        "index_kpool": 16,
        "index_topk": 48,
        "attention_bias": True,
        "linear_attn_config": {"num_heads": 4, "head_dim": 32, "safe_gate": False},
        "linear_lower_bound": None,
        "n_routed_experts": 6,
        "n_group": 2,
        "hc_mult": 3,
    }
    model = glm5_next.write(tmp_path, text, tie_word_embeddings=True)
    assert glm5_next.oracle(model).worst_error(served(model)) < FLOAT32_BOUND


def test_a_context_beyond_the_published_top_k_agrees(tmp_path):
    model = glm5_next.write(tmp_path, {"index_topk": 2048, "max_position_embeddings": 4096})
    with engine(model, max_model_len=2560, max_num_batched_tokens=1000) as llm:
        outputs = generate(llm, random_prompts(2400), prompt_logprobs=1)
    assert glm5_next.oracle(model).worst_error(outputs) < FLOAT32_BOUND


def test_a_model_without_hyper_connections_agrees(tmp_path):
    expected = glm5_next.oracle(model := glm5_next.write(tmp_path, {"mhc": False}))
    glm5_next.remove_hyper_connections(expected.model)
    glm5_next.edit_tensors(model, lambda x: {k: v for k, v in x.items() if ".hc_" not in k})
    assert expected.worst_error(served(model)) < FLOAT32_BOUND


def test_a_text_checkpoint_with_the_names_of_transformers_modules_agrees(tmp_path):
    expected = glm5_next.oracle(model := glm5_next.write(tmp_path))
    text = json.loads((file := tmp_path / "config.json").read_text())["text_config"]
    file.write_text(json.dumps(text | {"architectures": ["Glm5NextForCausalLM"]}))

    def as_in_transformers(stored):
        tensors = {k: x for k, x in expected.model.state_dict().items() if ".experts." not in k}
        tensors |= {k: x for k, x in stored.items() if ".experts." in k}
        return {
            k.replace("language_model.", ""): x for k, x in tensors.items() if "visual" not in k
        }

    glm5_next.edit_tensors(model, as_in_transformers)
    assert expected.worst_error(served(model)) < FLOAT32_BOUND


def test_block_fp8_agrees():
    quantized, dequantized = quantized_and_dequantized(FAMILY)
    assert glm5_next.oracle(dequantized).worst_error(served(quantized)) < FLOAT32_BOUND


def test_the_latents_and_the_pools_can_be_int8():
    outputs = served(checkpoint(FAMILY), kv_cache_dtype="int8_per_token_head")
    assert_rounds_within_bound(outputs, FAMILY, torch.bfloat16)


def test_blocks_grow_to_the_kda_states_so_that_none_is_mostly_padding(tmp_path):
    kda = {"num_heads": 2, "head_dim": 128}
    text = {"layer_types": [KDA] * 3 + [SPARSE], "linear_attn_config": kda}
    with engine(model := glm5_next.write(tmp_path, text), enable_prefix_caching=True) as llm:
        groups = core_of(llm).scheduler.kv_cache_config.kv_cache_groups
        outputs = generate(llm, PROMPTS) + generate(llm, PROMPTS[-1:])

    # A state is 137 KiB, and a token's latent is 2 KiB.
    assert {group.block_size for group in groups} == {96} == {outputs[-1].num_cached_tokens}
    (latents,) = (x for x in groups if "model.layers.3.self_attn.attn" in x.layer_names)
    assert all(group.page_size_bytes <= latents.page_size_bytes for group in groups)
    assert glm5_next.oracle(model).worst_error(outputs) < FLOAT32_BOUND


@pytest.mark.parametrize("layout", [{}, {"tp": 2, "ep": True}, {"pp": 2}], ids=str)
def test_it_drafts_with_its_mtp_layer(tmp_path, layout):
    mtp = glm5_next.MTPOracle(tmp_path)
    if layout:
        glm5_next.edit_config(mtp.model, architectures=["Glm5NextForConditionalGeneration"])
        layout = layout | {"language_model_only": True}
    with spec_decode_cluster(mtp, enable_prefix_caching=True, **layout) as ranks:
        outputs = ranks.generate(PROMPTS[1::2], max_tokens=6)
        outputs += ranks.generate(PROMPTS[3:4], max_tokens=3)
        assert max(drafter_errors(ranks, mtp)) < FLOAT32_BOUND
        assert not any(ranks.ask("host_work")[-1].values())
    assert outputs[-1].num_cached_tokens >= 64
    assert oracle(FAMILY).worst_error(outputs) < FLOAT32_BOUND


def test_ngram_drafts_may_end_pools_and_be_rejected():
    ngram = {"method": "ngram", "num_speculative_tokens": 5, "prompt_lookup_min": 1}
    options = {"speculative_config": ngram | {"prompt_lookup_max": 2}}
    with cluster(checkpoint(FAMILY), settings=FIXED_DRAFT_LENGTH, **options) as ranks:
        # With few tokens to choose from, some drafts are right and most are wrong.
        outputs = ranks.generate(PROMPTS, max_tokens=60, allowed_token_ids=[5, 6, 7])
        assert ranks.metric(ACCEPTED) > 20
    assert oracle(FAMILY).worst_error(outputs) < FLOAT32_BOUND


@pytest.mark.parametrize("pp", [1, 2])
def test_eagle3_reads_the_means_of_the_streams(tmp_path, pp):
    eagle3 = glm5_next.Eagle3Oracle(checkpoint(FAMILY), tmp_path)
    with spec_decode_cluster(eagle3, pp=pp) as ranks:
        outputs = ranks.generate(PROMPTS[1::2], max_tokens=5)
        assert max(drafter_errors(ranks, eagle3)) < FLOAT32_BOUND
    assert oracle(FAMILY).worst_error(outputs) < FLOAT32_BOUND


def test_an_incomplete_pool_is_transferred_after_a_prefix_hit():
    """A hit brings none of the keys that wait for their pool, although their window reaches it."""
    prompts = [PROMPTS[-1][:64] + tail for tail in random_prompts(9, 1, 2, 3, 4, 6, seed=1)]
    options = {"enable_prefix_caching": True}
    with (
        transport_setup("tcp") as transport,
        pd_pair(checkpoint(FAMILY), transport, {}, {"tp": 2}, "fail", **options) as servers,
    ):
        outputs = servers.generate_sequentially(prompts)
        assert servers.prefill.metric("prefix_cache_hits") >= 4 * 64
        servers.wait_until_drained()
    assert oracle(FAMILY).worst_error(outputs) < FLOAT32_BOUND


def test_a_lora_adapter_agrees():
    names = "q_proj|f_a_proj|f_b_proj|q_a_proj|q_b_proj|o_proj|wq_b|wk|weights_proj|down_proj"
    targets = rf".*language_model.*(self_attn|mlp).*\.({names})"
    lora = make_lora(Oracle(oracle(FAMILY).model), seed=1, target_modules=targets)
    with cluster(checkpoint(FAMILY), enable_lora=True) as ranks:
        outputs = ranks.generate([lora.asking(prompt) for prompt in PROMPTS])
    assert lora.oracle.worst_error(outputs) < FLOAT32_BOUND
    tokens = all_tokens(outputs[-1])
    assert (lora.oracle.logits(tokens) - oracle(FAMILY).logits(tokens)).abs().max() > 0.1


@pytest.mark.parametrize("layout", [{"tp": 2}, {"pp": 2}], ids=str)
def test_images_agree_on_several_ranks_and_a_video_fails_alone(layout):
    prompts = images.prompts(FAMILY)[:2]
    frames = torch.zeros(2, 56, 56, 3, dtype=torch.uint8).numpy(), {"fps": 1}
    video = {"prompt": "<|video|>", "multi_modal_data": {"video": [frames]}}
    with cluster(images.checkpoint(FAMILY), **images.OPTIONS | layout) as ranks:
        failed, *outputs = ranks.generate([video, *prompts], **images.TEXT_TOKENS_ONLY)
    assert "At most 0 video" in failed
    assert images.ImageOracle.of(FAMILY, prompts, outputs).worst_error(outputs) < FLOAT32_BOUND


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ({"index_kpool_always_select_tail": False}, "index_kpool_always_select_tail to be true"),
        ({"index_kpool": 1}, "index_kpool to be at least 2"),
        ({"index_kpool": 5}, "--block-size is 32.* a multiple of 5"),
        ({"hidden_act": "gelu"}, "hidden_act to be silu"),
        ({"indexer_types": ["shared"] * 4}, "Layer 1 reuses .* Correct indexer_types"),
    ],
)
def test_a_model_that_it_cannot_serve_is_refused(tmp_path, text, message):
    glm5_next.edit_config(model := glm5_next.write(tmp_path), text)
    with pytest.raises(StartupError, match=message), engine(model):
        pass


def test_a_stage_that_begins_without_an_indexer_is_refused(tmp_path, capsys):
    with pytest.raises(RuntimeError), cluster(glm5_next.write(tmp_path, SHARED), pp=2):
        pass
    assert re.search("Layer 2 reuses .* VLLM_PP_LAYER_PARTITION", capsys.readouterr().out)


@pytest.mark.parametrize("flags", [(), ("--chip=A3", "--dtype=bfloat16", "-tp=2")], ids=str)
def test_piton_check_reads_its_tensor_names(capsys, flags):
    assert main(["check", images.checkpoint(FAMILY), *flags]) == 0, capsys.readouterr()
    report = capsys.readouterr().out
    assert "Glm5NextForConditionalGeneration" in report and "Piton found no obstacle." in report
