"""With `--kv-offloading-size`, what has left the KV cache comes back from host memory."""

import pytest
from vllm import EngineArgs
from vllm.config import KVTransferConfig

from tests.support.checkpoints import random_prompts
from tests.support.cluster import cluster
from tests.support.oracle import (
    FLOAT32_BOUND,
    Oracle,
)
from tests.support.server import wait_for
from tests.support.stores import cached, counted, from_store, server
from vllm_piton.errors import StartupError
from vllm_piton.kv_transfer.store.memory import SHARED_MEMORY


def test_memory_is_asked_first_and_gets_what_the_disk_had(tiny, tmp_path):
    model, prompts = tiny("llama"), random_prompts(300)
    with server(model, tmp_path, kv_offloading_size=0.01) as first:
        outputs = first.generate(prompts) + from_store(first, prompts)
        assert [counted(first, "hits", tier) for tier in ("memory", "disk")] == [1, 0]
        assert [counted(first, "misses", tier) for tier in ("memory", "disk")] == [1, 1]
        assert counted(first, "written_bytes", "memory") == counted(first, "written_bytes") > 0
    with server(model, tmp_path, kv_offloading_size=0.01) as second:
        outputs += second.generate(prompts) + from_store(second, prompts)
        assert [counted(second, "hits", tier) for tier in ("memory", "disk")] == [1, 1]
        assert [counted(second, "misses", tier) for tier in ("memory", "disk")] == [1, 0]
        assert counted(second, "read_bytes", "memory") == counted(second, "read_bytes") > 0
        assert counted(second, "written_bytes") == 0
    assert cached(outputs) == [0, 299, 299, 299]
    assert Oracle(model).worst_error(outputs) < FLOAT32_BOUND


@pytest.mark.full
def test_the_dp_engines_of_a_host_share_their_memory_and_free_it(tiny):
    prompts, before = random_prompts(100), set(SHARED_MEMORY.glob("piton-kv-*"))
    with cluster(tiny("llama"), dp=2, kv_offloading_size=0.01) as ranks:
        outputs = ranks.generate(prompts, engines=[0]) + from_store(ranks, prompts, engines=[1])
        (folder,) = set(SHARED_MEMORY.glob("piton-kv-*")) - before
    wait_for(lambda: not folder.exists(), 20)
    assert cached(outputs) == [0, 99]


def test_the_flag_keeps_the_users_connector_and_needs_room(tiny):
    def configured(size):
        given = KVTransferConfig(kv_connector="PitonConnector", kv_role="kv_consumer")
        arguments = EngineArgs(tiny("llama"), kv_offloading_size=size, kv_transfer_config=given)
        return arguments.create_engine_config().kv_transfer_config

    transfer = configured(0.01)
    assert (transfer.kv_connector, transfer.kv_role) == ("MultiConnector", "kv_consumer")
    assert configured(0).kv_connector == "PitonConnector"
    with pytest.raises(
        StartupError, match=r"needs 100000 GiB in /dev/shm, which has .* --shm-size"
    ):
        configured(100_000)
    with pytest.raises(StartupError, match="sets kv_offloading_size to -1"):
        configured(-1)
