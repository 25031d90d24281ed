"""Checks a request's prompt embeddings, and makes its block hashes tell them from all others.

vLLM hashes the embeddings' bytes and the token ids, where an embedded position has the id 0. It
hashes neither the dtype nor which positions are embedded.
"""

import torch
from torch import Tensor
from vllm.config import VllmConfig
from vllm.utils.torch_utils import set_default_torch_num_threads
from vllm.v1.request import Request

from vllm_piton.plugin.config.preflight import dtype_of

_DTYPES = torch.float16, torch.bfloat16, torch.float32, torch.float64


class InvalidPromptEmbedsError(ValueError):
    """A request cannot be served from its prompt embeddings. The message is for its client."""


def prepare_prompt_embeds(config: VllmConfig, request: Request) -> None:
    """Give a new request its embeddings in the model's dtype, and block hashes to match.

    Raises InvalidPromptEmbedsError. The caller's tensor is only read.
    """
    assert request.prompt_embeds is not None
    _check_form(config, request, request.prompt_embeds)
    dtype, is_token = dtype_of(config), request.prompt_is_token_ids
    # The engine may have been forked from a trainer, whose OpenMP threads it lacks.
    with set_default_torch_num_threads(1):
        embeds = request.prompt_embeds.detach().to(dtype)
        _check_values(embeds, is_token)
        tokens = zip(request.prompt_token_ids or (), is_token or (), strict=False)
        zeros = [i for i, (token, is_real) in enumerate(tokens) if is_real and token == 0]
        if zeros:
            # Nothing reads a token's row, and no embedded position can have this one.
            embeds = embeds.index_fill(0, torch.tensor(zeros), torch.nan)
        is_changed = zeros or dtype != request.prompt_embeds.dtype
        request.prompt_embeds = embeds.contiguous()
    if is_changed:
        # Unlike clearing the list, this also drops the hashes that vLLM keeps of the embeddings.
        request.truncate_block_hashes(1, request.num_tokens)
        request.update_block_hashes()


def _check_form(config: VllmConfig, request: Request, embeds: Tensor) -> None:
    width = config.model_config.get_inputs_embeds_size()
    if embeds.shape[1:] != (width,):
        raise InvalidPromptEmbedsError(
            f"prompt_embeds has the shape {list(embeds.shape)}, but this model takes "
            f"[num_tokens, {width}]."
        )
    if embeds.dtype not in _DTYPES:
        raise InvalidPromptEmbedsError(
            f"prompt_embeds has the dtype {embeds.dtype}. Pass floats of 16 bits or more."
        )
    has_ids, is_token = request.prompt_token_ids is not None, request.prompt_is_token_ids
    if is_token is not None and not has_ids:
        raise InvalidPromptEmbedsError("prompt_is_token_ids needs prompt_token_ids.")
    params = request.sampling_params
    if params and params.prompt_logprobs is not None and not (has_ids and is_token is None):
        raise InvalidPromptEmbedsError(
            "prompt_logprobs needs a token id at every position, and prompt_embeds have none. "
            "Leave out prompt_logprobs."
        )


def _check_values(embeds: Tensor, is_token: list[bool] | None) -> None:
    is_valid = embeds.amin(1).isfinite() & embeds.amax(1).isfinite()
    if is_token is not None:
        is_valid |= torch.tensor(is_token, dtype=torch.bool)
    if not is_valid.all():
        raise InvalidPromptEmbedsError(
            f"prompt_embeds has a value at position {int((~is_valid).nonzero()[0])} that is NaN or "
            f"infinite in the model's {embeds.dtype}."
        )
