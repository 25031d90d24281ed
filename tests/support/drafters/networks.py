"""Each kind of learned drafter in plain torch, without a cache, under its published names.

`forward(tokens, states, drafts)` scores the token after `tokens`, and the one after each draft.
`states` are the target's for all but the last of `tokens`: after 0, 1, ... layers, then normed.
"""

from copy import deepcopy

import torch
import transformers
from torch import nn
from torch.nn.functional import scaled_dot_product_attention, silu

EPSILON, THETA, MASK = 1e-6, 10000.0, 7
# After how many layers the target's states are read.
TAPPED = 0, 1, 3
# The drafts of a block.
DRAFTS = 3


def _linear(inputs, outputs):
    return nn.Linear(inputs, outputs, bias=False)


def _one_layer(config, **changes):
    own = deepcopy(config)
    vars(own).update(num_hidden_layers=1, **changes)
    return own


def llama_config(target, **changes):
    names = "vocab_size hidden_size intermediate_size num_attention_heads num_key_value_heads"
    sizes = {name: getattr(target, name) for name in (*names.split(), "head_dim")}
    own = {"num_hidden_layers": 1, "max_position_embeddings": 512, "rms_norm_eps": EPSILON}
    return (
        sizes | own | {"rope_parameters": {"rope_type": "default", "rope_theta": THETA}} | changes
    )


def _body(config):
    return transformers.AutoModel.from_config(
        config, attn_implementation="eager", experts_implementation="eager"
    )


class Drafter(nn.Module):
    def __init__(self, target):
        super().__init__()
        # In a tuple, so that they are no part of this checkpoint.
        self.borrowed = target.get_input_embeddings(), target.lm_head
        self.width = target.config.hidden_size


class DraftModel(Drafter):
    def __init__(self, target, config):
        super().__init__(target)
        self.own = transformers.AutoModelForCausalLM.from_config(
            config, attn_implementation="eager", experts_implementation="eager"
        )

    def forward(self, tokens, states, drafts):
        return self.own(torch.cat((tokens, drafts), 1), logits_to_keep=1 + drafts.shape[1]).logits


class _Chained(Drafter):
    """A row has a state and the token after it. A draft's row has the drafter's own last state."""

    def forward(self, tokens, states, drafts):
        following, given, logits = tokens[:, 1:], self.read(states), []
        for depth in range(1 + drafts.shape[1]):
            state = self.rows(self.borrowed[0](following), given)[:, -1:]
            logits.append(self.head(state))
            following = torch.cat((following, drafts[:, depth : depth + 1]), 1)
            given = torch.cat((given, state), 1)
        return torch.cat(logits, 1)

    def read(self, states):
        return states[-1]

    def head(self, state):
        return self.borrowed[1](state)


class Eagle(_Chained):
    def __init__(self, target):
        super().__init__(target)
        self.config = transformers.LlamaConfig(
            **llama_config(target.config), architectures=["LlamaForCausalLM"]
        )
        self.fc, self.body = _linear(2 * self.width, self.width), _body(self.config)
        self.body.layers[0].input_layernorm = self.body.norm = nn.Identity()
        self.body.embed_tokens = deepcopy(self.borrowed[0])

    def rows(self, embedded, states):
        return self.body(inputs_embeds=self.fc(torch.cat((embedded, states), -1)))[0]


class Mtp(_Chained):
    def __init__(self, target):
        super().__init__(target)
        self.enorm, self.hnorm = (nn.RMSNorm(self.width, EPSILON) for _ in range(2))
        self.eh_proj = _linear(2 * self.width, self.width)
        self.body = _body(_one_layer(target.config, first_k_dense_replace=0))

    def rows(self, embedded, states):
        # vLLM blanks the first row's token.
        embedded = embedded * (torch.arange(embedded.shape[1]) > 0)[:, None]
        joined = torch.cat((self.enorm(embedded), self.hnorm(states)), -1)
        return self.body(inputs_embeds=self.eh_proj(joined))[0]


def _rotated(x, first):
    half = x.shape[-1] // 2
    angles = torch.arange(first, first + x.shape[2])[:, None] * THETA ** (
        -torch.arange(half) / half
    )
    turned = torch.complex(x[..., :half], x[..., half:]) * torch.polar(torch.ones(()), angles)
    return torch.cat((turned.real, turned.imag), -1)


class _Attention(nn.Module):
    def __init__(self, config, inputs, normed):
        super().__init__()
        self.size = size = config.head_dim
        self.q_proj = _linear(inputs, config.num_attention_heads * size)
        self.k_proj = _linear(inputs, config.num_key_value_heads * size)
        self.v_proj = _linear(inputs, config.num_key_value_heads * size)
        self.o_proj = _linear(config.num_attention_heads * size, config.hidden_size)
        self.q_norm, self.k_norm = (
            nn.RMSNorm(size, EPSILON) if normed else nn.Identity() for _ in range(2)
        )

    def forward(self, x, everything, causal, window=None):
        """`x` are the last rows of `everything`."""
        query, key, value = (
            each.unflatten(-1, (-1, self.size)).transpose(1, 2)
            for each in (self.q_proj(x), self.k_proj(everything), self.v_proj(everything))
        )
        first, places = everything.shape[1] - x.shape[1], torch.arange(everything.shape[1])
        query, key = _rotated(self.q_norm(query), first), _rotated(self.k_norm(key), 0)
        behind = places[first:, None] - places
        seen = ((behind >= 0) | (not causal)) & (behind.abs() < (window or len(places)))
        mixed = scaled_dot_product_attention(query, key, value, seen, enable_gqa=True)
        return self.o_proj(mixed.transpose(1, 2).flatten(2))


