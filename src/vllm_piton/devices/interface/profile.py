"""What `piton check` asks of a device, which need not be present."""

from typing import NamedTuple, Protocol

import torch

from vllm_piton.devices.interface.collectives import MoEShape
from vllm_piton.devices.interface.weights import WeightRole, WeightUsage
from vllm_piton.kv_cache.budget import MemoryInfo
from vllm_piton.kv_cache.spec import CacheShape
from vllm_piton.quant.matrix import QuantizedMatrix
from vllm_piton.quant.online import Quantizer, WeightSite
from vllm_piton.settings import Settings


class WeightForm(NamedTuple):
    """The kernel that would multiply by a weight, and the size of each weight for it."""

    kernel: str
    bits: float


class KVCacheSizes(Protocol):
    """Which KV cache blocks a device can use."""

    # Whether the attention kernels read an FP8 KV cache.
    has_fp8: bool

    def page_size_bytes(self, shape: CacheShape) -> int:
        """Return the bytes of one block of one layer. Raise StartupError if it is unsupported."""


class DeviceProfile(KVCacheSizes, Protocol):
    """The limits and the weight formats of a kind of device."""

    name: str
    # As `--chip` names it. None for a CPU.
    chip: str | None
    memory: MemoryInfo
    scratch_bytes: int
    dtypes: tuple[torch.dtype, ...]
    default_block_size: int | None

    def why_no_hierarchical_mc2(self, moe: MoEShape) -> str | None:
        """Return why `enable_mc2_hierarchy_comm` cannot apply to such an MoE, if it cannot."""

    def why_no_fused_mc2(self, moe: MoEShape) -> str | None:
        """Return why `enable_fused_mc2` cannot apply to such an MoE, if it cannot."""

    def no_effect_notes(self, settings: Settings) -> list[str]:
        """Return a note for each of the given settings that is for another kind of device."""

    def quantizer(self, method: str, role: WeightRole, site: WeightSite) -> Quantizer | None:
        """Return what `DeviceWeights.quantizer` would."""

    def weight_form(self, matrix: QuantizedMatrix | None, usage: WeightUsage) -> WeightForm:
        """Describe a weight whose tensors are on the meta device, or with None a float weight."""
