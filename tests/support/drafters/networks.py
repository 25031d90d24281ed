"""Reference drafters in plain torch, without a KV cache, under their published parameter names.

`forward(tokens, states, drafts)` returns the logits of the token after `tokens`, and of the one
after each draft token. `states` are the target's hidden states for all but the last of `tokens`:
after 0, 1, ... layers, and last after the final norm.
"""

from copy import deepcopy
from functools import partial

import torch
import transformers
from torch import nn
from torch.nn.functional import scaled_dot_product_attention, silu

EPSILON, THETA, MASK_TOKEN_ID = 1e-6, 10000.0, 7
# After how many of the target's layers its aux hidden states are read.
AUX_LAYERS = 0, 1, 3
# `num_speculative_tokens`, which is also the block size of DFlash and DSpark.
NUM_DRAFTS = 3


def _linear(inputs, outputs):
    return nn.Linear(inputs, outputs, bias=False)


def _one_layer(config, **changes):
    copy = deepcopy(config)
    vars(copy).update(num_hidden_layers=1, **changes)
    return copy


def llama_config(target, **changes):
    """Return the config fields of a one-layer Llama with the sizes of the `target` config."""
    names = "vocab_size hidden_size intermediate_size num_attention_heads num_key_value_heads"
    sizes = {name: getattr(target, name) for name in (*names.split(), "head_dim")}
    fixed = {"num_hidden_layers": 1, "max_position_embeddings": 512, "rms_norm_eps": EPSILON}
    return (
        sizes | fixed | {"rope_parameters": {"rope_type": "default", "rope_theta": THETA}} | changes
    )


def _body(config):
    return transformers.AutoModel.from_config(
        config, attn_implementation="eager", experts_implementation="eager"
    )


class Drafter(nn.Module):
    """The base of the reference drafters, which can use the target's embedding and `lm_head`."""

    def __init__(self, target):
        super().__init__()
        # The embedding and `lm_head`, in a tuple so that they stay out of this checkpoint.
        self.target_layers = target.get_input_embeddings(), target.lm_head
        self.hidden_size = target.config.hidden_size


class DraftModel(Drafter):
    """A separate causal language model."""

    def __init__(self, target, config):
        super().__init__(target)
        self.model = transformers.AutoModelForCausalLM.from_config(
            config, attn_implementation="eager", experts_implementation="eager"
        )

    def forward(self, tokens, states, drafts):
        return self.model(torch.cat((tokens, drafts), 1), logits_to_keep=1 + drafts.shape[1]).logits


class _Autoregressive(Drafter):
    """Takes a hidden state and the next token per position. Drafts use its own last state."""

    def forward(self, tokens, states, drafts):
        next_tokens, inputs, logits = tokens[:, 1:], self.combine(states), []
        for depth in range(1 + drafts.shape[1]):
            state = self.decode(self.target_layers[0](next_tokens), inputs)[:, -1:]
            logits.append(self.compute_logits(state))
            next_tokens = torch.cat((next_tokens, drafts[:, depth : depth + 1]), 1)
            inputs = torch.cat((inputs, state), 1)
        return torch.cat(logits, 1)

    def combine(self, states):
        return states[-1]

    def compute_logits(self, state):
        return self.target_layers[1](state)


class Eagle(_Autoregressive):
    """EAGLE: one Llama layer on the target's last hidden states."""

    def __init__(self, target):
        super().__init__(target)
        self.config = transformers.LlamaConfig(
            **llama_config(target.config), architectures=["LlamaForCausalLM"]
        )
        self.fc, self.body = _linear(2 * self.hidden_size, self.hidden_size), _body(self.config)
        self.body.layers[0].input_layernorm = self.body.norm = nn.Identity()
        self.body.embed_tokens = deepcopy(self.target_layers[0])

    def decode(self, embedded, states):
        return self.body(inputs_embeds=self.fc(torch.cat((embedded, states), -1)))[0]


class Mtp(_Autoregressive):
    """DeepSeek's MTP layer."""

    def __init__(self, target):
        super().__init__(target)
        self.enorm, self.hnorm = (nn.RMSNorm(self.hidden_size, EPSILON) for _ in range(2))
        self.eh_proj = _linear(2 * self.hidden_size, self.hidden_size)
        self.body = _body(_one_layer(target.config, first_k_dense_replace=0))

    def decode(self, embedded, states):
        # vLLM zeroes the embedding at position 0.
        embedded = embedded * (torch.arange(embedded.shape[1]) > 0)[:, None]
        joined = torch.cat((self.enorm(embedded), self.hnorm(states)), -1)
        return self.body(inputs_embeds=self.eh_proj(joined))[0]


