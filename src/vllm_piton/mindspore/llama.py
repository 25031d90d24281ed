"""Llama and Qwen2."""

from typing import Any

from mindspore import Tensor, nn

from vllm_piton.mindspore import Rank
from vllm_piton.mindspore.layers import Decoder, Layer, Linear, Mlp, PartialLinear
from vllm_piton.mindspore.rotary import Rotary, Turn


def _head_size(config: Any) -> int:
    return getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads


class SelfAttention(nn.Cell):
    def __init__(self, config: Any, rank: Rank, nth: int) -> None:
        super().__init__()
        heads, kv_heads = config.num_attention_heads, config.num_key_value_heads
        width, size = config.hidden_size, _head_size(config)
        kinds = getattr(config, "layer_types", None)
        window = config.sliding_window if kinds and kinds[nth] == "sliding_attention" else None
        self.attend = rank.attention(heads, kv_heads, size, window=window)
        output_bias = getattr(config, "attention_bias", False)
        bias = output_bias or config.model_type == "qwen2"
        self.q_proj = Linear(rank, width, heads * size, bias, rank.size)
        self.k_proj = Linear(rank, width, kv_heads * size, bias, self.attend.kv_parts)
        self.v_proj = Linear(rank, width, kv_heads * size, bias, self.attend.kv_parts)
        self.o_proj = PartialLinear(rank, heads * size, width, output_bias)

    def construct(self, x: Tensor, turn: Turn) -> Tensor:
        by_head = x.shape[0], -1, self.attend.head_size
        query, key, value = (f(x).reshape(by_head) for f in (self.q_proj, self.k_proj, self.v_proj))
        return self.o_proj(self.attend(turn(query), turn(key), value))


class Llama(Decoder):
    def __init__(self, config: Any, rank: Rank) -> None:
        def layer(nth: int) -> Layer:
            mlp = Mlp(config, rank, config.intermediate_size, getattr(config, "mlp_bias", False))
            return Layer(config, rank, SelfAttention(config, rank, nth), mlp)

        super().__init__(config, rank, Rotary(config, _head_size(config)), layer)
