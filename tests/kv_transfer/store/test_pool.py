"""vllm-ascend's KV pool connectors, against a real `mooncake_master` and a real openYuanrong."""

import json
import os
import signal
import time
from contextlib import ExitStack
from functools import partial

import pytest
from vllm import EngineArgs
from vllm.config import KVTransferConfig

from tests.support import families
from tests.support.checkpoints import random_prompts
from tests.support.cluster import cluster
from tests.support.disaggregation import enter_network, running_store
from tests.support.hosts import two_hosts
from tests.support.oracle import FLOAT32_BOUND, Oracle, all_tokens
from tests.support.stores import cached, counted, drain, from_store, mooncake_master
from vllm_piton.errors import StartupError
from vllm_piton.kv_transfer.settings import parse_transfer_settings
from vllm_piton.settings import NOTES

full = pytest.mark.full


def pool(name="AscendStoreConnector", role="kv_both", **extra):
    return KVTransferConfig(kv_connector=name, kv_role=role, kv_connector_extra_config=extra)


def write_config(folder, encoding="utf-8", **values):
    """Write a mooncake.json as vllm-ascend's guide has it, and return its path."""
    defaults = {"metadata_server": "P2PHANDSHAKE", "protocol": "ascend", "device_name": ""}
    (file := folder / "mooncake.json").write_text(json.dumps(defaults | values), encoding)
    return str(file)


def on_host(host, model, file, transfer, **options):
    return cluster(
        model,
        environment=host.environment | {"MOONCAKE_CONFIG_PATH": file},
        prepare=partial(enter_network, host.name),
        kv_transfer_config=transfer,
        max_model_len=512,
        **options,
    )


def test_two_hosts_share_prompts_and_answers_through_mooncake(tiny, tmp_path):
    model, (prompt, question) = tiny("llama"), random_prompts(300, 30)
    with two_hosts() as (one, other), mooncake_master(one) as master, ExitStack() as stack:
        file = write_config(
            tmp_path, master_server_address=master.address, global_segment_size="64MB"
        )
        transfers = pool(role="kv_producer"), pool("MooncakeConnectorStoreV1", load_async=True)
        first, second = (
            stack.enter_context(on_host(host, model, file, transfer))
            for host, transfer in zip((one, other), transfers, strict=True)
        )
        (answer,) = first.generate([prompt], max_tokens=60)
        assert counted(first, "written_bytes", "mooncake") > 0
        outputs = second.generate([prompt], max_tokens=60)
        assert [counted(second, x, "mooncake") for x in ("hits", "written_bytes")] == [1, 0]
        outputs += from_store(second, [all_tokens(answer) + question])
        outputs += from_store(first, [prompt])
        assert first.ask("fetch_engine_token") == [None]
    assert cached(outputs) == [299, 352, 299]
    assert Oracle(model).worst_error(outputs) < FLOAT32_BOUND


@full
def test_a_lost_segment_and_a_master_that_hangs_or_restarts_cost_only_hits(tiny, tmp_path):
    model, prompts, outputs = tiny("llama"), random_prompts(300), []

    def until_it_hits(ranks):
        deadline = time.monotonic() + 90
        while not cached([outputs[-1]])[0]:
            assert time.monotonic() < deadline
            outputs.extend(from_store(ranks, prompts))

    with two_hosts() as (one, other), ExitStack() as stack:
        master = stack.enter_context(mooncake_master(one))
        file = write_config(
            tmp_path, master_server_address=master.address, global_segment_size="64MB"
        )
        with on_host(other, model, file, pool(), tp=2) as killed:
            killed.generate(prompts)
            drain(killed)
            # This server's own segment joins too late for that prompt.
            ranks = stack.enter_context(on_host(one, model, file, pool(timeout=3, lease=3)))
            outputs += ranks.generate(prompts)
            killed.signal(signal.SIGKILL)
        outputs += from_store(ranks, prompts)
        assert cached(outputs) == [299, 0]
        until_it_hits(ranks)
        os.kill(master.pid, signal.SIGSTOP)
        outputs += from_store(ranks, prompts)
        assert cached(outputs)[-1] == 0
        os.kill(master.pid, signal.SIGKILL)
        stack.enter_context(mooncake_master(one))
        until_it_hits(ranks)
    assert Oracle(model).worst_error(outputs) < FLOAT32_BOUND


@full
def test_a_server_does_not_start_without_its_master(tiny, tmp_path, capsys):
    with two_hosts() as (host, _):
        file = write_config(tmp_path, master_server_address="127.0.0.1:1")
        with pytest.raises(RuntimeError), on_host(host, tiny("llama"), file, pool()):
            pass
    assert (
        "Connection refused. Start mooncake_master, or correct its address"
        in capsys.readouterr().out
    )


