"""Serves a tiny model with the real engine, and holds its scores against transformers'."""

import tempfile
from pathlib import Path

import torch
import transformers

from vllm_piton.plugin.tools.selftest_engine import ServeResult, serve_once
from vllm_piton.selftest.checkpoints import random_prompts, write_checkpoint
from vllm_piton.selftest.compare import Outcome

# They cross blocks and chunks, and leave a batch that needs padding.
_LONG = 1, 2, 30, 125, 300
# Together they fit a graph that was captured for requests of one row.
_SHORT = 2, 3
# In float32, where transformers' own error is no measure.
_MIN_BOUND = 2e-4


@torch.no_grad()
def _reference_logprobs(folder: str, dtype: torch.dtype, served: ServeResult) -> torch.Tensor:
    model = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=dtype, attn_implementation="eager", experts_implementation="eager"
    )
    scores = []
    for tokens, own in zip(map(torch.tensor, served.token_ids), served.logprobs, strict=True):
        logprobs = model(tokens[None, :-1]).logits[0].float().log_softmax(-1)
        scores.append(logprobs.gather(1, tokens[1:, None])[-len(own) :, 0])
    return torch.cat(scores)


def model(
    config: transformers.PreTrainedConfig, dtype: torch.dtype, eager: bool, settings: object
) -> Outcome:
    """The mean error against float32 may be twice what transformers makes in this type."""
    transformers.logging.disable_progress_bar()
    with tempfile.TemporaryDirectory() as folder:
        write_checkpoint(config, Path(folder))
        batches = random_prompts(*_LONG), random_prompts(*_SHORT, seed=1)
        served = serve_once(folder, batches, dtype, eager, settings)
        exact, rounded = (
            _reference_logprobs(folder, each, served) for each in (torch.float32, dtype)
        )
    reported = torch.tensor([score for own in served.logprobs for score in own])
    error, own_error = (float((each - exact).abs().mean()) for each in (reported, rounded))
    return Outcome(error, max(2 * own_error, _MIN_BOUND), served.graph_summary)
