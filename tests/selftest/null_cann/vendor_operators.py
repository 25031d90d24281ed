"""Finds the vendor operators that Piton's source names, and those that a log shows."""

import re
from collections import defaultdict
from pathlib import Path

import vllm_piton

BEGIN, END = "begin ", "end "


def named_in_source():
    """Return each `npu_*` and `_npu_*` of torch_npu that the source names, with any `.out`."""
    files = Path(vllm_piton.__file__).parent.glob("devices/ascend/**/*.py")
    source = "\n".join(file.read_text() for file in files)
    # The search would miss an operator that is reached in another way.
    assert not re.search(
        r"from torch_npu|import torch_npu as|\(torch_npu,|ops\.(npu|atb)\b", source
    )
    return set(re.findall(r"\btorch_npu\.(_?npu_\w+(?:\.out\b)?)", source))


def kernels_by_operator(logs):
    """Return, for each operator that has returned from a call, the kernels under its marks."""
    kernels = defaultdict(set)
    for calls in logs:
        starts = {}
        for index, call in enumerate(calls):
            if call.kind == "mark" and call.name.startswith(BEGIN):
                starts[call.name.removeprefix(BEGIN)] = index
            elif call.kind == "mark" and call.name.startswith(END):
                name = call.name.removeprefix(END)
                kernels[name] |= {x.name for x in calls[starts[name] : index] if x.kind == "kernel"}
    return kernels
