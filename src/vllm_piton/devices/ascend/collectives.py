"""The NPU's `DeviceCollectives`: HCCL groups, and the choice of MC2 for expert parallelism."""

import logging
from collections.abc import Sequence
from typing import Any

from torch.distributed import ProcessGroup

from vllm_piton.devices.ascend import fused_mc2, hccl, mc2_limits
from vllm_piton.devices.ascend.chips import Chip
from vllm_piton.devices.interface.collectives import MoEShape
from vllm_piton.ops import PackedWeight
from vllm_piton.settings import Settings

_logger = logging.getLogger("vllm.piton")


class AscendCollectives:
    """HCCL on one chip."""

    def __init__(self, chip: Chip, settings: Settings) -> None:
        self._chip, self._settings = chip, settings
        self.supports_uneven_tokens = bool(chip.mc2) and not settings.enable_mc2_hierarchy_comm

    def backend(self, purpose: str) -> tuple[str, Any]:
        return "hccl", hccl.options_for(purpose, self._settings)

    def connect(self, group: ProcessGroup) -> None:
        """Create the communicator now, so that its buffers exist before the KV cache is sized."""
        hccl.communicator_of(group)

    def all_to_all_token_range(self, moe: MoEShape) -> range:
        limit = mc2_limits.max_num_tokens(
            self._chip, hccl.algorithm_of(self._chip, self._settings), moe
        )
        if isinstance(limit, int):
            _logger.info(
                "Piton uses MC2 for up to %d tokens a rank, by %s.",
                limit,
                mc2_limits.BUFFER_VARIABLE,
            )
            return range(1, limit + 1)
        if self._settings.enable_mc2_hierarchy_comm:
            _logger.warning(
                "Piton does not use hierarchical MC2, since %s. For plain MC2, set "
                "enable_mc2_hierarchy_comm to false.",
                limit,
            )
        else:
            _logger.info("Piton does not use MC2, since %s.", limit)
        return range(0)

    def can_fuse_all_to_all(self, moe: MoEShape, weights: Sequence[PackedWeight]) -> bool:
        return not mc2_limits.why_not_fused(self._chip, moe) and fused_mc2.takes(weights)

    def all_to_all_bytes(self, moe: MoEShape, num_tokens: int) -> int:
        # MC2 sizes its output for the case that every rank picks this rank's experts. The experts
        # hold up to four 16-bit tensors of that many rows.
        num_received = num_tokens * moe.ep_size * min(moe.num_local_experts, moe.top_k)
        return 4 * num_received * moe.hidden_size * 2
