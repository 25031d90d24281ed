"""Validates a load: every parameter was fully written, and every tensor used was fully read."""

from collections import Counter, defaultdict
from collections.abc import Callable, Container, Iterable
from typing import NamedTuple

from torch import nn

from vllm_piton.errors import StartupError
from vllm_piton.parallel.peers import Peers
from vllm_piton.plugin.loader.copy_tracker import CopyTracker, Write, overlap
from vllm_piton.quant.checkpoint import MISMATCH


class LoadReport(NamedTuple):
    """What a `CheckpointLoader` observed while the model read its weights."""

    # The model's parameters before the load. A tied parameter appears under each of its names.
    parameters: list[tuple[str, nn.Parameter]]
    # The names that `model.load_weights` returned.
    reported_as_loaded: Container[str]
    # The names of the safetensors tensors that this rank used.
    used_tensors: list[str]
    # The checkpoint's file or folder, for messages.
    location: str
    # Makes an error from a tensor's name and a problem with that tensor.
    tensor_error: Callable[[str, str], StartupError]


def require_parameters_written(
    report: LoadReport, tracker: CopyTracker, optional: Container[nn.Parameter]
) -> None:
    """Raise if an element of a parameter was never written, unless the parameter is `optional`.

    A parameter without any write passes if the model replaced it or reported it as loaded.
    """
    aliases: dict[nn.Parameter, list[str]] = defaultdict(list)
    for name, parameter in report.parameters:
        if parameter not in optional:
            aliases[parameter].append(name)
    for parameter, names in aliases.items():
        writes = tracker.writes.get(parameter, set())
        is_reported = any(name in report.reported_as_loaded for name in names)
        if not writes and (is_reported or tracker.was_replaced(parameter)):
            continue
        if (hole := _first_hole(writes, parameter.numel())) is not None:
            raise _incomplete_error(names[0], parameter, hole, writes, report.location)


def require_tensors_fully_used(report: LoadReport, tracker: CopyTracker, stage: Peers) -> None:
    """Raise if the ranks of a PP stage together copied only part of a tensor. A collective call."""
    sizes = {name: source.shape.numel() for name, source in tracker.sources.items()}
    # A tensor that the model's code has computed with counts as fully used.
    used_here = {
        name: sizes[name] if source.is_transformed else source.num_copied
        for name, source in tracker.sources.items()
        if source.is_transformed or 0 < source.num_copied < sizes[name]
    }
    used: Counter[str] = sum(map(Counter, stage.all_gather_object(used_here)), Counter())
    for name in used_here:
        if used[name] < sizes[name]:
            shape = list(tracker.sources[name].shape)
            raise report.tensor_error(name, f"has the shape {shape}, more than the model takes")


def _first_hole(writes: Iterable[Write], size: int) -> int | None:
    """Return the index of an unwritten element, or of a strided write that leaves gaps, or None."""
    distinct = {(write.extent, write.num_elements) for write in writes}
    covered = 0
    for extent, _ in sorted(distinct, key=lambda write: write[0].start):
        if extent.start > covered:
            return covered
        covered = max(covered, extent.stop)
    if covered < size:
        return covered
    strided = (extent.start for extent, count in distinct if count < len(extent))
    return min(strided) if sum(count for _, count in distinct) < size else None


def _incomplete_error(
    name: str, parameter: nn.Parameter, hole: int, writes: Iterable[Write], location: str
) -> StartupError:
    shape, subject = parameter.shape, name
    if parameter.dim() == 3:
        shape, subject = shape[1:], f"expert {hole // shape[1:].numel()} of {name}"
    start = hole // shape.numel() * shape.numel()
    nearby = sorted(
        (
            write
            for write in writes
            if write.source and overlap(write.extent, range(start, start + shape.numel()))
        ),
        key=lambda write: write.extent.start,
    )
    present = {write.source.name: list(write.source.shape) for write in nearby if write.source}
    listing = " and ".join(f"{source} {sizes}" for source, sizes in present.items())
    but_only = listing and f", but only {listing}"
    return StartupError(
        f"{location} does not have all of {subject} {list(shape)}{but_only}. A tensor is missing "
        f"or too small. {MISMATCH}"
    )
