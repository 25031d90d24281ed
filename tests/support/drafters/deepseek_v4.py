"""A DeepSeek V4 checkpoint with DSpark layers, and their oracle, which transformers lacks."""

import json
from functools import cache, lru_cache
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from torch import nn
from transformers.models.deepseek_v4.modeling_deepseek_v4 import apply_rotary_pos_emb

from tests.support.checkpoints import write_checkpoint
from tests.support.families import new_folder
from tests.support.families.configs import CONFIGS
from tests.support.oracle import Oracle
from vllm_piton.selftest.checkpoints import randomize_weights

NUM_LAYERS, NUM_DRAFTS, NOISE_TOKEN_ID = 2, 5, 7
# The target's layers whose outputs are read. With PP 2, each stage has some.
TARGET_LAYER_IDS = [0, 2, 3]


def _predictable_target(config):
    """Write a target whose next token mostly follows from its last. Return it and its folder."""
    folder = write_checkpoint(config, new_folder("whole"))
    model = Oracle(folder).model.requires_grad_(False)
    factors = {"embed_tokens": 16, "o_b_proj": 1 / 4, "down_proj": 1 / 4, "lm_head": 2}
    for path, parameter in model.named_parameters():
        parameter *= next((factor for part, factor in factors.items() if part in path), 1)
    model.save_pretrained(folder)
    return model, Path(folder)


