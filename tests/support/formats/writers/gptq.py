"""Writes GPTQ test checkpoints with AutoGPTQ, layer by layer, as its model wrappers need a GPU."""

from unittest.mock import patch

import torch
from auto_gptq.nn_modules.qlinear.qlinear_cuda import QuantLinear
from auto_gptq.quantization import GPTQ
from safetensors.torch import load_file
from torch import nn

from tests.support.formats.writers.files import (
    calibration_tokens,
    load_source,
    save_checkpoint,
    save_dequantized,
)

RECIPES = {
    "w4": {"bits": 4, "group_size": 128, "desc_act": False, "sym": True},
    "w4-actorder": {"bits": 4, "group_size": 32, "desc_act": True, "sym": True},
    "w4-asym-actorder": {"bits": 4, "group_size": 64, "desc_act": True, "sym": False},
    "w4-channel": {"bits": 4, "group_size": -1, "desc_act": False, "sym": True},
    "w8": {"bits": 8, "group_size": 128, "desc_act": False, "sym": True},
}


def write(recipe, folder):
    """Quantize `folder`/source into `folder`/checkpoint."""
    model = load_source(folder, torch.float32)
    solvers = {}
    for name, module in model.model.named_modules(prefix="model"):
        if isinstance(module, nn.Linear) and not name.endswith(".gate"):
            solvers[name] = solver = GPTQ(module)
            module.register_forward_hook(lambda _, x, y, s=solver: s.add_batch(x[0], y))
    model(calibration_tokens())
    tensors = load_file(folder / "source" / "model.safetensors")
    weights = {}
    for name, solver in solvers.items():
        packed = _pack(solver, recipe)
        del tensors[f"{name}.weight"]
        tensors |= {f"{name}.{suffix}": each for suffix, each in packed.state_dict().items()}
        packed.bias = None
        weights[name] = packed.float()(torch.eye(packed.infeatures)).T
    fixed = {"damp_percent": 0.01, "static_groups": False, "true_sequential": False}
    save_checkpoint(folder, tensors, recipe | fixed | {"quant_method": "gptq"})
    save_dequantized(folder, weights)


def _pack(solver, recipe):
    bits, group, linear = recipe["bits"], recipe["group_size"], solver.layer
    solver.quantizer.configure(bits, perchannel=True, sym=recipe["sym"])
    # The solver waits for a GPU only to log its time.
    with patch("torch.cuda.synchronize"):
        scales, zeros, groups = solver.fasterquant(group_size=group, actorder=recipe["desc_act"])
    # AutoGPTQ gives every layer a bias, of zeros where the model has none.
    packed = QuantLinear(bits, group, linear.in_features, linear.out_features, bias=True)
    packed.pack(linear.half(), scales, zeros, groups)
    return packed
