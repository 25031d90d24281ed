"""How many ranks there are in each dimension, and which counts a model allows."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from types import MappingProxyType
from typing import NamedTuple

from vllm_piton.errors import StartupError
from vllm_piton.settings import Settings

TIED_UNEVENLY = (
    "This model's head is its embedding. In finegrained_tp_config, give "
    "lmhead_tensor_parallel_size and embedding_tensor_parallel_size the same value."
)
_FLAGS = MappingProxyType(
    {"tensor": "tensor", "data": "data", "pipeline": "pipeline", "context": "prefill-context"}
)


class Place(NamedTuple):
    data: int
    stage: int
    context: int
    tensor: int


@dataclass(frozen=True)
class Layout:
    """The ranks that compute together. The engines of a dense model do not, so its `data` is 1."""

    tensor: int = 1
    pipeline: int = 1
    data: int = 1
    # Whether each expert lies whole on one rank of its stage, and not in slices on all.
    whole_experts: bool = False
    # The tensor-parallel groups that share out a step's rows.
    context: int = 1
    # The ranks that share out a request's cache. They add none.
    cache: int = 1

    @property
    def size(self) -> int:
        return self.stage_size * self.pipeline

    @property
    def stage_size(self) -> int:
        return self.data * self.context * self.tensor

    @property
    def head_sharers(self) -> int:
        """The ranks of a tensor-parallel group that share out a request's cache."""
        return max(1, self.cache // self.context)

    def may_spread_rows(self, settings: Settings) -> bool:
        """Whether all-to-all can pay. Otherwise a rank has all the rows that its experts need."""
        return self.whole_experts and (self.data * self.context > 1 or settings.sequence_parallel)

    def place_of(self, rank: int) -> Place:
        group, tensor = divmod(rank, self.tensor)
        engine, context = divmod(group, self.context)
        return Place(*divmod(engine, self.pipeline), context, tensor)


class ModelSizes(NamedTuple):
    """0 stands for a part that the model lacks, or that its configuration does not tell."""

    layers: int
    heads: int
    kv_heads: int
    vocabulary: int  # With its padding.
    attention_width: int
    mlp_width: int = 0
    output_groups: int = 0
    experts: int = 0
    expert_width: int = 0
    # Whether its code wants both the experts and their width to divide among the ranks.
    needs_even_experts: bool = False
    head_is_embedding: bool = False


def _misfits(model: ModelSizes, layout: Layout) -> Iterator[str]:
    tensor, stage = layout.tensor, layout.stage_size
    if model.heads % tensor:
        yield f"its {model.heads} attention heads do not divide by {tensor}"
    if model.kv_heads % tensor and tensor % model.kv_heads:
        yield f"its {model.kv_heads} key heads neither divide by {tensor} nor go into it"
    if model.mlp_width % tensor:
        yield f"its MLP's width of {model.mlp_width} does not divide by {tensor}"
    if model.vocabulary % tensor:
        yield f"its padded vocabulary of {model.vocabulary} does not divide by {tensor}"
    if layout.whole_experts and model.experts < stage:
        yield f"its {model.experts} experts are fewer than the {stage} ranks that would hold them"
    if layout.whole_experts and model.needs_even_experts and model.experts % stage:
        yield f"its {model.experts} experts do not divide among {stage} ranks"
    if model.needs_even_experts and model.expert_width % layout.size:
        yield f"its experts' width of {model.expert_width} does not divide by {layout.size} ranks"
    if not layout.whole_experts and model.expert_width % stage:
        yield (
            f"its experts' width of {model.expert_width} does not divide among {stage} ranks, as "
            "it must without --enable-expert-parallel"
        )
    if model.layers < layout.pipeline:
        yield f"its {model.layers} layers are fewer than {layout.pipeline} stages"


def _listed(fits: Callable[[int], bool], most: int) -> str:
    sizes = list(filter(fits, range(1, most + 1)))
    if len(sizes) > 3 and sizes[-1] == len(sizes):
        return f"1 to {sizes[-1]}"
    return ", ".join(map(str, sizes))


def require_possible(model: ModelSizes, layout: Layout) -> None:
    if not (cause := next(_misfits(model, layout), None)):
        return
    options = []
    for dimension, flag in _FLAGS.items():
        if dimension == "context" and layout.context == 1:
            continue

        def fits(size: int, dimension: str = dimension) -> bool:
            return not any(_misfits(model, replace(layout, **{dimension: size})))  # type: ignore[arg-type]

        if sizes := _listed(fits, max(model.heads, model.layers, model.experts)):
            options.append(f"--{flag}-parallel-size {sizes}")
    way_out = " or ".join(options) or "fewer ranks in more than one dimension"
    raise StartupError(f"The model cannot be spread like this: {cause}. It can with {way_out}.")


def require_shardable_cache(model: ModelSizes, layout: Layout) -> None:
    """Tensor-parallel ranks can share out only the keys of which each would hold a copy."""
    tensor, context = layout.tensor, layout.context
    copies = max(1, tensor // model.kv_heads)

    def fits(size: int) -> bool:
        if context == 1:
            return not copies % size
        return size in (1, context) or (size == context * tensor and copies == tensor)

    if not fits(layout.cache):
        raise StartupError(
            f"--decode-context-parallel-size is {layout.cache}, but with {model.kv_heads} key "
            f"heads, --tensor-parallel-size {tensor} and --prefill-context-parallel-size {context} "
            f"it can be {_listed(fits, context * tensor)}. To shard the cache N ways, set "
            "both context-parallel sizes to N."
        )


def require_own_groups(model: ModelSizes, layout: Layout, settings: Settings) -> None:
    def require(key: str, size: int, rule: str, fits: Callable[[int], bool]) -> None:
        if size and not fits(size):
            sizes = _listed(fits, layout.stage_size)
            way_out = f"Set it to {sizes}, or leave it out" if sizes else "Leave it out"
            raise StartupError(f"{key} is {size}, but must {rule}. {way_out}.")

    tensor, own = layout.tensor, settings.finegrained_tp_config
    for name, width in (
        ("lmhead", model.vocabulary),
        ("embedding", model.vocabulary),
        ("oproj", model.attention_width),
        ("mlp", model.mlp_width),
        ("olora", model.output_groups),
    ):

        def fits(size: int, width: int = width) -> bool:
            return not layout.data % size and not width % (size * tensor)

        key = f"{name}_tensor_parallel_size"
        rule = (
            f"divide both the {layout.data} data-parallel ranks of a mixture of experts and the "
            f"{width // tensor} that a rank has of that layer's width"
        )
        require(f"finegrained_tp_config.{key}", getattr(own, key), rule, fits)
    head, embedding = own.lmhead_tensor_parallel_size, own.embedding_tensor_parallel_size
    if model.head_is_embedding and max(head, 1) != max(embedding, 1):
        raise StartupError(TIED_UNEVENLY)
    require(
        "enable_flashcomm2_parallel_size",
        settings.enable_flashcomm2_parallel_size,
        f"divide --tensor-parallel-size {tensor} and be below it",
        lambda size: size < tensor and not tensor % size,
    )
