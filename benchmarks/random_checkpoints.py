"""Write checkpoints of random weights at real sizes, which are for timing only."""

import json
from collections.abc import Callable, Iterator
from functools import cache
from pathlib import Path

import torch
import transformers
from safetensors.torch import save_file
from torch import Tensor

_SHARD_BYTES = 1 << 30
_GROUP_SIZE = 128


@cache
def _pool(dtype: torch.dtype) -> Tensor:
    """Return the random values that all tensors of a dtype repeat. Their number is a prime."""
    generator, size = torch.Generator().manual_seed(0), (30_000_001,)
    if dtype == torch.int32:
        return torch.randint(-(2**31), 2**31, size, generator=generator, dtype=dtype)
    return (torch.randn(size, generator=generator) * (0.02 if dtype.itemsize > 1 else 64)).to(dtype)


def _random(dtype: torch.dtype, *shape: int) -> Tensor:
    tensor, pool = torch.empty(shape, dtype=dtype), _pool(dtype)
    for part in tensor.view(-1).split(len(pool)):
        part.copy_(pool[: len(part)])
    return tensor


def _scales(*shape: int) -> Tensor:
    return _random(torch.float16, *shape).abs() / 8


def _fp8(n: int, k: int) -> dict[str, Tensor]:
    scales = torch.full((-(-n // _GROUP_SIZE), k // _GROUP_SIZE), 0.0003)
    return {"weight": _random(torch.float8_e4m3fn, n, k), "weight_scale_inv": scales}


def _with_zeros(n: int, k: int, *shape: int) -> dict[str, Tensor]:
    zeros = _random(torch.int32, k // _GROUP_SIZE, n // 8)
    return {
        "qweight": _random(torch.int32, *shape),
        "qzeros": zeros,
        "scales": _scales(k // _GROUP_SIZE, n),
    }


def _packed_int4(n: int, k: int) -> dict[str, Tensor]:
    return {
        "weight_packed": _random(torch.int32, n, k // 8),
        "weight_scale": _scales(n, k // _GROUP_SIZE),
        "weight_shape": torch.tensor([n, k]),
    }


_INT4 = {"num_bits": 4, "strategy": "group", "group_size": _GROUP_SIZE}
_FOUR_BITS = {"bits": 4, "group_size": _GROUP_SIZE}
# Each format's `quantization_config`, and the tensors of a weight [n, k].
FORMATS: dict[str, tuple[dict, Callable[[int, int], dict[str, Tensor]]]] = {
    "FP8": ({"quant_method": "fp8", "weight_block_size": [_GROUP_SIZE] * 2}, _fp8),
    "compressed-tensors int4": (
        {
            "quant_method": "compressed-tensors",
            "config_groups": {"all": {"targets": ["Linear"], "weights": _INT4}},
        },
        _packed_int4,
    ),
    "GPTQ int4": ({"quant_method": "gptq"} | _FOUR_BITS, lambda n, k: _with_zeros(n, k, k // 8, n)),
    "AWQ int4": ({"quant_method": "awq"} | _FOUR_BITS, lambda n, k: _with_zeros(n, k, k, n // 8)),
}


def _shapes(model: torch.nn.Module) -> Iterator[tuple[str, tuple[int, ...]]]:
    """Yield the names and shapes of a checkpoint, which has tensors of its own for each expert."""
    for name, tensor in model.state_dict().items():
        layer, _, stack = name.partition(".experts.")
        if not stack:
            yield name, tuple(tensor.shape)
            continue
        count, n, k = tensor.shape
        parts = ("gate_proj", "up_proj") if stack == "gate_up_proj" else (stack,)
        for expert in range(count):
            for part in parts:
                yield f"{layer}.experts.{expert}.{part}.weight", (n // len(parts), k)


def _tensors(name: str, shape: tuple[int, ...], format: str | None) -> dict[str, Tensor]:
    if len(shape) == 1:
        return {name: torch.ones(shape, dtype=torch.bfloat16)}
    if format and "_proj" in name:
        parts = FORMATS[format][1](*shape)
        return {name.removesuffix("weight") + part: x for part, x in parts.items()}
    tensor = _random(torch.bfloat16, *shape)
    # Large embeddings keep tokens apart, so that they choose different experts.
    return {name: tensor.mul_(64) if "embed_tokens" in name else tensor}


def write(config: transformers.PreTrainedConfig, format: str | None, folder: Path) -> int:
    """Write a checkpoint in bfloat16 or one of `FORMATS`, and return its number of weights."""
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config)
    fields = config.to_dict() | {"architectures": [type(model).__name__], "dtype": "bfloat16"}
    fields |= {"quantization_config": FORMATS[format][0]} if format else {}
    (folder / "config.json").write_text(json.dumps(fields))
    shapes, shard = list(_shapes(model)), {}
    for index, (name, shape) in enumerate(shapes, 1):
        shard |= _tensors(name, shape, format)
        if index == len(shapes) or sum(x.nbytes for x in shard.values()) > _SHARD_BYTES:
            save_file(shard, folder / f"model-{index:05}.safetensors")
            shard = {}
    return model.num_parameters()
