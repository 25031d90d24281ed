"""A tiny Kimi K3 language model in plain torch, which is both a checkpoint and its oracle."""

import json
from functools import cache
from types import SimpleNamespace

import torch
from safetensors.torch import save_file
from torch.nn import functional

from tests.support.families.configs import KIMI

CONFIG = KIMI | {
    "architectures": ["KimiLinearForCausalLM"],
    "model_type": "kimi_linear",
    "hidden_act": "situ",
    "activation_situ_beta": 1.5,
    "activation_situ_linear_beta": 2.5,
    "attn_res_block_size": 3,
    "routed_expert_hidden_size": 96,
    "latent_moe_use_norm": True,
    "mla_use_output_gate": True,
    "q_lora_rank": 64,
    "rms_norm_eps": 1e-5,
    "routed_scaling_factor": 1.0,
    "linear_attn_config": KIMI["linear_attn_config"]
    | {"gate_lower_bound": -5.0, "use_full_rank_gate": True},
}


class Model(torch.nn.Module):
    """Makes each of its `tensors`, by its name in a checkpoint, when it first needs it."""

    def __init__(self, config, tensors=None, dtype=torch.float32):
        super().__init__()
        self.config, self.tensors, self.dtype = SimpleNamespace(**config), tensors or {}, dtype
        self._generator = torch.Generator().manual_seed(0)
        if not tensors:
            self(torch.zeros(1, 1, dtype=torch.long))

    def tensor(self, name, *shape, mean=0.0):
        if name not in self.tensors:
            scale = 1.3 * shape[-1] ** -0.5 if len(shape) > 1 else 0.2
            noise = torch.randn(shape, generator=self._generator)
            self.tensors[name] = (mean + scale * noise).bfloat16().float()
        return self.tensors[name].to(self.dtype)

    def linear(self, name, x, size):
        return x @ self.tensor(f"{name}.weight", size, x.shape[-1]).T

    def norm(self, name, x):
        size = x.shape[-1:]
        return functional.rms_norm(
            x, size, self.tensor(f"{name}.weight", *size, mean=1), self.config.rms_norm_eps
        )

    def mlp(self, name, x, size, names=("gate_proj", "up_proj", "down_proj")):
        gate, up = (self.linear(f"{name}.{part}", x, size) for part in names[:2])
        a, b = self.config.activation_situ_beta, self.config.activation_situ_linear_beta
        hidden = a * (gate / a).tanh() * gate.sigmoid() * b * (up / b).tanh()
        return self.linear(f"{name}.{names[2]}", hidden, x.shape[-1])

    def moe(self, name, x):
        c = self.config
        scores = self.linear(f"{name}.gate", x, c.num_experts).float().sigmoid()
        bias = self.tensor(f"{name}.gate.e_score_correction_bias", c.num_experts)
        chosen = (scores + bias).topk(c.num_experts_per_token).indices
        weights = torch.zeros_like(scores).scatter(1, chosen, scores.gather(1, chosen))
        weights = (weights / weights.sum(1, keepdim=True)).to(x.dtype)
        latent, size = (
            self.linear(f"{name}.routed_expert_down_proj", x, c.routed_expert_hidden_size),
            c.moe_intermediate_size,
        )
        routed = sum(
            weights[:, e, None] * self.mlp(f"{name}.experts.{e}", latent, size, ("w1", "w3", "w2"))
            for e in range(c.num_experts)
        )
        routed = self.linear(
            f"{name}.routed_expert_up_proj",
            self.norm(f"{name}.routed_expert_norm", routed),
            c.hidden_size,
        )
        return routed + self.mlp(f"{name}.shared_experts", x, size * c.num_shared_experts)

    def kda(self, name, x):
        kda = self.config.linear_attn_config
        heads, size = kda["num_heads"], kda["head_dim"]
        width, shape = heads * size, (len(x), heads, size)

        def convolved(part):
            taps = self.tensor(f"{name}.{part}_conv1d.weight", width, 1, 4)
            padded = functional.pad(self.linear(f"{name}.{part}_proj", x, width).T, (3, 0))
            return (
                functional.silu(functional.conv1d(padded, taps, groups=width))
                .T.reshape(shape)
                .float()
            )

        query, key, value = map(convolved, "qkv")
        query, key = (y * (y.square().sum(-1, keepdim=True) + 1e-6).rsqrt() for y in (query, key))
        dt = self.linear(
            f"{name}.f_b_proj", self.linear(f"{name}.f_a_proj", x, size), width
        ).float()
        dt = (dt + self.tensor(f"{name}.dt_bias", width, mean=-3)).view(shape)
        decay = (
            kda["gate_lower_bound"]
            * (self.tensor(f"{name}.A_log", heads).exp()[:, None] * dt).sigmoid()
        ).exp()
        beta, state, outs = (
            self.linear(f"{name}.b_proj", x, heads).float().sigmoid(),
            torch.zeros(heads, size, size),
            [],
        )
        for t in range(len(x)):
            state = state * decay[t, :, :, None]
            error = value[t] - (key[t, :, :, None] * state).sum(1)
            state = state + key[t, :, :, None] * (beta[t, :, None] * error)[:, None]
            outs.append((query[t, :, :, None] * state).sum(1) * size**-0.5)
        return self.norm(f"{name}.o_norm", torch.stack(outs).to(x.dtype)).flatten(1)

    def mla(self, name, x):
        c, heads = self.config, self.config.num_attention_heads
        low_rank = self.norm(
            f"{name}.q_a_layernorm", self.linear(f"{name}.q_a_proj", x, c.q_lora_rank)
        )
        query = self.linear(
            f"{name}.q_b_proj", low_rank, heads * (c.qk_nope_head_dim + c.qk_rope_head_dim)
        )
        sizes = [c.kv_lora_rank, c.qk_rope_head_dim]
        latent, shared = self.linear(f"{name}.kv_a_proj_with_mqa", x, sum(sizes)).split(sizes, 1)
        sizes = [c.qk_nope_head_dim, c.v_head_dim]
        both = self.linear(
            f"{name}.kv_b_proj", self.norm(f"{name}.kv_a_layernorm", latent), heads * sum(sizes)
        )
        key, value = both.view(len(x), heads, -1).split(sizes, 2)
        key = torch.cat((key, shared[:, None].expand(-1, heads, -1)), 2)
        qkv = (y.transpose(0, 1) for y in (query.view(key.shape), key, value))
        return (
            functional.scaled_dot_product_attention(*qkv, is_causal=True).transpose(0, 1).flatten(1)
        )

    def mixed(self, name, residuals):
        stack = torch.stack(residuals)
        scores = self.linear(f"{name}_res_proj", self.norm(f"{name}_res_norm", stack), 1)
        return (scores.softmax(0) * stack).sum(0)

    def forward(self, ids, **_):
        c, blocks = self.config, []
        total = self.tensor("model.embed_tokens.weight", c.vocab_size, c.hidden_size)[ids[0]]
        for index in range(c.num_hidden_layers):
            name = f"model.layers.{index}"
            x = self.norm(
                f"{name}.input_layernorm", self.mixed(f"{name}.self_attention", [*blocks, total])
            )
            if index % c.attn_res_block_size == 0:
                blocks, total = [*blocks, total], 0
            attend = self.kda if index + 1 in c.linear_attn_config["kda_layers"] else self.mla
            out = attend(f"{name}.self_attn", x)
            out = out * self.linear(f"{name}.self_attn.g_proj", x, out.shape[1]).sigmoid()
            total = total + self.linear(f"{name}.self_attn.o_proj", out, c.hidden_size)
            x = self.norm(
                f"{name}.post_attention_layernorm", self.mixed(f"{name}.mlp", [*blocks, total])
            )
            if index < c.first_k_dense_replace:
                total = total + self.mlp(f"{name}.mlp", x, c.intermediate_size)
            else:
                total = total + self.moe(f"{name}.block_sparse_moe", x)
        x = self.norm("model.norm", self.mixed("model.output_attn", [*blocks, total]))
        return SimpleNamespace(logits=self.linear("lm_head", x, c.vocab_size)[None])


@cache
def model(dtype=torch.float32):
    """Return the model that `write` saves, computing in `dtype`."""
    return Model(CONFIG) if dtype == torch.float32 else Model(CONFIG, model().tensors, dtype)


def write(folder, config=CONFIG):
    """Save a random model of `config` into `folder`, and return the path."""
    (folder / "config.json").write_text(json.dumps(config))
    save_file(Model(config).tensors, folder / "model.safetensors", {"format": "pt"})
    return str(folder)
