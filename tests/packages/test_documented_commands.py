"""The shell commands and Python programs in the README and the docs work as they are written.

A *recipe* is one of these:

- A `sh` block, or each part of one between empty lines.
- A `python` block that starts with `from vllm import`, which is run as a program.

A `curl` command, or a `python` block that starts with `from openai import`, is a client. It joins
the recipe before it, and runs once that recipe's server is up. Other `python` blocks are
fragments, which only have to compile.
"""

import json
import os
import re
import shlex
import subprocess
from contextlib import ExitStack
from itertools import dropwhile
from pathlib import Path
from typing import NamedTuple

import pytest
from huggingface_hub import snapshot_download
from huggingface_hub.constants import HF_HUB_CACHE
from vllm.entrypoints.cli.serve import ServeSubcommand
from vllm.utils.argparse_utils import FlexibleArgumentParser

from benchmarks.engines import download
from benchmarks.llama_cpp import gguf
from tests.support.engines import SMOL
from tests.support.families.adapters import make_lora
from tests.support.hosts import two_hosts
from tests.support.oracle import Oracle
from tests.support.server import COMMANDS, command_environment, running, wait_for
from vllm_piton.cli.main import make_parser

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
# A recipe with such a comment is parsed, and not run.
_UNRUNNABLE = re.compile(
    r"# Needs (an NPU|a large server|a container engine|a cluster|systemd|PyTorch's index)\n"
)
_OTHER_PROGRAMS = "make", "pip", "uv", "source", "ray", "dscli", "mooncake_master"
_DEPLOYMENT_PROGRAMS = "deploy/install.sh", "docker", "kubectl", "systemctl", "install", "echo"
_BLOCK = re.compile(r"^```(sh|python)\n(.*?)^```", re.S | re.M)
_COMMAND = re.compile(r"(?:'[^']*'|\\\n|[^'\n#])+|#.*")
_SERVER = re.compile(r"vllm serve|make serve|piton proxy")
_MODEL = re.compile(
    r"(?:HuggingFaceTB|ibm-granite|openai|openai-community|sentence-transformers)/[\w.-]+"
)
# The tests cannot run themselves or time anything, so these targets get `--dry-run`.
_DRY_RUN = "make test", "make lane", "make bench"
_COMPLETION_CLIENT = """
import json, sys, urllib.request as http
url = "http://127.0.0.1:8000/v1/"
model = json.load(http.urlopen(url + "models"))["data"][-1]["id"]
body = {"model": model, "prompt": "The capital of France is", "max_tokens": 3, "temperature": 0}
headers = {"Content-Type": "application/json"}
request = http.Request(url + "completions", json.dumps(body).encode(), headers)
print(http.urlopen(request).read().decode())
"""


class Recipe(NamedTuple):
    """Code from the docs, and the clients to run against its server as (language, code)."""

    language: str
    code: str
    clients: list[tuple[str, str]]


def recipes_in(page):
    """Return the recipes of a Markdown file, in order."""
    recipes = []
    for language, block in _BLOCK.findall(page.read_text()):
        if block.startswith(("curl ", "from openai import")):
            recipes[-1].clients.append((language, block))
        elif language == "sh":
            recipes += [Recipe(language, part, []) for part in block.split("\n\n")]
        elif block.startswith("from vllm import"):
            recipes.append(Recipe(language, block, []))
    return recipes


RECIPES = {f"{page.stem}-{nth}": x for page in PAGES for nth, x in enumerate(recipes_in(page))}


def commands_in(recipe):
    """Split a recipe into shell commands, without comments. A program becomes one command."""
    if recipe.language == "python":
        return ["python example.py"]
    commands = _COMMAND.findall(recipe.code)
    return [x.strip() for x in commands if x.strip() and not x.startswith("#")]


@pytest.mark.parametrize("name", [x for x in RECIPES if RECIPES[x].language == "sh"])
def test_the_arguments_of_each_command_parse(name):
    vllm = FlexibleArgumentParser()
    ServeSubcommand().subparser_init(vllm.add_subparsers())
    parsers = {"vllm": vllm, "piton": make_parser()}
    for command in commands_in(RECIPES[name]):
        words = shlex.split(re.sub(r"\$(MODEL|GGUF)", SMOL, command.replace("\\\n", " ")))
        words = words[3:] if words[:2] == ["taskset", "-c"] else words
        program, *arguments = dropwhile(re.compile(r"\w+=").match, words)
        assert program in (*parsers, *_OTHER_PROGRAMS, *_DEPLOYMENT_PROGRAMS)
        if [program, *arguments[:1]] == ["piton", "check"]:
            # It passes on the flags of `vllm serve`.
            vllm.parse_args(["serve", *parsers[program].parse_known_args(arguments)[1]])
        elif program in parsers:
            parsers[program].parse_args(arguments)


