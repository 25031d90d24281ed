"""The quantized checkpoints that the tests can ask for. Every tool's process imports this."""

from dataclasses import dataclass

import torch

# The writers that share a process, by the name of their requirements file in tools/.
TOOLS = {
    "modelslim": ("modelslim", "modelslim_calibrator", "modelslim_transforms"),
    "compressor": ("compressor", "block_fp8"),
    "modelopt": ("modelopt",),
    "older": ("awq", "gptq", "compressor_g_idx"),
}


@dataclass(frozen=True)
class Case:
    """One quantized test checkpoint: a tiny model, and the recipe that quantizes it."""

    format: str
    writer: str  # A module of writers/.
    recipe: str  # A key of that module's RECIPES.
    family: str  # A key of sources.CONFIGS.
    dtype: torch.dtype

    @property
    def name(self):
        return f"{self.format}-{self.recipe}-{self.family}"

    @property
    def tool(self):
        return next(tool for tool, writers in TOOLS.items() if self.writer in writers)

    @property
    def batch(self):
        """Names the cases that are written together. Those at published widths take minutes."""
        return f"{self.tool}-wide" if self.family.endswith("1.7b") else self.tool


def _cases(format, writer, recipes, dtype=torch.bfloat16):
    return [
        Case(format, writer, recipe, family, dtype)
        for recipe, families in recipes.items()
        for family in families.split()
    ]


_ALL = [
    *_cases(
        "modelslim",
        "modelslim",
        {
            "w8a8": "qwen2 llama qwen3moe qwen2-wide",
            "w8a8-dynamic": "qwen2 qwen3moe qwen3moe-wide",
            "w8a8-pdmix": "qwen2",
            "w8a16": "llama",
            "w4a8": "qwen2",
            "mixed": "llama",
            "mixed-qkv": "qwen2",
            "c8": "qwen2",
            "c8-asym": "llama",
            "published": "deepseek deepseek-wide deepseek-mc2",
            "w4a8-experts": "deepseek",
            "w4a4": "qwen2 qwen3-1.7b",
            "fp8": "llama",
            "mxfp8": "qwen3moe-wide",
            "mxfp4": "qwen2",
            "mxfp4-a8": "qwen3moe-wide",
            "mxfp4-dual": "llama",
        },
    ),
    *_cases(
        "modelslim", "modelslim_transforms", {"quarot": "qwen3 qwen3-1.7b", "flatquant": "qwen3"}
    ),
    *_cases("modelslim", "modelslim", {"w8a8-fp16": "qwen2"}, torch.float16),
    # On a CPU these two steps of the tool fail with 16-bit models.
    *_cases(
        "modelslim",
        "modelslim",
        {"w8a16-asym-group": "qwen2", "smooth": "qwen2 llama"},
        torch.float32,
    ),
    *_cases(
        "modelslim",
        "modelslim_calibrator",
        {
            "w8a16-asym": "qwen2",
            "w4a8-group": "qwen2 qwen3moe",
            "w4a8-group-unpacked": "qwen2",
            "w4a16": "qwen2",
            "w4a16-group": "qwen2",
            "legacy-smooth-c8": "qwen2",
        },
    ),
    *_cases(
        "ct",
        "compressor",
        {
            "w8a8-dynamic": "qwen2 qwen3moe",
            "w8a8-static": "llama qwen3moe",
            "w8a8-static-asym": "qwen2",
            "w4a16": "llama qwen3moe deepseek",
            "w4a16-asym": "qwen2",
            "w8a16": "llama",
            "fp8-static": "qwen2",
            "fp8-dynamic": "llama",
            "fp8-block": "qwen2 qwen3moe",
            "nvfp4": "qwen3moe",
            "mxfp4": "deepseek",
            "mxfp8": "llama",
            "w4a16-vocab": "qwen2",
        },
    ),
    *_cases(
        "modelopt",
        "modelopt",
        {
            "fp8": "llama",
            "fp8-channel": "qwen2",
            "fp8-block": "qwen2",
            "nvfp4": "qwen3moe",
            "nvfp4-side-file": "llama",
            "mxfp4": "qwen2",
            "mxfp8": "llama",
        },
    ),
    *_cases(
        "ct", "compressor_g_idx", {"w4a16-actorder": "mixtral", "w4a16-asym-actorder": "qwen2"}
    ),
    *_cases("fp8", "block_fp8", {"block": "deepseek deepseek-ragged llama"}),
    *_cases("awq", "awq", {"w4": "qwen2 llama mixtral"}, torch.float16),
    *_cases(
        "gptq",
        "gptq",
        {
            "w4": "qwen3moe",
            "w4-actorder": "llama mixtral",
            "w4-asym-actorder": "qwen2",
            "w4-channel": "llama",
            "w8": "qwen2",
        },
        torch.float16,
    ),
]
CASES = {case.name: case for case in _ALL}
