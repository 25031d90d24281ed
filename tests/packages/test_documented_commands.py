"""The commands in the README and the docs work as they are written."""

import json
import re
import shlex
import subprocess
from contextlib import ExitStack
from pathlib import Path

import pytest
from huggingface_hub.constants import HF_HUB_CACHE
from vllm.entrypoints.cli.serve import ServeSubcommand
from vllm.utils.argparse_utils import FlexibleArgumentParser

from benchmarks.engines import download
from tests.support.engines import SMOL
from tests.support.families.adapters import make_lora
from tests.support.hosts import two_hosts
from tests.support.oracle import Oracle
from tests.support.server import COMMANDS, command_environment, running, wait_for
from vllm_piton.cli.main import make_parser

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
NEEDS_NPU = "# Needs an NPU\n"
# An empty line parts alternatives.
RECIPES = {
    f"{page.stem}-{nth}": recipe
    for page in PAGES
    for nth, recipe in enumerate(
        x
        for own in re.findall(r"```sh\n(.*?)```", page.read_text(), re.S)
        for x in own.split("\n\n")
    )
}
_COMMAND = re.compile(r"(?:'[^']*'|\\\n|[^'\n#])+|#.*")
_SERVER = re.compile(r"vllm serve|make serve|piton proxy")
# Tests cannot run themselves.
_DRY = "make test", "make lane"
_ASK = """
import json, sys, urllib.request as http
url = "http://127.0.0.1:8000/v1/"
model = json.load(http.urlopen(url + "models"))["data"][-1]["id"]
body = {"model": model, "prompt": "The capital of France is", "max_tokens": 3, "temperature": 0}
headers = {"Content-Type": "application/json"}
asked = http.Request(url + "completions", json.dumps(body).encode(), headers)
print(http.urlopen(asked).read().decode())
"""


def commands_in(recipe):
    return [x.strip() for x in _COMMAND.findall(recipe) if x.strip() and not x.startswith("#")]


@pytest.mark.parametrize("name", RECIPES)
def test_the_arguments_parse(name):
    vllm = FlexibleArgumentParser()
    ServeSubcommand().subparser_init(vllm.add_subparsers())
    parsers = {"vllm": vllm, "piton": make_parser()}
    for command in commands_in(RECIPES[name]):
        words = shlex.split(command.replace("\\\n", " ").replace("$MODEL", SMOL))
        program, *arguments = words[re.match(r"\w+=", words[0]) is not None :]
        assert program in (*parsers, "make", "pip", "uv", "source", "ray", "dscli")
        if program in parsers:
            parsers[program].parse_args(arguments)


def test_every_make_target_that_is_named_exists():
    named = {
        x for page in PAGES for x in re.findall(r"(?:^|`)make ([\w-]+)", page.read_text(), re.M)
    }
    assert named <= set(re.findall(r"^([\w-]+):", (ROOT / "Makefile").read_text(), re.M))


def _variables_for(recipe, first, folder):
    """The hosts have no network, so the models are fetched beforehand."""
    models = re.findall(r"(?:HuggingFaceTB|ibm-granite|openai-community)/[\w.-]+", recipe)
    for model in (*models, *["HuggingFaceTB/SmolLM2-360M-Instruct"] * ("make run" in recipe)):
        download(model)
    own = {"FIRST": first.address, "HF_HUB_OFFLINE": "1", "RAY_USAGE_STATS_ENABLED": "0"}
    if "$ADAPTER" in recipe:
        own["ADAPTER"] = make_lora(Oracle(SMOL), target_modules=["q_proj"])[0].lora_path
    if "ray get-auth-token" in recipe:
        own |= {"HOME": str(folder), "HF_HUB_CACHE": HF_HUB_CACHE}
    return own | {"PATH": f"{COMMANDS}:{command_environment()['PATH']}"}


def _answer(host, servers):
    for process, log in servers:
        assert process.poll() is None, log.read_text()[-4000:]
    return subprocess.run(
        [*host.within, COMMANDS / "python", "-c", _ASK], capture_output=True
    ).stdout


# tests/mindspore runs that page's, with the extra.
@pytest.mark.full
@pytest.mark.parametrize(
    "name", [x for x in RECIPES if NEEDS_NPU not in RECIPES[x] and not x.startswith("mindspore")]
)
def test_they_work(name, tmp_path):
    with ExitStack() as stack:
        hosts, servers = stack.enter_context(two_hosts()), []
        variables = _variables_for(RECIPES[name], hosts[0], tmp_path)
        for command in commands_in(RECIPES[name]):
            host = hosts["--node-rank 1" in command]
            folder = ROOT if command.startswith("make") else tmp_path
            flags = " --dry-run" * command.startswith(_DRY)
            script = [
                *host.within,
                "bash",
                "-c",
                f"cd {shlex.quote(str(folder))}; {command}{flags}",
            ]
            log = tmp_path / f"{len(servers)}.log"
            process = stack.enter_context(running(script, log, **variables, **host.environment))
            if _SERVER.search(command):
                servers.append((process, log))
            else:
                assert process.wait() == 0, log.read_text()[-4000:]
        if servers:
            wait_for(lambda: _answer(hosts[0], servers), 900)
            assert json.loads(_answer(hosts[0], servers))["usage"]["completion_tokens"] == 3