def _rope(x, first):
    half = x.shape[-1] // 2
    angles = torch.arange(first, first + x.shape[2])[:, None] * THETA ** (
        -torch.arange(half) / half
    )
    rotated = torch.complex(x[..., :half], x[..., half:]) * torch.polar(torch.ones(()), angles)
    return torch.cat((rotated.real, rotated.imag), -1)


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

    def forward(self, x, context, causal, window=None):
        """Attend from `x`, which is the last tokens of `context`."""
        query, key, value = (
            y.unflatten(-1, (-1, self.size)).transpose(1, 2)
            for y in (self.q_proj(x), self.k_proj(context), self.v_proj(context))
        )
        first, positions = context.shape[1] - x.shape[1], torch.arange(context.shape[1])
        query, key = _rope(self.q_norm(query), first), _rope(self.k_norm(key), 0)
        distance = positions[first:, None] - positions
        mask = ((distance >= 0) | (not causal)) & (distance.abs() < (window or len(positions)))
        output = scaled_dot_product_attention(query, key, value, mask, enable_gqa=True)
        return self.o_proj(output.transpose(1, 2).flatten(2))


class _Layer(nn.Module):
    def __init__(self, config, inputs, normed):
        super().__init__()
        hidden_size, inner = config.hidden_size, config.intermediate_size
        self.self_attn = _Attention(config, inputs, normed)
        self.input_layernorm = nn.RMSNorm(hidden_size, EPSILON)
        self.post_attention_layernorm = nn.RMSNorm(hidden_size, EPSILON)
        shapes = {
            "gate": (hidden_size, inner),
            "up": (hidden_size, inner),
            "down": (inner, hidden_size),
        }
        self.mlp = nn.ModuleDict(
            {f"{name}_proj": _linear(*shape) for name, shape in shapes.items()}
        )

    def feed_forward(self, x):
        return self.mlp.down_proj(silu(self.mlp.gate_proj(x)) * self.mlp.up_proj(x))

    def with_mlp(self, x):
        return x + self.feed_forward(self.post_attention_layernorm(x))


class Eagle3(_Autoregressive):
    """EAGLE-3, with a draft vocabulary that lacks every tenth token."""

    def __init__(self, target):
        super().__init__(target)
        self.vocab_size = target.config.vocab_size
        known = torch.tensor([token for token in range(self.vocab_size) if token % 10])
        self.register_buffer("d2t", known - torch.arange(len(known)))
        self.config = transformers.LlamaConfig(
            **llama_config(target.config),
            architectures=["LlamaForCausalLM"],
            draft_vocab_size=len(known),
            eagle_aux_hidden_state_layer_ids=list(AUX_LAYERS),
        )
        self.fc = _linear(len(AUX_LAYERS) * self.hidden_size, self.hidden_size)
        self.midlayer = _Layer(self.config, 2 * self.hidden_size, normed=False)
        self.midlayer.hidden_norm, self.norm = (
            nn.RMSNorm(self.hidden_size, EPSILON) for _ in range(2)
        )
        self.lm_head = _linear(self.hidden_size, len(known))

    def combine(self, states):
        return self.fc(torch.cat([states[index] for index in AUX_LAYERS], -1))

    def decode(self, embedded, states):
        layer = self.midlayer
        both = torch.cat((layer.input_layernorm(embedded), layer.hidden_norm(states)), -1)
        return layer.with_mlp(states + layer.self_attn(both, both, causal=True))

    def compute_logits(self, state):
        logits = torch.full((*state.shape[:2], self.vocab_size), -torch.inf)
        logits[..., self.d2t + torch.arange(len(self.d2t))] = self.lm_head(self.norm(state))
        return logits


class DFlash(Drafter):
    """DFlash: the last token and mask tokens attend to each other and to aux hidden states."""

    architecture, num_masks = "DFlashDraftModel", NUM_DRAFTS

    def __init__(self, target, **settings):
        super().__init__(target)
        defaults = {
            "mask_token_id": MASK_TOKEN_ID,
            "target_layer_ids": [index - 1 for index in AUX_LAYERS],
        }
        self.config = transformers.Qwen3Config(
            **llama_config(target.config, num_hidden_layers=2),
            architectures=[self.architecture],
            dflash_config=defaults | settings,
        )
        self.causal, self.window = settings.get("causal", False), settings.get("swa_window_size")
        self.fc = _linear(len(AUX_LAYERS) * self.hidden_size, self.hidden_size)
        self.layers = nn.ModuleList(
            _Layer(self.config, self.hidden_size, normed=True) for _ in range(2)
        )
        self.hidden_norm, self.norm = (nn.RMSNorm(self.hidden_size, EPSILON) for _ in range(2))

    def forward(self, tokens, states, drafts):
        return self.target_layers[1](self.block(tokens, states)[:, : 1 + drafts.shape[1]])

    def block(self, tokens, states):
        """Return the final hidden states of the positions that draft."""
        context = self.hidden_norm(self.fc(torch.cat([states[index] for index in AUX_LAYERS], -1)))
        x = self.target_layers[0](
            nn.functional.pad(tokens[:, -1:], (0, self.num_masks), value=MASK_TOKEN_ID)
        )
        x = x * self.config.dflash_config.get("input_embedding_scale", 1)
        for layer in self.layers:
            x = self.decode(layer, x, context)
        return self.norm(x)[:, -NUM_DRAFTS:]

    def attend(self, layer, context, x):
        return layer.self_attn(x, torch.cat((context, x), 1), self.causal, self.window)

    def decode(self, layer, x, context):
        return layer.with_mlp(x + self.attend(layer, context, layer.input_layernorm(x)))


