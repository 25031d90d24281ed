"""msmodelslim's QuaRot and FlatQuant, which need its adapter for Qwen3."""

import torch
from msmodelslim.model.qwen3.model_adapter import Qwen3ModelAdapter

from tests.support.formats.writers import modelslim

_W8A8 = modelslim.RECIPES["w8a8-dynamic"]
_ONLINE = {"online": True, "max_tp_size": 2, "down_proj_online_layers": [1]}
RECIPES = {
    "quarot": [{"type": "quarot"} | _ONLINE, *_W8A8],
    "flatquant": [{"type": "flatquant"}, *_W8A8],
}


class _Adapter(modelslim.OnTokenIds, Qwen3ModelAdapter):
    pass


def write(recipe, folder):
    """Quantize `folder`/source into `folder`/checkpoint."""
    with torch.enable_grad():
        modelslim.write(recipe, folder, _Adapter)
