"""The message that a worker sends to each API server, for `/health` and `/metrics`."""

import msgspec

REPORT_SECONDS = 1.0


class Report(msgspec.Struct, frozen=True):
    """One rank's state. Counts and seconds are totals since the rank has started."""

    # What the API server gave the rank along with its address.
    token: str
    engine: int
    rank: int
    # Whether this rank, or one that it may wait for, has used the CPU since the last report.
    is_computing: bool
    # The labels of `vllm:piton_device_info`.
    device: dict[str, str]
    # Bytes by use: what the start-up has planned, and what is in memory.
    budget: dict[str, int]
    resident: dict[str, int]
    # By kind of step, and then by mode or by phase.
    steps: dict[str, dict[str, int]]
    step_seconds: dict[str, dict[str, float]]
    # Self-drafting's tokens by source, and then by outcome.
    drafts: dict[str, dict[str, int]]
