"""docs/internals/vllm-internals.md lists every private name and instance change in `src/`."""

import ast
import re
from pathlib import Path
from types import SimpleNamespace

from vllm.v1.core.sched.scheduler import Scheduler

from tests.contract import private_names

ROOT = Path(__file__).parents[2]
PAGE = (ROOT / "docs/internals/vllm-internals.md").read_text()
CODE_SPANS = re.findall(r"`([^`\n]+)`", PAGE)
LISTED_NAMES = {name for span in CODE_SPANS for name in re.findall(r"\b_[A-Za-z]\w*", span)}


def test_the_page_lists_every_private_name_that_the_source_uses():
    used = private_names.files_by_private_name()
    assert {name: files for name, files in used.items() if name not in LISTED_NAMES} == {}


def test_the_page_lists_no_private_name_that_the_source_has_stopped_using():
    assert LISTED_NAMES - private_names.files_by_private_name().keys() == set()


def test_the_page_lists_every_file_that_changes_an_instance():
    section = PAGE.partition("## Changes to instances")[2]
    files = private_names.plugin_files_that_change_instances()
    assert [path for path in files if f"`{path}`" not in section] == []


def test_the_files_that_the_page_names_exist():
    paths = (span for span in CODE_SPANS if span.endswith(".py") and "/" in span)
    folders = ROOT, private_names.SOURCE
    assert [path for path in paths if not any((x / path).exists() for x in folders)] == []


def test_the_tests_that_the_page_names_exist():
    tests = "".join(file.read_text() for file in Path(__file__).parent.rglob("test_*.py"))
    names = (span for span in CODE_SPANS if re.fullmatch(r"test_\w+", span))
    assert [name for name in names if f"def {name}(" not in tests] == []


def test_the_scan_finds_each_way_of_reaching_a_private_name():
    tree = ast.parse(
        """
from torch.utils._module import public, _function

class Subclass(Scheduler):
    def _preempt_request(self, request):
        self._free_request_blocks(request._attribute._replace())
        self._ours = getattr(request, "_by_name"), request.scheduler._ours
        vars(request)["_in_vars"] = None
"""
    )
    module = SimpleNamespace(Subclass=type("Subclass", (Scheduler,), {}))
    on_others = {"_module", "_function", "_attribute", "_by_name", "_in_vars"}
    inherited = {"_preempt_request", "_free_request_blocks"}
    assert private_names.names_on_other_objects(tree) == on_others
    assert private_names.inherited_names(tree, module) == inherited
    assert private_names.changes_instances(tree)
