"""The installed vLLM has each name that Piton relies on, with the recorded signature."""

import pytest
from vllm.v1.core.sched.output import GrammarOutput
from vllm.v1.worker.worker_base import WorkerBase

from tests.contract import record
from tests.contract.signatures import ABSENT, signature_of
from vllm_piton.plugin.compat.versions import vllm_release


def test_vllm_has_all_that_piton_relies_on():
    if changes := record.changes(record.recorded(vllm_release())):
        pytest.fail("\n".join([f"Since vLLM {vllm_release()}:", *changes]), pytrace=False)


def test_the_record_has_all_that_the_source_names():
    unrecorded = record.relied_on() - record.recorded(vllm_release()).keys()
    assert [x for x in unrecorded if signature_of(x) != ABSENT] == [], (
        "run `python -m tests.contract`"
    )


def test_all_changes_are_listed_at_once(monkeypatch):
    monkeypatch.delattr("vllm.forward_context.override_forward_context")
    monkeypatch.setattr(WorkerBase, "sample_tokens", lambda self, masks, strict=False: None)
    monkeypatch.setattr(GrammarOutput, "__init__", lambda self, grammar_bitmask: None)
    assert set(record.changes(record.recorded(vllm_release()))) >= {
        "vllm.forward_context.override_forward_context: gone",
        "vllm.v1.core.sched.output.GrammarOutput: -structured_output_request_ids",
        "vllm.v1.worker.worker_base.WorkerBase.sample_tokens: -grammar_output +masks +strict=",
    }
