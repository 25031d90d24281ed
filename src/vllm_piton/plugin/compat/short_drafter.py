"""Keeps the target's `max_model_len` when its drafter has a shorter context.

vLLM lowers it to the drafter's, because its own model runner cannot stop drafting. Piton's does.
"""

from functools import cache
from typing import Any

from vllm.config import SpeculativeConfig, VllmConfig

from vllm_piton.plugin.compat.logger import logger


@cache
def _without_length_limit(speculator_config_class: type) -> type:
    name = speculator_config_class.__name__
    return type(name, (speculator_config_class,), {"max_model_len": None})


class _ShortDrafterConfig(SpeculativeConfig):
    """A `SpeculativeConfig` that sets the target no limit when vLLM validates the config again."""

    @property
    def speculator_config(self) -> Any:
        stock: type = type(super().speculator_config)
        return _without_length_limit(stock)(self)


def keep_target_length(config: VllmConfig) -> None:
    """Undo, in place, vLLM's lowering of the target's `max_model_len` to its drafter's.

    The drafter's own context length is then `draft_model_config.max_model_len`.
    """
    spec_config, target, cache_config = (
        config.speculative_config,
        config.model_config,
        config.cache_config,
    )
    if not spec_config or (limit := spec_config.speculator_config.max_model_len) is None:
        return
    draft = spec_config.draft_model_config
    # vLLM has noted it there before lowering it.
    target_len = draft.spec_target_max_model_len
    if not target_len or not limit == target.max_model_len < target_len:
        return
    target.max_model_len, draft.max_model_len = target_len, min(limit, draft.max_model_len)
    if cache_config.mamba_block_size == limit and not cache_config.enable_prefix_caching:
        cache_config.mamba_block_size = target_len
    config.speculative_config = object.__new__(_ShortDrafterConfig)
    vars(config.speculative_config).update(vars(spec_config))
    logger.warning("Piton can skip speculation, so it sets max_model_len back to %d.", target_len)
