"""What the private names of vLLM's scheduler mean. See docs/internals/vllm-internals.md."""

import pickle
from unittest import mock

import pytest
from vllm import SamplingParams
from vllm.outputs import RequestError
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.core.single_type_kv_cache_manager import MambaManager
from vllm.v1.request import Request, RequestStatus

from tests.support.engines import core_of, engine


@pytest.fixture(scope="module")
def core(tiny):
    options = {"enforce_eager": True, "async_scheduling": False, "enable_prefix_caching": False}
    with engine(tiny("llama"), **options) as llm:
        yield core_of(llm)


@pytest.fixture
def scheduler(core):
    yield core.scheduler
    core.scheduler.finish_requests(list(core.scheduler.requests), RequestStatus.FINISHED_ABORTED)
    core.step()


def new_request(token_ids=range(3, 43), max_tokens=5, **options):
    params = SamplingParams(temperature=0, max_tokens=max_tokens, ignore_eos=True)
    return Request("request", list(token_ids), params, None, **options)


def spy_on(scheduler, method):
    return mock.patch.object(scheduler, method, wraps=getattr(scheduler, method))


def num_free_blocks(scheduler):
    return scheduler.kv_cache_manager.block_pool.get_num_free_blocks()


def test_preempting_frees_the_blocks_and_queues_the_request_again(core, scheduler):
    num_blocks = num_free_blocks(scheduler)
    scheduler.add_request(request := new_request())
    core.step()
    assert num_free_blocks(scheduler) < num_blocks
    scheduler.running.remove(request)
    Scheduler._preempt_request(scheduler, request, 0.0, drop_stale_output=True)
    assert (request.status, request.num_computed_tokens) == (RequestStatus.PREEMPTED, 0)
    assert num_free_blocks(scheduler) == num_blocks and request in list(scheduler.waiting)


def test_freeing_the_blocks_of_a_request_leaves_it_alive(core, scheduler):
    num_blocks = num_free_blocks(scheduler)
    scheduler.add_request(request := new_request())
    core.step()
    Scheduler._free_request_blocks(scheduler, request)
    assert num_free_blocks(scheduler) == num_blocks and not request.is_finished()


def test_a_blocked_request_waits_until_the_hook_lets_it_go(core, scheduler):
    scheduler.add_request(request := new_request())
    with mock.patch.object(scheduler, "_handle_blocked_waiting_request", return_value=False):
        core.step()
    assert request.num_computed_tokens == 0
    core.step()
    assert request.num_computed_tokens == 40


def test_a_request_that_holds_blocks_waits_in_another_queue(scheduler):
    with mock.patch.object(scheduler, "_holds_kv_blocks", return_value=True):
        scheduler.add_request(request := new_request())
        assert request in list(scheduler.kv_holding_waiting)


def test_unreserving_gives_back_what_a_parked_load_reserved(scheduler):
    scheduler.add_request(request := new_request())
    scheduler._reserve_parked(request)
    assert scheduler._parked_reserved_blocks > 0
    scheduler._unreserve_parked(request)
    assert scheduler._parked_reserved_blocks == 0


def test_each_turn_of_a_streaming_session_passes_through_both_hooks(core, scheduler):
    scheduler.add_request(session := new_request(max_tokens=1, resumable=True))
    with spy_on(scheduler, "_handle_stopped_request") as stopped:
        core.step()
    stopped.assert_called_once_with(session)
    assert session.status == RequestStatus.WAITING_FOR_STREAMING_REQ
    with spy_on(scheduler, "_update_request_as_session") as updated:
        scheduler.add_request(new_request([7, 8], resumable=True))
    updated.assert_called_once()
    assert list(session.all_token_ids) == [*range(3, 43), 7, 8]


def test_a_grammar_error_ends_a_request_without_a_grammar(core, scheduler):
    scheduler.add_request(request := new_request())
    scheduler.grammar_compile_error_reqs["request"] = RequestError("generation_error", "Cause.")
    outputs, _ = core.step()
    assert request.status == RequestStatus.FINISHED_ERROR
    assert [output.error.message for output in outputs[0].outputs if output.error] == ["Cause."]


def test_the_token_list_of_a_request_decides_its_length():
    request = new_request([3, 4, 5])
    del request._all_token_ids[-1]
    assert (request.num_tokens, list(request.all_token_ids)) == (2, [3, 4])


def test_an_added_attribute_of_a_scheduler_output_survives_pickling():
    scheduler_output = SchedulerOutput.make_empty()
    vars(scheduler_output)["piton_notes"] = "notes"
    assert vars(pickle.loads(pickle.dumps(scheduler_output)))["piton_notes"] == "notes"


def test_ssm_layers_get_no_prefill_checkpoints_unless_they_ask():
    """The model runner ignores `SchedulerOutput.mamba_prefill_checkpoints`."""
    assert MambaManager.Params().num_prefill_checkpoint_blocks == 0
