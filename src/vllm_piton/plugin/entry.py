"""Piton's entry points in the groups `vllm.platform_plugins` and `vllm.general_plugins`.

vLLM calls the platform entry point twice while it is still importing itself, and ignores any
exception. So `platform_class` only chooses, and `PitonPlatform` reports what is wrong later.
"""

import logging
import os
from importlib import metadata

from vllm_piton.devices.openmp import restore_affinity
from vllm_piton.plugin.compat.device_choice import chosen_device
from vllm_piton.plugin.compat.log_filter import drop_false_alarms
from vllm_piton.plugin.compat.versions import has_supported_vllm

# An architecture, and the class under `models/` that replaces vLLM's for it.
_MODEL_CLASSES = (
    ("DeepseekV4ForCausalLM", "deepseek_v4.model:DeepseekV4ForCausalLM"),
    ("DeepSeekV4MTPModel", "deepseek_v4.model:DeepseekV4Draft"),
    ("Glm5NextForCausalLM", "glm5_next.model:Glm5NextForCausalLM"),
    ("Glm5NextForConditionalGeneration", "glm5_next.multimodal:Glm5NextForConditionalGeneration"),
    ("Glm5NextMTPModel", "glm5_next.mtp:Glm5NextDraft"),
    ("DSparkDraftModel", "deepseek_v4.dspark:DeepseekV4DSpark"),
    ("KimiLinearForCausalLM", "kimi.model:KimiLinearForCausalLM"),
    ("MiniMaxM3ForCausalLM", "minimax_m3.model:MiniMaxM3SparseForCausalLM"),
    ("MiniMaxM3SparseForCausalLM", "minimax_m3.model:MiniMaxM3SparseForCausalLM"),
    ("MiniMaxM3VLForCausalLM", "minimax_m3.model:MiniMaxM3SparseForCausalLM"),
    (
        "MiniMaxM3SparseForConditionalGeneration",
        "minimax_m3.multimodal:MiniMaxM3SparseForConditionalGeneration",
    ),
)


def vllm_ascend_conflict() -> str | None:
    """Return advice on choosing a plugin if vLLM would load both Piton and vllm-ascend."""
    installed = metadata.entry_points(group="vllm.platform_plugins").names
    allowed = os.environ.get("VLLM_PLUGINS", "piton,ascend").split(",")
    if "ascend" not in installed or not {"piton", "ascend"} <= set(allowed):
        return None
    return (
        "vllm-ascend is installed beside Piton, and vLLM takes only one of them. Set "
        "VLLM_PLUGINS=piton to serve with Piton, or PITON_DEVICE=off to serve with vllm-ascend."
    )


def platform_class() -> str | None:
    """Return the import path of `PitonPlatform`, or None to leave vLLM to another platform."""
    if chosen_device() == "off":
        return None
    restore_affinity()
    drop_false_alarms()
    # vLLM's own error follows, and does not say what to do.
    if advice := vllm_ascend_conflict():
        logging.getLogger("vllm.piton").error(advice)
    return "vllm_piton.plugin.platform.PitonPlatform"


def register() -> None:
    """Register Piton's quantization methods, models and KV connectors, if Piton is the platform.

    vLLM calls this function in each of its processes, on any platform.
    """
    from vllm.platforms import current_platform

    if type(current_platform).__module__ == "vllm_piton.plugin.platform" and has_supported_vllm():
        from vllm.model_executor.models import ModelRegistry
        from vllm.v1.attention.backends.registry import AttentionBackendEnum, register_backend

        from vllm_piton.plugin.config.quantization import register_quant_methods
        from vllm_piton.plugin.kv_connector.config import register_connector
        from vllm_piton.plugin.models.minimax_m3.hf_config import register_hf_config
        from vllm_piton.plugin.spec_decode.config import register_hidden_states_connector

        register_quant_methods()
        backend = "vllm_piton.plugin.attention.backend.PitonAttentionBackend"
        register_backend(AttentionBackendEnum.CUSTOM, backend)
        register_hf_config()
        for architecture, path in _MODEL_CLASSES:
            ModelRegistry.register_model(architecture, f"vllm_piton.plugin.models.{path}")
        # vLLM's own code for Flint needs FlashInfer.
        generic = "vllm.model_executor.models.transformers:TransformersMoEForCausalLM"
        ModelRegistry.register_model("FlintForCausalLM", generic)
        register_connector()
        register_hidden_states_connector()
