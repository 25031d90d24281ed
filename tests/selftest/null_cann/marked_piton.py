"""The `piton` command, with a mark in the null CANN's log before and after each vendor call.

A rank's process imports this file again, and so marks its calls too.
"""

import os
import sys

os.environ["TORCH_DEVICE_BACKEND_AUTOLOAD"] = "0"

import torch_npu

from tests.selftest.null_cann.vendor_operators import BEGIN, END, named_in_source
from tests.support.null_cann import log
from vllm_piton.cli.main import main


class Marked:
    """A vendor operator, or one of its overloads. A call that raises leaves no mark of its end."""

    def __init__(self, name, operator):
        self._name, self._operator = name, operator

    def __getattr__(self, overload):
        return Marked(f"{self._name}.{overload}", getattr(self._operator, overload))

    def __call__(self, *args, **kwargs):
        log.mark(BEGIN + self._name)
        result = self._operator(*args, **kwargs)
        log.mark(END + self._name)
        return result


class MarkingModule(type(torch_npu)):
    """Marks at each look-up, since the wheel replaces its ATB operators at their first call."""

    def __getattribute__(self, name):
        value = super().__getattribute__(name)
        return Marked(name, value) if name in NAMES else value


NAMES = {name.partition(".")[0] for name in named_in_source()}
torch_npu.__class__ = MarkingModule

if __name__ == "__main__":
    sys.exit(main())
