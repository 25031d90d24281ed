"""Drafters fit a target that ModelSlim has rotated, and MTP keeps a head that is its own."""

import json
import shutil
from types import SimpleNamespace

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from tests.support.checkpoints import write_checkpoint
from tests.support.drafters.checks import (
    GREEDY,
    PROMPTS,
    acceptance_rate,
    drafter_errors,
    spec_decode_cluster,
)
from tests.support.drafters.training import trained_drafter
from tests.support.families.configs import MLA_MOE
from tests.support.families.draft import with_mtp_layer
from tests.support.oracle import FLOAT32_BOUND, Oracle

pytestmark = pytest.mark.full
# The projections that read each norm of a layer.
READERS = {
    "input_layernorm": ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
    "post_attention_layernorm": ("mlp.gate_proj", "mlp.up_proj"),
}
# The published widths, with one layer and two experts.
GLM_5 = MLA_MOE | {
    "hidden_size": 6144,
    "moe_intermediate_size": 2048,
    "num_attention_heads": 64,
    "num_key_value_heads": 64,
    "q_lora_rank": 2048,
    "qk_nope_head_dim": 192,
    "v_head_dim": 256,
    "index_n_heads": 32,
    "num_hidden_layers": 1,
    "first_k_dense_replace": 0,
    "mlp_layer_types": ["sparse"],
    "n_routed_experts": 2,
    "n_group": 1,
}


def as_modelslim(model, folder, tensors, description):
    """Save `tensors` as a ModelSlim checkpoint in float, and return its folder."""
    shutil.copytree(model, folder, dirs_exist_ok=True)
    save_file({name: x.contiguous() for name, x in tensors.items()}, folder / "model.safetensors")
    description |= dict.fromkeys(tensors, "FLOAT")
    (folder / "quant_model_description.json").write_text(json.dumps(description))
    return str(folder)


def assert_drafts_as(trained, reference, **options):
    with spec_decode_cluster(trained, **options) as ranks:
        ranks.generate(PROMPTS, [GREEDY])
        assert max(drafter_errors(ranks, reference)) < FLOAT32_BOUND
        assert acceptance_rate(ranks) > 0.3


@pytest.mark.parametrize("tp", [1, 2])
def test_eagle3_drafts_for_a_rotated_target_as_for_the_original(tmp_path, tp):
    trained = trained_drafter("eagle3", "dense")
    tensors = load_file(f"{trained.model}/model.safetensors")
    size, generator = len(tensors["model.norm.weight"]), torch.Generator().manual_seed(0)
    rotation = torch.linalg.qr(torch.randn(size, size, generator=generator)).Q.contiguous()

    def fold(norm, *readers):
        for name in readers:
            tensors[f"{name}.weight"] = tensors[f"{name}.weight"] * tensors[norm] @ rotation
        tensors[norm] = torch.ones(size)

    fold("model.norm.weight", "lm_head")
    tensors["model.embed_tokens.weight"] = tensors["model.embed_tokens.weight"] @ rotation
    for layer in (f"model.layers.{index}." for index in range(4)):
        for norm, readers in READERS.items():
            fold(f"{layer}{norm}.weight", *(layer + name for name in readers))
        for name in (f"{layer}self_attn.o_proj.weight", f"{layer}mlp.down_proj.weight"):
            tensors[name] = rotation.T @ tensors[name]
    (tmp_path / "optional").mkdir()
    save_file({"global_rotation": rotation}, tmp_path / "optional/quarot.safetensors")
    quarot = {"rotation_map": {"global_rotation": "optional/quarot.safetensors"}}
    rotated = as_modelslim(trained.model, tmp_path, tensors, {"optional": {"quarot": quarot}})
    assert_drafts_as(trained._replace(model=rotated), trained, tp=tp)


def with_rotated_mtp_input(model, folder):
    """Copy a checkpoint. The copy's MTP layer rotates its input, and doubles its logits."""
    tensors = load_file(f"{model}/model.safetensors")
    (layer,) = (name.removesuffix("hnorm.weight") for name in tensors if "hnorm" in name)
    size = len(tensors["model.norm.weight"])
    # A permutation is a rotation that the norm's weight can follow.
    order = torch.randperm(size, generator=torch.Generator().manual_seed(0))
    save_file({"rot.weight": torch.eye(size)[order]}, folder / "rot.safetensors")
    tensors[f"{layer}hnorm.weight"] = tensors[f"{layer}hnorm.weight"][order]
    tensors[f"{layer}eh_proj.weight"][:, size:] = tensors[f"{layer}eh_proj.weight"][:, size + order]
    head = f"{layer}shared_head.head.weight"
    tensors[head] = 2 * tensors.get(head, tensors["lm_head.weight"])
    return as_modelslim(model, folder, tensors, {"is_rot_used": True})


def test_mtp_rotates_its_input_and_uses_its_own_head(tmp_path):
    trained = trained_drafter("mtp", "deepseek")
    rotated = trained._replace(model=with_rotated_mtp_input(trained.model, tmp_path))
    assert_drafts_as(rotated, SimpleNamespace(logits=lambda *args: 2 * trained.logits(*args)))


def test_a_rotated_checkpoint_with_the_widths_of_glm_5_drafts_as_its_original(tmp_path):
    source = write_checkpoint(transformers.GlmMoeDsaConfig(**GLM_5), tmp_path / "source")
    original, logits, host_work = with_mtp_layer("deepseek_v32", source), [], []
    (tmp_path / "rotated").mkdir()
    for model in (original, with_rotated_mtp_input(original, tmp_path / "rotated")):
        drafter = SimpleNamespace(
            model=model, config={"method": "mtp", "num_speculative_tokens": 1}
        )
        with spec_decode_cluster(drafter) as ranks:
            outputs = ranks.generate(PROMPTS[3:4], [GREEDY])
            (records,) = ranks.ask("take_draft_logits")
            host_work += ranks.ask("host_work")
        logits.append(torch.stack([record[2] for record in records]))
    # vLLM's MTP layer masks position 0 with torch's operators, rotated or not.
    assert host_work[0] == host_work[1]
    assert not any(work for name, work in host_work[1].items() if "drafter" not in name)
    assert (logits[1] - 2 * logits[0]).abs().max() < FLOAT32_BOUND
    assert Oracle(source).worst_error(outputs) < FLOAT32_BOUND
    for folder in (original, tmp_path):
        shutil.rmtree(folder)
