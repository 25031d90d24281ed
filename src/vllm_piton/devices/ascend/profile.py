"""The `DeviceProfile` of an Ascend chip. This needs no NPU, CANN or torch_npu."""

from vllm_piton.devices.ascend import mc2_limits
from vllm_piton.devices.ascend.chips import CHIPS, DEFAULT_BLOCK_SIZE, SCRATCH_BYTES, likely_chip
from vllm_piton.devices.ascend.kv_sizes import page_size_bytes
from vllm_piton.devices.ascend.weight_formats import AscendFormat, choose_format, online_quantizer
from vllm_piton.devices.host import Host
from vllm_piton.devices.interface.collectives import MoEShape
from vllm_piton.devices.interface.profile import WeightForm
from vllm_piton.devices.interface.weights import WeightUsage
from vllm_piton.errors import StartupError
from vllm_piton.kv_cache.budget import MemoryInfo
from vllm_piton.kv_cache.spec import CacheShape
from vllm_piton.quant.matrix import QuantizedMatrix
from vllm_piton.settings import CPU_SETTINGS, Settings


class AscendProfile:
    """A chip by its name, or without one the chip that this host seems to have."""

    has_fp8 = False
    scratch_bytes = SCRATCH_BYTES
    default_block_size: int | None = DEFAULT_BLOCK_SIZE

    def __init__(self, name: str | None) -> None:
        chips = {chip.name: chip for chip in CHIPS}
        if name is not None and name.upper() not in chips:
            raise StartupError(f"--chip is {name!r}. Set it to one of: {', '.join(chips)}.")
        self._chip = chips[name.upper()] if name else likely_chip(Host().npu_ids())
        # Without a known PCI ID the chip is a guess, and only a worker can tell what it lacks.
        pci_ids, self._candidates = Host().npu_ids(), [self._chip]
        if not name and self._chip.pci_id not in pci_ids:
            self._candidates = [chip for chip in CHIPS if not (pci_ids and chip.pci_id)]
        self.chip: str | None = self._chip.name
        self.name, self.dtypes = f"Ascend {self._chip.name}", self._chip.dtypes
        num_bytes = self._chip.memory_gib << 30
        self.memory = MemoryInfo(num_bytes, num_bytes, dedicated=True)

    quantizer = staticmethod(online_quantizer)

    def page_size_bytes(self, shape: CacheShape) -> int:
        return page_size_bytes(self._chip, shape)

    def why_no_hierarchical_mc2(self, moe: MoEShape) -> str | None:
        limits = [mc2_limits.max_num_tokens(x, x.hierarchical_mc2, moe) for x in self._candidates]
        return str(limits[0]) if all(isinstance(x, str) for x in limits) else None

    def why_no_fused_mc2(self, moe: MoEShape) -> str | None:
        reasons = [mc2_limits.why_not_fused(chip, moe) for chip in self._candidates]
        return reasons[0] if all(reasons) else None

    def no_effect_notes(self, settings: Settings) -> list[str]:
        return settings.no_effect_notes(CPU_SETTINGS, "an NPU")

    def weight_form(self, matrix: QuantizedMatrix | None, usage: WeightUsage) -> WeightForm:
        dtype = str(usage.dtype).removeprefix("torch.")
        if matrix is None:
            return WeightForm(f"{dtype} GEMM", 8 * usage.dtype.itemsize)
        format, bits, _ = choose_format(self._chip, matrix, usage)
        if format == AscendFormat.FLOAT:
            return WeightForm(f"{dtype} GEMM, after conversion", bits)
        if format == AscendFormat.WEIGHT_ONLY:
            return WeightForm(
                f"W{bits}A16 GEMM", bits + 32 / (matrix.block_size or matrix.group_size)
            )
        return WeightForm(f"{format.name} GEMM", bits + 8 / matrix.group_size)
