"""A start-up check that refuses a model in which one request could harm another.

That is the case if the last position is outside one of the model's position tables, or if one
request's tokens change another request's result. With prompt embeddings, the model must also give
the same result from embeddings as from token ids. The checks use no KV cache and no other rank.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from vllm.config import VllmConfig
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding

from vllm_piton import ops
from vllm_piton.devices.interface.device import Device
from vllm_piton.errors import StartupError
from vllm_piton.parallel.modes import StepMode
from vllm_piton.plugin.attention.backend import ATTENTION_INPUTS
from vllm_piton.plugin.compat.logger import logger
from vllm_piton.plugin.forward.model_call import ModelCall
from vllm_piton.plugin.layers.moe import EPMetadata
from vllm_piton.plugin.layers.step_context import step_context

aten = torch.ops.aten
# The probed token's position: large enough for RoPE to matter, and within any trained length.
_PROBED_POSITION = 16


class _OutsideTableError(Exception):
    """An index needs a table with `missing` more rows."""

    def __init__(self, missing: int) -> None:
        self.missing = missing


def _require_within(indices: Tensor, size: int) -> None:
    is_index = indices.numel() and indices.dtype in (torch.int32, torch.int64)
    if is_index and (largest := int(indices.cpu().max())) >= size:
        raise _OutsideTableError(largest + 1 - size)


def _lookups(op: Any, args: Sequence[Any]) -> Iterator[tuple[Tensor, int]]:
    """Yield an operator's index tensors, each with the size of the dimension that it indexes."""
    if op is aten.embedding.default:
        yield args[1], len(args[0])
    elif op in (aten.index_select.default, aten.gather.default):
        yield args[2], args[0].shape[args[1]]
    elif op is aten.index.Tensor and args[1][0] is not None:
        yield args[1][0], len(args[0])
    elif op is ops.rotary.overload:
        yield args[2], len(args[3])


class _CheckedIndices(TorchDispatchMode):
    """Checks indices before their operator runs: a device may fault or silently read too far."""

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        for indices, size in _lookups(func, args):
            _require_within(indices, size)
        return func(*args, **(kwargs or {}))


def _check_embedding(layer: Any, args: Sequence[Tensor]) -> None:
    """Raise for an index beyond an embedding's real size, where vLLM's padding gives zeros."""
    if args:
        _require_within(args[0], layer.org_vocab_size)


@torch.no_grad()
def _run_alone(
    config: VllmConfig, call: ModelCall, mode: StepMode, device: Device, batch: list[list[int]]
) -> list[Tensor]:
    """Run `batch`, which is [token ids, positions], with no KV cache and no other rank.

    Returns each attention layer's input for the last token, and then that token's output.
    """
    token_ids, positions = (
        torch.tensor(x).repeat_interleave(mode.token_multiple).to(device.torch_device)
        for x in batch
    )
    padding = torch.full((len(positions), 1), -1).to(device.torch_device)
    attention_inputs: list[Tensor] = []
    # A dummy all-reduce gives zeros, with which nothing would get past the embedding.
    kernels = {
        **ops.with_dummy_collectives(device.kernels),
        ops.all_reduce.name: lambda x, _: x.clone(),
    }
    with ops.use_kernels(kernels), step_context(config, None, EPMetadata(padding, mode.all_to_all)):
        get_forward_context().additional_kwargs[ATTENTION_INPUTS] = attention_inputs
        result = call(token_ids, positions)
    return [tensor[-1].cpu() for tensor in (*attention_inputs, result)]


def probe_model(
    config: VllmConfig, model: nn.Module, call: ModelCall, mode: StepMode, device: Device
) -> None:
    """Run three tokens twice, changing only another request's token and position.

    Raises StartupError if the model fails at its last position, or if the probed token's result
    changes. Call this before the model has a KV cache.
    """
    max_len = config.model_config.max_model_len

    def run(neighbor_token: int, neighbor_position: int) -> list[Tensor]:
        batch = [[neighbor_token, 3, 4], [neighbor_position, 0, min(_PROBED_POSITION, max_len - 1)]]
        return _run_alone(config, call, mode, device, batch)

    with ExitStack() as hooks:
        for layer in model.modules():
            if isinstance(layer, VocabParallelEmbedding):
                hooks.enter_context(layer.register_forward_pre_hook(_check_embedding))
        _compare(run, max_len, "The drafter" if call.is_drafter else "This model")


@contextmanager
def probing_input_embeddings(
    config: VllmConfig, model: nn.Module, call: ModelCall, mode: StepMode, device: Device
) -> Iterator[None]:
    """Run some tokens before and after the block that makes `call` pass `inputs_embeds`.

    Raises StartupError if the model needs the token ids for more than their embeddings. Every
    prompt, even one of tokens, would then give other text.
    """
    refusal = StartupError(
        "Piton cannot give this model prompt embeddings, since its layers also read the token ids, "
        "as in hash routing and per-layer embeddings. Leave out --enable-prompt-embeds."
    )
    # Without the other ranks, routed experts may add nothing to the result.
    if any(getattr(layer, "hash_indices_table", None) is not None for layer in model.modules()):
        raise refusal
    run, from_ids = partial(_run_alone, config, call, mode, device, [[3, 4], [0, 0]]), None
    try:
        from_ids = run()
    except Exception as error:
        logger.debug("The model cannot run without a KV cache.", exc_info=error)
    yield
    try:
        is_changed = from_ids is not None and _differ(from_ids, run())
    except Exception as error:
        raise refusal from error
    if is_changed:
        raise refusal


def _compare(run: Callable[[int, int], list[Tensor]], max_len: int, subject: str) -> None:
    near = None
    try:
        with _CheckedIndices():
            near = run(1, 0)
            far = run(2, max_len - 1)
    except _OutsideTableError as error:
        usable = max_len if near else min(_PROBED_POSITION + 1, max_len)
        raise StartupError(
            f"{subject} has position embeddings for {usable - error.missing} tokens, but "
            f"max_model_len is {max_len}. Pass --max-model-len {usable - error.missing}."
        ) from None
    except Exception as error:
        if near is None:
            # The error has nothing to do with positions. If it is real, the warm-up raises it.
            logger.debug("The model cannot run without a KV cache.", exc_info=error)
            return
        raise StartupError(
            f"{subject} fails at position {max_len - 1}: {error}. Pass a smaller --max-model-len."
        ) from error
    if _differ(near, far):
        raise StartupError(
            f"{subject}'s code mixes the tokens of a batch, so one request would change another's "
            "text. If it scales RoPE by the batch's longest sequence, pass its trained length as "
            "--max-model-len. Otherwise choose another model."
        )


def _differ(near: Sequence[Tensor], far: Sequence[Tensor]) -> bool:
    """Compare two runs by their first unequal tensors: later ones may amplify rounding errors."""
    for one, other in zip(near, far, strict=False):
        if not torch.equal(one, other):
            rounding = max(1e-3, 4 * torch.finfo(one.dtype).eps) * one.float().norm()
            return bool((one.float() - other.float()).norm() > rounding)
    return False
