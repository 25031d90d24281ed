"""Validates `--speculative-config` at start-up."""

from pathlib import Path
from typing import Any

from vllm.config import ModelConfig, VllmConfig
from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory

from vllm_piton.errors import StartupError
from vllm_piton.plugin.compat.logger import logger
from vllm_piton.plugin.config.parallel import check_drafter_layout
from vllm_piton.plugin.config.quantization import check_quantization
from vllm_piton.plugin.config.spec_methods import (
    BlockDrafter,
    DraftKind,
    block_drafter_of,
    draft_kind_of,
    drafter_max_len,
)
from vllm_piton.plugin.spec_decode import hidden_states
from vllm_piton.plugin.spec_decode.dflash2 import check_dflash2

_V4_DSPARK_KEYS = "dspark_target_layer_ids", "dspark_markov_rank", "dspark_noise_token_id"


def configure_spec_decode(config: VllmConfig) -> None:
    """Check the drafter against the target model, and set up `extract_hidden_states` if chosen.

    Raises StartupError for a drafter that Piton cannot run.
    """
    spec_config: Any = config.speculative_config
    kind, transfer = draft_kind_of(config), config.kv_transfer_config
    if kind is DraftKind.EXTRACTION or (
        transfer and transfer.kv_connector in hidden_states.CONNECTOR_NAMES
    ):
        _configure_extraction(config)
    if not kind or not kind.has_draft_model:
        return
    draft = spec_config.draft_model_config
    check_quantization(draft, spec_config.draft_load_config or config.load_config)
    check_drafter_layout(config, draft)
    # A drafter shares the target model's KV cache blocks, and so their DCP sharding.
    spec_config.draft_decode_context_parallel_size = (
        config.parallel_config.decode_context_parallel_size
    )
    if kind is DraftKind.BLOCK:
        _check_block_drafter(config, draft)
    if spec_config.method == "mtp" and not getattr(draft.hf_config, "n_predict", None):
        raise StartupError(f"{draft.model} has no MTP layer. Choose a method other than mtp.")
    if kind is DraftKind.FROM_TOKENS and draft.hf_config.model_type.endswith("_mtp"):
        raise StartupError(
            f"vLLM builds only the draft layer of {draft.model}, so it cannot be a draft_model. "
            "Choose another drafter, or the method mtp."
        )
    if kind is DraftKind.FROM_HIDDEN_STATES and not spec_config.uses_aux_hidden_states:
        hidden_sizes = draft.get_hidden_size(), config.model_config.get_hidden_size()
        if hidden_sizes[0] != hidden_sizes[1]:
            raise StartupError(
                f"The drafter's hidden_size is {hidden_sizes[0]}, but this model's is "
                f"{hidden_sizes[1]}. Check that the drafter was made for this model."
            )
    if (max_len := drafter_max_len(config)) < config.model_config.max_model_len:
        logger.info(
            "The drafter's context holds %d tokens. Longer requests go on without drafts.", max_len
        )


def register_hidden_states_connector() -> None:
    """Register `PitonHiddenStatesConnector` with vLLM's connector factory, unless it is there."""
    if (name := hidden_states.CONNECTOR_NAMES[0]) not in KVConnectorFactory._registry:
        KVConnectorFactory.register_connector(name, hidden_states.__name__, "HiddenStatesConnector")


def _check_block_drafter(config: VllmConfig, draft: ModelConfig) -> None:
    drafter = block_drafter_of(config)
    if not drafter:
        raise StartupError(
            f"Piton does not support the drafter {draft.architecture} yet. Choose a "
            "DFlashDraftModel, a DFlash2DraftModel, a Qwen3DSparkModel or DeepSeek V4's DSpark."
        )
    if drafter is BlockDrafter.DFLASH2:
        check_dflash2(draft, config.model_config)
    if drafter is BlockDrafter.DEEPSEEK_V4_DSPARK:
        _check_v4_dspark(draft, config.model_config)


def _check_v4_dspark(draft: ModelConfig, target: ModelConfig) -> None:
    """vLLM takes any checkpoint that is no DSpark drafter of another kind for DeepSeek V4's."""
    missing = [key for key in _V4_DSPARK_KEYS if getattr(draft.hf_config, key, None) in (None, [])]
    if missing:
        raise StartupError(
            f"{draft.model} has no DSpark layers: its config.json lacks {', '.join(missing)}. Name "
            "a DSpark drafter as the model in --speculative-config, or choose another method."
        )
    if target.hf_text_config.model_type != "deepseek_v4":
        raise StartupError(
            f"The DSpark layers of {draft.model} draft only for DeepSeek V4. Choose a drafter that "
            "was made for this model."
        )


def _configure_extraction(config: VllmConfig) -> None:
    transfer, name = config.kv_transfer_config, hidden_states.CONNECTOR_NAMES[0]
    has_connector = transfer and transfer.kv_connector in hidden_states.CONNECTOR_NAMES
    if not (transfer and has_connector and draft_kind_of(config) is DraftKind.EXTRACTION):
        raise StartupError(
            f"The method extract_hidden_states and the connector {name} need each other. Give "
            "both --speculative-config and --kv-transfer-config."
        )
    if not hidden_states.aux_layer_ids(config):
        raise StartupError(
            "extract_hidden_states needs its layers. In --speculative-config, set "
            "draft_model_config.hf_config.eagle_aux_hidden_state_layer_ids."
        )
    settings = hidden_states.parse_extraction_settings(transfer.kv_connector_extra_config)
    try:
        Path(settings.shared_storage_path).mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise StartupError(
            f"shared_storage_path cannot be created as a folder ({error}). Choose another."
        ) from None
    register_hidden_states_connector()
    transfer.kv_connector, transfer.kv_connector_module_path = name, None
