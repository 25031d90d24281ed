"""Compute the tables of docs/guides/sizing.md: DeepSeek V3 on NPUs, with EP over all of them."""

from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any, NamedTuple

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
V3_2 = SimpleNamespace(**vars(V3), index_n_heads=64, index_head_dim=128, index_topk=2048)
# (TP size, DP size, bits of an expert's weight).
LAYOUTS = (8, 1, 4), (4, 4, 8), (4, 8, 8), (2, 32, 8)
GIB = 2**30
# What an NPU of 64 GB offers a process.
NPU_BYTES = 61 * GIB
# These two follow devices/ascend/: the scratch space, and the sorted rows of an MoE chunk.
_SCRATCH_BYTES, _MAX_SORTED_ELEMENTS = 2 * GIB, 512 << 20
_MAX_GRAPH_TOKENS = 512
# How many tensors of hidden states are alive beside a layer's own, such as the residual.
_LIVE_STATES = 5


@dataclass(frozen=True)
class Sizing:
    """The memory of one NPU, and the bytes that it sends for each token of its own DP rank."""

    model: Any
    tp_size: int
    dp_size: int
    expert_bits: int = 8
    pp_size: int = 1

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
        """The size of one NPU's weights, without the MTP layer. With PP, of the last stage."""
        m = self.model
        dense = 3 * m.hidden_size * m.intermediate_size * m.first_k_dense_replace / self.tp_size
        if self.pp_size > 1:
            num_layers = m.num_hidden_layers // self.pp_size
            return num_layers * (self._attention_bytes + self._moe_bytes) + self._vocabulary_bytes
        layers = m.num_hidden_layers * self._attention_bytes + self.num_moe_layers * self._moe_bytes
        return layers + dense + 2 * self._vocabulary_bytes

    @property
    def mtp_weight_bytes(self) -> float:
        """The size of one NPU's share of the MTP layer. It shares the embedding and `lm_head`."""
        return self._attention_bytes + self._moe_bytes + 2 * 2 * self.model.hidden_size**2

    @property
    def _vocabulary_bytes(self) -> float:
        return 2 * self.model.hidden_size * self.model.vocab_size / self.tp_size

    @property
    def _attention_bytes(self) -> float:
        m, hidden = self.model, self.model.hidden_size
        per_head = (
            m.q_lora_rank * (m.qk_nope_head_dim + m.qk_rope_head_dim)
            + m.v_head_dim * hidden
            + 2 * m.kv_lora_rank * (2 * m.qk_nope_head_dim + m.v_head_dim)
        )
        replicated = hidden * (m.q_lora_rank + m.kv_lora_rank + m.qk_rope_head_dim)
        if size := getattr(m, "index_head_dim", 0):
            replicated += m.q_lora_rank * m.index_n_heads * size
            replicated += 2 * hidden * (size + m.index_n_heads)
        return replicated + per_head * m.num_attention_heads / self.tp_size

    @property
    def _moe_bytes(self) -> float:
        m, hidden = self.model, self.model.hidden_size
        routed = m.n_routed_experts / self.num_npus * self.expert_bits / 8
        experts = routed + m.n_shared_experts / self.tp_size
        return 3 * hidden * m.moe_intermediate_size * experts + 4 * hidden * m.n_routed_experts

    @property
    def kv_cache_bytes(self) -> int:
        """The size of one token's KV cache, over all layers. With PP, of the last stage."""
        return self.model.num_hidden_layers // self.pp_size * self.layer_kv_cache_bytes

    @property
    def layer_kv_cache_bytes(self) -> int:
        """The size of one token's KV cache in one layer."""
        m = self.model
        return 2 * (m.kv_lora_rank + m.qk_rope_head_dim + getattr(m, "index_head_dim", 0))

    def mc2_tokens(self, hccl_megabytes: int) -> int:
        """Return how many tokens of one NPU MC2 takes with this HCCL_BUFFSIZE."""
        m = self.model
        per_token = (
            2 * (m.n_routed_experts + m.num_experts_per_tok + 1) * (2 * m.hidden_size + 1024)
        )
        return min(256, ((hccl_megabytes - 8) << 20) // per_token)

    def _activation_bytes(self, num_tokens: int, has_mtp: bool) -> float:
        """Return the peak of a pass: in an MoE layer, in attention or in a dense MLP."""
        m, hidden, gathered = self.model, self.model.hidden_size, num_tokens * self.dp_size
        num_chunks = -(-gathered * m.num_experts_per_tok * hidden // _MAX_SORTED_ELEMENTS) or 1
        per_row = 3 * hidden + m.moe_intermediate_size
        moe = gathered / num_chunks * (m.num_experts_per_tok * per_row + 2 * hidden)
        moe += gathered * 2 * hidden * ((self.dp_size > 1) + (num_chunks > 1))
        per_head = 4 * (m.qk_nope_head_dim + m.qk_rope_head_dim) + 3 * m.v_head_dim
        widest = max(per_head * m.num_attention_heads, 7 * m.intermediate_size) / self.tp_size
        # A later PP stage also has copies of the received hidden states and residual. The MTP
        # layer also has the embeddings, and the target's hidden states before and after their norm.
        num_states = _LIVE_STATES + max(2 * (self.pp_size > 1), 3 * has_mtp)
        return max(moe, num_tokens * widest) + num_tokens * 2 * hidden * num_states

    def _mc2_bytes(self, num_tokens: int) -> int:
        """Return what an NPU holds for the rows that MC2 may deliver, at `num_tokens` per NPU."""
        m = self.model
        per_token = min(m.n_routed_experts, self.num_npus * m.num_experts_per_tok)
        return 8 * m.hidden_size * num_tokens * per_token

    def step_bytes(
        self,
        max_num_tokens: int,
        max_num_seqs: int,
        max_model_len: int,
        num_drafts: int,
        mc2_tokens: int,
        has_graphs: bool = True,
    ) -> float:
        """Return a bound on the memory that Piton sets aside for the largest step."""
        m, has_mtp = self.model, bool(num_drafts)
        num_decode_tokens = min(max_num_seqs * (1 + num_drafts), max_num_tokens)
        logits = 4 * m.vocab_size * max(num_decode_tokens, min(128, max_num_tokens))
        draft_logits = 4 * m.vocab_size * max_num_seqs * has_mtp
        num_modes = (1 + has_mtp) * (1 + bool(mc2_tokens))
        tables = num_modes * 4 * max_model_len * (m.kv_lora_rank + m.qk_rope_head_dim)
        states = 2 * m.hidden_size * (max_num_tokens + mc2_tokens * self.tp_size)
        states *= 1 + 3 * has_mtp + 2 * (self.pp_size > 1)

        def peak(num_tokens: int) -> float:
            per_npu = min(mc2_tokens, -(-num_tokens // self.tp_size))
            with_mc2 = self._activation_bytes(per_npu * self.tp_size, has_mtp)
            with_mc2 += self._mc2_bytes(per_npu)
            return max(self._activation_bytes(num_tokens, has_mtp), with_mc2)

        pooled = peak(min(num_decode_tokens, _MAX_GRAPH_TOKENS)) * has_graphs
        kept = logits + draft_logits + tables + states
        return _SCRATCH_BYTES + kept + pooled + max(peak(max_num_tokens), 4 * logits)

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


class Server(NamedTuple):
    """A launch line's layout and limits."""

    role: str
    sizing: Sizing
    max_model_len: int
    max_num_tokens: int
    max_num_seqs: int
    num_drafts: int
    utilization: float
    hccl_megabytes: int = 200
    has_graphs: bool = True

    @property
    def weight_bytes(self) -> float:
        """The size of one NPU's weights."""
        return self.sizing.weight_bytes + self.sizing.mtp_weight_bytes * bool(self.num_drafts)

    @property
    def step_bytes(self) -> float:
        """What is set aside for the largest step."""
        limits = self.max_num_tokens, self.max_num_seqs, self.max_model_len, self.num_drafts
        mc2_tokens = self.sizing.mc2_tokens(self.hccl_megabytes)
        return self.sizing.step_bytes(*limits, mc2_tokens, self.has_graphs)

    @property
    def kv_cache_tokens(self) -> int:
        """How many tokens fit in the rest of `--gpu-memory-utilization`."""
        rest = self.utilization * NPU_BYTES - self.weight_bytes - self.step_bytes
        per_layer = self.sizing.layer_kv_cache_bytes
        return int(rest // (self.sizing.kv_cache_bytes + per_layer * bool(self.num_drafts)))


# One host with W4A8, and the distinct layouts of vllm-ascend's tutorials for NPUs of 64 GB.
SERVERS = (
    Server("V3.1, one host, W4A8", Sizing(V3, 8, 1, expert_bits=4), 32768, 8192, 96, 3, 0.9),
    Server("V3.1", Sizing(V3, 4, 4), 16384, 4096, 16, 3, 0.92),
    Server("V3.1 prefill", Sizing(V3, 8, 2), 65536, 16384, 8, 1, 0.9, 256, False),
    Server("V3.1 prefill, PP 2", Sizing(V3, 8, 1, pp_size=2), 131072, 32768, 32, 0, 0.9, 2048),
    Server("V3.1 decode", Sizing(V3, 1, 32), 65536, 256, 28, 1, 0.92, 1100),
    Server("V3.1 decode", Sizing(V3, 1, 32), 131072, 256, 40, 0, 0.94, 600),
    Server("V3.2", Sizing(V3_2, 8, 2), 8192, 4096, 16, 3, 0.92),
    Server("V3.2", Sizing(V3_2, 16, 2), 8192, 4096, 16, 3, 0.92),
    Server("V3.2 prefill", Sizing(V3_2, 16, 2), 68000, 32560, 64, 1, 0.82, 256, False),
    Server("V3.2 decode", Sizing(V3_2, 4, 8), 68000, 12, 4, 2, 0.95, 256),
)


_SERVER_COLUMNS = (
    *("Server", "NPUs", "TP", "DP", "`--max-num-batched-tokens`", "MTP drafts"),
    *("`--gpu-memory-utilization`", "Weights per NPU", "Set aside for a step"),
    *("KV cache, in tokens", "`--max-model-len`"),
)
_TRAFFIC_COLUMNS = (
    *("NPUs", "TP", "DP", "Experts", "Weights per NPU, without MTP", "TP traffic"),
    *("EP traffic with MC2", "EP traffic with all-gather"),
)


def _header(columns: tuple[str, ...]) -> str:
    return f"{_row(*columns)}\n|{'---|' * len(columns)}\n"


def _row(*cells: object) -> str:
    return f"| {' | '.join(map(str, cells))} |"


def _gib(size: float) -> str:
    return f"{size / GIB:.1f} GiB"


def table() -> str:
    """Return the Markdown table of weights and traffic, with a row for each of `LAYOUTS`."""
    lines = []
    for tp_size, dp_size, bits in LAYOUTS:
        sizing = Sizing(V3, tp_size, dp_size, bits)
        traffic = (
            sizing.all_reduce_bytes + sizing.logits_bytes,
            sizing.all_to_all_bytes,
            sizing.all_gather_bytes,
        )
        lines.append(
            _row(
                *(sizing.num_npus, tp_size, dp_size, f"W{bits}A8", _gib(sizing.weight_bytes)),
                *(f"{size / 2**20:.1f} MiB" for size in traffic),
            )
        )
    return _header(_TRAFFIC_COLUMNS) + "\n".join(lines)


def servers_table() -> str:
    """Return the Markdown table of memory, with a row for each of `SERVERS`."""
    return _header(_SERVER_COLUMNS) + "\n".join(
        _row(
            *(x.role, x.sizing.num_npus * x.sizing.pp_size, x.sizing.tp_size, x.sizing.dp_size),
            *(f"{x.max_num_tokens:,}", x.num_drafts),
            *(x.utilization, _gib(x.weight_bytes), _gib(x.step_bytes)),
            *(f"{x.kv_cache_tokens // 1000 * 1000:,}", f"{x.max_model_len:,}"),
        )
        for x in SERVERS
    )


if __name__ == "__main__":
    print(servers_table(), table(), sep="\n\n")
