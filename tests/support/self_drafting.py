"""Makes a model draft for itself whatever the host's load, and compares outputs bit by bit."""

from contextlib import contextmanager
from unittest import mock

from vllm_piton.devices.cpu.drafting import CpuDrafting
from vllm_piton.spec_decode.draft_passes import DraftPasses, DraftPlan
from vllm_piton.spec_decode.self_draft import SelfDrafter


def bits_of(outputs):
    return [
        (
            x.text,
            list(x.token_ids),
            [{t: (e.logprob, e.rank) for t, e in y.items()} for y in x.logprobs],
        )
        for output in outputs
        for x in output.outputs
    ]


def exact_weights_as_copy():
    """Return a patch under which a new engine drafts from its exact weights."""
    return mock.patch.object(CpuDrafting, "copy", lambda self, drafted: drafted.weight)


def _patches():
    observe = SelfDrafter.observe
    return (
        mock.patch.object(DraftPasses, "plan", return_value=DraftPlan(3, 0.3, 0.3)),
        mock.patch.object(SelfDrafter, "observe", lambda *args: observe(*args[:-1], 1.0)),
    )


@contextmanager
def drafts_seem_to_pay():
    """Give every step the same time, and draft passes a speed-up of 3."""
    plan, observe = _patches()
    with plan, observe:
        yield


def make_drafts_seem_to_pay():
    """Do the same for the rest of this process, as the `prepare` of a cluster."""
    for patch in _patches():
        patch.start()
