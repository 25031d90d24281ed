"""The methods of `--speculative-config`, by how they draft."""

from enum import Enum, auto
from types import MappingProxyType

from vllm.config import VllmConfig


class Kind(Enum):
    LOOKUP = auto()
    FROM_TOKENS = auto()
    FROM_STATES = auto()
    BLOCK = auto()
    EXTRACTION = auto()

    @property
    def is_learned(self) -> bool:
        return self in (Kind.FROM_TOKENS, Kind.FROM_STATES, Kind.BLOCK)


METHODS = MappingProxyType(
    {
        "ngram": Kind.LOOKUP,
        "ngram_gpu": Kind.LOOKUP,
        "suffix": Kind.LOOKUP,
        "draft_model": Kind.FROM_TOKENS,
        "eagle": Kind.FROM_STATES,
        "eagle3": Kind.FROM_STATES,
        "mtp": Kind.FROM_STATES,
        "dflash": Kind.BLOCK,
        "dspark": Kind.BLOCK,
        "extract_hidden_states": Kind.EXTRACTION,
    }
)


def kind_of(config: VllmConfig) -> Kind | None:
    given = config.speculative_config
    return METHODS.get(given.custom_method or given.method or "") if given else None
