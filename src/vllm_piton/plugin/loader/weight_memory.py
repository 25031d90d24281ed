"""Measures the memory of a model's weights, and estimates the peak while they load."""

from torch import Tensor, nn

from vllm_piton.plugin.loader.copy_tracker import CopyTracker
from vllm_piton.plugin.loader.pack_weights import Packed


def model_weights(model: nn.Module) -> list[Tensor]:
    """Return every weight tensor of a model once: its parameters, and its packed weights."""
    holders = {
        x for module in model.modules() for x in (module, getattr(module, "quant_method", None))
    }
    weight_lists = (x.weights for x in holders if isinstance(x, Packed))
    packed = (x for weights in weight_lists for weight in weights for x in weight.tensors())
    return list({x.data_ptr(): x for x in (*model.parameters(), *packed) if x.numel()}.values())


def weight_bytes(model: nn.Module) -> int:
    """Return the total size of `model_weights(model)`."""
    return sum(x.nbytes for x in model_weights(model))


def min_peak_bytes(
    model: nn.Module, matrices: list[nn.Parameter], bits: int | None, in_place: bool = False
) -> int:
    """Return a lower bound on the peak memory of a load that packs the matrices into `bits`."""
    if not bits:
        # A MindSpore Cell's weights are on the NPU already, and would have failed there.
        return sum(x.nbytes for x in model_weights(model) if x.is_cpu)
    saved = sum(x.nbytes - x.numel() * bits // 8 for x in matrices)
    return weight_bytes(model) - saved + _working_bytes(matrices, in_place)


def quantized_peak_bytes(
    model: nn.Module, matrices: list[nn.Parameter], tracker: CopyTracker, in_place: bool
) -> int:
    """Return the peak memory of loading a quantized checkpoint whose copies `tracker` has seen."""
    saved = {x: x.nbytes - tracker.packed_bytes(x) for x in matrices}
    working_bytes = _working_bytes([x for x in matrices if saved[x]], in_place)
    return weight_bytes(model) - sum(saved.values()) + working_bytes


def _working_bytes(matrices: list[nn.Parameter], in_place: bool) -> int:
    """Return the memory for the largest matrix, which is sharded, merged and stacked.

    Each copy takes a byte for each weight. If the weights are packed `in_place`, from the file,
    it takes only a float scale for every 16, at most.
    """
    return 3 * max((x.numel() for x in matrices), default=0) // (4 if in_place else 1)
