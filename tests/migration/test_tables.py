"""Each line of the migration tables does what it says, and all problems come together."""

import os
from operator import attrgetter

import pytest
from vllm import EngineArgs, envs
from vllm.config import KVTransferConfig

from tests.migration import pages
from tests.support import families
from vllm_piton.errors import Obstacles, StartupError
from vllm_piton.migration import vllm_ascend
from vllm_piton.migration.entry import ANY_KEYS, Outcome
from vllm_piton.migration.translate import SETTINGS, VARIABLES
from vllm_piton.plugin.config.features import BATCH_INVARIANT
from vllm_piton.plugin.tools.check.report import check
from vllm_piton.settings import NOTES, Settings, parse_settings, read_settings


@pytest.fixture(autouse=True)
def own_environment(monkeypatch):
    monkeypatch.setattr(os, "environ", os.environ.copy())


def nested(path, value):
    key, _, rest = path.partition(".")
    return {key: nested(rest, value) if rest else value}


def with_outcome(entries, outcome):
    return [pytest.param(x, id=x.name) for x in entries if x.outcome is outcome]


def configured(model, settings=(), **options):
    config = EngineArgs(model, additional_config=dict(settings), **options).create_engine_config()
    return config, parse_settings(config.additional_config), config.additional_config[NOTES]


def connector(name, role="kv_producer", **extra):
    return {"kv_connector": name, "kv_role": role, "kv_connector_extra_config": extra}


def with_connector(model, values, settings=()):
    return configured(model, settings, kv_transfer_config=KVTransferConfig(**values))


def test_the_guides_have_the_current_tables():
    for file in pages.PAGES:
        assert file.read_text() == pages.page(file), "run `python -m tests.migration.pages`"


def test_each_renamed_setting_and_variable_sets_its_target():
    for entry in (x for x in (*SETTINGS, *VARIABLES.values()) if x.target):
        default = attrgetter(entry.target)(Settings())
        value = {bool: not default, int: 2, str: "0-1"}[entry.kind]
        variables = {entry.name: str(value)} if entry.name in VARIABLES else {}
        os.environ |= variables
        settings = parse_settings({} if variables else nested(entry.name, str(value)))
        os.environ.pop(entry.name, None)
        assert attrgetter(entry.target)(settings) == value != default, entry.name


def test_each_setting_and_variable_without_an_effect_gets_its_note():
    for entry in (x for x in SETTINGS if x.outcome is Outcome.NO_EFFECT):
        value = dict.fromkeys(entry.keys, 1) or 1
        settings, given = read_settings(nested(entry.name, value))
        assert (settings, given.notes, given.problems) == (Settings(), [entry.note], [])
        if entry.keys not in ((), ANY_KEYS):
            with pytest.raises(StartupError, match=f"no setting '{entry.name}.other'"):
                parse_settings(nested(entry.name, value | {"other": 1}))
    ignored = [x for x in VARIABLES.values() if x.outcome is Outcome.NO_EFFECT]
    os.environ |= {x.name: "1" for x in ignored}
    assert sorted(read_settings({})[1].notes) == sorted(x.note for x in ignored)


@pytest.mark.parametrize("entry", with_outcome(SETTINGS, Outcome.REFUSED))
def test_a_refused_setting_is_refused_only_when_it_is_on(entry):
    assert parse_settings(nested(entry.name, None)) == Settings()
    with pytest.raises(StartupError, match=f"does not support {entry.name}"):
        parse_settings(nested(entry.name, "value"))


def test_no_variable_of_either_back_end_is_ignored_in_silence():
    assert {x for x in envs.environment_variables if x.startswith("VLLM_CPU_")} <= VARIABLES.keys()
    os.environ |= {"VLLM_ASCEND_ENABLE_MLAP0": "1", "VLLM_CPU_X": "1", "VLLM_ASCEND_ENABLE_NZ": "2"}
    settings, given = read_settings({"weight_nz_mode": 0})
    assert given.notes == [
        "'VLLM_ASCEND_ENABLE_MLAP0' has no effect: Piton does not know it. Did you mean "
        "'VLLM_ASCEND_ENABLE_MLAPO'?",
        "VLLM_ASCEND_ENABLE_NZ has no effect: weight_nz_mode is set otherwise.",
        "'VLLM_CPU_X' has no effect: Piton does not know it.",
    ]
    assert "VLLM_ASCEND_ENABLE_NZ" in settings.no_effect_notes(["weight_nz_mode"], "a CPU")[0]


