"""What Piton's own Cells have in common. Attributes have the names of the checkpoints' tensors."""

from collections.abc import Callable
from typing import Any

import mindspore
from mindspore import Parameter, Tensor, nn, ops
from mindspore.common.initializer import initializer

from vllm_piton.errors import StartupError
from vllm_piton.mindspore import Rank
from vllm_piton.mindspore.rotary import Rotary, Turn


def parameter(dtype: Any, *shape: int) -> Parameter:
    return Parameter(initializer("zeros", shape, dtype), requires_grad=False)


class Linear(nn.Cell):
    """With several `parts`, a rank has one of them of the outputs."""

    def __init__(
        self, rank: Rank, inputs: int, outputs: int, bias: bool = False, parts: int = 1
    ) -> None:
        super().__init__()
        own = rank.share(outputs) if parts == rank.size else outputs // parts
        self.weight = rank.cut(parameter(rank.dtype, own, inputs), 0, parts)
        self.bias = rank.cut(parameter(rank.dtype, own), 0, parts) if bias else None
        # On a CPU, nn.Dense would copy the weight's transpose in every call.
        self.multiply = ops.MatMul(transpose_b=True)

    def construct(self, x: Tensor) -> Tensor:
        product = self.multiply(x, self.weight)
        return product if self.bias is None else product + self.bias


class PartialLinear(nn.Cell):
    """A rank has its share of the inputs, and the ranks' results add up to the whole."""

    def __init__(self, rank: Rank, inputs: int, outputs: int, bias: bool = False) -> None:
        super().__init__()
        self.weight = rank.cut(parameter(rank.dtype, outputs, rank.share(inputs)), 1)
        self.bias = parameter(rank.dtype, outputs) if bias else None
        self.adds_bias = bias and rank.index == 0
        self.multiply = ops.MatMul(transpose_b=True)

    def construct(self, x: Tensor) -> Tensor:
        product = self.multiply(x, self.weight)
        return product + self.bias if self.adds_bias else product


class RmsNorm(nn.Cell):
    def __init__(self, rank: Rank, width: int, epsilon: float) -> None:
        super().__init__()
        self.weight, self.epsilon = parameter(rank.dtype, width), epsilon

    def construct(self, x: Tensor) -> Tensor:
        wide = x.astype(mindspore.float32)
        normed = wide * ops.rsqrt((wide * wide).mean(-1, keepdim=True) + self.epsilon)
        return normed.astype(x.dtype) * self.weight


class Mlp(nn.Cell):
    """Gives this rank's summand."""

    def __init__(self, config: Any, rank: Rank, width: int, bias: bool = False) -> None:
        super().__init__()
        if config.hidden_act not in ("silu", "swish"):
            raise StartupError(
                f"Piton's MindSpore models have no activation {config.hidden_act}. Leave out "
                "--model-impl."
            )
        self.gate_proj = Linear(rank, config.hidden_size, width, bias, rank.size)
        self.up_proj = Linear(rank, config.hidden_size, width, bias, rank.size)
        self.down_proj = PartialLinear(rank, width, config.hidden_size, bias)

    def construct(self, x: Tensor) -> Tensor:
        return self.down_proj(ops.silu(self.gate_proj(x)) * self.up_proj(x))


class Layer(nn.Cell):
    """Its two halves give their rank's summands."""

    def __init__(self, config: Any, rank: Rank, attention: nn.Cell, mlp: nn.Cell) -> None:
        super().__init__()
        self.input_layernorm = RmsNorm(rank, config.hidden_size, config.rms_norm_eps)
        self.post_attention_layernorm = RmsNorm(rank, config.hidden_size, config.rms_norm_eps)
        self.self_attn, self.mlp, self.rank = attention, mlp, rank

    def construct(self, x: Tensor, turn: Turn) -> Tensor:
        x = x + self.rank.all_reduce(self.self_attn(self.input_layernorm(x), turn))
        return x + self.rank.all_reduce(self.mlp(self.post_attention_layernorm(x)))


class _Body(nn.Cell):
    def __init__(self, config: Any, rank: Rank, layer: Callable[[int], Layer]) -> None:
        super().__init__()
        self.embed_tokens = Linear(rank, config.hidden_size, config.vocab_size)
        self.layers = nn.CellList([layer(nth) for nth in range(config.num_hidden_layers)])
        self.norm = RmsNorm(rank, config.hidden_size, config.rms_norm_eps)


class Decoder(nn.Cell):
    """Every rank has the whole embedding. A head of its own is cut, if the ranks divide it."""

    def __init__(
        self, config: Any, rank: Rank, rotary: Rotary, layer: Callable[[int], Layer]
    ) -> None:
        super().__init__()
        self.model, self.rotary, self.rank = _Body(config, rank, layer), rotary, rank
        self.is_tied = config.tie_word_embeddings
        self.head_parts = 1 if self.is_tied or config.vocab_size % rank.size else rank.size
        if self.is_tied:
            self.skipped_weights = [r"lm_head\.weight"]
        else:
            self.lm_head = Linear(
                rank, config.hidden_size, config.vocab_size, parts=self.head_parts
            )

    def construct(self, token_ids: Tensor, positions: Tensor) -> Tensor:
        x, turn = ops.gather(self.model.embed_tokens.weight, token_ids, 0), self.rotary(positions)
        for layer in self.model.layers:
            x = layer(x, turn)
        return self.model.norm(x)

    def logits(self, hidden: Tensor) -> Tensor:
        own = (self.model.embed_tokens if self.is_tied else self.lm_head)(hidden)
        return own if self.head_parts == 1 else self.rank.all_gather(own)
