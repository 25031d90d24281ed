"""What `--kv-transfer-config` takes, and what it refuses."""

import re
import socket
import sys
from functools import partial
from pathlib import Path

import pytest
from vllm import EngineArgs
from vllm.config import KVTransferConfig
from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory

from tests.support.cluster import cluster
from tests.support.disaggregation import transport_setup
from tests.support.faults import note_registrations
from tests.support.server import free_port
from vllm_piton.errors import StartupError
from vllm_piton.kv_transfer.settings import TransferSettings
from vllm_piton.plugin.kv_connector.config import CONNECTOR_TRANSPORTS
from vllm_piton.plugin.spec_decode import hidden_states


def part(name="PitonConnector", role="kv_producer", **extra):
    return {"kv_connector": name, "kv_role": role, "kv_connector_extra_config": extra}


@pytest.fixture
def configured(tiny):
    def configure(given, **options):
        arguments = EngineArgs(
            tiny("llama"), kv_transfer_config=KVTransferConfig(**given), **options
        )
        return arguments.create_engine_config().kv_transfer_config

    return configure


@pytest.mark.parametrize(
    "name", [name for name in CONNECTOR_TRANSPORTS if CONNECTOR_TRANSPORTS[name]]
)
def test_the_names_of_other_plugins_choose_a_transport(configured, name):
    transport = "datasystem" if name == "DLLMDsConnector" else "mooncake"
    alone = configured(part(name) | {"kv_connector_module_path": "vllm_ascend.distributed"})
    (within,) = configured(part("MultiConnector", connectors=[part(name)])).get_from_extra_config(
        "connectors", []
    )
    for own in (vars(alone), within):
        assert (own["kv_connector"], own["kv_connector_module_path"]) == ("PitonConnector", None)
        assert own["kv_connector_extra_config"] == {"transport": transport}


def test_every_other_connector_is_refused_by_name(configured):
    ours = *CONNECTOR_TRANSPORTS, *hidden_states.CONNECTOR_NAMES
    others = KVConnectorFactory._registry.keys() - {*ours, "MultiConnector", "HiSparseConnector"}
    assert len(others) > 10
    for name in others:
        for given in (part(name), part("MultiConnector", connectors=[part(), part(name)])):
            with pytest.raises(StartupError, match=f"does not support the connector '{name}'"):
                configured(given)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        (part(prefill={"tp_size": 1}), "prefill.tp_size is 1, but this server's is 2"),
        (
            part(role="kv_consumer", decode={"dp_size": 4}),
            "decode.dp_size is 4, but this server's is 1",
        ),
        (
            part(role="kv_both", prefill={"tp_size": 4}, decode={"tp_size": 8}),
            "prefill.tp_size is 4",
        ),
        (part(transprt="tcp"), "has no setting 'transprt'. Did you mean 'transport'?"),
        (part(transport="rdma"), "sets transport to 'rdma'"),
        (part(timeout=0), "sets timeout to 0"),
        (part("DLLMDsConnector", transport="tcp"), "stands for the transport datasystem"),
        (part("MultiConnector"), "needs a list of objects"),
        (part("MultiConnector", connectors=[part(), part()]), "only one connector whose"),
        (part("MultiConnector", connectors=[part(role=None)]), "kv_role is None"),
    ],
)
def test_a_wrong_setting(configured, given, message):
    with pytest.raises(StartupError, match=re.escape(message)):
        configured(given, tensor_parallel_size=2)


def test_the_other_sides_sizes_may_be_any(configured):
    sizes = {"prefill": {"tp_size": 2, "dp_size": 1}, "decode": {"tp_size": 16, "dp_size": 4}}
    assert configured(part(**sizes), tensor_parallel_size=2).kv_connector == "PitonConnector"


def test_a_missing_extra_says_what_to_install(configured, monkeypatch):
    monkeypatch.delitem(sys.modules, "vllm_piton.kv_transfer.mooncake", raising=False)
    monkeypatch.setitem(sys.modules, "mooncake.engine", None)
    with pytest.raises(StartupError, match=re.escape("pip install '.[mooncake]'")):
        configured(part("MooncakeConnector"))


def test_the_docs_list_every_setting_and_name():
    page = (Path(__file__).parents[2] / "docs/guides/pd-disaggregation.md").read_text()
    assert all(
        f"`{each}`" in page for each in (*TransferSettings.model_fields, *CONNECTOR_TRANSPORTS)
    )


@pytest.mark.full
def test_a_port_that_is_taken_and_a_store_that_is_down(tiny, capsys):
    with transport_setup("tcp") as over, socket.create_server(("127.0.0.1", 0)) as taken:
        listening = over.role("kv_producer")
        listening["kv_transfer_config"].kv_port = taken.getsockname()[1]
        storing = over.role("kv_both", transport="datasystem", store=f"127.0.0.1:{free_port()}")
        for options, advice in ((listening, "from kv_port on"), (storing, "Start it with dscli")):
            with pytest.raises(RuntimeError), cluster(tiny("llama"), **options):
                pass
            assert advice in capsys.readouterr().out


@pytest.mark.full
def test_mooncake_gets_one_range_aligned_to_2_mb_and_never_the_cache(tiny):
    with transport_setup("mooncake") as over:
        options = over.role("kv_both")
        options["prepare"] = partial(note_registrations, options["prepare"])
        with cluster(tiny("llama"), **options) as ranks:
            ((((address, size),), caches),) = ranks.ask("registered")
    assert address % (2 << 20) == size % (2 << 20) == 0
    assert all(stop <= address or address + size <= start for start, stop in caches)