@pytest.mark.parametrize(
    ("given", "variables", "key", "value"),
    [
        ({"enable_weight_nz_layout": True}, {}, "weight_nz_mode", 2),
        ({"weight_nz_mode": 2, "rl_config": {"enabled": True}}, {}, "weight_nz_mode", 0),
        ({"enable_dsa_cp": True}, {}, "sequence_parallel", True),
        ({}, {"PCIE": "1", "ROCE": "0"}, "enable_mc2_hierarchy_comm", True),
        ({}, {"PCIE": "1", "ROCE": "1"}, "enable_mc2_hierarchy_comm", False),
        ({}, {"PCIE": "1"}, "enable_mc2_hierarchy_comm", False),
    ],
)
def test_a_setting_that_implies_another_sets_it(given, variables, key, value):
    os.environ |= {f"HCCL_INTRA_{link}_ENABLE": x for link, x in variables.items()}
    assert getattr(parse_settings(given), key) == value


def test_eplb_config_and_rl_config_become_vllms_flags_and_variables(tiny):
    eplb = {"num_redundant_experts": 2, "expert_heat_collection_interval": 50, "dynamic_eplb": True}
    ranks = {"tensor_parallel_size": 2, "enable_expert_parallel": True}
    parallel = configured(tiny("deepseek_v3"), {"eplb_config": eplb}, **ranks)[0].parallel_config
    sizes = attrgetter("num_redundant_experts", "window_size", "step_interval")
    assert parallel.enable_eplb and sizes(parallel.eplb_config) == (2, 50, 100)
    for enabled in (True, False):
        os.environ.pop("VLLM_SERVER_DEV_MODE", None)
        rl = {"rl_config": {"enabled": enabled, "enable_batch_invariant": 1}}
        config, settings, _ = configured(tiny("llama"), rl)
        assert BATCH_INVARIANT.is_on(config, settings) == enabled
        assert ("VLLM_SERVER_DEV_MODE" in os.environ) == enabled


def test_the_sparse_c8_settings_choose_int8_caches_only_with_dsa(tiny):
    keys = "enable_sparse_li_c8", "enable_sparse_sfa_c8"
    dtypes = attrgetter("attention_config.indexer_kv_dtype", "cache_config.cache_dtype")
    indexer, mla = (configured(families.checkpoint("deepseek_v32"), {x: True})[0] for x in keys)
    assert (dtypes(indexer), dtypes(mla)) == (("int8", "auto"), ("auto", "int8_per_token_head"))
    config, _, notes = configured(tiny("llama"), dict.fromkeys(keys, True))
    assert dtypes(config) == ("auto", "auto")
    assert notes == [f"{key} has no effect: the model has no DSA." for key in keys]


@pytest.mark.parametrize(
    ("family", "given", "options", "reason"),
    [
        ("llama", {"enable_shared_expert_dp": True}, {}, "among the TP ranks"),
        ("llama", {"enable_matmul_allreduce": True}, {}, "No all-reduce is left"),
        ("llama", {"recompute_scheduler_enable": True}, {}, "It is for a decode server"),
        ("llama", {"enable_dsa_cp": True}, {"tensor_parallel_size": 2}, "without an indexer"),
        ("llama", {"finegrained_tp_config": {"mlp_tensor_parallel_size": 8}}, {}, "a dense model"),
        ("llama", {"weight_prefetch_config": {"enabled": True}}, {"enforce_eager": True}, "graph"),
        ("mixtral", {"enable_mc2_hierarchy_comm": True}, {}, "`--enable-expert-parallel`"),
    ],
)
def test_a_speed_setting_that_does_not_apply_is_turned_off_with_a_note(
    tiny, family, given, options, reason
):
    (key,), (_, settings, notes) = given, configured(tiny(family), given, **options)
    assert getattr(settings, key) == getattr(Settings(), key) and not settings.sequence_parallel
    assert [note for note in notes if key in note and reason in note] == notes != []


def test_dp_flags_that_vllm_refuses_for_an_independent_server_get_a_note(tiny):
    external = {"data_parallel_size": 2, "data_parallel_rank": 1}
    stated = KVTransferConfig(**connector("MooncakeConnectorV1", prefill={"dp_size": 2}))
    for options in (external | {"kv_transfer_config": stated}, {"data_parallel_start_rank": 0}):
        config, _, (note,) = configured(tiny("llama"), **options)
        assert config.parallel_config.data_parallel_size == 1 and "rank has no effect" in note
    config, _, notes = configured(tiny("mixtral"), **external)
    assert (config.parallel_config.data_parallel_rank, notes) == (1, [])


