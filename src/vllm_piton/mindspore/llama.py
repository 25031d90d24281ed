"""Llama and Qwen2 as a MindSpore Cell."""

from typing import Any

from mindspore import Tensor, nn

from vllm_piton.mindspore import Rank
from vllm_piton.mindspore.decoder import ApplyRope, Decoder, Layer, Mlp
from vllm_piton.mindspore.layers import QKVParallelLinear, RotaryEmbedding, RowParallelLinear


def _head_size(config: Any) -> int:
    return getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads


class SelfAttention(nn.Cell):
    """GQA with its projections, for this TP rank's heads in the decoder layer `index`."""

    def __init__(self, config: Any, rank: Rank, index: int) -> None:
        super().__init__()
        heads, kv_heads = config.num_attention_heads, config.num_key_value_heads
        hidden_size, head_size = config.hidden_size, _head_size(config)
        types = getattr(config, "layer_types", None)
        window = config.sliding_window if types and types[index] == "sliding_attention" else None
        self.attend = rank.attention(heads, kv_heads, head_size, window=window)
        output_bias = getattr(config, "attention_bias", False)
        bias = output_bias or config.model_type == "qwen2"
        self.qkv_proj = QKVParallelLinear(rank, hidden_size, self.attend, bias)
        self.o_proj = RowParallelLinear(rank, heads * head_size, hidden_size, output_bias)

    def construct(self, x: Tensor, rope: ApplyRope) -> Tensor:
        """Map [num_tokens, hidden_size] to the attention's output, of the same shape."""
        query, key, value = self.qkv_proj(x)
        return self.o_proj(self.attend(*rope(query, key), value))


class Llama(Decoder):
    """The Cell that `--model-impl mindspore` selects for Llama and Qwen2 checkpoints."""

    def __init__(self, config: Any, rank: Rank) -> None:
        def make_layer(index: int) -> Layer:
            mlp = Mlp(config, rank, config.intermediate_size, getattr(config, "mlp_bias", False))
            return Layer(config, rank, SelfAttention(config, rank, index), mlp)

        rotary = RotaryEmbedding(rank, config, _head_size(config))
        super().__init__(config, rank, rotary, make_layer)
