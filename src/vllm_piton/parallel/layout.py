"""The parallel layout (TP, PP, DP, PCP and DCP sizes), and its validation against a model."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from types import MappingProxyType
from typing import NamedTuple

from vllm_piton.errors import StartupError
from vllm_piton.settings import Settings

TIED_LM_HEAD_MISMATCH = (
    "This model's lm_head is tied to its embedding. In finegrained_tp_config, give "
    "lmhead_tensor_parallel_size and embedding_tensor_parallel_size the same value."
)
# Each `ParallelLayout` field, with the middle of its `--...-parallel-size` flag.
_FLAGS = MappingProxyType(
    {"tp_size": "tensor", "dp_size": "data", "pp_size": "pipeline", "pcp_size": "prefill-context"}
)


class RankCoords(NamedTuple):
    """A rank's index along each dimension of the parallel layout."""

    dp_rank: int
    pp_rank: int
    pcp_rank: int
    tp_rank: int


@dataclass(frozen=True)
class ParallelLayout:
    """The sizes of one set of ranks that communicate.

    The DP replicas of a dense model are independent, so its `dp_size` is 1.
    """

    tp_size: int = 1
    pp_size: int = 1
    dp_size: int = 1
    # With EP, each expert is whole on one rank. Without, it is sliced over all ranks of a stage.
    use_ep: bool = False
    # Prefill context parallelism: the number of TP groups that split a step's tokens.
    pcp_size: int = 1
    # Decode context parallelism: the number of ranks that shard a KV cache. It adds no ranks.
    dcp_size: int = 1

    @property
    def world_size(self) -> int:
        """The total number of ranks."""
        return self.stage_size * self.pp_size

    @property
    def stage_size(self) -> int:
        """The number of ranks in one PP stage, across DP replicas."""
        return self.dp_size * self.pcp_size * self.tp_size

    @property
    def dcp_ranks_per_tp_group(self) -> int:
        """The number of ranks within one TP group that shard a request's KV cache."""
        return max(1, self.dcp_size // self.pcp_size)

    def may_use_all_to_all(self, settings: Settings) -> bool:
        """Whether the EP all-to-all can pay off. If not, every rank already has all the tokens."""
        return self.use_ep and (self.dp_size * self.pcp_size > 1 or settings.sequence_parallel)

    def coords_of(self, rank: int) -> RankCoords:
        """Return the coordinates of a global rank. TP varies fastest, then PCP, PP and DP."""
        tp_group_index, tp_rank = divmod(rank, self.tp_size)
        dp_pp_index, pcp_rank = divmod(tp_group_index, self.pcp_size)
        return RankCoords(*divmod(dp_pp_index, self.pp_size), pcp_rank, tp_rank)


class ModelSizes(NamedTuple):
    """The sizes that constrain a layout. 0 means absent, or not stated in the model's config."""

    num_layers: int
    num_heads: int
    num_kv_heads: int
    # Includes padding.
    vocab_size: int
    o_proj_input_size: int
    intermediate_size: int = 0
    num_output_groups: int = 0
    num_experts: int = 0
    moe_intermediate_size: int = 0
    # Whether the model's code needs the ranks to divide both the expert count and their size.
    needs_even_experts: bool = False
    tie_word_embeddings: bool = False


def _misfits(model: ModelSizes, layout: ParallelLayout) -> Iterator[str]:
    """Yield each reason why the model cannot be sharded with `layout`."""
    tp_size, stage_size = layout.tp_size, layout.stage_size
    experts, moe_size = model.num_experts, model.moe_intermediate_size
    if model.num_heads % tp_size:
        yield f"its {model.num_heads} attention heads do not divide by {tp_size}"
    if model.num_kv_heads % tp_size and tp_size % model.num_kv_heads:
        yield f"its {model.num_kv_heads} KV heads neither divide by {tp_size} nor go into it"
    if model.intermediate_size % tp_size:
        yield f"its intermediate size of {model.intermediate_size} does not divide by {tp_size}"
    if model.vocab_size % tp_size:
        yield f"its padded vocabulary of {model.vocab_size} does not divide by {tp_size}"
    if layout.use_ep and experts < stage_size:
        yield f"its {experts} experts are fewer than the {stage_size} ranks that would hold them"
    if layout.use_ep and model.needs_even_experts and experts % stage_size:
        yield f"its {experts} experts do not divide among {stage_size} ranks"
    if model.needs_even_experts and moe_size % layout.world_size:
        yield (
            f"its MoE intermediate size of {moe_size} does not divide by {layout.world_size} ranks"
        )
    if not layout.use_ep and moe_size % stage_size:
        yield (
            f"its MoE intermediate size of {moe_size} does not divide among {stage_size} ranks, as "
            "it must without --enable-expert-parallel"
        )
    if model.num_layers < layout.pp_size:
        yield f"its {model.num_layers} layers are fewer than {layout.pp_size} PP stages"


def _listed(fits: Callable[[int], bool], max_size: int) -> str:
    """Format the sizes from 1 to `max_size` that fit, for an error message."""
    sizes = list(filter(fits, range(1, max_size + 1)))
    if len(sizes) > 3 and sizes[-1] == len(sizes):
        return f"1 to {sizes[-1]}"
    return ", ".join(map(str, sizes))


def require_valid_layout(model: ModelSizes, layout: ParallelLayout) -> None:
    """Raise StartupError, listing the sizes that work, if `layout` does not fit the model."""
    if not (cause := next(_misfits(model, layout), None)):
        return
    options = []
    for dimension, flag in _FLAGS.items():
        if dimension == "pcp_size" and layout.pcp_size == 1:
            continue

        def fits(size: int, dimension: str = dimension) -> bool:
            return not any(_misfits(model, replace(layout, **{dimension: size})))  # type: ignore[arg-type]

        if sizes := _listed(fits, max(model.num_heads, model.num_layers, model.num_experts)):
            options.append(f"--{flag}-parallel-size {sizes}")
    way_out = " or ".join(options) or "fewer ranks in more than one dimension"
    raise StartupError(
        f"The model cannot run with these parallel sizes: {cause}. It can with {way_out}."
    )


def require_valid_dcp(model: ModelSizes, layout: ParallelLayout) -> None:
    """Raise StartupError if the DCP size is invalid.

    TP ranks can shard only a KV head that each of them would otherwise hold a copy of.
    """
    tp_size, pcp_size = layout.tp_size, layout.pcp_size
    copies = max(1, tp_size // model.num_kv_heads)

    def fits(size: int) -> bool:
        if pcp_size == 1:
            return not copies % size
        return size in (1, pcp_size) or (size == pcp_size * tp_size and copies == tp_size)

    if not fits(layout.dcp_size):
        raise StartupError(
            f"--decode-context-parallel-size is {layout.dcp_size}, but with "
            f"{model.num_kv_heads} KV heads, --tensor-parallel-size {tp_size} and "
            f"--prefill-context-parallel-size {pcp_size} it can be "
            f"{_listed(fits, pcp_size * tp_size)}. To shard the KV cache N ways, set "
            "both context-parallel sizes to N."
        )


def require_valid_finegrained_tp(
    model: ModelSizes, layout: ParallelLayout, settings: Settings
) -> None:
    """Raise StartupError if a fine-grained TP size or the FlashComm2 size does not fit."""

    def require(key: str, size: int, rule: str, fits: Callable[[int], bool]) -> None:
        if size and not fits(size):
            sizes = _listed(fits, layout.stage_size)
            way_out = f"Set it to {sizes}, or leave it out" if sizes else "Leave it out"
            raise StartupError(f"{key} is {size}, but must {rule}. {way_out}.")

    tp_size, finegrained = layout.tp_size, settings.finegrained_tp_config
    for name, sharded_size in (
        ("lmhead", model.vocab_size),
        ("embedding", model.vocab_size),
        ("oproj", model.o_proj_input_size),
        ("mlp", model.intermediate_size),
        ("olora", model.num_output_groups),
    ):

        def fits(size: int, sharded_size: int = sharded_size) -> bool:
            return not layout.dp_size % size and not sharded_size % (size * tp_size)

        key = f"{name}_tensor_parallel_size"
        rule = (
            f"divide both the {layout.dp_size} data-parallel ranks of an MoE model and the "
            f"{sharded_size // tp_size} that each TP rank has of that layer's sharded dimension"
        )
        require(f"finegrained_tp_config.{key}", getattr(finegrained, key), rule, fits)
    lm_head = finegrained.lmhead_tensor_parallel_size
    embedding = finegrained.embedding_tensor_parallel_size
    if model.tie_word_embeddings and max(lm_head, 1) != max(embedding, 1):
        raise StartupError(TIED_LM_HEAD_MISMATCH)
    require(
        "enable_flashcomm2_parallel_size",
        settings.enable_flashcomm2_parallel_size,
        f"divide --tensor-parallel-size {tp_size} and be below it",
        lambda size: size < tp_size and not tp_size % size,
    )
