"""The one table of differences between Ascend chips. docs/guides/ascend.md has the same table.

FIA is fused infer attention, the vendor's attention operator.
"""

from collections.abc import Container
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch

from vllm_piton.errors import StartupError, UnsupportedError

# Tensor formats of `npu_format_cast`: ND is row-major, and NZ is FRACTAL_NZ.
ND, NZ = 2, 29
# NZ stores the last two dimensions of a 16-bit tensor in tiles of this side.
TILE = 16
DEFAULT_BLOCK_SIZE = 128
# For the operators' workspaces and a prefill's gathered context, which the profile run lacks.
SCRATCH_BYTES = 2 << 30


class Mc2(NamedTuple):
    """The limits of one algorithm of MC2, the fused MoE dispatch and combine operators."""

    algorithm: str
    ep_sizes: Container[int]
    # Per rank.
    max_num_tokens: int
    hidden_sizes: range
    max_num_experts: int = 1024
    # The part of the HCCL buffer that is needed regardless of the token count.
    reserved_megabytes: int = 8
    sends_topk_weights: bool = True
    # Whether the operators require TP group arguments, even for a group of one rank.
    needs_tp_group: bool = False

    @property
    def takes_active_mask(self) -> bool:
        """Whether the operators can leave out padding tokens."""
        return self.algorithm != "hierarchy"


@dataclass(frozen=True)
class Chip:
    """The capabilities and limits of one Ascend chip family. The defaults are the common case."""

    name: str
    soc_versions: range
    # Identifies the chip before any NPU is initialized.
    pci_id: int | None
    # What the usual card has free for an engine, which `piton check` assumes.
    memory_gib: int = 61
    dtypes: tuple[torch.dtype, ...] = (torch.bfloat16, torch.float16)
    block_sizes: tuple[int, ...] = (128, 256, 384, 512)
    cache_format: int = ND
    attention: str = "npu_fused_infer_attention_score_v2"
    # The limit on block_size * head_size in the KV cache.
    max_head_block_elements: int = 512 * 512
    # Optional operators that the vendor's documentation does not list for this chip.
    lacks: frozenset[str] = frozenset()
    # Whether weights are cast to NZ regardless of `weight_nz_mode`.
    always_nz: bool = False
    # Whether int8 weights are cast to NZ as [N, K] instead of [K, N].
    nz_transposed: bool = False
    # Whether `npu_grouped_matmul` takes integer weights.
    quantized_experts: bool = True
    # Whether it takes int4 weights with int8 activations.
    w4a8_experts: bool = True
    # Whether the NPU shares the host's memory on a board where it is not a PCI device.
    may_share_memory: bool = False
    # Whether the groups of `npu_grouped_matmul` may cover fewer than all input rows.
    partial_groups: bool = True
    # Whether `npu_moe_init_routing_v2` returns cumulative token counts per expert.
    routes_cumulatively: bool = False
    # Whether a GEMM of 16-bit floats can output its float32 accumulators unrounded.
    float32_gemm_output: bool = True
    # Whether Mooncake's transfer engine takes each NPU's endpoint from a file.
    has_endpoint_files: bool = False
    mc2: Mc2 | None = None
    hierarchical_mc2: Mc2 | None = None
    # The numbers of ranks for which an all-to-all can be fused with a grouped GEMM.
    fused_mc2_ep_sizes: tuple[int, ...] = ()

    def has(self, operator: str) -> bool:
        """Whether the chip has the optional torch_npu operator of this name."""
        return operator not in self.lacks

    @property
    def has_fused_attention(self) -> bool:
        """Whether the chip has FIA, which MLA, the int8 KV cache and the log-sum-exp need."""
        return self.attention == Chip.attention

    def unsupported(self, what: str, way_out: str) -> UnsupportedError:
        """Return the error that says this chip cannot run `what`, followed by `way_out`."""
        return UnsupportedError(f"The Ascend {self.name} cannot run {what}. {way_out}.")


_NEWEST_OPERATORS = frozenset({"npu_dynamic_mx_quant", "npu_mhc_pre"})
_A2 = Chip(
    "A2",
    range(220, 226),
    0xD802,
    lacks=_NEWEST_OPERATORS,
    mc2=Mc2("fullmesh", (16, 32, 64, 128, 256), 256, range(32, 7169, 32)),
    hierarchical_mc2=Mc2("hierarchy", (16, 32, 64), 512, range(32, 10241, 32)),
)
_A3_MC2 = Mc2(
    "", range(2, 769), 512, range(1024, 8193), sends_topk_weights=False, needs_tp_group=True
)
_A3 = Chip(
    "A3",
    range(250, 256),
    0xD803,
    lacks=_NEWEST_OPERATORS | {"npu_mm_all_reduce_base"},
    mc2=_A3_MC2,
    fused_mc2_ep_sizes=(8, 16, 32, 64),
    hierarchical_mc2=Mc2(
        "hierarchy", range(16, 257, 16), 256, range(1024, 8193), 512, 404, needs_tp_group=True
    ),
)
CHIPS = (
    _A2,
    _A3,
    replace(
        _A3,
        name="A5",
        soc_versions=range(260, 261),
        pci_id=None,
        memory_gib=92,
        has_endpoint_files=True,
        w4a8_experts=False,
        fused_mc2_ep_sizes=(),
        mc2=_A3_MC2._replace(sends_topk_weights=True),
        lacks=frozenset(
            {
                "npu_dequant_swiglu_quant",
                "npu_grouped_matmul_swiglu_quant_v2",
                "npu_mm_all_reduce_base",
                "npu_recurrent_gated_delta_rule",
            }
        ),
    ),
    Chip(
        "310P",
        range(200, 206),
        0xD500,
        memory_gib=43,
        dtypes=(torch.float16,),
        block_sizes=(128, 64),
        cache_format=NZ,
        attention="_npu_paged_attention",
        max_head_block_elements=128 * 128,
        lacks=frozenset(
            {
                "npu_add_rms_norm_quant",
                "npu_convert_weight_to_int4pack",
                "npu_dequant_swiglu_quant",
                "npu_dynamic_mx_quant",
                "npu_dynamic_quant",
                "npu_grouped_matmul_swiglu_quant_v2",
                "npu_lightning_indexer",
                "npu_mhc_pre",
                "npu_mm_all_reduce_base",
                "npu_moe_gating_top_k",
                "npu_moe_token_unpermute",
                "npu_mrope",
                "npu_prefetch",
                "npu_qkv_rms_norm_rope_cache",
                "npu_recurrent_gated_delta_rule",
                "npu_sparse_flash_attention",
                "npu_swiglu",
                "npu_top_k_top_p",
            }
        ),
        always_nz=True,
        nz_transposed=True,
        quantized_experts=False,
        w4a8_experts=False,
        may_share_memory=True,
        partial_groups=False,
        routes_cumulatively=True,
        float32_gemm_output=False,
    ),
)


def chip_of(soc_version: int) -> Chip:
    """Return the chip for a value of `get_soc_version()`, or raise StartupError."""
    for chip in CHIPS:
        if soc_version in chip.soc_versions:
            return chip
    raise StartupError(
        f"Piton does not know this Ascend chip, whose SoC version is {soc_version}. It knows "
        f"{', '.join(chip.name for chip in CHIPS)}. Set PITON_DEVICE=cpu to serve on the CPU."
    )


def likely_chip(pci_ids: list[int]) -> Chip:
    """Guess the chip from PCI IDs, for defaults that are needed before the NPU is initialized."""
    return next((chip for chip in CHIPS if chip.pci_id in pci_ids), _A2)
