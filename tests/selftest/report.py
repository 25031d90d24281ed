"""Reads the report of `piton doctor --selftest`."""

import re

from vllm_piton.selftest import ranks, suite
from vllm_piton.selftest.verdicts import NAME_WIDTH

# With `--tensor-parallel-size`, in the report's order.
CHECK_NAMES = [
    *suite.OPERATOR_CHECKS,
    *(name for name, *_ in (*suite.SETTING_CHECKS, *suite.MODELS)),
    "decode step",
    ranks.START,
    *suite.RANK_CHECKS,
]
DECODE_STEP = r"decode step +ok +[\d.]+ ms for [\d.]+ .iB of weights, which is \d+% of .* GB/s"


def results_in(report):
    """Return "ok", "none" or "FAILED" by the name of each check."""
    lines = re.findall(rf"^(\S.{{{NAME_WIDTH - 2}}}) (ok|none|FAILED) ", report, re.MULTILINE)
    return {name.rstrip(): result for name, result in lines}
