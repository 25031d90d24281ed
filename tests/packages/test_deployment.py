"""The files in deploy/ start valid commands, and give them time to drain.

`make lint-deploy` checks their formats, and test_container.py runs the CPU image's steps.
"""

import os
import re
import signal
import subprocess
from contextlib import ExitStack
from pathlib import Path

import pytest
from vllm.entrypoints.cli.serve import ServeSubcommand
from vllm.utils.argparse_utils import FlexibleArgumentParser

from benchmarks.engines import download
from tests.packages.deployment import (
    DEPLOY,
    compose_services,
    kubernetes_objects,
    kubernetes_services,
    systemd_services,
)
from tests.support.engines import SMOL
from tests.support.hosts import two_hosts
from tests.support.server import COMMANDS, running, wait_for
from vllm_piton.cli.main import make_parser

SERVICES = {
    f"{tool}-{name}": service
    for tool, services in [
        ("compose", compose_services()),
        ("kubernetes", kubernetes_services(SMOL)),
        ("systemd", systemd_services()),
    ]
    for name, service in services.items()
}


@pytest.fixture(scope="module")
def parsers():
    vllm = FlexibleArgumentParser()
    ServeSubcommand().subparser_init(vllm.add_subparsers())
    return {"vllm": vllm, "piton": make_parser()}


@pytest.mark.parametrize("name", SERVICES)
def test_a_command_parses_and_has_time_to_drain(parsers, name):
    program, *arguments = SERVICES[name].command
    arguments = [x.replace("/etc/piton/chat", f"{DEPLOY}/systemd/chat") for x in arguments]
    timeout = parsers[Path(program).name].parse_args(arguments).shutdown_timeout
    seconds_to_exit = {"vllm": 20, "piton": 5}[Path(program).name]
    assert 0 < timeout <= SERVICES[name].grace_period - seconds_to_exit


def test_the_proxy_finds_its_pods_through_headless_services():
    names = re.findall(
        r"dns\+http://([\w-]+)", " ".join(SERVICES["kubernetes-piton-proxy"].command)
    )
    services, workloads = kubernetes_objects("Service"), kubernetes_objects("StatefulSet")
    assert len(names) == 2
    for name in names:
        assert services[name]["spec"]["clusterIP"] == "None"
        labels = workloads[name]["spec"]["template"]["metadata"]["labels"]
        assert services[name]["spec"]["selector"] == labels


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "Name the folder"),
        (["a", "b"], "Name one folder"),
        (["used"], "is not empty"),
        (["new", "--fast"], "There is no option --fast"),
        (["new", "--extras"], "--extras needs a value"),
        (["new", "--extras=ray,cuda"], "There is no extra cuda. Choose from: ascend "),
        (["new", "--torch", "cpu"], "Give conda-forge, or the URL"),
        (["new", "--torch=conda-forge", "--extras", "ray,ascend"], "torch-npu cannot load"),
        (["new", "--wheel", "absent.whl"], "There is no wheel"),
        (["new"], r"need a C\+\+20 compiler"),
        (["new", "--wheel", "used/file"], "absent is not Python 3.11"),
    ],
)
def test_the_install_script_refuses_bad_input_and_changes_nothing(tmp_path, arguments, message):
    (tmp_path / "used").mkdir()
    (tmp_path / "used/file").touch()
    result = subprocess.run(
        [DEPLOY / "install.sh", *arguments],
        cwd=tmp_path,
        env=os.environ | {"CXX": "absent", "PYTHON": "absent"},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 1 and re.search(message, result.stderr)
    assert sorted(x.name for x in tmp_path.rglob("*")) == ["file", "used"]


def _curl(host, *arguments):
    command = [*host.within, "curl", "--fail", "--silent", "--noproxy", "*", *arguments]
    return subprocess.run(command, capture_output=True, text=True).stdout


@pytest.mark.full
def test_the_compose_services_transfer_the_kv_cache_between_hosts(tmp_path):
    download(SMOL)
    with ExitStack() as stack:
        first, second = stack.enter_context(two_hosts())
        hosts, processes = {"prefill": first, "decode": second, "proxy": second}, {}
        for name, service in compose_services(MODEL=SMOL).items():
            program, *arguments = (
                x.replace("//prefill", f"//{first.address}").replace("//decode", "//localhost")
                for x in service.command
            )
            small = ["--kv-cache-memory-bytes=256M", "--max-model-len=1024"]
            # The proxy shares the decode server's host.
            arguments += ["--port=9000"] if name == "proxy" else small
            command = [*hosts[name].within, COMMANDS / program, *arguments]
            variables = hosts[name].environment | {"HF_HUB_OFFLINE": "1"}
            processes[name] = stack.enter_context(running(command, tmp_path / name, **variables))

        def are_both_up():
            for name, process in processes.items():
                assert process.poll() is None, (tmp_path / name).read_text()[-4000:]
            health = _curl(first, f"{second.address}:9000/health")
            return re.search(r'"prefill": ?1, ?"decode": ?1', health)

        wait_for(are_both_up, 600)
        prompt = "Some words to fill a block. " * 20 + "The capital of France is"
        body = f'{{"model": "{SMOL}", "prompt": "{prompt}", "max_tokens": 3, "temperature": 0}}'
        assert "Paris" in _curl(first, "--json", body, f"{second.address}:9000/v1/completions")
        received = r"^vllm:piton_transfer_received_bytes_total\S* [1-9]"
        wait_for(lambda: re.search(received, _curl(second, "localhost:8000/metrics"), re.M))
        for name in reversed(processes):
            processes[name].send_signal(signal.SIGTERM)
            assert processes[name].wait(80) == 0, (tmp_path / name).read_text()[-4000:]
