"""The speculative decoding methods that Piton supports, grouped by how they draft."""

from enum import Enum, auto
from types import MappingProxyType

from vllm.config import VllmConfig


class DraftKind(Enum):
    """Where a speculative decoding method gets its draft tokens."""

    # From n-gram matches in earlier tokens, with no model.
    LOOKUP = auto()
    # From a small model that reads token ids.
    FROM_TOKENS = auto()
    # From EAGLE or MTP layers that read the target's hidden states.
    FROM_HIDDEN_STATES = auto()
    # From a model that drafts several tokens in one forward pass.
    BLOCK = auto()
    # No drafts: the method saves the target's hidden states, to train a drafter on.
    EXTRACTION = auto()

    @property
    def has_draft_model(self) -> bool:
        """Whether the method loads weights of its own."""
        return self in (DraftKind.FROM_TOKENS, DraftKind.FROM_HIDDEN_STATES, DraftKind.BLOCK)


class BlockDrafter(Enum):
    """The drafters of the kind `BLOCK`, each with the name of its model's class."""

    DFLASH = "DFlashQwen3ForCausalLM"
    DFLASH2 = "DFlash2Qwen3ForCausalLM"
    QWEN3_DSPARK = "Qwen3DSparkForCausalLM"
    DEEPSEEK_V4_DSPARK = "DeepseekV4DSpark"


SPEC_METHODS = MappingProxyType(
    {
        "ngram": DraftKind.LOOKUP,
        "ngram_gpu": DraftKind.LOOKUP,
        "suffix": DraftKind.LOOKUP,
        "draft_model": DraftKind.FROM_TOKENS,
        "eagle": DraftKind.FROM_HIDDEN_STATES,
        "eagle3": DraftKind.FROM_HIDDEN_STATES,
        "mtp": DraftKind.FROM_HIDDEN_STATES,
        "dflash": DraftKind.BLOCK,
        "dspark": DraftKind.BLOCK,
        "extract_hidden_states": DraftKind.EXTRACTION,
    }
)


def draft_kind_of(config: VllmConfig) -> DraftKind | None:
    """Return the kind of the engine's speculative method, or None if it has no supported one."""
    if not (speculative := config.speculative_config):
        return None
    return SPEC_METHODS.get(speculative.custom_method or speculative.method or "")


def block_drafter_of(config: VllmConfig) -> BlockDrafter | None:
    """Return the engine's block drafter, or None if it has none that Piton supports."""
    if not config.speculative_config or draft_kind_of(config) is not DraftKind.BLOCK:
        return None
    name = config.speculative_config.draft_model_config._model_info.architecture
    return next((drafter for drafter in BlockDrafter if drafter.value == name), None)


def drafter_max_len(config: VllmConfig) -> int:
    """Return the longest sequence, drafts included, that the engine's draft model drafts for."""
    assert config.speculative_config
    draft = config.speculative_config.draft_model_config
    return min(draft.max_model_len, config.model_config.max_model_len)
