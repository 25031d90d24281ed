"""Sizes the KV cache (`--kv-cache-memory-bytes`, `--gpu-memory-utilization`, or the default).

The start-up errors for a model that does not fit in memory are here too.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from vllm_piton.errors import StartupError


def format_bytes(count: float) -> str:
    """Format a size for a message: in GiB from 1 GiB on, and otherwise in MiB."""
    return f"{count / 2**30:.2f} GiB" if abs(count) >= 2**30 else f"{count / 2**20:.1f} MiB"


@dataclass(frozen=True)
class MemoryInfo:
    """A device's total and available memory in bytes, within the limits set on this process."""

    total: int
    available: int
    # True for an accelerator's memory, where no other program needs what the engine leaves free.
    dedicated: bool = False
    # The name that users know the binding limit by, such as "ulimit -v". None without a limit.
    limit: str | None = field(default=None, compare=False)
    # The weights that servers have mapped. They are not available, but another may map the same.
    shared_weights: int = 0

    def after_loading(self, weights: int) -> "MemoryInfo":
        """Return the most that can be left once `weights` bytes are loaded."""
        return replace(self, available=self.available - max(0, weights - self.shared_weights))


@dataclass(frozen=True)
class MemoryDemand:
    """The memory that an engine needs, in bytes."""

    # Already loaded, and so not part of the available memory.
    weights: int
    # The peak of activations, logits and scratch space in the largest step.
    worst_step: int
    # The KV cache for one request of `max_model_len` tokens.
    min_kv_cache: int


class StepMemory(NamedTuple):
    """The bytes that one model's steps need, beside its weights and its KV cache."""

    # Its own buffers and tables.
    kept: int
    # In the pool that the fixed-shape graphs of all models share.
    pooled: int
    # What a pass allocates and frees again.
    transient: int


def total_step_bytes(models: Iterable[StepMemory]) -> int:
    """Return what a target and its drafter need together. They run one after the other."""
    kept, pooled, transient = zip(*models, strict=True)
    return sum(kept) + max(pooled) + max(transient)


def out_of_memory_error(need: str, memory: MemoryInfo) -> StartupError:
    """Return the error for a model that does not fit. `need` is a clause: what takes how much."""
    within = f" under {memory.limit}" if memory.limit else ""
    way_out = "raise that limit" if memory.limit else "free some memory"
    return StartupError(
        f"{need}, but only {format_bytes(memory.available)} of memory is available{within}. Choose "
        f"a smaller model, a 16-bit --dtype or a --quantization, or {way_out}."
    )


def require_memory_for_weights(weights: int, memory: MemoryInfo) -> None:
    """Raise `StartupError` if `weights` bytes exceed the available memory."""
    if memory.after_loading(weights).available < 0:
        raise out_of_memory_error(f"The model's weights take {format_bytes(weights)}", memory)


def require_address_space(float_bytes: int, file_bytes: int, space: MemoryInfo | None) -> None:
    """Raise `StartupError` if loading would exceed the address space limit `space`, if any.

    Loading reserves every weight in float, quantized or not, and maps one file at a time.
    """
    if space and float_bytes + file_bytes > space.available:
        raise StartupError(
            f"Loading the model takes {format_bytes(float_bytes + file_bytes)} of address space "
            f"({format_bytes(float_bytes)} for its weights in float, and "
            f"{format_bytes(file_bytes)} for a mapped file), but {space.limit} leaves only "
            f"{format_bytes(space.available)}. Raise that limit, or choose a smaller model."
        )


def kv_cache_bytes(
    memory: MemoryInfo,
    demand: MemoryDemand,
    exact_bytes: int | None = None,
    utilization: float | None = None,
    auto_max_model_len: bool = False,
) -> int:
    """Return the KV cache's size in bytes, or raise `StartupError` if no valid size fits.

    `exact_bytes` (`--kv-cache-memory-bytes`) wins over `utilization` (`--gpu-memory-utilization`).
    Without either, the KV cache gets a quarter of the available host memory, or all of a dedicated
    memory but a tenth. With `auto_max_model_len`, vLLM lowers `max_model_len` to fit the result.
    """
    free = memory.available - demand.worst_step
    within = f" under {memory.limit}" if memory.limit else ""
    remains = (
        f"only {format_bytes(max(free, 0))} remains{within} after the weights "
        f"({format_bytes(demand.weights)}) and the largest step "
        f"(at least {format_bytes(demand.worst_step)})"
    )
    if exact_bytes is not None:
        flag, size = "--kv-cache-memory-bytes", exact_bytes
    elif utilization is not None:
        flag = "--gpu-memory-utilization"
        size = int(utilization * memory.total) - demand.weights - demand.worst_step
    else:
        if free <= 0 or (demand.min_kv_cache > free and not auto_max_model_len):
            raise StartupError(
                f"The KV cache for one request of full length takes "
                f"{format_bytes(demand.min_kv_cache)}, but {remains}. Lower --max-model-len or "
                "--max-num-batched-tokens, or choose a smaller model."
            )
        default = free - memory.total // 10 if memory.dedicated else memory.available // 4
        return min(max(default, demand.min_kv_cache), free)

    if size > free:
        raise StartupError(
            f"{flag} asks for a KV cache of {format_bytes(size)}, but {remains}. Lower it, or "
            "leave it out."
        )
    if size <= 0 or (size < demand.min_kv_cache and not auto_max_model_len):
        raise StartupError(
            f"{flag} leaves {format_bytes(max(size, 0))} for the KV cache, but one request of full "
            f"length takes {format_bytes(demand.min_kv_cache)}. Raise it, or lower --max-model-len."
        )
    return size
