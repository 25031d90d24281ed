"""Writes ModelSlim test checkpoints with the older `Calibrator` API, whose files differ."""

import shutil
from dataclasses import dataclass

from msmodelslim.pytorch.llm_ptq.anti_outlier import AntiOutlier, AntiOutlierConfig
from msmodelslim.pytorch.llm_ptq.llm_ptq_tools import Calibrator, QuantConfig

from tests.support.formats.writers.files import calibration_tokens, load_source


@dataclass(frozen=True)
class Recipe:
    options: dict
    saver: str = "ascendV1"
    smooth: bool = False


_TWO_STAGES = {
    "w_bit": 4,
    "is_lowbit": True,
    "open_outlier": False,
    "is_dynamic": True,
    "group_size": 64,
}

RECIPES = {
    "w8a16-asym": Recipe({"a_bit": 16, "w_sym": False}),
    "w4a16": Recipe({"w_bit": 4, "a_bit": 16}),
    "w4a16-group": Recipe(_TWO_STAGES | {"a_bit": 16, "is_dynamic": False}),
    "w4a8-group": Recipe(_TWO_STAGES),
    "w4a8-group-unpacked": Recipe(_TWO_STAGES, "safe_tensor"),
    "legacy-smooth-c8": Recipe({"use_kvcache_quant": True}, "safe_tensor", smooth=True),
}


def write(recipe, folder):
    """Quantize `folder`/source into `folder`/checkpoint."""
    model = load_source(folder)
    samples = [[calibration_tokens()]]
    if recipe.smooth:
        # Its search is slow, so it gets few tokens.
        AntiOutlier(
            model, [[calibration_tokens()[:1, :12]]], AntiOutlierConfig(anti_method="m2")
        ).process()
    routers = [name for name, _ in model.named_modules() if name.endswith(".gate")]
    config = QuantConfig(mm_tensor=False, disable_names=routers, **recipe.options)
    calibrator = Calibrator(model, config, samples)
    calibrator.run()
    calibrator.save(str(folder / "checkpoint"), save_type=[recipe.saver])
    shutil.copy(folder / "source" / "config.json", folder / "checkpoint")
