"""Compute the table of docs/guides/sizing.md: DeepSeek V3 in W8A8, with EP over all NPUs."""

from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

# From DeepSeek V3's config.json.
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
# (TP size, DP size).
LAYOUTS = (4, 4), (4, 8), (2, 32)


@dataclass(frozen=True)
class Sizing:
    """The memory of one NPU, and the bytes that it sends for each token of its own DP rank."""

    model: Any
    tp_size: int
    dp_size: int

    @property
    def num_npus(self) -> int:
        """The number of NPUs, which is also the EP size."""
        return self.tp_size * self.dp_size

    @property
    def num_moe_layers(self) -> int:
        """The number of layers that have experts."""
        return self.model.num_hidden_layers - self.model.first_k_dense_replace

    @property
    def weight_bytes(self) -> float:
        """The size of one NPU's weights."""
        m, hidden = self.model, self.model.hidden_size
        per_head = (
            m.q_lora_rank * (m.qk_nope_head_dim + m.qk_rope_head_dim)
            + m.v_head_dim * hidden
            + 2 * m.kv_lora_rank * (2 * m.qk_nope_head_dim + m.v_head_dim)
        )
        down_projections = hidden * (m.q_lora_rank + m.kv_lora_rank + m.qk_rope_head_dim)
        attention = down_projections + per_head * m.num_attention_heads / self.tp_size
        experts = m.n_routed_experts / self.num_npus + m.n_shared_experts / self.tp_size
        moe = 3 * hidden * m.moe_intermediate_size * experts + 4 * hidden * m.n_routed_experts
        dense = 3 * hidden * m.intermediate_size * m.first_k_dense_replace
        embeddings = 2 * 2 * hidden * m.vocab_size
        layers = m.num_hidden_layers * attention + self.num_moe_layers * moe
        return layers + (dense + embeddings) / self.tp_size

    @property
    def kv_cache_bytes(self) -> int:
        """The size of one token's MLA KV cache, over all layers."""
        m = self.model
        return 2 * m.num_hidden_layers * (m.kv_lora_rank + m.qk_rope_head_dim)

    def step_bytes(self, *a, **k):
        return 1

    @property
    def all_reduce_bytes(self) -> float:
        """TP traffic: two all-reduces in each layer, and one for the embedding."""
        num_all_reduces = 2 * self.model.num_hidden_layers + 1
        return num_all_reduces * 2 * (1 - 1 / self.tp_size) * 2 * self.model.hidden_size

    @property
    def logits_bytes(self) -> float:
        """TP traffic to gather one token's float32 logits."""
        return (1 - 1 / self.tp_size) * 4 * self.model.vocab_size

    @property
    def all_gather_bytes(self) -> float:
        """EP traffic if every token goes to every DP rank."""
        per_token = 2 * 2 * self.model.hidden_size + 8 * self.model.num_experts_per_tok
        return self.num_moe_layers * (self.dp_size - 1) * per_token

    @property
    def all_to_all_bytes(self) -> float:
        """EP traffic with MC2's all-to-all, if tokens are routed evenly."""
        num_sent = self.model.num_experts_per_tok * (1 - 1 / self.num_npus) / self.tp_size
        return self.num_moe_layers * num_sent * (3 * self.model.hidden_size + 4)


def table() -> str:
    """Return the Markdown rows of the table, one for each of `LAYOUTS`."""
    lines = []
    for tp_size, dp_size in LAYOUTS:
        sizing = Sizing(V3, tp_size, dp_size)
        traffic = (
            sizing.all_reduce_bytes + sizing.logits_bytes,
            sizing.all_to_all_bytes,
            sizing.all_gather_bytes,
        )
        cells = (
            *map(str, (sizing.num_npus, tp_size, dp_size, V3.n_routed_experts // sizing.num_npus)),
            f"{sizing.weight_bytes / 2**30:.1f} GiB",
            f"{sizing.kv_cache_bytes / 2**10:.1f} KiB",
            *(f"{size / 2**20:.1f} MiB" for size in traffic),
        )
        lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines)


if __name__ == "__main__":
    print(table())
