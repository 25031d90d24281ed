"""`Glm5NextForConditionalGeneration`: GLM-5.3's language model behind vLLM's vision tower.

vLLM preprocesses this model's images only in its Rust front end. Here transformers' processor does
it, through vLLM's classes for GLM-4V, whose prompts have the same form.
"""

from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

from torch import Tensor, nn
from vllm.config import VllmConfig
from vllm.model_executor.models.glm4_1v import Glm4vDummyInputsBuilder, Glm4vMultiModalProcessor
from vllm.model_executor.models.interfaces import (
    HasInnerState,
    IsHybrid,
    SupportsEagle3,
    SupportsLoRA,
    SupportsMultiModal,
    SupportsPP,
)
from vllm.model_executor.models.utils import StageMissingLayer, maybe_prefix
from vllm.models.glm5next.common.multimodal import Glm5NextProcessingInfo, Glm5NextVisionTransformer
from vllm.multimodal import MULTIMODAL_REGISTRY

from vllm_piton.plugin.attention.dsa import apply_rope
from vllm_piton.plugin.models.glm5_next.model import Glm5NextForCausalLM, Output
from vllm_piton.plugin.models.glm5_next.weights import VISION_PREFIX, Weights


class _ImageInfo(Glm5NextProcessingInfo):
    """Takes no videos: vLLM's Python code would not sample their frames as this model needs."""

    def get_supported_mm_limits(self) -> Mapping[str, int | None]:
        return {"image": None}


def _vision_attention(
    layer: Any,
    x: Tensor,
    cu_seqlens: Tensor,
    rotary_pos_emb_cos_sin: Tensor,
    rotary_positions: Tensor,
    **_: Any,
) -> Tensor:
    """Compute a vision block's attention on x [num_patches, 1, hidden_size]."""
    query, key, value = layer.qkv(x[:, 0])[0].unflatten(1, (-1, layer.head_dim)).chunk(3, dim=1)
    query, key = (
        apply_rope(normed, rotary_positions, rotary_pos_emb_cos_sin, interleaved=False)
        for normed in (layer.q_norm(query), layer.k_norm(key))
    )
    out = layer.attn(query[None], key[None], value[None], cu_seqlens=cu_seqlens)
    return layer.proj(out[0].flatten(1))[0][:, None]


@MULTIMODAL_REGISTRY.register_processor(
    Glm4vMultiModalProcessor, info=_ImageInfo, dummy_inputs=Glm4vDummyInputsBuilder
)
class Glm5NextForConditionalGeneration(
    nn.Module, SupportsMultiModal, HasInnerState, IsHybrid, SupportsPP, SupportsLoRA, SupportsEagle3
):
    """GLM-5.3-Flash, which `plugin/entry.py` registers in place of vLLM's class."""

    has_mixed_page_sizes = Glm5NextForCausalLM.has_mixed_page_sizes

    @classmethod
    def get_placeholder_str(cls, modality: str, i: int) -> str:
        """Return what stands for an image in a chat prompt."""
        if modality != "image":
            raise ValueError(f"Piton's GLM-5.3 takes text and images, but no {modality}.")
        return "<|begin_of_image|><|image|><|end_of_image|>"

    def __init__(self, *, vllm_config: VllmConfig, prefix: str = "") -> None:
        super().__init__()
        self.config = hf_config = vllm_config.model_config.hf_config
        with self._mark_tower_model(vllm_config, "image"):
            self.visual = Glm5NextVisionTransformer(
                hf_config.text_config,
                hf_config.vision_config,
                prefix=maybe_prefix(prefix, "visual"),
            )
        with self._mark_language_model(vllm_config):
            self.language_model = Glm5NextForCausalLM(  # type: ignore[abstract]
                vllm_config=vllm_config, prefix=maybe_prefix(prefix, "language_model")
            )
        self.make_empty_intermediate_tensors = self.language_model.make_empty_intermediate_tensors
        # vLLM's own calls a CUDA kernel for the norms and RoPE of the queries and keys.
        for block in self.visual.blocks if self._has_tower else ():
            vars(block.attn)["forward"] = partial(_vision_attention, block.attn)

    @property
    def _has_tower(self) -> bool:
        """False after the first PP stage, and with `--language-model-only`."""
        return not isinstance(self.visual, StageMissingLayer)

    def embed_multimodal(self, **inputs: Any) -> tuple[Tensor, ...]:
        """Return the embeddings [num_embeds, hidden_size] of each image."""
        grids = inputs["image_grid_thw"].tolist()
        if (embeds := inputs.get("image_embeds")) is None:
            embeds = self.visual(inputs["pixel_values"], grids)
        sizes = [t * h * w // self.visual.spatial_merge_size**2 for t, h, w in grids]
        return embeds.to(self.visual.dtype).split(sizes)

    def forward(self, input_ids: Any, positions: Tensor, **inputs: Any) -> Output:
        """Run the language model, whose `inputs_embeds` have the images' embeddings."""
        return self.language_model(input_ids, positions, **inputs)

    def compute_logits(self, hidden_states: Tensor) -> Tensor:
        """Return the logits [num_tokens, vocab_size]."""
        return self.language_model.compute_logits(hidden_states)

    def load_weights(self, weights: Weights) -> set[str]:
        """Load a checkpoint's tensors, except those of the MTP layer."""
        loaded: set[str] = set()

        def after_the_tower() -> Iterator[tuple[str, Tensor]]:
            for name, tensor in weights:
                if not name.startswith(VISION_PREFIX):
                    yield name, tensor
                elif self._has_tower:
                    names = self.visual.load_weights([(name.removeprefix(VISION_PREFIX), tensor)])
                    loaded.update(f"visual.{x}" for x in names)

        language = self.language_model.load_weights(after_the_tower())
        return loaded | {f"language_model.{name}" for name in language}
