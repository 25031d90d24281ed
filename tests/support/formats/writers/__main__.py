"""Quantizes the cases named as arguments, from <case>/source/ in the working directory."""

import gc
import importlib
import sys
from pathlib import Path

import torch

from tests.support.formats.cases import CASES

for name in sys.argv[1:]:
    print(f"Writing {name}", flush=True)
    case = CASES[name]
    writer = importlib.import_module(f"{__package__}.{case.writer}")
    # The tools collect garbage after every layer, which would otherwise be most of their time.
    gc.freeze()
    torch.manual_seed(0)
    with torch.no_grad():
        writer.write(writer.RECIPES[case.recipe], Path.cwd() / name)
