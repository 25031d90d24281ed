"""Tiny GLM-5.3 checkpoints and drafters, with their oracles."""

import json
from copy import deepcopy
from pathlib import Path
from types import SimpleNamespace

import torch
import transformers
from safetensors.torch import load_file, save_file
from torch import nn

from tests.support.checkpoints import write_checkpoint
from tests.support.drafters.networks import NUM_DRAFTS, Eagle3
from tests.support.families.configs import DENSE, GLM5_NEXT
from tests.support.families.ties import DSAOracle
from vllm_piton.selftest.checkpoints import randomize_weights

LAYERS = "model.language_model.layers."
_TOWER = {
    "depth": 2,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_heads": 2,
    "out_hidden_size": 128,
    "projection_intermediate_size": 160,
    "swiglu_limit": 1.5,
}


def config(text=(), **others):
    """Return the config of a tiny model, with the changes `text` to its language model."""
    text_config = deepcopy(GLM5_NEXT) | dict(text)
    return transformers.Glm5NextConfig(text_config=text_config, vision_config=_TOWER, **others)


def edit_config(folder, text=(), **others):
    """Change keys of a checkpoint's config.json: `text` in its `text_config`, `others` outside."""
    stored = json.loads((file := Path(folder, "config.json")).read_text()) | others
    stored["text_config"] |= dict(text)
    file.write_text(json.dumps(stored))


def edit_tensors(folder, change):
    """Replace a checkpoint's tensors by name with what `change` makes of them."""
    tensors = change(load_file(file := Path(folder, "model.safetensors")))
    save_file({name: x.clone() for name, x in tensors.items()}, file, {"format": "pt"})


def write(folder, text=(), **others):
    """Write a checkpoint with the published tensor names, to be served without a processor."""
    write_checkpoint(config(text, **others), folder, transformers.AutoModelForImageTextToText)
    edit_config(folder, architectures=["Glm5NextForCausalLM"])
    return str(folder)


def oracle(folder, dtype=torch.float32):
    """Return transformers' model of a checkpoint."""
    model = transformers.Glm5NextForConditionalGeneration.from_pretrained(
        folder, dtype=dtype, attn_implementation="eager", experts_implementation="eager"
    )
    return DSAOracle(model)


class _PlainResidual(nn.Module):
    """In the place of a hyper-connection, keeps all streams equal to a plain residual."""

    def forward(self, streams):
        return torch.ones(streams.shape[:3]), torch.eye(streams.shape[2]), streams[:, :, 0]


def remove_hyper_connections(model):
    """Give each layer of transformers' `model` a plain residual."""
    for layer in model.model.language_model.layers:
        layer.attn_hc = layer.ffn_hc = _PlainResidual()


class MTPOracle:
    """GLM-5.3's MTP layer, built from a transformers model of one layer.

    `model` is the folder of a checkpoint with this layer, and `config` is its `speculative_config`.
    """

    def __init__(self, folder):
        self.model = write(folder / "whole", {"num_nextn_predict_layers": 1})
        self.config = {"method": "mtp", "num_speculative_tokens": 2}
        self._target = oracle(self.model).model
        one = {"layer_types": ["deepseek_sparse_attention"], "mlp_layer_types": ["sparse"]}
        draft = oracle(write(folder / "draft", one | {"num_hidden_layers": 1})).model
        remove_hyper_connections(draft)
        self._layer, size = draft.model.language_model, GLM5_NEXT["hidden_size"]
        self._inputs = nn.ModuleDict(
            {name: nn.RMSNorm(size, self._layer.config.rms_norm_eps) for name in ("enorm", "hnorm")}
            | {"eh_proj": nn.Linear(2 * size, size, bias=False)}
        )
        randomize_weights(self._inputs)

        added = self._inputs.state_dict() | {
            "shared_head.norm.weight": self._layer.norm.weight.data
        }
        for name, tensor in load_file(folder / "draft" / "model.safetensors").items():
            if name.startswith(LAYERS) and ".hc_" not in name:
                added[name.removeprefix(f"{LAYERS}0.")] = tensor
        prefix = f"{LAYERS}{GLM5_NEXT['num_hidden_layers']}."
        edit_tensors(self.model, lambda x: x | {prefix + name: t for name, t in added.items()})

    @torch.no_grad()
    def logits(self, tokens, drafts):
        """Return the MTP layer's logits [vocab_size] for the token after `tokens` and `drafts`."""
        target, inputs = self._target.model.language_model, self._inputs
        states = target(torch.tensor([tokens[:-1]]), use_cache=False).last_hidden_state[0]
        for count in range(len(drafts) + 1):
            embeds = target.embed_tokens(torch.tensor([*tokens[1:], *drafts[:count]]))
            embeds[0] = 0
            x = inputs.eh_proj(torch.cat((inputs.enorm(embeds), inputs.hnorm(states)), dim=1))
            outputs = self._layer(inputs_embeds=x[None], use_cache=False).last_hidden_state[0]
            states = torch.cat((states, outputs[-1:]))
        return self._target.lm_head(states[-1])


class Eagle3Oracle:
    """A random EAGLE-3 drafter, saved in `folder`, for the checkpoint `model`."""

    def __init__(self, model, folder):
        self.model, self._target = model, oracle(model).model
        self.config = {
            "method": "eagle3",
            "model": str(folder),
            "num_speculative_tokens": NUM_DRAFTS,
        }
        like_target = SimpleNamespace(
            config=transformers.LlamaConfig(**DENSE),
            get_input_embeddings=self._target.get_input_embeddings,
            lm_head=self._target.lm_head,
        )
        randomize_weights(drafter := Eagle3(like_target).requires_grad_(False))
        drafter.config.save_pretrained(folder)
        save_file(drafter.state_dict(), folder / "model.safetensors")
        self._drafter = drafter

    @torch.no_grad()
    def logits(self, tokens, drafts):
        """Return the drafter's logits [vocab_size] for the token after `tokens` and `drafts`."""
        tokens, drafts = torch.tensor([tokens]), torch.tensor([drafts], dtype=torch.int64)
        *streams, _ = self._target(tokens[:, :-1], output_hidden_states=True).hidden_states
        return self._drafter(tokens, [x.mean(2) for x in streams], drafts)[0, -1]
