"""What the self-test runs on: the device's name and settings, from which a process opens it."""

import os
from typing import Any, NamedTuple

import torch

from vllm_piton.devices import identity_of, open_device
from vllm_piton.devices.interface.device import SINGLE_WORKER, Device, LocalPlacement
from vllm_piton.errors import StartupError
from vllm_piton.settings import parse_settings


class Target(NamedTuple):
    """A device that is yet to be opened. It can be sent to another process."""

    device_name: str
    additional_config: Any
    # The cores that the command started with.
    cpus: frozenset[int]

    def with_settings(self, **settings: Any) -> "Target":
        """Return this target with some keys of its `--additional-config` replaced."""
        return self._replace(additional_config={**self.additional_config, **settings})

    def unbind(self) -> None:
        """Give this thread all `cpus` again. A claim takes a share of those that it finds."""
        os.sched_setaffinity(0, self.cpus)

    def claim(self, placement: LocalPlacement = SINGLE_WORKER) -> Device:
        """Open the device, and bind this process to it."""
        self.unbind()
        device = open_device(self.device_name, parse_settings(self.additional_config))
        device.claim(placement)
        return device

    def require_ranks(self, num_ranks: int) -> None:
        """Raise StartupError unless this host has a device, or else a core, for each rank."""
        identity = identity_of(self.device_name)
        if variable := identity.visible_variable:
            limit = torch.get_device_module(identity.torch_type).device_count()
            reason = f"{limit} {identity.resource}s are visible, with {variable} "
            reason += os.environ.get(variable, "unset")
        else:
            # Two ranks may share one core, so that any host can check its collectives.
            limit, reason = max(2, len(self.cpus)), f"this process has {len(self.cpus)} cores"
        if num_ranks > limit:
            raise StartupError(
                f"--tensor-parallel-size is {num_ranks}, but {reason}. Pass {limit} at most."
            )
