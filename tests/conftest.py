"""Options, test tiers and shared fixtures. docs/internals/contributing.md says what runs when."""

import logging
import os
import secrets
import shutil
import sys
from functools import cache
from importlib import import_module

import pytest
from hypothesis import HealthCheck, settings

from tests.tiers import is_unit_test

os.environ.update(
    VLLM_NO_USAGE_STATS="1",
    VLLM_HOST_IP="127.0.0.1",
    GLOO_SOCKET_IFNAME="lo",
    VLLM_ENABLE_V1_MULTIPROCESSING="0",
    TOKENIZERS_PARALLELISM="false",
    PITON_DEVICE="cpu",
    PITON_TRANSFER_TOKEN=os.environ.get("PITON_TRANSFER_TOKEN") or secrets.token_hex(16),
)

LANES = "ascend", "null_cann", "mindspore", "llama_cpp"

pytest.register_assert_rewrite(
    "tests.pairwise.trial",
    "tests.support.contexts",
    "tests.support.in_flight",
    "tests.support.oracle",
)

settings.register_profile(
    "quick",
    max_examples=25,
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
settings.register_profile("full", settings.get_profile("quick"), max_examples=200)


def pytest_addoption(parser):
    parser.addoption("--full", action="store_true", help="run every case, with more examples")
    parser.addoption("--unit", action="store_true", help="run only the tests that need no vLLM")


def _lane(config):
    """Return the lane that `-m` selects, or None for the CPU's tests.

    A lane is the tests in the folders of its name. It runs alone, since vLLM has one platform in a
    process, and an extra need not be installed.
    """
    marks = config.getoption("markexpr")
    return next((x for x in LANES if x in marks and f"not {x}" not in marks), None)


def pytest_configure(config):
    settings.load_profile("full" if config.getoption("--full") else "quick")
    if config.getoption("--unit"):
        # Importing vLLM now fails, so no engine can creep into this tier.
        sys.modules["vllm"] = None
    if _lane(config) == "ascend":
        from tests.support.ascend import wheel

        wheel.activate()
    if _lane(config) == "null_cann":
        from tests.support.null_cann import build

        build.activate()


def pytest_ignore_collect(collection_path, config):
    # A lane's conftest.py may import vLLM.
    if collection_path.name in LANES and config.getoption("--unit"):
        return True
    if collection_path.name.startswith("test_"):
        if config.getoption("--unit") and not is_unit_test(collection_path):
            return True
        folder = collection_path.parent.name
        return (folder if folder in LANES else None) != _lane(config) or None
    return None


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    if not config.getoption("--full"):
        config.hook.pytest_deselected(items=[i for i in items if i.get_closest_marker("full")])
        items[:] = [item for item in items if not item.get_closest_marker("full")]


def pytest_collection_finish():
    import_module("tests.support.frozen_heap")


@pytest.fixture(scope="session", autouse=True)
def weight_cache_folder(tmp_path_factory):
    """Keep the tests' packed weights out of the user's cache."""
    folder = tmp_path_factory.mktemp("weight_cache")
    os.environ["PITON_WEIGHT_CACHE_DIR"] = str(folder)
    yield
    shutil.rmtree(folder, ignore_errors=True)


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """A function from the name of a model family to the folder of its tiny checkpoint."""
    from tests.support.checkpoints import CONFIGS, EXPERT_CONFIGS, write_checkpoint

    @cache
    def written(name):
        return write_checkpoint((CONFIGS | EXPERT_CONFIGS)[name](), tmp_path_factory.mktemp(name))

    return written


@pytest.fixture
def caplog_vllm(caplog):
    """`caplog` for vLLM's logger, which does not propagate."""
    logger = logging.getLogger("vllm")
    logger.addHandler(caplog.handler)
    with caplog.at_level(logging.INFO, "vllm"):
        yield caplog
    logger.removeHandler(caplog.handler)
