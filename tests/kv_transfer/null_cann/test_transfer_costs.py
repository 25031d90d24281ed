"""What a KV transfer asks of CANN, with the real torch-npu on a producer and on a consumer."""

from collections import Counter
from contextlib import contextmanager
from functools import partial, partialmethod

import pytest

from tests.support.disaggregation import pd_pair, transport_setup
from tests.support.null_cann import log, models
from tests.support.null_cann.build import add_wheel_to_path
from tests.support.null_cann.engines import on_null_cann

pytestmark = pytest.mark.null_cann
full = pytest.mark.full

NUM_LAYERS = 2
LIMITS = {"max_num_seqs": 2, "max_model_len": 512, "max_num_batched_tokens": 512}
INT8 = {"kv_cache_dtype": "int8_per_token_head"}
SMALL = {
    "num_hidden_layers": NUM_LAYERS,
    "vocab_size": 1024,
    "hidden_size": 512,
    "intermediate_size": 512,
}
qwen3 = partial(models.write_qwen3, num_attention_heads=4, num_key_value_heads=2, **SMALL)
deepseek = partial(models.write_deepseek, num_attention_heads=16, num_key_value_heads=16, **SMALL)
dsa = partial(deepseek, config=models.DEEPSEEK_V3_2)


def mark_connector_calls():
    """As a `prepare` hook: mark the log where the step's thread enters and leaves the connector."""
    add_wheel_to_path()
    from vllm_piton.plugin.kv_connector.worker_side import WorkerSide

    def marking(self, method, *arguments):
        log.mark("enter")
        result = method(self, *arguments)
        log.mark("leave")
        return result

    for name in ("begin_step", "layer_written", "end_step", "take_results", "take_report"):
        setattr(WorkerSide, name, partialmethod(marking, getattr(WorkerSide, name)))


def syncs_in_connector(calls):
    """Return the syncs that the step's thread has made within the KV connector."""
    syncs, inside = [], None
    for call in calls:
        if call.kind == "mark" and call.name in ("enter", "leave"):
            inside = call.thread if call.name == "enter" else None
        elif call.kind == "sync" and call.thread == inside:
            syncs.append(call)
    return syncs


def copy_counts(calls, direction, sizes):
    """Count the asynchronous copies in one direction that have one of these sizes, by size."""
    copied = (int(call.details) for call in log.of_kind(calls, "copy") if call.name == direction)
    return Counter(size for size in copied if size in sizes)


def aligned(size):
    return size + -size % 32


# `caches` has, for each KV cache of a layer, a token's bytes in each field on one producer rank.
@pytest.mark.parametrize(
    ("write_model", "chip", "producer_tp", "options", "caches"),
    [
        pytest.param(qwen3, "A2", 1, {}, [[512, 512]], id="gqa"),
        pytest.param(qwen3, "A2", 2, INT8, [[128, 128, 8]], id="int8 from tp2", marks=full),
        pytest.param(deepseek, "A3", 1, {}, [[1024, 128]], id="mla", marks=full),
        pytest.param(dsa, "A3", 1, {}, [[1024, 128], [256]], id="dsa", marks=full),
    ],
)
def test_a_transfer_copies_asynchronously_and_the_step_never_waits_for_it(
    tmp_path, write_model, chip, producer_tp, options, caches
):
    engines = []

    @contextmanager
    def start(model, **options):
        with on_null_cann(model, chip, prepare=mark_connector_calls, **options) as engine:
            engines.append(engine)
            yield engine.ranks

    model, prefill = write_model(tmp_path), {"tp": producer_tp}
    with (
        transport_setup("tcp", timeout=30, lease=30) as setup,
        pd_pair(model, setup, prefill, policy="fail", start=start, **LIMITS | options) as pd,
    ):
        for generate, length in (pd.generate_concurrently, 301), (pd.generate_sequentially, 203):
            firsts = [len(engine.calls()) for engine in engines]
            (output,) = generate([[7] * (length + 1)], logprobs=None, max_tokens=2)
            assert output.outputs[0].finish_reason == "length"
            pd.wait_until_drained()
            producer, consumer = (x.calls()[at:] for x, at in zip(engines, firsts, strict=True))

            for calls in (producer, consumer):
                assert any(call.name == "enter" for call in calls)
                assert len(log.of_kind(calls, "blocking copy")) == 0
                assert len(syncs_in_connector(calls)) == 0
            # A chunk leaves in a copy for each field, and arrives in one.
            chunks = [[length * size for size in fields] for fields in caches] * NUM_LAYERS
            downloads = Counter(size for chunk in chunks for size in chunk)
            uploads = Counter(sum(map(aligned, chunk)) for chunk in chunks * producer_tp)
            assert copy_counts(producer, "npu to host", downloads) == downloads
            assert copy_counts(consumer, "host to npu", uploads) == uploads
            # The slots, in int32, go up once for all layers.
            slots = Counter([aligned(4 * length)])
            assert copy_counts(consumer, "host to npu", slots) == slots
