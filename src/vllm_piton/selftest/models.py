"""End-to-end self-test: serves a tiny model, and compares its logprobs with transformers'."""

import tempfile
from pathlib import Path

import torch
import transformers

from vllm_piton.plugin.tools.selftest_engine import ServeResult, serve_once
from vllm_piton.selftest.checkpoints import random_prompts, write_checkpoint
from vllm_piton.selftest.compare import Outcome

# Prompt lengths that cross block and prefill chunk boundaries, in a batch that needs padding.
_LONG = 1, 2, 30, 125, 300
# Prompt lengths that together fit a graph captured for decode.
_SHORT = 2, 3
# The bound in float32, where transformers has no rounding error to compare with.
_MIN_BOUND = 2e-4


@torch.no_grad()
def _reference_logprobs(folder: str, dtype: torch.dtype, served: ServeResult) -> torch.Tensor:
    model = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=dtype, attn_implementation="eager", experts_implementation="eager"
    )
    expected = []
    for tokens, reported in zip(map(torch.tensor, served.token_ids), served.logprobs, strict=True):
        logprobs = model(tokens[None, :-1]).logits[0].float().log_softmax(-1)
        expected.append(logprobs.gather(1, tokens[1:, None])[-len(reported) :, 0])
    return torch.cat(expected)


def model(
    config: transformers.PreTrainedConfig, dtype: torch.dtype, eager: bool, settings: object
) -> Outcome:
    """Check a tiny model of `config` on the real engine.

    Its mean logprob error against float32 may be twice that of transformers in `dtype`.
    """
    transformers.logging.disable_progress_bar()
    with tempfile.TemporaryDirectory() as folder:
        write_checkpoint(config, Path(folder))
        batches = random_prompts(*_LONG), random_prompts(*_SHORT, seed=1)
        served = serve_once(folder, batches, dtype, eager, settings)
        exact, rounded = (_reference_logprobs(folder, x, served) for x in (torch.float32, dtype))
    reported = torch.tensor([logprob for logprobs in served.logprobs for logprob in logprobs])
    error, reference_error = (float((x - exact).abs().mean()) for x in (reported, rounded))
    return Outcome(error, max(2 * reference_error, _MIN_BOUND), served.graph_summary)