@full
@pytest.mark.parametrize(
    ("family", "reader"), [("llama", {"pp": 2}), ("qwen3_next", {})], ids=["to-pp", "ssm"]
)
def test_the_backend_yuanrong_is_a_pool_too_and_its_servers_may_differ_in_tp(tiny, family, reader):
    model = tiny(family) if family == "llama" else families.checkpoint(family)
    prompts, outputs = random_prompts(129), []
    with running_store() as store:
        for num_hits, options in enumerate(({"tp": 2}, reader)):
            with cluster(
                model,
                environment={"DS_WORKER_ADDR": store.address},
                kv_transfer_config=pool(role="kv_producer", backend="yuanrong"),
                **options,
            ) as ranks:
                outputs += ranks.generate(prompts)
                assert counted(ranks, "hits", "datasystem") == num_hits
    assert cached(outputs) == [0, 128]
    oracle = Oracle(model) if family == "llama" else families.oracle(family)
    assert oracle.worst_error(outputs) < FLOAT32_BOUND


@pytest.fixture
def configured(tiny):
    def configure(transfer, **options):
        arguments = EngineArgs(tiny("llama"), kv_transfer_config=transfer, **options)
        config = arguments.create_engine_config()
        return config.kv_transfer_config, config.additional_config[NOTES]

    return configure


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_mooncakes_file_and_variables_are_read(configured, tmp_path, monkeypatch, encoding):
    values = {"master_server_address": "10.0.0.1:50088", "global_segment_size": " 1.5 GB"}
    file = write_config(tmp_path, encoding, **values, preferred_segment=True)
    monkeypatch.setenv("MOONCAKE_CONFIG_PATH", file)
    monkeypatch.setenv("VLLM_HOST_IP", "127.0.0.2")
    transfer, notes = configured(pool(role="kv_consumer", consumer_is_to_put=True))
    settings = parse_transfer_settings(transfer.kv_connector_extra_config)
    assert (settings.store, settings.host) == ("10.0.0.1:50088", "127.0.0.2")
    assert (settings.global_segment_size, settings.protocol) == (3 << 29, "tcp")
    assert transfer.kv_role == "kv_both"
    assert len(notes) == 2 and "'preferred_segment' in MOONCAKE_CONFIG_PATH has no" in notes[0]

    monkeypatch.setenv("MOONCAKE_MASTER", "10.0.0.2:1")
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))
    monkeypatch.delenv("PITON_TRANSFER_TOKEN")
    transfer, notes = configured(pool())
    assert transfer.kv_connector_extra_config["store"] == "10.0.0.2:1"
    assert "Only this host's servers can read its entries" in notes[-1]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (None, "cannot be read as JSON .*No such file"),
        ('{"protocol": "tcp",}', "cannot be read as JSON .*line 1"),
        ("[]", "must hold a JSON object"),
        ('{"global_segment_size": "many"}', "sets global_segment_size to 'many'"),
        ('{"master_server_address": "nowhere"}', "sets store to 'nowhere'"),
    ],
)
def test_a_wrong_file_is_refused_with_its_cause(configured, tmp_path, monkeypatch, text, message):
    monkeypatch.setenv("MOONCAKE_CONFIG_PATH", str(file := tmp_path / "mooncake.json"))
    if text:
        file.write_text(text)
    with pytest.raises(StartupError, match=message):
        configured(pool())


def test_p_d_comes_first_and_this_hosts_stores_come_before_a_pool(configured, tmp_path):
    parts = [
        {"kv_connector": name, "kv_role": "kv_producer"}
        for name in ("AscendStoreConnector", "MooncakeConnectorV1")
    ]
    multi = pool("MultiConnector", "kv_producer", connectors=parts)
    transfer, _ = configured(multi, additional_config={"kv_store_dir": str(tmp_path)})
    assert [
        parse_transfer_settings(part["kv_connector_extra_config"]).transport_name
        for part in transfer.kv_connector_extra_config["connectors"]
    ] == ["mooncake", "local", "mooncake_store"]


def test_consumer_is_to_put_may_be_spelled_as_text(configured):
    transfers = [pool(role="kv_consumer", consumer_is_to_put=x) for x in ("false", "True", 0)]
    assert [configured(x)[0].kv_role for x in transfers] == [
        "kv_consumer",
        "kv_both",
        "kv_consumer",
    ]
    with pytest.raises(StartupError, match=r"consumer_is_to_put is 'no'. Set it to true or false"):
        configured(pool(role="kv_consumer", consumer_is_to_put="no"))


def test_memcache_is_left_out_and_another_backend_is_refused(configured):
    transfer, (note,) = configured(pool(backend="memcache"))
    assert transfer is None and "no effect with the backend memcache" in note
    with pytest.raises(StartupError, match=r"backend is 'redis'. Set it to mooncake or yuanrong"):
        configured(pool(backend="redis"))