class _Convolutions(nn.Module):
    """Two causal convolutions over a block's tokens, whose kernels depend on the first's input."""

    def __init__(self, hidden_size, num_taps, group_size):
        super().__init__()
        self.base_kernel = nn.Parameter(0.2 * torch.randn(2, num_taps, hidden_size))
        self.base_kernel.data[:, 0] += 1
        self.kernel_projection = _linear(hidden_size, 2 * num_taps * hidden_size // group_size)
        self.group_size = group_size

    def forward(self, sublayer, x):
        deltas = self.kernel_projection(x).repeat_interleave(self.group_size, -1)
        kernels = self.base_kernel + deltas.unflatten(-1, self.base_kernel.shape)

        def convolve(y, side):
            tokens = [
                sum(
                    kernels[:, token, side, tap] * y[:, token - tap]
                    for tap in range(min(token + 1, kernels.shape[3]))
                )
                for token in range(y.shape[1])
            ]
            return torch.stack(tokens, 1)

        return convolve(sublayer(convolve(x, 0)), 1)


class DFlash2(DFlash):
    """DFlash2: DFlash with convolutions around its sublayers, and a selector among top-k tokens."""

    architecture = "DFlash2DraftModel"
    NUM_TAPS, GROUP_SIZE, RANK, TOP_K, MULTIPLIER, SOFT_CAP = 3, 16, 32, 40, 1.5, 12.0

    def __init__(self, target, **settings):
        super().__init__(
            target,
            conv_kernel_size=self.NUM_TAPS,
            conv_group_size=self.GROUP_SIZE,
            selector_rank=self.RANK,
            selector_top_k=self.TOP_K,
            output_multiplier=self.MULTIPLIER,
            final_logit_softcapping=self.SOFT_CAP,
            input_embedding_scale=2.0,
            **settings,
        )
        for layer in self.layers:
            layer.attention_conv, layer.mlp_conv = (
                _Convolutions(self.hidden_size, self.NUM_TAPS, self.GROUP_SIZE) for _ in range(2)
            )
        self.candidate_selector = selector = nn.Module()
        selector.predecessor_codebook, selector.successor_codebook = (
            nn.Parameter(0.3 * torch.randn(target.config.vocab_size, self.RANK)) for _ in range(2)
        )
        selector.hidden_projection = _linear(self.hidden_size, self.RANK)

    def decode(self, layer, x, context):
        attend = partial(self.attend, layer, context)
        x = x + layer.attention_conv(attend, layer.input_layernorm(x))
        return x + layer.mlp_conv(layer.feed_forward, layer.post_attention_layernorm(x))

    def forward(self, tokens, states, drafts):
        hidden = self.block(tokens, states)[:, : 1 + drafts.shape[1]]
        selector = self.candidate_selector
        vocab_size = len(selector.successor_codebook)
        logits = self.target_layers[1](hidden)
        previous = torch.cat((tokens[:, -1:], drafts), 1).clamp(max=vocab_size - 1)
        edges = torch.einsum(
            "btr,btr,vr->btv",
            selector.predecessor_codebook[previous],
            selector.hidden_projection(hidden),
            selector.successor_codebook,
        )
        known = logits[..., :vocab_size]
        scores = self.SOFT_CAP * torch.tanh(known * self.MULTIPLIER / self.SOFT_CAP) + edges
        # In training, a token outside the top-k must be able to get in.
        if not self.training:
            ranks = known.argsort(-1, descending=True).argsort(-1)
            scores = scores.masked_fill(ranks >= self.TOP_K, -torch.inf)
        return nn.functional.pad(scores, (0, logits.shape[-1] - vocab_size), value=-torch.inf)


class DSpark(DFlash):
    """DSpark: DFlash whose first position drafts too, with a Markov head on the logits."""

    architecture, num_masks = "Qwen3DSparkModel", NUM_DRAFTS - 1

    def __init__(self, target):
        super().__init__(target)
        vocab_size, rank = target.config.vocab_size, 64
        vars(self.config).update(markov_rank=rank, enable_confidence_head=True)
        self.markov_head = nn.ModuleDict(
            {"markov_w1": nn.Embedding(vocab_size, rank), "markov_w2": _linear(rank, vocab_size)}
        )
        self.confidence_head = nn.ModuleDict({"proj": nn.Linear(self.hidden_size, 1)})

    def forward(self, tokens, states, drafts):
        previous_tokens, markov = torch.cat((tokens[:, -1:], drafts), 1), self.markov_head
        return super().forward(tokens, states, drafts) + markov.markov_w2(
            markov.markov_w1(previous_tokens)
        )
