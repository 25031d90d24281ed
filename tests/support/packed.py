"""What kind of weight the CPU has packed."""

from vllm_piton.devices.cpu.blocks import BlockPanels
from vllm_piton.devices.cpu.quantized import QuantizedPanels


def is_quantized(weight):
    """Return whether the CPU packed this weight in a quantized format."""
    return isinstance(weight, QuantizedPanels | BlockPanels)
