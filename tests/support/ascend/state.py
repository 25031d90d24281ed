"""The state of the emulated NPU. Tests read its counters, and may change its chip and limits."""

import json
import os
from collections import Counter
from dataclasses import dataclass, field

from tests.support.ascend.wheel import SURVEY

survey = json.loads(SURVEY.read_text())
SOC_VERSIONS = {"310P": 202, "A2": 223, "A3": 253, "A5": 260}
ND, NZ = 2, 29


class RefusedError(Exception):
    """A call breaks a vendor rule. Not a RuntimeError, which Piton could catch as an NPU error."""


def require(condition, rule):
    """Raise RefusedError naming `rule` unless `condition` holds."""
    if not condition:
        raise RefusedError(rule)


@dataclass
class NpuState:
    """The emulated NPU's configuration, memory use and launch counters."""

    soc_version: int = SOC_VERSIONS[os.environ.get("EMULATED_CHIP", "A2")]
    count: int = 8
    memory: int = 8 << 30
    # How many ACL graphs can exist at a time.
    max_graphs: int = 2000

    opened: int | None = None
    internal_formats: bool = False
    allocated: int = 0
    peak: int = 0
    # Launch counts by operator: all, those that read an NZ tensor, and those on a side stream.
    calls: Counter = field(default_factory=Counter)
    tiled: Counter = field(default_factory=Counter)
    aside: Counter = field(default_factory=Counter)
    replays: int = 0
    # How often the host has waited for the NPU.
    syncs: int = 0
    # Bytes sent to other ranks, assuming a bandwidth-optimal algorithm for each collective.
    sent: float = 0

    @property
    def is_310p(self):
        return self.soc_version < 220

    @property
    def is_a2(self):
        return 220 <= self.soc_version <= 225

    @property
    def is_a5(self):
        return self.soc_version == 260

    def reset_counters(self):
        """Zero the counts of launches, replays, syncs and bytes sent."""
        for counts in (self.calls, self.tiled, self.aside):
            counts.clear()
        self.replays = self.syncs = self.sent = 0


npu_state = NpuState()
