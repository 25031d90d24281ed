"""The KV cache's size follows from the memory and the flags, or start-up names the flag."""

import pytest

from vllm_piton.errors import StartupError
from vllm_piton.kv_cache.budget import (
    MemoryDemand,
    MemoryInfo,
    kv_cache_bytes,
    require_memory_for_weights,
)

MEMORY = MemoryInfo(total=1000, available=800)


def demand(min_kv_cache=50, worst_step=100):
    return MemoryDemand(weights=150, worst_step=worst_step, min_kv_cache=min_kv_cache)


@pytest.mark.parametrize(
    ("needs", "flags", "expected"),
    [
        (demand(), {}, 200),
        (demand(min_kv_cache=500), {}, 500),
        (demand(worst_step=700), {}, 100),
        (demand(min_kv_cache=900), {"auto_max_model_len": True}, 700),
        (demand(), {"exact_bytes": 600, "utilization": 0.1}, 600),
        (demand(), {"utilization": 0.5}, 250),
    ],
)
def test_kv_cache_size(needs, flags, expected):
    assert kv_cache_bytes(MEMORY, needs, **flags) == expected


def test_weights_that_another_server_has_mapped_need_no_room_again():
    require_memory_for_weights(700, MemoryInfo(1000, 100, shared_weights=600))
    with pytest.raises(StartupError, match="weights take"):
        require_memory_for_weights(701, MemoryInfo(1000, 100, shared_weights=600))


@pytest.mark.parametrize(
    ("needs", "flags", "message"),
    [
        (demand(min_kv_cache=701), {}, "Lower --max-model-len"),
        (demand(worst_step=900), {"auto_max_model_len": True}, "--max-num-batched-tokens"),
        (demand(), {"exact_bytes": 701}, "--kv-cache-memory-bytes asks for"),
        (demand(), {"exact_bytes": 49}, "--kv-cache-memory-bytes leaves"),
        (demand(), {"utilization": 1.0}, "--gpu-memory-utilization asks for"),
        (demand(), {"utilization": 0.2}, "--gpu-memory-utilization leaves"),
    ],
)
def test_a_kv_cache_size_that_cannot_work_is_refused(needs, flags, message):
    with pytest.raises(StartupError, match=message):
        kv_cache_bytes(MEMORY, needs, **flags)
