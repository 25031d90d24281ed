"""GPT-2 as a Cell that Piton serves. Attributes have the names of the checkpoint's tensors."""

from typing import Any

from mindspore import Parameter, Tensor, nn, ops
from mindspore.common.initializer import initializer

from vllm_piton.mindspore import Rank


def parameter(rank: Rank, *shape: int) -> Parameter:
    return Parameter(initializer("zeros", shape, rank.dtype))


class Table(nn.Cell):
    def __init__(self, rank: Rank, rows: int, width: int) -> None:
        super().__init__()
        self.weight = parameter(rank, rows, width)

    def construct(self, indices: Tensor) -> Tensor:
        return ops.gather(self.weight, indices, 0)


class Norm(nn.Cell):
    def __init__(self, config: Any, rank: Rank) -> None:
        super().__init__()
        self.weight, self.bias = parameter(rank, config.n_embd), parameter(rank, config.n_embd)
        self.normalize = ops.LayerNorm(1, 1, config.layer_norm_epsilon)

    def construct(self, x: Tensor) -> Tensor:
        return self.normalize(x, self.weight, self.bias)[0]


class Widen(nn.Cell):
    """Each rank computes its share of each of the outputs."""

    def __init__(self, rank: Rank, inputs: int, *outputs: int) -> None:
        super().__init__()
        sizes = [rank.share(each) for each in outputs]
        self.weight = rank.cut(parameter(rank, inputs, sum(sizes)), 1, sections=sizes)
        self.bias = rank.cut(parameter(rank, sum(sizes)), 0, sections=sizes)

    def construct(self, x: Tensor) -> Tensor:
        return ops.matmul(x, self.weight) + self.bias


class Narrow(nn.Cell):
    """Each rank has its share of the inputs, and all get the whole result."""

    def __init__(self, rank: Rank, inputs: int, outputs: int) -> None:
        super().__init__()
        self.weight = rank.cut(parameter(rank, rank.share(inputs), outputs), 0)
        self.bias, self.rank = parameter(rank, outputs), rank

    def construct(self, x: Tensor) -> Tensor:
        return self.rank.all_reduce(ops.matmul(x, self.weight)) + self.bias


class Attention(nn.Cell):
    def __init__(self, config: Any, rank: Rank) -> None:
        super().__init__()
        heads, width = config.n_head, config.n_embd
        self.c_attn = Widen(rank, width, width, width, width)
        self.attend = rank.attention(heads, heads, width // heads)
        self.c_proj = Narrow(rank, width, width)

    def construct(self, x: Tensor) -> Tensor:
        joined = self.c_attn(x).reshape(x.shape[0], 3, self.attend.heads, -1)
        return self.c_proj(self.attend(joined[:, 0], joined[:, 1], joined[:, 2]))


class Mlp(nn.Cell):
    def __init__(self, config: Any, rank: Rank) -> None:
        super().__init__()
        self.c_fc = Widen(rank, config.n_embd, 4 * config.n_embd)
        self.c_proj = Narrow(rank, 4 * config.n_embd, config.n_embd)

    def construct(self, x: Tensor) -> Tensor:
        return self.c_proj(ops.gelu(self.c_fc(x), approximate="tanh"))


class Block(nn.Cell):
    def __init__(self, config: Any, rank: Rank) -> None:
        super().__init__()
        self.ln_1, self.attn = Norm(config, rank), Attention(config, rank)
        self.ln_2, self.mlp = Norm(config, rank), Mlp(config, rank)

    def construct(self, x: Tensor) -> Tensor:
        x = x + self.attn(self.ln_1(x))
        return x + self.mlp(self.ln_2(x))


class Gpt2(nn.Cell):
    # The checkpoint also has each layer's causal mask.
    skipped_weights = (r"h\.\d+\.attn\.bias",)
    # As transformers saves it.
    weight_prefix = "transformer."

    def __init__(self, config: Any, rank: Rank) -> None:
        super().__init__()
        self.wte = Table(rank, config.vocab_size, config.n_embd)
        self.wpe = Table(rank, config.n_positions, config.n_embd)
        self.h = nn.CellList([Block(config, rank) for _ in range(config.n_layer)])
        self.ln_f = Norm(config, rank)

    def construct(self, token_ids: Tensor, positions: Tensor) -> Tensor:
        x = self.wte(token_ids) + self.wpe(positions)
        for block in self.h:
            x = block(x)
        return self.ln_f(x)

    def logits(self, hidden: Tensor) -> Tensor:
        return ops.MatMul(transpose_b=True)(hidden, self.wte.weight)
