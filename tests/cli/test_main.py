"""`piton --version`, and completion in a real shell."""

import subprocess
import sys
import tomllib
from importlib import metadata
from pathlib import Path

import pytest

from vllm_piton.cli.main import main

PROJECT = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]


def test_the_version_names_piton_vllm_and_torch(capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["--version"])
    vllm, torch = map(metadata.version, ("vllm", "torch"))
    assert capsys.readouterr().out == f"piton {PROJECT['version']} (vllm {vllm}, torch {torch})\n"


def test_completion_does_not_wait_for_torch():
    script = "import sys; sys.modules['torch'] = sys.modules['vllm'] = None\n"
    script += "from vllm_piton.cli.main import main; sys.exit(main(['completion', 'bash']))"
    subprocess.run([sys.executable, "-c", script], check=True, stdout=subprocess.DEVNULL)


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("piton doc", ["doctor"]),
        ("piton --v", ["--version"]),
        ("piton doctor --self", ["--selftest"]),
        ("piton proxy --dec", ["--decode"]),
        ("piton completion z", ["zsh"]),
    ],
)
def test_bash_completes(capsys, line, expected):
    assert main(["completion", "bash"]) == 0
    press_tab = """
        COMP_WORDS=("$@") COMP_CWORD=$(($# - 1))
        $(complete -p piton | sed 's/.*-F \\([^ ]*\\).*/\\1/')
        echo "${COMPREPLY[@]}"
    """
    command = ["bash", "-c", capsys.readouterr().out + press_tab, "bash", *line.split()]
    assert subprocess.check_output(command, text=True).split() == expected


def test_an_unknown_shell_is_refused(capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["completion", "cmd"])
    assert "bash" in capsys.readouterr().err
