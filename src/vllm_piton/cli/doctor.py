"""`piton doctor`: reports the device and the installation, and how to fix what is wrong."""

import os
import platform
from functools import partial

from vllm_piton.cli.environment import reasons_vllm_skips_piton
from vllm_piton.cli.version import installed_version
from vllm_piton.devices.interface.device import Device
from vllm_piton.errors import StartupError
from vllm_piton.plugin.compat.device_choice import chosen_device
from vllm_piton.plugin.compat.versions import warning_if_untested
from vllm_piton.plugin.entry import vllm_ascend_conflict
from vllm_piton.selftest.compare import Bench
from vllm_piton.selftest.gemm import linear
from vllm_piton.selftest.target import Target
from vllm_piton.settings import read_settings


def _check_gemm(device: Device) -> None:
    if not linear(Bench(device, device.dtypes[0]), "float").passed:
        raise StartupError("The GEMM kernel gives wrong results. Install vllm-piton again.")


def _claim_device(target: Target, notes: list[str]) -> Device | None:
    """Return the device that Piton would serve on, if any, and append its advice to `notes`."""
    notes += filter(None, [warning_if_untested()])
    if target.device_name == "off":
        notes.append(
            "Piton steps aside for a GPU or PITON_DEVICE=off. To use it, set PITON_DEVICE=cpu."
        )
        return None
    device = target.claim()
    notes += [*read_settings(target.additional_config)[1].notes, *device.advice()]
    return device


def _print_facts(facts: dict[str, str]) -> None:
    for name, fact in facts.items():
        print(f"{name:<16} {fact}")


def doctor(additional_config: object, with_selftest: bool = False, num_ranks: int = 1) -> int:
    """Print the report, and return the exit status: 1 if Piton could not serve, else 0."""
    packages = "vllm-piton", "vllm", "torch", "transformers"
    versions = {name: installed_version(name) for name in packages}
    _print_facts(versions | {"python": f"{platform.python_version()} on {platform.machine()}"})
    problems, notes = list(reasons_vllm_skips_piton()), list[str]()
    if chosen_device() != "off" and (conflict := vllm_ascend_conflict()):
        problems.append(conflict)
    try:
        cpus = frozenset(os.sched_getaffinity(0))
        target = Target(chosen_device(), additional_config, cpus)
        device = _claim_device(target, notes)
        # Settings may have narrowed the cores, and have then chosen the layout.
        layouts = device.layouts() if device and os.sched_getaffinity(0) == cpus else []
        _print_facts(device.describe() if device else {"device": "none"})
        if device and (limit := device.memory.info().limit):
            _print_facts({"memory limit": limit})
        for layout in layouts:
            _print_facts({"layout": layout})
        if device and with_selftest:
            target.require_ranks(num_ranks)
            from vllm_piton.selftest.suite import selftest

            print()
            if failed := selftest(target, device, num_ranks, partial(print, flush=True)):
                problems.append(f"These checks failed: {'; '.join(failed)}. Please report it.")
        elif device:
            _check_gemm(device)
    except StartupError as error:
        problems.append(str(error))

    print()
    for problem in problems:
        print(f"Problem: {problem}")
    for note in notes:
        print(f"Note: {note}")
    if not problems:
        print("No problems found.")
    return 1 if problems else 0
