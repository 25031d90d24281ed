"""Loads a drafter: a draft model, or an EAGLE, MTP, DFlash or DSpark head.

A head that has no embedding or `lm_head` of its own shares the target model's.
"""

from collections.abc import Mapping
from copy import copy
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn
from vllm.config import VllmConfig
from vllm.distributed.parallel_state import single_pp_stage
from vllm.model_executor.layers.vocab_parallel_embedding import (
    ParallelLMHead,
    VocabParallelEmbedding,
)

from vllm_piton.devices.interface.device import Device
from vllm_piton.errors import StartupError
from vllm_piton.parallel.ranks import Ranks
from vllm_piton.plugin.config.preflight import layer_index_of
from vllm_piton.plugin.config.spec_methods import (
    BlockDrafter,
    DraftKind,
    block_drafter_of,
    draft_kind_of,
    drafter_max_len,
)
from vllm_piton.plugin.forward.parallel_setup import max_num_decode_tokens
from vllm_piton.plugin.layers.basic import replace_torch_linears
from vllm_piton.plugin.loader import load_model
from vllm_piton.plugin.loader.copy_tracker import CopyTracker
from vllm_piton.plugin.loader.load_hooks import LoadHooks
from vllm_piton.plugin.loader.weight_hash import TensorHashes
from vllm_piton.plugin.spec_decode.dflash2 import use_target_token_ids
from vllm_piton.plugin.spec_decode.rotation import add_mtp_rotation, unrotate_inputs
from vllm_piton.quant.safetensors_reader import TensorInfo
from vllm_piton.settings import parse_settings

# A fold changes every row, so it is enough to compare some.
_COMPARED_STRIDE = 61
# The target's tensors in its checkpoint. DeepSeek V4 has the second name.
_EMBEDDING_NAMES = "model.embed_tokens.weight", "embed.weight"
_LM_HEAD_NAMES = "lm_head.weight", "head.weight"


def _replace_fields(config: Any, **changes: Any) -> Any:
    """Copy a vLLM config with changes, skipping its validation, which is for a whole engine."""
    changed = copy(config)
    vars(changed).update(changes)
    return changed


def with_max_model_len(config: VllmConfig, max_model_len: int) -> VllmConfig:
    """Return a copy of `config` whose model has this `max_model_len`."""
    model_config = _replace_fields(config.model_config, max_model_len=max_model_len)
    return _replace_fields(config, model_config=model_config)


def config_for_drafter(config: VllmConfig) -> VllmConfig | None:
    """Return the `VllmConfig` under which the drafter is built, or None if there is no drafter.

    A drafter shares the target model's ranks and KV cache blocks, and has no LoRA, EPLB or
    fine-grained TP. Its `max_model_len` is its own context length, if that is the shorter one.
    """
    kind, spec_config = draft_kind_of(config), config.speculative_config
    if not (kind and kind.has_draft_model and spec_config):
        return None
    draft, parallel = spec_config.draft_model_config, config.parallel_config
    layer_types = set(getattr(draft.hf_text_config, "layer_types", None) or ())
    window = None if kind is DraftKind.BLOCK or len(layer_types) > 1 else draft.get_sliding_window()
    cache_dtype = spec_config.kv_cache_dtype or config.cache_config.cache_dtype
    max_num_tokens = config.scheduler_config.max_num_batched_tokens
    model_config = draft if kind is DraftKind.FROM_TOKENS else config.model_config
    return _replace_fields(
        config,
        model_config=_replace_fields(model_config, max_model_len=drafter_max_len(config)),
        # vLLM builds the drafter unquantized, as it does the target model.
        speculative_config=_replace_fields(
            spec_config, draft_model_config=_replace_fields(draft, quantization=None)
        ),
        lora_config=None,
        load_config=spec_config.draft_load_config or config.load_config,
        cache_config=_replace_fields(
            config.cache_config, sliding_window=window, cache_dtype=cache_dtype
        ),
        scheduler_config=_replace_fields(
            config.scheduler_config,
            max_num_batched_tokens=max_num_decode_tokens(config)
            if kind is DraftKind.BLOCK
            else max_num_tokens,
        ),
        parallel_config=_replace_fields(
            parallel,
            enable_eplb=False,
            eplb_config=_replace_fields(parallel.eplb_config, num_redundant_experts=0),
        ),
        additional_config=parse_settings(config.additional_config).for_drafter(),
    )


def _vocab_layers(model: nn.Module) -> dict[str, Any]:
    modules = model.named_modules(remove_duplicate=False)
    return {
        path: module
        for path, module in modules
        if isinstance(module, VocabParallelEmbedding) and not module.disable_tp
    }


def _set_module(model: nn.Module, path: str, module: nn.Module | None) -> None:
    parent, _, name = path.rpartition(".")
    setattr(model.get_submodule(parent), name, module)


def _copies_the_target(layer: Any, tracker: CopyTracker) -> bool:
    """Return whether a drafter's embedding or `lm_head` was loaded with the target's values.

    They differ where a quantizer has folded a norm or a rotation into one of them.
    """
    loaded = {write.source for write in tracker.writes[layer.weight] if write.source}
    names = _LM_HEAD_NAMES if isinstance(layer, ParallelLMHead) else _EMBEDDING_NAMES
    target = next(filter(None, map(tracker.sources.get, names)), None)
    if not target or loaded <= {target}:
        return True
    source = next(iter(loaded - {target}))
    if not (source.reread and target.reread):
        return False
    return torch.equal(source.reread()[::_COMPARED_STRIDE], target.reread()[::_COMPARED_STRIDE])


