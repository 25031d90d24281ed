"""Compute the table of docs/guides/sizing.md: DeepSeek V3 in W8A8, with EP over all NPUs."""

from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

# From its config.json.
V3 = SimpleNamespace(
    vocab_size=129280,
    hidden_size=7168,
    num_hidden_layers=61,
    first_k_dense_replace=3,
    num_attention_heads=128,
    q_lora_rank=1536,
    kv_lora_rank=512,
    qk_nope_head_dim=128,
    qk_rope_head_dim=64,
    v_head_dim=128,
    intermediate_size=18432,
    moe_intermediate_size=2048,
    n_routed_experts=256,
    n_shared_experts=1,
    num_experts_per_tok=8,
)
# Tensor-parallel by data-parallel ranks.
LAYOUTS = (4, 4), (4, 8), (2, 32)


@dataclass(frozen=True)
class Sizing:
    """In bytes, for one card. What it sends is for each token of its own engine."""

    model: Any
    tp_size: int
    dp_size: int

    @property
    def num_npus(self) -> int:
        return self.tp_size * self.dp_size

    @property
    def num_moe_layers(self) -> int:
        return self.model.num_hidden_layers - self.model.first_k_dense_replace

    @property
    def weight_bytes(self) -> float:
        m, hidden = self.model, self.model.hidden_size
        head = (
            m.q_lora_rank * (m.qk_nope_head_dim + m.qk_rope_head_dim)
            + m.v_head_dim * hidden
            + 2 * m.kv_lora_rank * (2 * m.qk_nope_head_dim + m.v_head_dim)
        )
        latents = hidden * (m.q_lora_rank + m.kv_lora_rank + m.qk_rope_head_dim)
        attention = latents + head * m.num_attention_heads / self.tp_size
        experts = m.n_routed_experts / self.num_npus + m.n_shared_experts / self.tp_size
        mixture = 3 * hidden * m.moe_intermediate_size * experts + 4 * hidden * m.n_routed_experts
        dense = 3 * hidden * m.intermediate_size * m.first_k_dense_replace
        tables = 2 * 2 * hidden * m.vocab_size
        layers = m.num_hidden_layers * attention + self.num_moe_layers * mixture
        return layers + (dense + tables) / self.tp_size

    @property
    def kv_cache_bytes(self) -> int:
        m = self.model
        return 2 * m.num_hidden_layers * (m.kv_lora_rank + m.qk_rope_head_dim)

    @property
    def all_reduce_bytes(self) -> float:
        count = 2 * self.model.num_hidden_layers + 1
        return count * 2 * (1 - 1 / self.tp_size) * 2 * self.model.hidden_size

    @property
    def logits_bytes(self) -> float:
        return (1 - 1 / self.tp_size) * 4 * self.model.vocab_size

    @property
    def all_gather_bytes(self) -> float:
        row = 2 * 2 * self.model.hidden_size + 8 * self.model.num_experts_per_tok
        return self.num_moe_layers * (self.dp_size - 1) * row

    @property
    def all_to_all_bytes(self) -> float:
        """If the experts are chosen evenly."""
        leaving = self.model.num_experts_per_tok * (1 - 1 / self.num_npus) / self.tp_size
        return self.num_moe_layers * leaving * (3 * self.model.hidden_size + 4)


def table() -> str:
    lines = []
    for tensor, data in LAYOUTS:
        own = Sizing(V3, tensor, data)
        sent = own.all_reduce_bytes + own.logits_bytes, own.all_to_all_bytes, own.all_gather_bytes
        cells = (
            *map(str, (own.num_npus, tensor, data, V3.n_routed_experts // own.num_npus)),
            f"{own.weight_bytes / 2**30:.1f} GiB",
            f"{own.kv_cache_bytes / 2**10:.1f} KiB",
            *(f"{each / 2**20:.1f} MiB" for each in sent),
        )
        lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines)


if __name__ == "__main__":
    print(table())
