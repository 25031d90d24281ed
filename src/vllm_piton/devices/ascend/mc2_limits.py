"""Which MoE layers the vendor's MC2 operators take. This needs no NPU, CANN or torch_npu."""

import os

from vllm_piton.devices.ascend.chips import Chip, Mc2
from vllm_piton.devices.interface.collectives import MoEShape
from vllm_piton.errors import StartupError

BUFFER_VARIABLE = "HCCL_BUFFSIZE"
DEFAULT_MEGABYTES = 200
_MAX_TOP_K = 16
_MAX_FUSED_EXPERTS, _MAX_FUSED_LOCAL_EXPERTS = 256, 32


def max_num_tokens(chip: Chip, mc2: Mc2 | None, moe: MoEShape) -> int | str:
    """Return the most tokens per rank that MC2 takes for this MoE, or why it takes none."""
    num_experts = moe.ep_size * moe.num_local_experts
    if mc2 is None or moe.ep_size not in mc2.ep_sizes:
        return f"the {chip.name} does not have it for {moe.ep_size} ranks"
    if moe.hidden_size not in mc2.hidden_sizes:
        return f"the {chip.name} does not have it for a hidden size of {moe.hidden_size}"
    if num_experts > mc2.max_num_experts or moe.top_k > _MAX_TOP_K:
        return f"it takes {mc2.max_num_experts} experts at most, and {_MAX_TOP_K} for a token"
    megabytes = os.environ.get(BUFFER_VARIABLE, "").strip() or str(DEFAULT_MEGABYTES)
    if not megabytes.isdecimal():
        raise StartupError(f"{BUFFER_VARIABLE} is {megabytes!r}. Set it to a number of megabytes.")
    # An upper bound on the buffer formulas of all MC2 algorithms.
    token_bytes = 2 * (num_experts + moe.top_k + 1) * (2 * moe.hidden_size + 1024)
    max_tokens = ((int(megabytes) - mc2.reserved_megabytes) << 20) // token_bytes
    return (
        min(max_tokens, mc2.max_num_tokens)
        if max_tokens > 0
        else f"{BUFFER_VARIABLE} is only {megabytes}"
    )


def why_not_fused(chip: Chip, moe: MoEShape) -> str | None:
    """Return why the all-to-alls of this MoE cannot be fused with its GEMMs, if they cannot."""
    if moe.ep_size not in chip.fused_mc2_ep_sizes:
        return f"torch-npu has no such operator for {moe.ep_size} ranks of the {chip.name}"
    if moe.num_local_experts > min(_MAX_FUSED_LOCAL_EXPERTS, _MAX_FUSED_EXPERTS // moe.ep_size):
        return (
            f"it takes {_MAX_FUSED_EXPERTS} experts at most, and {_MAX_FUSED_LOCAL_EXPERTS} "
            "for a rank"
        )
    return None