@dataclass(kw_only=True)
class _DraftHeadHooks(LoadHooks):
    """Loads a drafter that reads the target's hidden states, and may lack its vocabulary layers."""

    target: Any
    # The tensors that the target's fingerprint covers. The drafter may read the same files.
    hashed: Mapping[str, TensorInfo]
    # The target model's modules that the drafter uses, by their path in the drafter.
    shared: dict[str, nn.Module] = field(default_factory=dict)

    @property
    def _is_mtp(self) -> bool:
        return getattr(self.config.speculative_config, "method", None) == "mtp"

    @property
    def _is_in_target_checkpoint(self) -> bool:
        """Such a checkpoint may hold copies of the vocabulary layers for the drafter."""
        return self._is_mtp or block_drafter_of(self.config) is BlockDrafter.DEEPSEEK_V4_DSPARK

    @property
    def _is_dflash2(self) -> bool:
        return block_drafter_of(self.config) is BlockDrafter.DFLASH2

    def before_reading(self, model: nn.Module) -> None:
        replace_torch_linears(model)
        if draft_kind_of(self.config) is DraftKind.BLOCK:
            # This method would keep a second copy of the weights, for CUDA kernels.
            vars(model)["process_weights_after_loading"] = lambda: None
            # Draft lengths follow the measured acceptance rate, not DSpark's confidence head.
            _set_module(model, "model.confidence_head", None)
        if self._is_dflash2:
            use_target_token_ids(model)

    def wants_tensor(self, name: str) -> bool:
        num_layers = self.config.model_config.get_total_num_hidden_layers()
        return not self._is_in_target_checkpoint or layer_index_of(name) not in range(num_layers)

    def hashes_tensor(self, name: str, info: TensorInfo) -> bool:
        return self.wants_tensor(name) and self.hashed.get(name) != info

    def optional_parameters(self, model: nn.Module, tracker: CopyTracker) -> set[nn.Parameter]:
        params = [layer.weight for layer in _vocab_layers(model).values()]
        params += (p for name, p in model.named_parameters() if name.endswith("mask_embedding"))
        return {p for p in params if not tracker.writes.get(p)}

    def before_packing(self, model: nn.Module, tracker: CopyTracker) -> None:
        layers = _vocab_layers(model)
        if not any(isinstance(layer, ParallelLMHead) for layer in layers.values()):
            self.shared["lm_head"] = self.target.lm_head
        for path, layer in layers.items():
            is_loaded = tracker.writes.get(layer.weight)
            is_copy = (
                self._is_in_target_checkpoint and is_loaded and _copies_the_target(layer, tracker)
            )
            if (target_layer := self._target_layer_for(layer)) and (is_copy or not is_loaded):
                self.shared[path] = target_layer
                _set_module(model, path, None)
            elif not is_loaded and self.config.load_config.load_format != "dummy":
                raise StartupError(
                    f"The drafter {self.model_config.model} has no {path}, and the target has none "
                    f"of {layer.org_vocab_size} by {layer.embedding_dim} on its last PP stage. "
                    "Check that the drafter was made for this model."
                )
        with tracker:
            if self._is_mtp:
                add_mtp_rotation(model, self.config.model_config)
            elif not self._is_in_target_checkpoint:
                unrotate_inputs(model, self.config.model_config, self.shared)

    def _target_layer_for(self, layer: VocabParallelEmbedding) -> nn.Module | None:
        """Return the target model's embedding or `lm_head`, if it has the shape of `layer`."""
        layers = _vocab_layers(self.target).values()
        embeddings = (x for x in layers if not isinstance(x, ParallelLMHead))
        match = self.target.lm_head if isinstance(layer, ParallelLMHead) else next(embeddings, None)
        if not match or match.embedding_dim != layer.embedding_dim:
            return None
        # DFlash2 drafts the ids that both vocabularies have.
        return match if self._is_dflash2 or match.org_vocab_size == layer.org_vocab_size else None


def load_drafter(
    config: VllmConfig,
    target_hooks: LoadHooks,
    target: Any,
    device: Device,
    ranks: Ranks,
    hashes: TensorHashes | None,
) -> nn.Module:
    """Load the drafter's weights onto `device`, and return its model.

    `config` comes from `config_for_drafter`, and `target_hooks` are those that loaded `target`.
    """
    spec_config = target_hooks.config.speculative_config
    assert spec_config
    finegrained_tp = target_hooks.finegrained_tp._replace(
        o_proj=None, o_lora=None, mlp=None, shared_experts=None
    )
    arguments = config, spec_config.draft_model_config, finegrained_tp
    options: dict[str, Any] = {"hashes": hashes, "weight_cache": target_hooks.weight_cache}
    with single_pp_stage():
        if draft_kind_of(config) is DraftKind.FROM_TOKENS:
            model_hooks = LoadHooks(*arguments, prefix="draft_model", **options)
            return load_model.load_model(model_hooks, device, ranks).model
        language_model = (
            target.get_language_model() if hasattr(target, "get_language_model") else target
        )
        hashed = target_hooks.hashes.covered if target_hooks.hashes else {}
        hooks = _DraftHeadHooks(*arguments, **options, target=language_model, hashed=hashed)
        drafter = load_model.load_model(hooks, device, ranks).model
    for path, module in hooks.shared.items():
        _set_module(drafter, path, module)
    return drafter
