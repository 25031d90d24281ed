"""Fails unless the environment that runs this takes at most 3 GB and has no GPU package."""

import re
import subprocess
import sys
from importlib import metadata

import torch

MAX_BYTES = 3 * 10**9

_GPU_NAME = re.compile(r"nvidia|cuda|cudnn|cutlass|nccl|nvtx|rocm|triton|flashinfer|tilelang")

size = int(subprocess.check_output(["du", "--summarize", "--block-size=1", sys.prefix]).split()[0])
names = sorted(x.name.lower() for x in metadata.distributions())
print(f"{size / 1e9:.2f} GB in {len(names)} packages, with torch {torch.__version__}")
assert size <= MAX_BYTES
assert [x for x in names if _GPU_NAME.search(x.removesuffix("-non-cuda"))] == []
assert torch.version.cuda is None and torch.version.hip is None
assert metadata.version("vllm").endswith("+empty")
