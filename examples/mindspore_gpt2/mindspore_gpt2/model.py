"""GPT-2 as a MindSpore Cell that Piton serves. Attributes are named as in the checkpoint."""

from typing import Any

from mindspore import Parameter, Tensor, nn, ops
from mindspore.common.initializer import initializer

from vllm_piton.mindspore import Rank


def parameter(rank: Rank, *shape: int) -> Parameter:
    """Create a parameter in the model's dtype, for Piton to load the checkpoint into."""
    return Parameter(initializer("zeros", shape, rank.dtype))


class Embedding(nn.Cell):
    """An embedding table, replicated on every rank."""

    def __init__(self, rank: Rank, num_embeddings: int, hidden_size: int) -> None:
        super().__init__()
        self.weight = parameter(rank, num_embeddings, hidden_size)

    def construct(self, indices: Tensor) -> Tensor:
        return ops.gather(self.weight, indices, 0)


class Norm(nn.Cell):
    """Layer normalization."""

    def __init__(self, config: Any, rank: Rank) -> None:
        super().__init__()
        self.weight, self.bias = parameter(rank, config.n_embd), parameter(rank, config.n_embd)
        self.normalize = ops.LayerNorm(1, 1, config.layer_norm_epsilon)

    def construct(self, x: Tensor) -> Tensor:
        return self.normalize(x, self.weight, self.bias)[0]


class ColumnParallelLinear(nn.Cell):
    """A linear layer in which each TP rank computes its shard of each of the `outputs`."""

    def __init__(self, rank: Rank, inputs: int, *outputs: int) -> None:
        super().__init__()
        sizes = [rank.share(size) for size in outputs]
        self.weight = rank.cut(parameter(rank, inputs, sum(sizes)), 1, sections=sizes)
        self.bias = rank.cut(parameter(rank, sum(sizes)), 0, sections=sizes)

    def construct(self, x: Tensor) -> Tensor:
        return ops.matmul(x, self.weight) + self.bias


class RowParallelLinear(nn.Cell):
    """A linear layer in which each TP rank has a shard of the input, and all get the sum."""

    def __init__(self, rank: Rank, inputs: int, outputs: int) -> None:
        super().__init__()
        self.weight = rank.cut(parameter(rank, rank.share(inputs), outputs), 0)
        self.bias, self.rank = parameter(rank, outputs), rank

    def construct(self, x: Tensor) -> Tensor:
        return self.rank.all_reduce(ops.matmul(x, self.weight)) + self.bias


class Attention(nn.Cell):
    """Self-attention over Piton's paged KV cache, on this rank's heads."""

    def __init__(self, config: Any, rank: Rank) -> None:
        super().__init__()
        heads, hidden_size = config.n_head, config.n_embd
        self.c_attn = ColumnParallelLinear(rank, hidden_size, hidden_size, hidden_size, hidden_size)
        self.attend = rank.attention(heads, heads, hidden_size // heads)
        self.c_proj = RowParallelLinear(rank, hidden_size, hidden_size)

    def construct(self, x: Tensor) -> Tensor:
        qkv = self.c_attn(x).reshape(x.shape[0], 3, self.attend.heads, -1)
        return self.c_proj(self.attend(qkv[:, 0], qkv[:, 1], qkv[:, 2]))


class Mlp(nn.Cell):
    """The feed-forward block."""

    def __init__(self, config: Any, rank: Rank) -> None:
        super().__init__()
        self.c_fc = ColumnParallelLinear(rank, config.n_embd, 4 * config.n_embd)
        self.c_proj = RowParallelLinear(rank, 4 * config.n_embd, config.n_embd)

    def construct(self, x: Tensor) -> Tensor:
        return self.c_proj(ops.gelu(self.c_fc(x), approximate="tanh"))


class Block(nn.Cell):
    """One transformer layer."""

    def __init__(self, config: Any, rank: Rank) -> None:
        super().__init__()
        self.ln_1, self.attn = Norm(config, rank), Attention(config, rank)
        self.ln_2, self.mlp = Norm(config, rank), Mlp(config, rank)

    def construct(self, x: Tensor) -> Tensor:
        x = x + self.attn(self.ln_1(x))
        return x + self.mlp(self.ln_2(x))


class Gpt2(nn.Cell):
    """The model: `construct` maps `[num_tokens]` ids and positions to hidden states."""

    # The checkpoint stores each layer's causal mask, which Piton's attention does not need.
    skipped_weights = (r"h\.\d+\.attn\.bias",)
    # transformers saves the tensors under this prefix.
    weight_prefix = "transformer."

    def __init__(self, config: Any, rank: Rank) -> None:
        super().__init__()
        self.wte = Embedding(rank, config.vocab_size, config.n_embd)
        self.wpe = Embedding(rank, config.n_positions, config.n_embd)
        self.h = nn.CellList([Block(config, rank) for _ in range(config.n_layer)])
        self.ln_f = Norm(config, rank)

    def construct(self, token_ids: Tensor, positions: Tensor) -> Tensor:
        x = self.wte(token_ids) + self.wpe(positions)
        for block in self.h:
            x = block(x)
        return self.ln_f(x)

    def logits(self, hidden: Tensor) -> Tensor:
        """Map `[num_logits, hidden_size]` hidden states to `[num_logits, vocab_size]` logits."""
        return ops.MatMul(transpose_b=True)(hidden, self.wte.weight)
