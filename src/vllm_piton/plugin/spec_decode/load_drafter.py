"""Loads a learned drafter, and lends it the target's embedding and head where it has none."""

from collections.abc import Mapping
from copy import copy
from dataclasses import dataclass, field
from typing import Any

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
from vllm_piton.plugin.config.spec_methods import DraftKind, draft_kind_of
from vllm_piton.plugin.forward.parallel_setup import max_num_decode_tokens
from vllm_piton.plugin.layers.basic import replace_torch_linears
from vllm_piton.plugin.loader import load_model
from vllm_piton.plugin.loader.copy_tracker import CopyTracker
from vllm_piton.plugin.loader.load_hooks import LoadHooks
from vllm_piton.plugin.loader.weight_hash import TensorHashes
from vllm_piton.quant.checkpoint import TensorInfo
from vllm_piton.settings import parse_settings


def _with(config: Any, **changes: Any) -> Any:
    """Without vLLM's checks, which are for a whole engine."""
    changed = copy(config)
    vars(changed).update(changes)
    return changed


def config_for_drafter(config: VllmConfig) -> VllmConfig | None:
    """A drafter has the target's ranks and cache, and none of the settings that regroup layers."""
    kind, given = draft_kind_of(config), config.speculative_config
    if not (kind and kind.has_draft_model and given):
        return None
    draft, sizes = given.draft_model_config, config.parallel_config
    kinds = set(getattr(draft.hf_text_config, "layer_types", None) or ())
    window = None if kind is DraftKind.BLOCK or len(kinds) > 1 else draft.get_sliding_window()
    cache_dtype = given.kv_cache_dtype or config.cache_config.cache_dtype
    rows = config.scheduler_config.max_num_batched_tokens
    return _with(
        config,
        model_config=draft if kind is DraftKind.FROM_TOKENS else config.model_config,
        # vLLM builds it in float, like the target.
        speculative_config=_with(given, draft_model_config=_with(draft, quantization=None)),
        lora_config=None,
        load_config=given.draft_load_config or config.load_config,
        cache_config=_with(config.cache_config, sliding_window=window, cache_dtype=cache_dtype),
        scheduler_config=_with(
            config.scheduler_config,
            max_num_batched_tokens=max_num_decode_tokens(config)
            if kind is DraftKind.BLOCK
            else rows,
        ),
        parallel_config=_with(
            sizes, enable_eplb=False, eplb_config=_with(sizes.eplb_config, num_redundant_experts=0)
        ),
        additional_config=parse_settings(config.additional_config).for_drafter(),
    )


def _vocabulary_layers(model: nn.Module) -> dict[str, Any]:
    modules = model.named_modules(remove_duplicate=False)
    return {
        path: each
        for path, each in modules
        if isinstance(each, VocabParallelEmbedding) and not each.disable_tp
    }


def _set(model: nn.Module, path: str, module: nn.Module | None) -> None:
    parent, _, name = path.rpartition(".")
    setattr(model.get_submodule(parent), name, module)


@dataclass(kw_only=True)
class _HeadRecipe(LoadHooks):
    """For a drafter that builds on the target's states, and may lack its own vocabulary."""

    target: Any
    # Whether it lies in the target's checkpoint. Its embedding and head are then copies.
    is_mtp: bool
    # The tensors that the target's fingerprint covers. MTP reads the same files.
    hashed: Mapping[str, TensorInfo]
    borrowed: dict[str, nn.Module] = field(default_factory=dict)

    def before_reading(self, model: nn.Module) -> None:
        replace_torch_linears(model)
        if draft_kind_of(self.config) is DraftKind.BLOCK:
            # It would keep a second copy of its matrices, for kernels of CUDA's.
            vars(model)["process_weights_after_loading"] = lambda: None
            # Lengths go by measured acceptance.
            _set(model, "model.confidence_head", None)

    def wants_tensor(self, name: str) -> bool:
        layers = self.config.model_config.get_total_num_hidden_layers()
        return not self.is_mtp or layer_index_of(name) not in range(layers)

    def hashes_tensor(self, name: str, info: TensorInfo) -> bool:
        return self.wants_tensor(name) and self.hashed.get(name) != info

    def optional_parameters(self, model: nn.Module, tracker: CopyTracker) -> set[nn.Parameter]:
        own = [layer.weight for layer in _vocabulary_layers(model).values()]
        own += (each for name, each in model.named_parameters() if name.endswith("mask_embedding"))
        return {each for each in own if not tracker.writes.get(each)}

    def before_packing(self, model: nn.Module, tracker: CopyTracker) -> None:
        layers = _vocabulary_layers(model)
        if not any(isinstance(each, ParallelLMHead) for each in layers.values()):
            self.borrowed["lm_head"] = self.target.lm_head
        for path, layer in layers.items():
            is_filled = tracker.writes.get(layer.weight)
            if (theirs := self._counterpart(layer)) and (self.is_mtp or not is_filled):
                self.borrowed[path] = theirs
                _set(model, path, None)
            elif not is_filled and self.config.load_config.load_format != "dummy":
                raise StartupError(
                    f"The drafter {self.model_config.model} has no {path}, and the target has none "
                    f"of {layer.org_vocab_size} by {layer.embedding_dim} on its last stage. Check "
                    "that the drafter was made for this model."
                )

    def _counterpart(self, layer: VocabParallelEmbedding) -> nn.Module | None:
        theirs = _vocabulary_layers(self.target).values()
        embeddings = (each for each in theirs if not isinstance(each, ParallelLMHead))
        found = self.target.lm_head if isinstance(layer, ParallelLMHead) else next(embeddings, None)
        sizes = layer.org_vocab_size, layer.embedding_dim
        return found if found and (found.org_vocab_size, found.embedding_dim) == sizes else None


def load_drafter(
    config: VllmConfig,
    targets: LoadHooks,
    target: Any,
    device: Device,
    ranks: Ranks,
    hashes: TensorHashes | None,
) -> nn.Module:
    """`config` is that of `config_for_drafter`."""
    given = targets.config.speculative_config
    assert given
    groups = targets.regroupings._replace(o_proj=None, o_lora=None, mlp=None, shared_experts=None)
    described = config, given.draft_model_config, groups
    with single_pp_stage():
        if draft_kind_of(config) is DraftKind.FROM_TOKENS:
            whole = LoadHooks(*described, prefix="draft_model", hashes=hashes)
            return load_model.load_model(whole, device, ranks)
        inner = target.get_language_model() if hasattr(target, "get_language_model") else target
        is_mtp, hashed = given.method == "mtp", targets.hashes.covered if targets.hashes else {}
        recipe = _HeadRecipe(*described, hashes=hashes, target=inner, is_mtp=is_mtp, hashed=hashed)
        drafter = load_model.load_model(recipe, device, ranks)
    for path, module in recipe.borrowed.items():
        _set(drafter, path, module)
    return drafter
