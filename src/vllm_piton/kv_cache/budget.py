"""How much memory the cache gets."""

from dataclasses import dataclass, field

from vllm_piton.errors import StartupError


def format_bytes(count: float) -> str:
    return f"{count / 2**30:.2f} GiB" if abs(count) >= 2**30 else f"{count / 2**20:.1f} MiB"


@dataclass(frozen=True)
class MemoryInfo:
    """A device's memory in bytes, within the limits set on this process."""

    total: int
    available: int
    # Whether it is a card's own, so that no other program counts on what the engine leaves.
    dedicated: bool = False
    # The limit that leaves less than the machine has, as users know it.
    limit: str | None = field(default=None, compare=False)


@dataclass(frozen=True)
class MemoryDemand:
    """What an engine needs, in bytes."""

    weights: int  # Loaded already, and so no part of the available memory.
    worst_step: int
    min_kv_cache: int  # The cache of a request of the greatest length.


def out_of_memory_error(need: str, memory: MemoryInfo) -> StartupError:
    """`need` is a clause that says what takes how much."""
    within = f" under {memory.limit}" if memory.limit else ""
    way_out = "raise that limit" if memory.limit else "free some memory"
    return StartupError(
        f"{need}, but only {format_bytes(memory.available)} of memory is available{within}. Choose "
        f"a smaller model, a 16-bit --dtype or a --quantization, or {way_out}."
    )


def require_memory_for_weights(weights: int, memory: MemoryInfo) -> None:
    if weights > memory.available:
        raise out_of_memory_error(f"The model's weights take {format_bytes(weights)}", memory)


def require_address_space(floats: int, file: int, space: MemoryInfo | None) -> None:
    """Loading reserves every weight in float, quantized or not, and maps one file at a time."""
    if space and floats + file > space.available:
        raise StartupError(
            f"Loading the model takes {format_bytes(floats + file)} of address space "
            f"({format_bytes(floats)} for its weights in float, and {format_bytes(file)} for a "
            f"mapped file), but {space.limit} leaves only {format_bytes(space.available)}. Raise "
            "that limit, or choose a smaller model."
        )


def kv_cache_bytes(
    memory: MemoryInfo,
    demand: MemoryDemand,
    exact_bytes: int | None = None,
    utilization: float | None = None,
    auto_max_model_len: bool = False,
) -> int:
    """The cache's size. With `may_shorten`, the engine fits the greatest length to it."""
    room = memory.available - demand.worst_step
    within = f" under {memory.limit}" if memory.limit else ""
    remains = (
        f"only {format_bytes(max(room, 0))} remains{within} after the weights "
        f"({format_bytes(demand.weights)}) and the largest step "
        f"(at least {format_bytes(demand.worst_step)})"
    )
    if exact_bytes is not None:
        flag, size = "--kv-cache-memory-bytes", exact_bytes
    elif utilization is not None:
        flag = "--gpu-memory-utilization"
        size = int(utilization * memory.total) - demand.weights - demand.worst_step
    else:
        if room <= 0 or (demand.min_kv_cache > room and not auto_max_model_len):
            raise StartupError(
                f"The cache for one request of full length takes "
                f"{format_bytes(demand.min_kv_cache)}, but {remains}. Lower --max-model-len or "
                "--max-num-batched-tokens, or choose a smaller model."
            )
        share = room - memory.total // 10 if memory.dedicated else memory.available // 4
        return min(max(share, demand.min_kv_cache), room)

    if size > room:
        raise StartupError(
            f"{flag} asks for a cache of {format_bytes(size)}, but {remains}. Lower it, or leave "
            "it out."
        )
    if size <= 0 or (size < demand.min_kv_cache and not auto_max_model_len):
        raise StartupError(
            f"{flag} leaves {format_bytes(max(size, 0))} for the cache, but one request of full "
            f"length takes {format_bytes(demand.min_kv_cache)}. Raise it, or lower --max-model-len."
        )
    return size