def test_every_python_block_compiles():
    for page in PAGES:
        for language, block in _BLOCK.findall(page.read_text()):
            if language == "python":
                compile(block, page, "exec")


def test_each_client_asks_for_a_model_that_its_server_has():
    for recipe in RECIPES.values():
        for language, code in recipe.clients:
            if form := re.search(r"-F model=(\S+)", code):
                model = form[1]
            elif language == "sh":
                words = shlex.split(code.replace("\\\n", " "))
                model = json.loads(words[words.index("-d") + 1])["model"]
            else:
                model = re.search(r'model="(.*?)"', code)[1]
            assert _SERVER.search(recipe.code) and model in recipe.code


def test_every_make_target_that_is_named_exists():
    named = {
        x for page in PAGES for x in re.findall(r"(?:^|`)make ([\w-]+)", page.read_text(), re.M)
    }
    assert named <= set(re.findall(r"^([\w-]+):", (ROOT / "Makefile").read_text(), re.M))


def _prepare(code, first_host, folder):
    """Download the recipe's models, since the hosts have no network, and return its environment."""
    for model in _MODEL.findall(code):
        download(model)
        # A newer checkpoint may keep its chat template in a file of its own.
        snapshot_download(model, allow_patterns=["*.jinja"])
    if "make run" in code:
        download("HuggingFaceTB/SmolLM2-360M-Instruct")
    variables = {"FIRST": first_host.address, "HF_HUB_OFFLINE": "1", "RAY_USAGE_STATS_ENABLED": "0"}
    if "$ADAPTER" in code:
        variables["ADAPTER"] = make_lora(Oracle(SMOL), target_modules=["q_proj"])[0].lora_path
    if "$GGUF" in code:
        variables["GGUF"] = str(gguf(SMOL, "Q4_K_M"))
    if "whisper" in code:
        subprocess.run(["espeak-ng", "-w", folder / "speech.wav", "Good morning"], check=True)
        variables["AUDIO"] = str(folder / "speech.wav")
    if "ray get-auth-token" in code:
        variables |= {"HOME": str(folder), "HF_HUB_CACHE": HF_HUB_CACHE}
    return variables | {"PATH": f"{COMMANDS}:{command_environment()['PATH']}"}


def _run_client(host, language, code, **variables):
    interpreter = COMMANDS / "python" if language == "python" else "bash"
    command = [*host.within, interpreter, "-c", code]
    return subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)


def _completion(host, servers):
    """Return the JSON of a short completion from port 8000, or "" while nothing answers there."""
    for process, log in servers:
        assert process.poll() is None, log.read_text()[-4000:]
    return _run_client(host, "python", _COMPLETION_CLIENT).stdout


# tests/mindspore runs the commands of mindspore.md, because they need that extra.
@pytest.mark.full
@pytest.mark.timeout(1800)
@pytest.mark.parametrize(
    "name",
    [
        x
        for x in RECIPES
        if not _UNRUNNABLE.search(RECIPES[x].code) and not x.startswith("mindspore")
    ],
)
def test_each_recipe_runs(name, tmp_path):
    recipe = RECIPES[name]
    if recipe.language == "python":
        (tmp_path / "example.py").write_text(recipe.code)
    with ExitStack() as stack:
        hosts, servers = stack.enter_context(two_hosts()), []
        variables = _prepare(recipe.code, hosts[0], tmp_path)
        for command in commands_in(recipe):
            host = hosts["--node-rank 1" in command]
            folder = ROOT if command.startswith("make") else tmp_path
            flags = " --dry-run" * command.startswith(_DRY_RUN)
            script = f"cd {shlex.quote(str(folder))}; {command}{flags}"
            log = tmp_path / f"{len(servers)}.log"
            process = stack.enter_context(
                running([*host.within, "bash", "-c", script], log, **variables, **host.environment)
            )
            if _SERVER.search(command):
                servers.append((process, log))
            else:
                assert process.wait() == 0, log.read_text()[-4000:]
        if "AUDIO" in variables:
            wait_for(
                lambda: _run_client(hosts[0], "sh", "curl -f 127.0.0.1:8000/v1/models").stdout, 900
            )
        elif servers:
            wait_for(lambda: _completion(hosts[0], servers), 900)
            assert json.loads(_completion(hosts[0], servers))["usage"]["completion_tokens"] == 3
        for language, code in recipe.clients:
            client = _run_client(hosts[0], language, code, **variables)
            assert client.returncode == 0 and client.stdout.strip(), client.stderr
            assert language == "python" or any(
                map(json.loads(client.stdout).get, ("choices", "text"))
            )
