"""The methods of `--speculative-config`, by how they draft."""

from enum import Enum, auto
from types import MappingProxyType

from vllm.config import VllmConfig


class DraftKind(Enum):
    LOOKUP = auto()
    FROM_TOKENS = auto()
    FROM_HIDDEN_STATES = auto()
    BLOCK = auto()
    EXTRACTION = auto()

    @property
    def has_draft_model(self) -> bool:
        return self in (DraftKind.FROM_TOKENS, DraftKind.FROM_HIDDEN_STATES, DraftKind.BLOCK)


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
    given = config.speculative_config
    return SPEC_METHODS.get(given.custom_method or given.method or "") if given else None