class _Layer(nn.Module):
    def __init__(self, config, inputs, normed):
        super().__init__()
        width, inner = config.hidden_size, config.intermediate_size
        self.self_attn = _Attention(config, inputs, normed)
        self.input_layernorm = nn.RMSNorm(width, EPSILON)
        self.post_attention_layernorm = nn.RMSNorm(width, EPSILON)
        sides = {"gate": (width, inner), "up": (width, inner), "down": (inner, width)}
        self.mlp = nn.ModuleDict({f"{name}_proj": _linear(*own) for name, own in sides.items()})

    def with_mlp(self, x):
        mlp, normed = self.mlp, self.post_attention_layernorm(x)
        return x + mlp.down_proj(silu(mlp.gate_proj(normed)) * mlp.up_proj(normed))


class Eagle3(_Chained):
    """Its head lacks every tenth token."""

    def __init__(self, target):
        super().__init__(target)
        self.vocabulary = target.config.vocab_size
        known = torch.tensor([token for token in range(self.vocabulary) if token % 10])
        self.register_buffer("d2t", known - torch.arange(len(known)))
        self.config = transformers.LlamaConfig(
            **llama_config(target.config),
            architectures=["LlamaForCausalLM"],
            draft_vocab_size=len(known),
            eagle_aux_hidden_state_layer_ids=list(TAPPED),
        )
        self.fc = _linear(len(TAPPED) * self.width, self.width)
        self.midlayer = _Layer(self.config, 2 * self.width, normed=False)
        self.midlayer.hidden_norm, self.norm = (nn.RMSNorm(self.width, EPSILON) for _ in range(2))
        self.lm_head = _linear(self.width, len(known))

    def read(self, states):
        return self.fc(torch.cat([states[each] for each in TAPPED], -1))

    def rows(self, embedded, states):
        layer = self.midlayer
        both = torch.cat((layer.input_layernorm(embedded), layer.hidden_norm(states)), -1)
        return layer.with_mlp(states + layer.self_attn(both, both, causal=True))

    def head(self, state):
        logits = torch.full((*state.shape[:2], self.vocabulary), -torch.inf)
        logits[..., self.d2t + torch.arange(len(self.d2t))] = self.lm_head(self.norm(state))
        return logits


class DFlash(Drafter):
    """The last token and some masks see each other, and keys made from the target's states."""

    architecture, masks = "DFlashDraftModel", DRAFTS

    def __init__(self, target, **settings):
        super().__init__(target)
        own = {"mask_token_id": MASK, "target_layer_ids": [each - 1 for each in TAPPED]}
        self.config = transformers.Qwen3Config(
            **llama_config(target.config, num_hidden_layers=2),
            architectures=[self.architecture],
            dflash_config=own | settings,
        )
        self.causal, self.window = settings.get("causal", False), settings.get("swa_window_size")
        self.fc = _linear(len(TAPPED) * self.width, self.width)
        self.layers = nn.ModuleList(_Layer(self.config, self.width, normed=True) for _ in range(2))
        self.hidden_norm, self.norm = (nn.RMSNorm(self.width, EPSILON) for _ in range(2))

    def forward(self, tokens, states, drafts):
        context = self.hidden_norm(self.fc(torch.cat([states[each] for each in TAPPED], -1)))
        x = self.borrowed[0](nn.functional.pad(tokens[:, -1:], (0, self.masks), value=MASK))
        for layer in self.layers:
            normed = layer.input_layernorm(x)
            everything = torch.cat((context, normed), 1)
            x = layer.with_mlp(x + layer.self_attn(normed, everything, self.causal, self.window))
        return self.borrowed[1](self.norm(x))[:, -DRAFTS:][:, : 1 + drafts.shape[1]]


class DSpark(DFlash):
    """Its first row drafts too, and each row's logits lean on the token before."""

    architecture, masks = "Qwen3DSparkModel", DRAFTS - 1

    def __init__(self, target):
        super().__init__(target)
        vocabulary, rank = target.config.vocab_size, 64
        vars(self.config).update(markov_rank=rank, enable_confidence_head=True)
        self.markov_head = nn.ModuleDict(
            {"markov_w1": nn.Embedding(vocabulary, rank), "markov_w2": _linear(rank, vocabulary)}
        )
        self.confidence_head = nn.ModuleDict({"proj": nn.Linear(self.width, 1)})

    def forward(self, tokens, states, drafts):
        before, markov = torch.cat((tokens[:, -1:], drafts), 1), self.markov_head
        return super().forward(tokens, states, drafts) + markov.markov_w2(markov.markov_w1(before))