class DeepseekV4DSparkOracle:
    """DSpark in plain torch, on the modules of transformers' DeepSeek V4.

    `model` is the folder of a checkpoint with these layers, and `config` its `speculative_config`.
    Nothing is trained: the Markov head is the target without its layers, so that many drafts are
    right. With `own_vocab_layers`, DSpark has an embedding and an `lm_head` unlike the target's.
    """

    def __init__(self, own_vocab_layers=False):
        config = CONFIGS["deepseek_v4"]()
        self._target, self.model = _predictable_target(config)
        self.config = {"method": "dspark", "num_speculative_tokens": NUM_DRAFTS}
        size, self._window = config.hidden_size, config.sliding_window
        config.num_hidden_layers = NUM_LAYERS
        config.layer_types = ["sliding_attention"] * NUM_LAYERS
        config.mlp_layer_types = ["moe"] * NUM_LAYERS
        folder = write_checkpoint(config, new_folder("draft"))
        self._draft = Oracle(folder).model.requires_grad_(False)
        # The layers' share of the logits is enough to show an error, and to spoil some drafts.
        self._draft.model.norm.weight /= 4
        self._draft.save_pretrained(folder)
        if not own_vocab_layers:
            self._draft.model.embed_tokens = self._target.model.embed_tokens
            self._draft.lm_head = self._target.lm_head

        self._main = nn.ModuleDict(
            {
                "main_proj": nn.Linear(len(TARGET_LAYER_IDS) * size, size, bias=False),
                "main_norm": nn.RMSNorm(size, config.rms_norm_eps),
            }
        )
        randomize_weights(self._main)
        target = self._target.model
        self._markov_w1 = target.norm(target.embed_tokens.weight).bfloat16().float()
        self._markov_w2 = self._target.lm_head.weight.clone()
        self._add_to_checkpoint(load_file(Path(folder, "model.safetensors")), own_vocab_layers)
        # The drafts of one step all come from the same block.
        self._block_logits = lru_cache(64)(self._compute_block)

    def _add_to_checkpoint(self, stored, own_vocab_layers):
        last, size = f"mtp.{NUM_LAYERS - 1}.", self._markov_w1.shape[1]
        added = {f"mtp.0.{name}": x for name, x in self._main.state_dict().items()} | {
            f"{last}markov_head.markov_w1.weight": self._markov_w1,
            f"{last}markov_head.markov_w2.weight": self._markov_w2,
            f"{last}confidence_head.proj.weight": torch.ones(1, 2 * size),
        }
        for name, tensor in stored.items():
            name = name.removeprefix("model.")
            if name.startswith("layers."):
                added[name.replace("layers.", "mtp.", 1)] = tensor
            elif not name.startswith(("embed", "head")):
                added[last + name] = tensor
            elif own_vocab_layers:
                added["mtp.0.embed.weight" if "embed" in name else last + name] = tensor
        save_file(load_file(file := self.model / "model.safetensors") | added, file)
        settings = {
            "n_mtp_layers": NUM_LAYERS,
            "dspark_block_size": NUM_DRAFTS,
            "dspark_markov_rank": size,
            "dspark_noise_token_id": NOISE_TOKEN_ID,
            "dspark_target_layer_ids": TARGET_LAYER_IDS,
        }
        file = self.model / "config.json"
        file.write_text(json.dumps(json.loads(file.read_text()) | settings))

    def _context(self, tokens):
        """Return what the keys of `tokens` are computed from, [1, len(tokens), hidden_size]."""
        layers, means = self._target.model.layers, []
        hooks = [
            layers[index].register_forward_hook(lambda *args: means.append(args[-1].mean(2)))
            for index in TARGET_LAYER_IDS
        ]
        self._target(torch.tensor([tokens]), use_cache=False)
        for hook in hooks:
            hook.remove()
        return self._main.main_norm(self._main.main_proj(torch.cat(means, -1)))

    def _attend(self, attn, x, context, cos, sin):
        """Attend from each token of the block `x` to all of `context`, and to all of the block."""
        keys = attn.kv_norm(attn.kv_proj(torch.cat((context, x), 1)))
        keys = apply_rotary_pos_emb(keys[:, None], cos, sin)
        cos, sin = cos[:, -NUM_DRAFTS:], sin[:, -NUM_DRAFTS:]
        query = attn.q_b_proj(attn.q_a_norm(attn.q_a_proj(x))).unflatten(-1, (-1, attn.head_dim))
        query = apply_rotary_pos_emb(attn.q_b_norm(query.transpose(1, 2)), cos, sin)
        scores = query @ keys.mT * attn.head_dim**-0.5
        sinks = attn.sinks[None, :, None, None].expand(1, -1, NUM_DRAFTS, 1)
        output = torch.cat((scores, sinks), -1).softmax(-1)[..., :-1] @ keys
        output = apply_rotary_pos_emb(output, cos, -sin).transpose(1, 2)
        grouped = output.reshape(1, NUM_DRAFTS, attn.config.o_groups, -1)
        return attn.o_b_proj(attn.o_a_proj(grouped).flatten(2))

    @torch.no_grad()
    def _compute_block(self, tokens):
        model, start = self._draft.model, len(tokens) - 1
        context = self._context(tokens[:-1])[:, -self._window :]
        ids = torch.tensor([[tokens[-1], *[NOISE_TOKEN_ID] * (NUM_DRAFTS - 1)]])
        positions = torch.arange(start - context.shape[1], start + NUM_DRAFTS)[None]
        cos, sin = model.rotary_emb(context, position_ids=positions, layer_type="main")
        streams = model.embed_tokens(ids)[:, :, None].repeat(1, 1, model.config.hc_mult, 1)
        for layer in model.layers:
            post, mix, x = layer.attn_hc(streams)
            x = self._attend(layer.self_attn, layer.input_layernorm(x), context, cos, sin)
            streams = post[..., None] * x[:, :, None] + mix.mT @ streams
            post, mix, x = layer.ffn_hc(streams)
            x = layer.mlp(layer.post_attention_layernorm(x), input_ids=ids)
            streams = post[..., None] * x[:, :, None] + mix.mT @ streams
        return self._draft.lm_head(model.norm(model.hc_head(streams)))[0]

    def logits(self, tokens, drafts):
        """Return DSpark's logits [vocab_size] for the token after `tokens` and `drafts`."""
        bias = self._markov_w2 @ self._markov_w1[[*tokens, *drafts][-1]]
        return self._block_logits(tuple(tokens))[len(drafts)] + bias


deepseek_v4_dspark = cache(DeepseekV4DSparkOracle)
