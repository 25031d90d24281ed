"""The decoder that Piton's MindSpore Cells share. Attributes are named as in the checkpoints."""

from collections.abc import Callable
from functools import partial
from typing import Any

from mindspore import Tensor, nn

from vllm_piton.errors import StartupError
from vllm_piton.mindspore import Rank
from vllm_piton.mindspore.layers import (
    Embedding,
    GatedLinear,
    LMHead,
    RMSNorm,
    RowParallelLinear,
)

# Applies RoPE to a query and a key [num_tokens, heads, head_size], at the positions of one step.
ApplyRope = Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]


def _require_silu(config: Any) -> None:
    """Raise `StartupError` unless the model's MLPs and experts are SwiGLU."""
    if config.hidden_act not in ("silu", "swish"):
        raise StartupError(
            f"Piton's MindSpore models have no activation {config.hidden_act}. Leave out "
            "--model-impl."
        )


class Mlp(nn.Cell):
    """A SwiGLU MLP, sharded over the TP ranks, with an intermediate size of `size` on all."""

    def __init__(self, config: Any, rank: Rank, size: int, bias: bool = False) -> None:
        super().__init__()
        self.gate_up_proj = GatedLinear(rank, config.hidden_size, size, bias)
        self.down_proj = RowParallelLinear(rank, size, config.hidden_size, bias)

    def construct(self, x: Tensor) -> Tensor:
        """Map [num_tokens, hidden_size] to the same shape."""
        return self.down_proj(self.gate_up_proj(x))


class Layer(nn.Cell):
    """A pre-norm decoder layer. It leaves its last residual addition to the next norm."""

    def __init__(self, config: Any, rank: Rank, attention: nn.Cell, mlp: nn.Cell) -> None:
        super().__init__()
        self.input_layernorm = RMSNorm(rank, config.hidden_size, config.rms_norm_eps)
        self.post_attention_layernorm = RMSNorm(rank, config.hidden_size, config.rms_norm_eps)
        self.self_attn, self.mlp = attention, mlp

    def construct(
        self, x: Tensor, residual: Tensor | None, rope: ApplyRope
    ) -> tuple[Tensor, Tensor]:
        """Return the MLP's output and the residual, whose sum is the next hidden states.

        All are [num_tokens, hidden_size]. The first layer gets the embeddings, and no `residual`.
        """
        if residual is None:
            x, residual = self.input_layernorm(x), x
        else:
            x, residual = self.input_layernorm(x, residual)
        x, residual = self.post_attention_layernorm(self.self_attn(x, rope), residual)
        return self.mlp(x), residual


class _Model(nn.Cell):
    def __init__(self, config: Any, rank: Rank, make_layer: Callable[[int], Layer]) -> None:
        super().__init__()
        self.embed_tokens = Embedding(rank, config.vocab_size, config.hidden_size)
        self.layers = nn.CellList([make_layer(index) for index in range(config.num_hidden_layers)])
        self.norm = RMSNorm(rank, config.hidden_size, config.rms_norm_eps)


class Decoder(nn.Cell):
    """A decoder-only language model, whose layers `make_layer` builds from their indices.

    All layers share `rotary`, a `RotaryEmbedding`.
    """

    def __init__(
        self, config: Any, rank: Rank, rotary: nn.Cell, make_layer: Callable[[int], Layer]
    ) -> None:
        super().__init__()
        _require_silu(config)
        self.model, self.rotary = _Model(config, rank, make_layer), rotary
        self.is_tied = config.tie_word_embeddings
        if self.is_tied:
            self.skipped_weights = [r"lm_head\.weight"]
        else:
            self.lm_head = LMHead(rank, config.vocab_size, config.hidden_size)

    def construct(self, token_ids: Tensor, positions: Tensor) -> Tensor:
        """Map `token_ids` and `positions` [num_tokens] to [num_tokens, hidden_size]."""
        x, residual = self.model.embed_tokens(token_ids), None
        rope = partial(self.rotary, positions)
        for layer in self.model.layers:
            x, residual = layer(x, residual, rope)
        return self.model.norm(x, residual)[0]

    def logits(self, hidden: Tensor) -> Tensor:
        """Map hidden states [num_logits, hidden_size] to logits [num_logits, vocab_size]."""
        return self.model.embed_tokens.logits(hidden) if self.is_tied else self.lm_head(hidden)