def test_piton_check_has_the_notes_of_the_device_that_it_asks_about(tiny):
    os.environ |= {"VLLM_CPU_KVCACHE_SPACE": "900", "VLLM_ASCEND_ENABLE_FUSED_MC2": "1"}
    flags = ["--data-parallel-size=8", "--enable-expert-parallel"]

    def notes_for(chip):
        return "\n".join(check(tiny("deepseek_v3"), flags, "cpu", chip, None).notes)

    on_a3, on_a2, on_cpu = map(notes_for, ("A3", "A2", None))
    assert on_a3 == "VLLM_CPU_KVCACHE_SPACE (cpu_kv_cache_gib) has no effect on an NPU."
    assert "no such operator for 8 ranks of the A2" in on_a2
    assert "FUSED_MC2 (enable_fused_mc2) has no effect" in on_cpu and "KVCACHE" not in on_cpu


def test_keys_beside_a_switch_that_is_off_get_a_note(tiny):
    given = {
        "eplb_config": {"num_redundant_experts": 2},
        "rl_config": {"enable_batch_invariant": 1},
    }
    assert [note.split()[0] for note in configured(tiny("llama"), given)[2]] == list(given)


def test_piton_check_finds_that_an_npu_is_not_batch_invariant(tiny):
    flags = ['--additional-config={"rl_config": {"enabled": 1, "enable_batch_invariant": 1}}']
    (obstacle,) = check(tiny("llama"), flags, "cpu", "A3", None).obstacles
    assert "not batch invariant" in obstacle


def test_each_connector_is_its_transport_or_is_left_out_with_a_note(tiny):
    for entry in vllm_ascend.CONNECTORS:
        if entry.target == vllm_ascend.POOL:
            config, _, notes = with_connector(tiny("llama"), connector(entry.name, load_async=True))
            assert config.kv_transfer_config.kv_connector_extra_config["transport"] == entry.target
            assert "load_async has no" in notes[0]
        elif entry.target:
            config, _, notes = with_connector(
                tiny("llama"), connector(entry.name, use_ascend_direct=1)
            )
            extra = config.kv_transfer_config.kv_connector_extra_config
            assert extra == {"transport": entry.target} and "use_ascend_direct has no" in notes[0]
        elif entry.outcome is Outcome.NO_EFFECT:
            config, _, notes = with_connector(tiny("llama"), connector(entry.name, backend="x"))
            assert (config.kv_transfer_config, notes) == (None, [entry.note])
    parts = [connector("UCMConnector"), connector("MooncakeHybridConnector")]
    config, _, _ = with_connector(tiny("llama"), connector("MultiConnector", connectors=parts))
    (kept,) = config.kv_transfer_config.kv_connector_extra_config["connectors"]
    assert kept["kv_connector"] == "PitonConnector"


def test_the_address_in_hccl_if_ip_is_used_only_with_a_token(tiny, tmp_path):
    del os.environ["VLLM_HOST_IP"]
    os.environ |= {"HCCL_IF_IP": "127.0.0.2", "XDG_CONFIG_HOME": str(tmp_path)}
    config, _, _ = with_connector(tiny("llama"), connector("MooncakeConnectorV1"))
    assert config.kv_transfer_config.kv_connector_extra_config["host"] == "127.0.0.2"
    del os.environ["PITON_TRANSFER_TOKEN"]
    config, _, (note,) = with_connector(tiny("llama"), connector("MooncakeConnectorV1"))
    assert "host" not in config.kv_transfer_config.kv_connector_extra_config
    assert "reaches only this host" in note


def test_all_problems_are_reported_together_and_only_a_close_name_is_suggested(tiny):
    os.environ["VLLM_CPU_KVCACHE_SPACE"] = "4G"
    given = {"enable_kv_zz_top": 1, "enable_fused_mc": 1, "cpu_threads": 0, "dump_config": {"a": 1}}
    wrong = connector("MooncakeConnectorV1", use_ascend_direkt=True, timeout=0)
    with pytest.raises(Obstacles) as raised:
        with_connector(tiny("llama"), wrong, given)
    assert raised.value.reasons == [
        "Piton does not support dump_config: msprobe would dump nothing. Leave it out.",
        "VLLM_CPU_KVCACHE_SPACE is '4G'. Set it to a whole number, or unset it.",
        "--additional-config has no setting 'enable_kv_zz_top'.",
        "--additional-config has no setting 'enable_fused_mc'. Did you mean 'enable_fused_mc2'?",
        "--additional-config sets cpu_threads to 0. Input should be greater than or equal to 1.",
        "kv_connector_extra_config has no setting 'use_ascend_direkt'. Did you mean "
        "'use_ascend_direct'?",
        "kv_connector_extra_config sets timeout to 0. Input should be greater than or equal to 1.",
    ]
