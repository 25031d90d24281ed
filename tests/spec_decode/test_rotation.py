"""Drafters fit a target that ModelSlim has rotated, and MTP keeps a head that is its own."""

import json
import shutil
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.support.drafters.checks import (
    GREEDY,
    PROMPTS,
    acceptance_rate,
    drafter_errors,
    spec_decode_cluster,
)
from tests.support.drafters.training import trained_drafter
from tests.support.oracle import FLOAT32_BOUND

pytestmark = pytest.mark.full
# The projections that read each norm of a layer.
READERS = {
    "input_layernorm": ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
    "post_attention_layernorm": ("mlp.gate_proj", "mlp.up_proj"),
}


def as_modelslim(trained, folder, tensors, description):
    """Save `tensors` as a ModelSlim checkpoint in float, and return the drafter with it."""
    shutil.copytree(trained.model, folder, dirs_exist_ok=True)
    save_file({name: x.contiguous() for name, x in tensors.items()}, folder / "model.safetensors")
    description |= dict.fromkeys(tensors, "FLOAT")
    (folder / "quant_model_description.json").write_text(json.dumps(description))
    return trained._replace(model=str(folder))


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
    rotated = as_modelslim(trained, tmp_path, tensors, {"optional": {"quarot": quarot}})
    assert_drafts_as(rotated, trained, tp=tp)


def test_mtp_rotates_its_input_and_uses_its_own_head(tmp_path):
    trained = trained_drafter("mtp", "deepseek")
    tensors = load_file(f"{trained.model}/model.safetensors")
    (layer,) = (name.removesuffix("hnorm.weight") for name in tensors if "hnorm" in name)
    size = len(tensors["model.norm.weight"])
    # A permutation is a rotation that the norm's weight can follow.
    order = torch.randperm(size, generator=torch.Generator().manual_seed(0))
    save_file({"rot.weight": torch.eye(size)[order]}, tmp_path / "rot.safetensors")
    tensors[f"{layer}hnorm.weight"] = tensors[f"{layer}hnorm.weight"][order]
    tensors[f"{layer}eh_proj.weight"][:, size:] = tensors[f"{layer}eh_proj.weight"][:, size + order]
    tensors[f"{layer}shared_head.head.weight"] *= 2
    rotated = as_modelslim(trained, tmp_path, tensors, {"is_rot_used": True})
    assert_drafts_as(rotated, SimpleNamespace(logits=lambda *args: 2 * trained.logits(*args)))
