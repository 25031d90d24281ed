"""The `DeviceProfile` of this host's CPU."""

import torch

from vllm_piton.devices.cpu.device import CpuDevice
from vllm_piton.devices.interface.collectives import MoEShape
from vllm_piton.devices.interface.profile import WeightForm
from vllm_piton.devices.interface.weights import WeightRole, WeightUsage
from vllm_piton.kv_cache.spec import CacheShape
from vllm_piton.quant.matrix import QuantizedMatrix
from vllm_piton.quant.online import Quantizer, WeightSite
from vllm_piton.settings import NPU_SETTINGS, Settings


class CpuProfile:
    """This host's CPU and its free memory."""

    has_fp8 = True
    chip: str | None = None
    default_block_size: int | None = None

    def __init__(self, settings: Settings) -> None:
        self._device = CpuDevice(settings)
        self.name, self.dtypes = (
            f"CPU ({self._device.instruction_set})",
            tuple(self._device.dtypes),
        )
        self.memory, self.scratch_bytes = self._device.memory.info(), self._device.scratch_bytes

    def page_size_bytes(self, shape: CacheShape) -> int:
        return self._device.kv_cache.page_size_bytes(shape)

    def why_no_hierarchical_mc2(self, moe: MoEShape) -> str | None:
        return "MC2 is for NPUs"

    why_no_fused_mc2 = why_no_hierarchical_mc2

    def no_effect_notes(self, settings: Settings) -> list[str]:
        return settings.no_effect_notes(NPU_SETTINGS, "a CPU")

    def quantizer(self, method: str, role: WeightRole, site: WeightSite) -> Quantizer | None:
        return self._device.weights.quantizer(method, role, site)

    def weight_form(self, matrix: QuantizedMatrix | None, usage: WeightUsage) -> WeightForm:
        if matrix is None:
            dtype = str(usage.dtype).removeprefix("torch.")
            if (
                self._device.compresses_weights
                and usage.dtype == torch.bfloat16
                and usage.role is not WeightRole.EMBEDDING
            ):
                return WeightForm(f"{dtype} GEMM, on weights held exactly in 12 bits", 12)
            return WeightForm(f"{dtype} GEMM", 8 * usage.dtype.itemsize)
        if matrix.block_size:
            parts = 1 + (matrix.offsets is not None)
            factor_bits = 0 if matrix.factors is None else 8 if matrix.bits == 2 else 8 * parts
            bits = matrix.bits + factor_bits / matrix.block_size + 16 * parts / matrix.group_size
            return WeightForm(f"{matrix.bits}-bit GEMM in blocks of {matrix.block_size}", bits)
        group_bits = 8 if matrix.channel_scales is not None else 16 if matrix.zeros is None else 32
        kernel = f"{'FP' if matrix.is_minifloat else 'int'}{matrix.bits} GEMM"
        return WeightForm(kernel, matrix.bits + group_bits / matrix.group_size)
