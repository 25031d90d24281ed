"""How many ranks there are in each dimension, and which counts a model allows."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from types import MappingProxyType
from typing import NamedTuple

from vllm_piton.errors import StartupError
from vllm_piton.settings import Settings

TIED_LM_HEAD_MISMATCH = (
    "This model's head is its embedding. In finegrained_tp_config, give "
    "lmhead_tensor_parallel_size and embedding_tensor_parallel_size the same value."
)
_FLAGS = MappingProxyType(
    {"tensor": "tensor", "data": "data", "pipeline": "pipeline", "context": "prefill-context"}
)


class RankCoords(NamedTuple):
    dp_rank: int
    pp_rank: int
    pcp_rank: int
    tp_rank: int


@dataclass(frozen=True)
class ParallelLayout:
    """The ranks that compute together. The engines of a dense model do not, so its `data` is 1."""

    tp_size: int = 1
    pp_size: int = 1
    dp_size: int = 1
    # Whether each expert lies whole on one rank of its stage, and not in slices on all.
    use_ep: bool = False
    # The tensor-parallel groups that share out a step's rows.
    pcp_size: int = 1
    # The ranks that share out a request's cache. They add none.
    dcp_size: int = 1

    @property
    def world_size(self) -> int:
        return self.stage_size * self.pp_size

    @property
    def stage_size(self) -> int:
        return self.dp_size * self.pcp_size * self.tp_size

    @property
    def dcp_ranks_per_tp_group(self) -> int:
        """The ranks of a tensor-parallel group that share out a request's cache."""
        return max(1, self.dcp_size // self.pcp_size)

    def may_use_all_to_all(self, settings: Settings) -> bool:
        """Whether all-to-all can pay. Otherwise a rank has all the rows that its experts need."""
        return self.use_ep and (self.dp_size * self.pcp_size > 1 or settings.sequence_parallel)

    def coords_of(self, rank: int) -> RankCoords:
        group, tensor = divmod(rank, self.tp_size)
        engine, context = divmod(group, self.pcp_size)
        return RankCoords(*divmod(engine, self.pp_size), context, tensor)


class ModelSizes(NamedTuple):
    """0 stands for a part that the model lacks, or that its configuration does not tell."""

    num_layers: int
    num_heads: int
    num_kv_heads: int
    vocab_size: int  # With its padding.
    o_proj_input_size: int
    intermediate_size: int = 0
    num_output_groups: int = 0
    num_experts: int = 0
    moe_intermediate_size: int = 0
    # Whether its code wants both the experts and their width to divide among the ranks.
    needs_even_experts: bool = False
    tie_word_embeddings: bool = False


def _misfits(model: ModelSizes, layout: ParallelLayout) -> Iterator[str]:
    tensor, stage = layout.tp_size, layout.stage_size
    if model.num_heads % tensor:
        yield f"its {model.num_heads} attention heads do not divide by {tensor}"
    if model.num_kv_heads % tensor and tensor % model.num_kv_heads:
        yield f"its {model.num_kv_heads} key heads neither divide by {tensor} nor go into it"
    if model.intermediate_size % tensor:
        yield f"its MLP's width of {model.intermediate_size} does not divide by {tensor}"
    if model.vocab_size % tensor:
        yield f"its padded vocabulary of {model.vocab_size} does not divide by {tensor}"
    if layout.use_ep and model.num_experts < stage:
        yield f"its {model.num_experts} experts are fewer than the {stage} ranks that would hold them"
    if layout.use_ep and model.needs_even_experts and model.num_experts % stage:
        yield f"its {model.num_experts} experts do not divide among {stage} ranks"
    if model.needs_even_experts and model.moe_intermediate_size % layout.world_size:
        yield f"its experts' width of {model.moe_intermediate_size} does not divide by {layout.world_size} ranks"
    if not layout.use_ep and model.moe_intermediate_size % stage:
        yield (
            f"its experts' width of {model.moe_intermediate_size} does not divide among {stage} ranks, as "
            "it must without --enable-expert-parallel"
        )
    if model.num_layers < layout.pp_size:
        yield f"its {model.num_layers} layers are fewer than {layout.pp_size} stages"


def _listed(fits: Callable[[int], bool], most: int) -> str:
    sizes = list(filter(fits, range(1, most + 1)))
    if len(sizes) > 3 and sizes[-1] == len(sizes):
        return f"1 to {sizes[-1]}"
    return ", ".join(map(str, sizes))


def require_valid_layout(model: ModelSizes, layout: ParallelLayout) -> None:
    if not (cause := next(_misfits(model, layout), None)):
        return
    options = []
    for dimension, flag in _FLAGS.items():
        if dimension == "context" and layout.pcp_size == 1:
            continue

        def fits(size: int, dimension: str = dimension) -> bool:
            return not any(_misfits(model, replace(layout, **{dimension: size})))  # type: ignore[arg-type]

        if sizes := _listed(fits, max(model.num_heads, model.num_layers, model.num_experts)):
            options.append(f"--{flag}-parallel-size {sizes}")
    way_out = " or ".join(options) or "fewer ranks in more than one dimension"
    raise StartupError(f"The model cannot be spread like this: {cause}. It can with {way_out}.")


def require_valid_dcp(model: ModelSizes, layout: ParallelLayout) -> None:
    """Tensor-parallel ranks can share out only the keys of which each would hold a copy."""
    tensor, context = layout.tp_size, layout.pcp_size
    copies = max(1, tensor // model.num_kv_heads)

    def fits(size: int) -> bool:
        if context == 1:
            return not copies % size
        return size in (1, context) or (size == context * tensor and copies == tensor)

    if not fits(layout.dcp_size):
        raise StartupError(
            f"--decode-context-parallel-size is {layout.dcp_size}, but with {model.num_kv_heads} key "
            f"heads, --tensor-parallel-size {tensor} and --prefill-context-parallel-size {context} "
            f"it can be {_listed(fits, context * tensor)}. To shard the cache N ways, set "
            "both context-parallel sizes to N."
        )


def require_valid_finegrained_tp(
    model: ModelSizes, layout: ParallelLayout, settings: Settings
) -> None:
    def require(key: str, size: int, rule: str, fits: Callable[[int], bool]) -> None:
        if size and not fits(size):
            sizes = _listed(fits, layout.stage_size)
            way_out = f"Set it to {sizes}, or leave it out" if sizes else "Leave it out"
            raise StartupError(f"{key} is {size}, but must {rule}. {way_out}.")

    tensor, own = layout.tp_size, settings.finegrained_tp_config
    for name, width in (
        ("lmhead", model.vocab_size),
        ("embedding", model.vocab_size),
        ("oproj", model.o_proj_input_size),
        ("mlp", model.intermediate_size),
        ("olora", model.num_output_groups),
    ):

        def fits(size: int, width: int = width) -> bool:
            return not layout.dp_size % size and not width % (size * tensor)

        key = f"{name}_tensor_parallel_size"
        rule = (
            f"divide both the {layout.dp_size} data-parallel ranks of a mixture of experts and the "
            f"{width // tensor} that a rank has of that layer's width"
        )
        require(f"finegrained_tp_config.{key}", getattr(own, key), rule, fits)
    head, embedding = own.lmhead_tensor_parallel_size, own.embedding_tensor_parallel_size
    if model.tie_word_embeddings and max(head, 1) != max(embedding, 1):
        raise StartupError(TIED_LM_HEAD_MISMATCH)
    require(
        "enable_flashcomm2_parallel_size",
        settings.enable_flashcomm2_parallel_size,
        f"divide --tensor-parallel-size {tensor} and be below it",
        lambda size: size < tensor and not tensor % size,
    )
