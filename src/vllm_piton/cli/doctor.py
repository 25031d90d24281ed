"""`piton doctor`: what Piton would run on here, and how to fix what is wrong."""

import os
import platform
from collections.abc import Iterator
from functools import partial
from importlib import metadata
from typing import Any

from vllm_piton import migration
from vllm_piton.devices import open_device
from vllm_piton.devices.interface.device import Device
from vllm_piton.errors import StartupError
from vllm_piton.plugin.compat.device_choice import chosen_device
from vllm_piton.plugin.compat.versions import warning_if_untested
from vllm_piton.plugin.entry import vllm_ascend_conflict
from vllm_piton.selftest.compare import Bench
from vllm_piton.selftest.gemm import linear
from vllm_piton.settings import parse_settings


def _version(distribution: str) -> str:
    try:
        return metadata.version(distribution)
    except metadata.PackageNotFoundError:
        return "not installed"


def _reasons_vllm_skips_piton() -> Iterator[str]:
    if os.environ.get("VLLM_TARGET_DEVICE") == "cpu":
        yield "VLLM_TARGET_DEVICE=cpu makes vLLM skip every platform plugin. Unset it."
    if "piton" not in os.environ.get("VLLM_PLUGINS", "piton").split(","):
        yield "VLLM_PLUGINS leaves Piton out. Add 'piton' to it, or unset it."
    if chosen_device() != "off" and (choice := vllm_ascend_conflict()):
        yield choice


def _check_kernels(device: Device) -> None:
    if not linear(Bench(device, device.dtypes[0]), "float").passed:
        raise StartupError("The multiply gives wrong results. Install vllm-piton again.")


def _opened(additional_config: Any, advice: list[str]) -> Device | None:
    advice += filter(None, [warning_if_untested()])
    if (name := chosen_device()) == "off":
        advice.append(
            "Piton steps aside for a GPU or PITON_DEVICE=off. To use it, set PITON_DEVICE=cpu."
        )
        return None
    device = open_device(name, parse_settings(additional_config))
    device.claim()
    advice += [*migration.no_effect_notes(additional_config), *device.advice()]
    return device


def _print_facts(facts: dict[str, str]) -> None:
    for name, fact in facts.items():
        print(f"{name:<16} {fact}")


def doctor(additional_config: object, with_selftest: bool = False) -> int:
    """Prints the report. Returns 1 if Piton could not serve."""
    facts = {name: _version(name) for name in ("vllm-piton", "vllm", "torch", "transformers")}
    _print_facts(facts | {"python": f"{platform.python_version()} on {platform.machine()}"})
    problems, advice = list(_reasons_vllm_skips_piton()), list[str]()
    try:
        device = _opened(additional_config, advice)
        _print_facts(device.describe() if device else {"device": "none"})
        if device and (limit := device.memory.info().limit):
            _print_facts({"memory limit": limit})
        if device and with_selftest:
            from vllm_piton.selftest.suite import selftest

            print()
            if failed := selftest(device, additional_config, partial(print, flush=True)):
                problems.append(f"These checks failed: {'; '.join(failed)}. Please report it.")
        elif device:
            _check_kernels(device)
    except StartupError as error:
        problems.append(str(error))

    print()
    for line in (*(f"Problem: {each}" for each in problems), *(f"Note: {each}" for each in advice)):
        print(line)
    if not problems:
        print("No problems found.")
    return 1 if problems else 0
