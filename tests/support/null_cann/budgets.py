"""The budgets that every decode step must keep, on every chip and with every model."""

from tests.support.null_cann import log
from tests.support.null_cann.aicpu import on_aicpu

SAMPLED = {"temperature": 0.6, "top_k": 20, "top_p": 0.95}
OPTIONS = {
    "greedy": {"temperature": 0},
    "sampled": SAMPLED,
    "logprobs": {"temperature": 0, "logprobs": 1},
    "min_tokens": {"temperature": 0, "min_tokens": 9, "stop_token_ids": [3]},
}
EVERY_FEATURE = SAMPLED | {
    "min_p": 0.01,
    "logprobs": 2,
    "min_tokens": 9,
    "stop_token_ids": [3],
    "logit_bias": {4: 1.0},
    "allowed_token_ids": list(range(200)),
    "_bad_words_token_ids": [[9], [0, 8]],
    "presence_penalty": 0.5,
    "repetition_penalty": 1.1,
}


def assert_all_on_ai_cores(engine, by_rank):
    kernels = {kernel for steps in by_rank for step in steps for kernel in step.kernels}
    found = on_aicpu(engine.chip, kernels)
    assert kernels and not found, "\n".join(found)


def assert_decode_budgets(engine, by_rank, max_syncs=1):
    """Check the steps of `Engine.decode`: few syncs, no blocking copy and nothing on the AICPU."""
    for steps in by_rank:
        # The thread that reads a step's output may wait a little before the next step begins.
        syncs = [call for step in steps for call in log.of_kind(step.calls, "sync")]
        assert 0 < len(syncs) <= max_syncs * len(steps) + (len(by_rank) > 1)
        assert {call.name for call in syncs} == {"event"}
        assert not any(step.count("blocking copy") for step in steps)
    assert_all_on_ai_cores(engine, by_rank)
