"""The CPU image's instructions, run in a clean Debian 12 root with no container engine.

SLIM_TORCH is `--torch` of deploy/install.sh.
"""

import os
import re
import shutil
import signal
import subprocess
from pathlib import Path
from string import Template

import pytest
import yaml

from benchmarks.engines import download
from tests.packages.deployment import DEPLOY, ROOT, entrypoint, instructions, systemd_services
from tests.support.engines import SMOL
from tests.support.server import Server, free_port, running, wait_for

pytestmark = [pytest.mark.full, pytest.mark.timeout(3600)]
DOCKERFILE = "cpu.Dockerfile"
TORCH = os.environ.get("SLIM_TORCH", "conda-forge")
PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"


def inside(root, command, user="0:0", folder="/", **variables):
    """Return a command line that runs `command` in `root`, with only these variables."""
    # The mounts end with the command, so removing the root cannot reach into them.
    mount = 'for x in dev proc sys; do mount --rbind "/$x" "$0/$x" || exit; done; exec "$@"'
    settings = (f"{name}={value}" for name, value in ({"PATH": PATH} | variables).items())
    enter = ["chroot", f"--userspec={user}", root, "env", "-i", f"--chdir={folder}", *settings]
    return ["unshare", "--mount", "sh", "-c", mount, root, *enter, *command]


def in_container(root, command, **changes):
    """Return a command line that runs `command` with the image's user, folder and variables."""
    variables = {"PATH": PATH}
    for name, value in (x.split("=", 1) for x in instructions(DOCKERFILE, "ENV")):
        variables[name] = Template(value).substitute(variables)
    (user,), (folder,) = (instructions(DOCKERFILE, x) for x in ("USER", "WORKDIR"))
    return inside(root, command, user, folder, **variables | changes)


def copy_build_context(folder):
    for name in re.findall(r"^!(.*)", (ROOT / ".dockerignore").read_text(), re.M):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (shutil.copytree if (ROOT / name).is_dir() else shutil.copy)(ROOT / name, folder / name)


def share_network_settings(root):
    """Copy this host's name resolution and extra certificates, and return its related variables."""
    for name in ("etc/hosts", "etc/resolv.conf"):
        shutil.copy(Path("/", name), root / name)
    if Path("/", certificates := "usr/local/share/ca-certificates").is_dir():
        shutil.copytree(Path("/", certificates), root / certificates, dirs_exist_ok=True)
    related = re.compile(
        r"(https?|no)_proxy|SSL_CERT_FILE|CURL_CA_BUNDLE|PIP_(CERT|INDEX_URL)", re.I
    )
    return {name: value for name, value in os.environ.items() if related.fullmatch(name)}


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    assert instructions(DOCKERFILE, "FROM") == ["docker.io/library/debian:12-slim"]
    root = tmp_path_factory.mktemp("image") / "root"
    subprocess.run(["debootstrap", "--variant=minbase", "bookworm", root], check=True)
    if TORCH == "conda-forge":
        shutil.copy(shutil.which("micromamba"), root / "usr/local/bin")
    variables = share_network_settings(root)
    variables |= {"INSTALL_FLAGS": f"--torch={TORCH}", "PITON_INSTRUCTION_SETS": "native"}
    for step in instructions(DOCKERFILE, "RUN"):
        target, script = re.fullmatch(r"--mount=type=bind,target=/(\S+) (.*)", step).groups()
        copy_build_context(root / target)
        read_only = f"mount --bind -o ro /{target} /{target} && {script}"
        subprocess.run(inside(root, ["sh", "-c", read_only], HOME="/root", **variables), check=True)
        shutil.rmtree(root / target)
    yield root
    shutil.rmtree(root)


def test_the_image_is_slim_and_has_no_compiler_or_download(root):
    check = (ROOT / "tests/lanes/check_slim.py").read_text()
    subprocess.run(in_container(root, ["python", "-c", check]), check=True)
    found = [*root.glob("usr/bin/*g++*"), *root.glob("tmp/*"), *root.glob("root/.cache/*/*")]
    # The other tests' servers write to /tmp too, but not as root.
    assert [x for x in found if x.lstat().st_uid == 0] == []


def test_the_default_command_finds_no_problem(root):
    (command,) = map(yaml.safe_load, instructions(DOCKERFILE, "CMD"))
    report = subprocess.check_output(
        in_container(root, entrypoint(DOCKERFILE) + command), text=True
    )
    assert "No problems found." in report


def test_an_unprivileged_server_is_healthy_answers_and_drains(root, tmp_path):
    # With the systemd unit's command, which is for the same installation.
    shutil.copytree(download(SMOL), root / "model")
    port, log = free_port(), tmp_path / "log"
    flags = yaml.safe_load((DEPLOY / "systemd/chat.yaml").read_text())
    flags |= {"model": "/model", "port": port, "kv-cache-memory-bytes": "256M"}
    (root / "etc/piton").mkdir()
    (root / "etc/piton/chat.yaml").write_text(yaml.safe_dump(flags))
    command = entrypoint(DOCKERFILE) + systemd_services()["piton@"].command
    loopback = {"VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo", "VLLM_NO_USAGE_STATS": "1"}

    def is_healthy():
        (check,) = instructions(DOCKERFILE, "HEALTHCHECK .* CMD")
        url = f"http://127.0.0.1:{port}/health"
        return not subprocess.call(in_container(root, ["sh", "-c", check], HEALTH_URL=url))

    assert not is_healthy()
    with running(in_container(root, command, **loopback), log) as process:
        wait_for((server := Server(process, port, log)).is_up, 900)
        assert is_healthy() and {x.uids().real for x in server.processes()} == {10001}
        stream = server.client.completions.create(
            model="/model",
            prompt="The capital of France is",
            max_tokens=200,
            temperature=0,
            stream=True,
            extra_body={"ignore_eos": True},
        )
        assert "Paris" in next(stream).choices[0].text
        process.send_signal(signal.SIGTERM)
        assert list(stream)[-1].choices[0].finish_reason == "length"
        assert process.wait(80) == 0, log.read_text()[-4000:]
    assert any((root / "var/lib/piton/.cache/vllm/piton/weights").iterdir())
