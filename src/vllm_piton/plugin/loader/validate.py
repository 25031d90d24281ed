"""Refuses a load that left part of a weight unwritten, or part of a tensor unread."""

from collections import Counter, defaultdict
from collections.abc import Callable, Container, Iterable

from torch import nn

from vllm_piton.errors import StartupError
from vllm_piton.parallel.peers import Peers
from vllm_piton.plugin.loader.copy_tracker import CopyTracker, Write, overlap

Fault = Callable[[str, str], StartupError]


def require_complete(
    parameters: Iterable[tuple[str, nn.Parameter]],
    placement: CopyTracker,
    listed: Container[str],
    where: str,
) -> None:
    """The model says that it loaded the `listed` parameters, perhaps without a copy."""
    names: dict[nn.Parameter, list[str]] = defaultdict(list)
    for name, parameter in parameters:
        names[parameter].append(name)
    for parameter, own in names.items():
        writes = placement.writes.get(parameter, set())
        if not writes and (
            any(name in listed for name in own) or placement.was_replaced(parameter)
        ):
            continue
        if (hole := _first_hole(writes, parameter.numel())) is not None:
            raise _incomplete(own[0], parameter, hole, writes, where)


def require_used_whole(placement: CopyTracker, stage: Peers, fault: Fault) -> None:
    """By the ranks of the stage between them."""
    sizes = {name: source.shape.numel() for name, source in placement.sources.items()}
    # What the model's code has computed with counts as used.
    parts = {
        name: sizes[name] if source.transformed else source.copied
        for name, source in placement.sources.items()
        if source.transformed or 0 < source.copied < sizes[name]
    }
    used: Counter[str] = sum(map(Counter, stage.all_gather_object(parts)), Counter())
    for name in (each for each in parts if used[each] < sizes[each]):
        shape = list(placement.sources[name].shape)
        raise fault(name, f"has the shape {shape}, more than the model takes")


def _first_hole(writes: Iterable[Write], size: int) -> int | None:
    distinct = {(write.extent, write.elements) for write in writes}
    done = 0
    for extent, _ in sorted(distinct, key=lambda each: each[0].start):
        if extent.start > done:
            return done
        done = max(done, extent.stop)
    if done < size:
        return done
    strided = (extent.start for extent, elements in distinct if elements < len(extent))
    return min(strided) if sum(elements for _, elements in distinct) < size else None


def _incomplete(
    name: str, parameter: nn.Parameter, hole: int, writes: Iterable[Write], where: str
) -> StartupError:
    shape, wanted = parameter.shape, name
    if parameter.dim() == 3:
        shape, wanted = shape[1:], f"expert {hole // shape[1:].numel()} of {name}"
    start = hole // shape.numel() * shape.numel()
    near = sorted(
        (
            write
            for write in writes
            if write.source and overlap(write.extent, range(start, start + shape.numel()))
        ),
        key=lambda write: write.extent.start,
    )
    found = {write.source.name: list(write.source.shape) for write in near if write.source}
    others = "".join(f", but only {each} {sizes}" for each, sizes in list(found.items())[:1])
    others += "".join(f" and {each} {sizes}" for each, sizes in list(found.items())[1:])
    return StartupError(
        f"{where} does not have all of {wanted} {list(shape)}{others}. A tensor is missing or too "
        "small. Download the checkpoint again, or check that its config.json belongs to it."
    )
