"""The layers that Piton's own MindSpore Cells share. Attributes are named as in the checkpoints."""

from collections.abc import Callable
from typing import Any

import mindspore
from mindspore import Parameter, Tensor, nn, ops
from mindspore.common.initializer import initializer

from vllm_piton.errors import StartupError
from vllm_piton.mindspore import Rank
from vllm_piton.mindspore.rotary import ApplyRope, Rotary


def parameter(dtype: Any, *shape: int) -> Parameter:
    """Return a frozen MindSpore parameter for the loader to fill."""
    return Parameter(initializer("zeros", shape, dtype), requires_grad=False)


class Linear(nn.Cell):
    """A replicated linear layer, or with `parts` above 1 a column-parallel one of that many."""

    def __init__(
        self, rank: Rank, inputs: int, outputs: int, bias: bool = False, parts: int = 1
    ) -> None:
        super().__init__()
        local_outputs = rank.share(outputs) if parts == rank.size else outputs // parts
        self.weight = rank.cut(parameter(rank.dtype, local_outputs, inputs), 0, parts)
        self.bias = rank.cut(parameter(rank.dtype, local_outputs), 0, parts) if bias else None
        # On a CPU, nn.Dense would copy the weight's transpose in every call.
        self.matmul = ops.MatMul(transpose_b=True)

    def construct(self, x: Tensor) -> Tensor:
        """Map [num_tokens, inputs] to this rank's [num_tokens, outputs / parts]."""
        product = self.matmul(x, self.weight)
        return product if self.bias is None else product + self.bias


class PartialLinear(nn.Cell):
    """A row-parallel linear layer, which leaves the all-reduce to its caller."""

    def __init__(self, rank: Rank, inputs: int, outputs: int, bias: bool = False) -> None:
        super().__init__()
        self.weight = rank.cut(parameter(rank.dtype, outputs, rank.share(inputs)), 1)
        self.bias = parameter(rank.dtype, outputs) if bias else None
        self.adds_bias = bias and rank.index == 0
        self.matmul = ops.MatMul(transpose_b=True)

    def construct(self, x: Tensor) -> Tensor:
        """Map this rank's [num_tokens, inputs / tp_size] to a partial sum [num_tokens, outputs]."""
        product = self.matmul(x, self.weight)
        return product + self.bias if self.adds_bias else product


class RmsNorm(nn.Cell):
    """An RMS norm over the last axis, which has `size` elements."""

    def __init__(self, rank: Rank, size: int, epsilon: float) -> None:
        super().__init__()
        self.weight, self.epsilon = parameter(rank.dtype, size), epsilon

    def construct(self, x: Tensor) -> Tensor:
        """Normalize `x` in float32, and scale it by the weight in its own dtype."""
        wide = x.astype(mindspore.float32)
        normed = wide * ops.rsqrt((wide * wide).mean(-1, keepdim=True) + self.epsilon)
        return normed.astype(x.dtype) * self.weight


class Mlp(nn.Cell):
    """A SwiGLU MLP, sharded over the TP ranks, with an intermediate size of `size` on all."""

    def __init__(self, config: Any, rank: Rank, size: int, bias: bool = False) -> None:
        super().__init__()
        if config.hidden_act not in ("silu", "swish"):
            raise StartupError(
                f"Piton's MindSpore models have no activation {config.hidden_act}. Leave out "
                "--model-impl."
            )
        self.gate_proj = Linear(rank, config.hidden_size, size, bias, rank.size)
        self.up_proj = Linear(rank, config.hidden_size, size, bias, rank.size)
        self.down_proj = PartialLinear(rank, size, config.hidden_size, bias)

    def construct(self, x: Tensor) -> Tensor:
        """Return this TP rank's partial sum [num_tokens, hidden_size] of the MLP's output."""
        return self.down_proj(ops.silu(self.gate_proj(x)) * self.up_proj(x))


class Layer(nn.Cell):
    """A pre-norm decoder layer. It all-reduces the partial sums of `attention` and `mlp`."""

    def __init__(self, config: Any, rank: Rank, attention: nn.Cell, mlp: nn.Cell) -> None:
        super().__init__()
        self.input_layernorm = RmsNorm(rank, config.hidden_size, config.rms_norm_eps)
        self.post_attention_layernorm = RmsNorm(rank, config.hidden_size, config.rms_norm_eps)
        self.self_attn, self.mlp, self.rank = attention, mlp, rank

    def construct(self, x: Tensor, rope: ApplyRope) -> Tensor:
        """Return the hidden states [num_tokens, hidden_size] after this layer."""
        x = x + self.rank.all_reduce(self.self_attn(self.input_layernorm(x), rope))
        return x + self.rank.all_reduce(self.mlp(self.post_attention_layernorm(x)))


class _Model(nn.Cell):
    def __init__(self, config: Any, rank: Rank, make_layer: Callable[[int], Layer]) -> None:
        super().__init__()
        self.embed_tokens = Linear(rank, config.hidden_size, config.vocab_size)
        self.layers = nn.CellList([make_layer(index) for index in range(config.num_hidden_layers)])
        self.norm = RmsNorm(rank, config.hidden_size, config.rms_norm_eps)


class Decoder(nn.Cell):
    """A decoder-only language model, whose layers `make_layer` builds from their indices.

    The embedding is replicated. An untied `lm_head` is sharded if the TP size divides `vocab_size`.
    """

    def __init__(
        self, config: Any, rank: Rank, rotary: Rotary, make_layer: Callable[[int], Layer]
    ) -> None:
        super().__init__()
        self.model, self.rotary, self.rank = _Model(config, rank, make_layer), rotary, rank
        self.is_tied = config.tie_word_embeddings
        self.lm_head_parts = 1 if self.is_tied or config.vocab_size % rank.size else rank.size
        if self.is_tied:
            self.skipped_weights = [r"lm_head\.weight"]
        else:
            self.lm_head = Linear(
                rank, config.hidden_size, config.vocab_size, parts=self.lm_head_parts
            )

    def construct(self, token_ids: Tensor, positions: Tensor) -> Tensor:
        """Map `token_ids` and `positions` [num_tokens] to [num_tokens, hidden_size]."""
        x, rope = ops.gather(self.model.embed_tokens.weight, token_ids, 0), self.rotary(positions)
        for layer in self.model.layers:
            x = layer(x, rope)
        return self.model.norm(x)

    def logits(self, hidden: Tensor) -> Tensor:
        """Map hidden states [num_logits, hidden_size] to logits [num_logits, vocab_size]."""
        logits = (self.model.embed_tokens if self.is_tied else self.lm_head)(hidden)
        return logits if self.lm_head_parts == 1 else self.rank.all_gather(logits)
