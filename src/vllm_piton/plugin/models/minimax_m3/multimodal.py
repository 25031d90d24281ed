"""`MiniMaxM3SparseForConditionalGeneration`: the language model behind vLLM's vision tower."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from vllm.config import VllmConfig
from vllm.model_executor.models.interfaces import (
    SupportsEagle3,
    SupportsLoRA,
    SupportsMultiModal,
    SupportsPP,
)
from vllm.model_executor.models.utils import StageMissingLayer, maybe_prefix
from vllm.models.minimax_m3.common.mm_preprocess import (
    MiniMaxM3VLDummyInputsBuilder,
    MiniMaxM3VLMultiModalProcessor,
    MiniMaxM3VLProcessingInfo,
)
from vllm.models.minimax_m3.common.vision_tower import MiniMaxVLVisionModel
from vllm.multimodal import MULTIMODAL_REGISTRY

from vllm_piton import ops
from vllm_piton.plugin.models.minimax_m3.model import MiniMaxM3SparseForCausalLM, Output
from vllm_piton.plugin.models.minimax_m3.weights import VISION_PREFIXES, Weights

# For the input with a modality's patches, the input with their grids.
_GRID_INPUTS = ("pixel_values", "image_grid_thw"), ("pixel_values_videos", "video_grid_thw")


def _patch_positions(grid: list[int], merge_size: int) -> Tensor:
    """Return each patch's frame, row and column [num_patches, 3]. Merged patches are adjacent."""
    axes = torch.stack(torch.meshgrid(*map(torch.arange, grid), indexing="ij"), dim=-1)
    by_square = axes.unflatten(2, (-1, merge_size)).unflatten(1, (-1, merge_size))
    return by_square.transpose(2, 3).reshape(-1, 3)


def _rope_table(
    dtype: torch.dtype, inv_freq: Tensor, _: Tensor, __: Tensor, grids: Any, merge_size: int
) -> tuple[Tensor, Tensor]:
    """Return a RoPE table with a row for each patch, and the rows' indices.

    The three axes have the same frequencies, so only the first `inv_freq` is read.
    """
    positions = torch.cat([_patch_positions(grid, merge_size) for grid in grids])
    angles = (positions[..., None] * inv_freq.cpu()).flatten(1)
    cos_sin = torch.cat((angles.cos(), angles.sin()), dim=1).to(dtype)
    return cos_sin.to(inv_freq.device), torch.arange(len(cos_sin), device=inv_freq.device)


def _vision_attention(
    layer: Any, x: Tensor, cu_seqlens: Tensor, cos_sin: Tensor, rows: Tensor, *_: Any
) -> Tensor:
    """Compute a vision layer's attention on x [num_patches, 1, hidden_size]."""
    heads = layer.qkv_proj(x[:, 0])[0].unflatten(1, (-1, layer.head_dim))
    query, key, value = heads.chunk(3, dim=1)
    query, key = ops.rotary(query, key, rows, cos_sin, False)
    out = layer.attn(query[None], key[None], value[None], cu_seqlens=cu_seqlens)
    return layer.out_proj(out[0].flatten(1))[0][:, None]


@MULTIMODAL_REGISTRY.register_processor(
    MiniMaxM3VLMultiModalProcessor,
    info=MiniMaxM3VLProcessingInfo,
    dummy_inputs=MiniMaxM3VLDummyInputsBuilder,
)
class MiniMaxM3SparseForConditionalGeneration(
    nn.Module, SupportsMultiModal, SupportsPP, SupportsLoRA, SupportsEagle3
):
    """MiniMax M3, which `plugin/entry.py` registers in place of vLLM's class."""

    @classmethod
    def get_placeholder_str(cls, modality: str, i: int) -> str:
        """Return what stands for an image or a video in a chat prompt."""
        if modality not in ("image", "video"):
            raise ValueError(f"MiniMax M3 takes text, images and videos, but no {modality}.")
        info = MiniMaxM3VLProcessingInfo
        return info.IMAGE_TOKEN if modality == "image" else info.VIDEO_TOKEN

    def __init__(self, *, vllm_config: VllmConfig, prefix: str = "") -> None:
        super().__init__()
        self.config = hf_config = vllm_config.model_config.hf_config
        with self._mark_tower_model(vllm_config, {"image", "video"}):
            self.vision_tower = MiniMaxVLVisionModel(
                hf_config.vision_config,
                hf_config.text_config.hidden_size,
                hf_config.projector_hidden_size,
                prefix=maybe_prefix(prefix, "vision_tower"),
            )
        with self._mark_language_model(vllm_config):
            self.language_model = MiniMaxM3SparseForCausalLM(
                vllm_config=vllm_config, prefix=maybe_prefix(prefix, "language_model")
            )
        self.make_empty_intermediate_tensors = self.language_model.make_empty_intermediate_tensors
        if self._has_tower:
            # vLLM's own call Triton for RoPE. The tower only passes the table on to its layers.
            tower: Any = self.vision_tower
            encoder = tower.vision_model
            vars(encoder.mrope_setup)["forward"] = partial(_rope_table, tower.dtype)
            for layer in encoder.encoder.layers:
                vars(layer.self_attn)["forward"] = partial(_vision_attention, layer.self_attn)

    @property
    def _has_tower(self) -> bool:
        """False after the first PP stage, and with `--language-model-only`."""
        return not isinstance(self.vision_tower, StageMissingLayer)

    def embed_multimodal(self, **inputs: Any) -> tuple[Tensor, ...]:
        """Return the embeddings [num_embeds, hidden_size] of each image and video."""
        tower, grid_inputs, embeds = self.vision_tower, dict(_GRID_INPUTS), list[Tensor]()
        for name in (name for name in inputs if name in grid_inputs):
            grids = inputs[grid_inputs[name]].tolist()
            sizes = [t * h * w // tower.spatial_merge_size**2 for t, h, w in grids]
            embeds += tower(inputs[name].to(tower.dtype), grids).split(sizes)
        return tuple(embeds)

    def forward(self, input_ids: Any, positions: Tensor, **inputs: Any) -> Output:
        """Run the language model, whose `inputs_embeds` have the embeddings of any images."""
        return self.language_model(input_ids, positions, **inputs)

    def compute_logits(self, hidden_states: Tensor) -> Tensor:
        """Return the logits [num_tokens, vocab_size]."""
        return self.language_model.compute_logits(hidden_states)

    def load_weights(self, weights: Weights) -> set[str]:
        """Load a checkpoint's tensors, except those of any MTP module."""
        loaded: set[str] = set()

        def after_the_tower() -> Iterator[tuple[str, Tensor]]:
            for name, tensor in weights:
                if not name.startswith(VISION_PREFIXES):
                    yield name, tensor
                elif self._has_tower:
                    in_tower = name.removeprefix("vision_tower.").replace(".mlp.fc", ".fc")
                    names = self.vision_tower.load_weights([(in_tower, tensor)])
                    loaded.update(f"vision_tower.{x}" for x in names)

        language = self.language_model.load_weights(after_the_tower())
        return loaded | {f"language_model.{name}" for name in language}
