"""Writes ModelSlim test checkpoints with the msmodelslim pipeline behind its command line."""

from types import SimpleNamespace

from msmodelslim.core.const import DeviceType
from msmodelslim.core.context import ContextFactory
from msmodelslim.core.graph.adapter_types import AdapterConfig, MappingConfig
from msmodelslim.core.quant_service.interface import BaseQuantConfig
from msmodelslim.core.quant_service.modelslim_v1.quant_service import (
    ModelslimV1QuantService,
    ModelslimV1QuantServiceConfig,
)
from msmodelslim.model.default.model_adapter import DefaultModelAdapter
from msmodelslim.model.interface_hub import IterSmoothInterface
from torch import nn

from tests.support.formats.writers.files import calibration_tokens


def _numbers(scope, dtype="int8", symmetric=True, method="minmax", **more):
    return {"scope": scope, "dtype": dtype, "symmetric": symmetric, "method": method, **more}


_INT8 = _numbers("per_channel")
_FLOAT = _numbers("per_tensor", "float", method="none")
_STATIC = {"act": _numbers("per_tensor", symmetric=False), "weight": _INT8}
_DYNAMIC = {"act": _numbers("per_token"), "weight": _INT8}
_PDMIX = {"act": _numbers("pd_mix", symmetric=False), "weight": _INT8}
_W8A16 = {"act": _FLOAT, "weight": _INT8}
_W4A8 = {"act": _numbers("per_token"), "weight": _numbers("per_channel", "int4")}
_GROUPS = _numbers("per_group", symmetric=False, method="gptq", ext={"group_size": 64})


def _linear(scheme, *include, exclude=()):
    return {
        "type": "linear_quant",
        "qconfig": scheme,
        "include": list(include or ["*"]),
        "exclude": ["*.gate", *exclude],
    }


def _alike(act_scope, weight_scope, dtype):
    return {"act": _numbers(act_scope, dtype), "weight": _numbers(weight_scope, dtype)}


def _cache(symmetric):
    return {"type": "dynamic_cache", "qconfig": _numbers("per_channel", symmetric=symmetric)}


_W4A4 = {
    "act": _numbers("per_token", "int4"),
    "weight": _numbers("per_channel", "int4", method="autoround"),
}
_MXFP4 = _alike("per_block", "per_block", "mxfp4")
_DUAL = _numbers("dual_scale", "mxfp4", method="dualscale", ext={"dual_block_size": 128})
_LATENT = _linear(_STATIC, "*self_attn*", exclude=["*kv_b_proj"])
_SMOOTH = {"type": "iter_smooth", "symmetric": False, "enable_subgraph_type": ["norm-linear"]}

RECIPES = {
    "w8a8": [_linear(_STATIC)],
    "w8a8-fp16": [_linear(_STATIC)],
    "w8a8-dynamic": [_linear(_DYNAMIC)],
    "w8a8-pdmix": [_linear(_PDMIX)],
    "w8a16": [_linear(_W8A16)],
    "w8a16-asym-group": [_linear({"act": _FLOAT, "weight": _GROUPS})],
    "w4a8": [_linear(_W4A8)],
    "w4a4": [{"type": "autoround_quant", "iters": 2, "strategies": [{"qconfig": _W4A4}]}],
    "fp8": [_linear(_alike("per_token", "per_channel", "fp8_e4m3"))],
    "mxfp8": [_linear(_alike("per_block", "per_block", "mxfp8"))],
    "mxfp4": [_linear(_MXFP4)],
    "mxfp4-a8": [_linear(_MXFP4 | {"act": _numbers("per_block", "mxfp8")})],
    "mxfp4-dual": [_linear({"act": _DUAL, "weight": _DUAL})],
    "mixed": [
        _linear(_STATIC, "*.0.self_attn*"),
        _linear(_DYNAMIC, "*mlp*", exclude=["*.0.mlp.down_proj"]),
    ],
    "mixed-qkv": [
        _linear(_STATIC, "*q_proj", "*o_proj"),
        _linear(_DYNAMIC, "*k_proj", "*gate_proj"),
        _linear(_W8A16, "*.1.self_attn.v_proj", "*.1.mlp.up_proj"),
    ],
    "c8": [_cache(symmetric=True), _linear(_STATIC)],
    "c8-asym": [_cache(symmetric=False), _linear(_W8A16)],
    "smooth": [_SMOOTH, _linear(_STATIC)],
    "published": [_LATENT, _linear(_DYNAMIC, "*mlp*")],
    "w4a8-experts": [
        _LATENT,
        _linear(_DYNAMIC, "*mlp*", exclude=["*mlp.experts.*"]),
        _linear(_W4A8, "*mlp.experts.*"),
    ],
}


class OnTokenIds:
    """Makes an adapter take token ids, since the sources have no tokenizer."""

    def _load_tokenizer(self, trust_remote_code=False):
        return None

    def handle_dataset(self, dataset, device):
        return [{"input_ids": dataset}]


class _Adapter(OnTokenIds, DefaultModelAdapter, IterSmoothInterface):
    def init_model(self, device):
        model = super().init_model(device)
        # The tool saves only parameters, and in DeepSeek's own code this buffer is one.
        for module in model.modules():
            if hasattr(module, "e_score_correction_bias"):
                bias = module.e_score_correction_bias.float()
                module.e_score_correction_bias = nn.Parameter(bias)
        return model

    def get_adapter_config_for_subgraph(self):
        readers = {
            "input_layernorm": ["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"],
            "post_attention_layernorm": ["mlp.gate_proj", "mlp.up_proj"],
        }
        layers = [f"model.layers.{index}" for index in range(self.config.num_hidden_layers)]
        return [
            AdapterConfig(
                subgraph_type="norm-linear",
                mapping=MappingConfig(
                    source=f"{layer}.{norm}", targets=[f"{layer}.{name}" for name in names]
                ),
            )
            for layer in layers
            for norm, names in readers.items()
        ]


def write(recipe, folder, adapter=_Adapter):
    """Quantize `folder`/source into `folder`/checkpoint."""
    datasets = SimpleNamespace(get_dataset_by_name=lambda _: calibration_tokens())
    service = ModelslimV1QuantService(ModelslimV1QuantServiceConfig(), datasets, ContextFactory())
    spec = {"process": recipe, "save": [{"type": "ascendv1_saver", "part_file_size": 4}]}
    (folder / "checkpoint").mkdir(mode=0o750)
    service.quantize(
        BaseQuantConfig(apiversion="modelslim_v1", spec=spec),
        adapter("default", folder / "source"),
        folder / "checkpoint",
        DeviceType.CPU,
    )
