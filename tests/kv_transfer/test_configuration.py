"""Which values of `--kv-transfer-config` are accepted, and which are refused."""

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
from tests.support.faults import record_registrations
from tests.support.server import free_port
from vllm_piton.errors import StartupError
from vllm_piton.kv_transfer.settings import TransferSettings
from vllm_piton.migration.vllm_ascend import CONNECTORS
from vllm_piton.plugin.kv_connector.config import CONNECTOR_TRANSPORTS
from vllm_piton.plugin.spec_decode import hidden_states


def connector(name="PitonConnector", role="kv_producer", **extra):
    return {"kv_connector": name, "kv_role": role, "kv_connector_extra_config": extra}


@pytest.fixture
def configured(tiny):
    def configure(config, **options):
        arguments = EngineArgs(
            tiny("llama"), kv_transfer_config=KVTransferConfig(**config), **options
        )
        return arguments.create_engine_config().kv_transfer_config

    return configure


@pytest.mark.parametrize(
    "name", [name for name, x in CONNECTOR_TRANSPORTS.items() if x not in (None, "mooncake_store")]
)
def test_a_connector_alias_selects_its_transport(configured, name):
    transport = "datasystem" if name == "DLLMDsConnector" else "mooncake"
    alone = configured(connector(name) | {"kv_connector_module_path": "vllm_ascend.distributed"})
    (nested,) = configured(
        connector("MultiConnector", connectors=[connector(name)])
    ).get_from_extra_config("connectors", [])
    for fields in (vars(alone), nested):
        assert (fields["kv_connector"], fields["kv_connector_module_path"]) == (
            "PitonConnector",
            None,
        )
        assert fields["kv_connector_extra_config"] == {"transport": transport}


def test_every_other_connector_is_refused_by_name(configured):
    supported = *CONNECTOR_TRANSPORTS, *hidden_states.CONNECTOR_NAMES
    others = KVConnectorFactory._registry.keys() - {
        *supported,
        "MultiConnector",
        "HiSparseConnector",
        *(entry.name for entry in CONNECTORS),
    }
    assert len(others) > 10
    for name in others:
        for config in (
            connector(name),
            connector("MultiConnector", connectors=[connector(), connector(name)]),
        ):
            with pytest.raises(StartupError, match=f"does not support the connector '{name}'"):
                configured(config)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (connector(prefill={"tp_size": 1}), "prefill.tp_size is 1, but this server's is 2"),
        (
            connector(role="kv_consumer", decode={"pp_size": 4}),
            "decode.pp_size is 4, but this server's is 1",
        ),
        (
            connector(role="kv_both", prefill={"tp_size": 4}, decode={"tp_size": 8}),
            "prefill.tp_size is 4",
        ),
        (connector(transprt="tcp"), "has no setting 'transprt'. Did you mean 'transport'?"),
        (connector(transport="rdma"), "sets transport to 'rdma'"),
        (connector(timeout=0), "sets timeout to 0"),
        (connector("DLLMDsConnector", transport="tcp"), "stands for the transport datasystem"),
        (connector("MultiConnector"), "needs a list of objects"),
        (
            connector("MultiConnector", connectors=[connector(), connector()]),
            "only one connector that is not a store",
        ),
        (connector("MultiConnector", connectors=[connector(role=None)]), "kv_role is None"),
    ],
)
def test_a_wrong_setting_is_refused_by_name(configured, config, message):
    with pytest.raises(StartupError, match=re.escape(message)):
        configured(config, tensor_parallel_size=2)


def test_the_other_sides_parallel_sizes_are_not_checked(configured):
    sizes = {"prefill": {"tp_size": 2, "dp_size": 1}, "decode": {"tp_size": 16, "dp_size": 4}}
    assert configured(connector(**sizes), tensor_parallel_size=2).kv_connector == "PitonConnector"


def test_a_missing_extra_says_what_to_install(configured, monkeypatch):
    monkeypatch.delitem(sys.modules, "vllm_piton.kv_transfer.mooncake", raising=False)
    monkeypatch.setitem(sys.modules, "mooncake.engine", None)
    with pytest.raises(StartupError, match=re.escape("pip install '.[mooncake]'")):
        configured(connector("MooncakeConnector"))


def test_the_docs_list_every_setting():
    guides = Path(__file__).parents[2] / "docs/guides"
    page = "".join((guides / x).read_text() for x in ("pd-disaggregation.md", "kv-store.md"))
    assert all(f"`{name}`" in page for name in (*TransferSettings.model_fields, "PitonConnector"))


@pytest.mark.full
def test_a_port_in_use_and_a_store_that_is_down_give_advice(tiny, capsys):
    with transport_setup("tcp") as setup, socket.create_server(("127.0.0.1", 0)) as occupied:
        listening = setup.role("kv_producer")
        listening["kv_transfer_config"].kv_port = occupied.getsockname()[1]
        storing = setup.role("kv_both", transport="datasystem", store=f"127.0.0.1:{free_port()}")
        for options, advice in ((listening, "from kv_port on"), (storing, "Start it with dscli")):
            with pytest.raises(RuntimeError), cluster(tiny("llama"), **options):
                pass
            assert advice in capsys.readouterr().out


@pytest.mark.full
def test_mooncake_registers_one_2_mb_aligned_buffer_and_never_the_kv_cache(tiny):
    with transport_setup("mooncake") as setup:
        options = setup.role("kv_both")
        options["prepare"] = partial(record_registrations, options["prepare"])
        with cluster(tiny("llama"), **options) as ranks:
            ((((address, size),), caches),) = ranks.ask("registered")
    assert address % (2 << 20) == size % (2 << 20) == 0
    assert all(stop <= address or address + size <= start for start, stop in caches)
