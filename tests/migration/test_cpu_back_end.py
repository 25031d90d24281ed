"""A launch line of vLLM's CPU back end keeps its meaning."""

import os
import re
import subprocess
from unittest import mock

import pytest
from vllm import EngineArgs

from tests.support.checkpoints import random_prompts
from tests.support.oracle import Oracle
from tests.support.server import COMMANDS, serve
from vllm_piton.cli.check import check
from vllm_piton.devices.cpu import binding
from vllm_piton.devices.host import Core, Host
from vllm_piton.devices.interface.device import LocalPlacement
from vllm_piton.errors import StartupError
from vllm_piton.settings import NOTES, Settings

CPUS = os.sched_getaffinity(0)


def threads_in(report):
    return int(re.search(r"threads:? +(\d+)", report)[1])


def test_a_server_follows_the_variables_and_notes_the_flags(tiny, tmp_path):
    model, (prompt,) = tiny("llama"), random_prompts(40)
    flags = "--block-size=16", "--attention-backend=CPU_ATTN", "--skip-tokenizer-init"
    variables = {
        "VLLM_CPU_KVCACHE_SPACE": "1",
        "VLLM_CPU_OMP_THREADS_BIND": str(max(CPUS)),
        "OMP_PROC_BIND": "true",
    }
    with serve(model, *flags, "--dtype=float32", log=tmp_path / "log", **variables) as server:
        answer = server.client.completions.create(
            model=model,
            prompt=prompt,
            temperature=0,
            max_tokens=1,
            extra_body={"return_token_ids": True},
        )
        assert set(server.process.cpu_affinity()) == CPUS
        assert server.engine().cpu_affinity() == [max(CPUS)]
    assert answer.choices[0].token_ids == [Oracle(model).logits(prompt)[-1].argmax()]
    log = server.log.read_text()
    assert "--attention-backend has no effect" in log and "--block-size is 32, since" in log
    assert re.search(r"KV cache.* 1.00 GiB", log) and threads_in(log) == 1


@pytest.mark.parametrize(
    ("variables", "num_reserved"),
    [
        ({"OMP_PROC_BIND": "true"}, 0),
        pytest.param({"OMP_PLACES": "cores"}, 0, marks=pytest.mark.full),
        pytest.param({"VLLM_CPU_NUM_OF_RESERVED_CPU": "1"}, 1, marks=pytest.mark.full),
    ],
)
def test_piton_has_a_thread_for_each_core_that_is_not_reserved(variables, num_reserved):
    command = [COMMANDS / "piton", "doctor"]
    report = subprocess.check_output(command, env=os.environ | variables, text=True)
    assert threads_in(report) == max(1, min(Host().cores() - num_reserved, Host().threads()))


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, [({0, 1, 2, 3}, 4), ({4, 5, 6, 7}, 4)]),
        ({"cpu_reserved_cores": 3}, [({0, 1, 2}, 3), ({4, 5}, 2)]),
        ({"cpu_reserved_cores": 99}, [({0}, 1), ({4}, 1)]),
        ({"cpu_bind": "7,0-1 | 3", "cpu_reserved_cores": 2}, [({0, 1, 7}, 3), ({3}, 1)]),
        ({"cpu_bind": "nobind"}, [(set(range(8)), 4)] * 2),
    ],
)
def test_each_of_two_ranks_gets_its_cpus_and_threads(monkeypatch, settings, expected):
    masks = []
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: masks[-1])
    monkeypatch.setattr(os, "sched_setaffinity", lambda _, cpus: masks.append(cpus))
    for rank, result in enumerate(expected):
        masks.append(set(range(8)))
        share, host = [Core(0, [4 * rank + x]) for x in range(4)], mock.Mock(threads=lambda: 8)
        threads = binding.bind(host, Settings(**settings), LocalPlacement(rank, 2), share)
        assert (masks[-1], threads) == result


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ("0|1", "the CPUs of 2 ranks, but this host runs 1"),
        ("3-1", "Set it to auto"),
        ("a", "'a'"),
        ("0-9999", "does not have"),
    ],
)
def test_a_wrong_list_of_cpus_is_refused_before_the_model_loads(tiny, monkeypatch, value, message):
    monkeypatch.setenv("VLLM_CPU_OMP_THREADS_BIND", value)
    with pytest.raises(StartupError, match=f"VLLM_CPU_OMP_THREADS_BIND.*{message}"):
        EngineArgs(tiny("llama")).create_engine_config()


def test_the_kv_cache_space_overrides_the_flags_and_is_blamed_for_its_size(tiny, monkeypatch):
    monkeypatch.setenv("VLLM_CPU_KVCACHE_SPACE", "1")
    config = EngineArgs(tiny("llama"), gpu_memory_utilization=0.3).create_engine_config()
    assert config.cache_config.kv_cache_memory_bytes == 1 << 30
    assert "overrides the flags" in config.additional_config[NOTES][0]
    monkeypatch.setenv("VLLM_CPU_KVCACHE_SPACE", "99999")
    with pytest.raises(StartupError, match=r"VLLM_CPU_KVCACHE_SPACE .* asks for"):
        EngineArgs(tiny("llama")).create_engine_config()


@pytest.mark.parametrize("variable", ["VLLM_TARGET_DEVICE=cpu", "VLLM_PLUGINS=ascend"])
def test_piton_check_names_a_variable_that_makes_vllm_skip_piton(monkeypatch, variable):
    name, value = variable.split("=")
    monkeypatch.setenv(name, value)
    with pytest.raises(StartupError, match=name):
        check("model", [], None, None)


def test_a_cpu_that_the_host_lacks_is_refused():
    with pytest.raises(StartupError, match="lists CPU 9999, which this host"):
        binding.bind(Host(), Settings(cpu_bind=f"{min(CPUS)},9999"), LocalPlacement(), [])
    assert os.sched_getaffinity(0) == CPUS
