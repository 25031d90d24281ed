"""Tiny vision-language checkpoints with their processors, image prompts, and an oracle."""

import json
from functools import cache, partial
from pathlib import Path

import numpy as np
import torch
import transformers
from PIL import Image
from tokenizers.pre_tokenizers import ByteLevel

from tests.support.checkpoints import VOCAB_SIZE, write_checkpoint
from tests.support.families import glm5_next, new_folder
from tests.support.families.configs import DENSE, GDN_HYBRID, SIZES
from tests.support.oracle import Oracle
from tests.support.products import Float64Matmuls

_QWEN = "<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>"
_SPECIAL = (
    *("<|endoftext|>", "<s>", "</s>", *_QWEN),
    *("<image>", "<fake_token_around_image>", "<global-img>", "<end_of_utterance>"),
    *(f"<row_{row}_col_{column}>" for row in range(1, 7) for column in range(1, 7)),
)
_QWEN_IDS = {
    f"{name}_token_id": _SPECIAL.index(token)
    for name, token in zip(("vision_start", "vision_end", "image", "video"), _QWEN, strict=True)
}
_TEXT = DENSE | {"num_hidden_layers": 3, "max_position_embeddings": 1024}
_VISION = {
    "depth": 2,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_heads": 2,
    "out_hidden_size": 128,
}


def byte_tokenizer(*added, **named_tokens):
    tokens = [*_SPECIAL, *sorted(ByteLevel.alphabet()), *added]
    tokens += (f"unused{n}" for n in range(VOCAB_SIZE - len(tokens)))
    vocabulary = {token: number for number, token in enumerate(tokens)}
    tokenizer = transformers.Qwen2Tokenizer(
        vocab=vocabulary, merges=[], bos_token="<s>", extra_special_tokens=named_tokens
    )
    tokenizer.add_special_tokens({"additional_special_tokens": list(_SPECIAL)})
    tokenizer.add_tokens(list(added))
    return tokenizer


def _mrope(*section, **others):
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": list(section)}
    return {"rope_parameters": rope | others}


def _qwen_processor(kind, videos, patch):
    sizes = {"patch_size": patch, "size": {"shortest_edge": 56 * 56, "longest_edge": 320 * 320}}
    images = transformers.Qwen2VLImageProcessor(**sizes)
    return kind(image_processor=images, tokenizer=byte_tokenizer(), video_processor=videos(**sizes))


def _qwen2_5_vl():
    vision = _VISION | {"fullatt_block_indexes": [1]}
    text = {name: size for name, size in _TEXT.items() if name != "head_dim"} | _mrope(4, 6, 6)
    return (
        transformers.Qwen2_5_VLConfig(text_config=text, vision_config=vision, **_QWEN_IDS),
        _qwen_processor(transformers.Qwen2_5_VLProcessor, transformers.Qwen2VLVideoProcessor, 14),
    )


def _qwen3_processor():
    return _qwen_processor(transformers.Qwen3VLProcessor, transformers.Qwen3VLVideoProcessor, 16)


def _qwen3_vl():
    vision = _VISION | {"deepstack_visual_indexes": [0, 1], "num_position_embeddings": 36}
    text = _TEXT | _mrope(12, 10, 10, mrope_interleaved=True)
    config = transformers.Qwen3VLConfig(text_config=text, vision_config=vision, **_QWEN_IDS)
    return config, _qwen3_processor()


def _qwen3_5():
    vision = _VISION | {"num_position_embeddings": 36}
    text = GDN_HYBRID | _mrope(3, 3, 2, mrope_interleaved=True, partial_rotary_factor=0.25)
    config = transformers.Qwen3_5Config(text_config=text, vision_config=vision, **_QWEN_IDS)
    return config, _qwen3_processor()


def _qwen3_5_moe():
    dense, processor = _qwen3_5()
    experts = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
    text = (
        GDN_HYBRID | _mrope(3, 3, 2, mrope_interleaved=True, partial_rotary_factor=0.25) | experts
    )
    text["shared_expert_intermediate_size"] = 64
    vision = dense.vision_config.to_dict()
    del vision["model_type"]
    config = transformers.Qwen3_5MoeConfig(text_config=text, vision_config=vision, **_QWEN_IDS)
    return config, processor


def _smolvlm():
    """The published SmolVLM checkpoints have the Idefics3 architecture."""
    vision = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2}
    config = transformers.Idefics3Config(
        text_config=_TEXT | {"model_type": "llama"},
        vision_config=vision | {"num_attention_heads": 2, "image_size": 64, "patch_size": 8},
        image_token_id=_SPECIAL.index("<image>"),
        pad_token_id=0,
    )
    sizes = {"size": {"longest_edge": 128}, "max_image_size": {"longest_edge": 64}}
    images = transformers.Idefics3ImageProcessor(**sizes)
    return config, transformers.Idefics3Processor(images, byte_tokenizer(), image_seq_len=16)


_GEMMA_TOKENS = {"boi_token": _QWEN[0], "eoi_token": _QWEN[1], "image_token": _QWEN[2]}
_GEMMA_TEXT = _TEXT | {
    "num_hidden_layers": 2,
    "layer_types": ["sliding_attention", "full_attention"],
    "sliding_window": 40,
}
_TOWER = {
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
}


def _gemma3(text=(), tower=()):
    ids = {f"{name}_index": _SPECIAL.index(token) for name, token in _GEMMA_TOKENS.items()}
    config = transformers.Gemma3Config(
        text_config=_GEMMA_TEXT | dict(text),
        vision_config=_TOWER
        | {"image_size": 128, "patch_size": 8, "vision_use_head": False}
        | dict(tower),
        mm_tokens_per_image=64,
        **ids,
    )
    images = transformers.Gemma3ImageProcessor(size={"height": 128, "width": 128})
    return config, transformers.Gemma3Processor(
        images,
        byte_tokenizer(*("\n" * n for n in range(1, 5)), **_GEMMA_TOKENS),
        image_seq_length=64,
    )


def _gemma4(text=(), tower=()):
    """Only its sliding-window layers see whole images, and the window is shorter than an image."""
    tokens = _GEMMA_TOKENS | {
        "audio_token": "<image>",
        "boa_token": "<global-img>",
        "eoa_token": "<end_of_utterance>",
    }
    experts = {
        "enable_moe_block": True,
        "num_experts": 4,
        "top_k_experts": 2,
        "moe_intermediate_size": 32,
    }
    config = transformers.Gemma4Config(
        text_config=_GEMMA_TEXT
        | experts
        | {
            "global_head_dim": 128,
            "use_bidirectional_attention": "vision",
            "hidden_size_per_layer_input": 0,
        }
        | dict(text),
        vision_config=_TOWER
        | {
            "num_key_value_heads": 2,
            "head_dim": 32,
            "position_embedding_size": 128,
            "default_output_length": 70,
        }
        | dict(tower),
        vision_soft_tokens_per_image=70,
        video_token_id=VOCAB_SIZE - 1,
        **{f"{name}_id": _SPECIAL.index(token) for name, token in _GEMMA_TOKENS.items()},
    )
    processor = transformers.Gemma4Processor(
        transformers.Gemma4AudioFeatureExtractor(),
        transformers.Gemma4ImageProcessor(max_soft_tokens=70),
        byte_tokenizer(**tokens),
        transformers.Gemma4VideoProcessor(),
        image_seq_length=70,
    )
    return config, processor


_GLM_TOKENS = {
    "image_start": "<|begin_of_image|>",
    "image": "<|image|>",
    "image_end": "<|end_of_image|>",
    "video_start": "<|begin_of_video|>",
    "video": "<|video|>",
    "video_end": "<|end_of_video|>",
}


def _glm5_next():
    tokenizer = byte_tokenizer(*_GLM_TOKENS.values())
    ids = {f"{k}_token_id": tokenizer.convert_tokens_to_ids(x) for k, x in _GLM_TOKENS.items()}
    images = transformers.Glm5NextImageProcessor(max_image_tokens=120)
    processor = transformers.Glm5NextProcessor(
        images, tokenizer, transformers.Glm5NextVideoProcessor()
    )
    return glm5_next.config(**ids), processor


_OCR_TEXT = SIZES | {
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "max_position_embeddings": 1024,
    "intermediate_size": 192,
    "moe_intermediate_size": 64,
    "n_routed_experts": 4,
    "n_shared_experts": 2,
    "num_experts_per_tok": 2,
    "n_group": 1,
    "topk_group": 1,
    "topk_method": "greedy",
}


def _deepseek_ocr2():
    """vLLM builds the vision encoder at the published size, whatever the config says."""
    encoder = {
        "hidden_size": 896,
        "intermediate_size": 4864,
        "num_hidden_layers": 24,
        "num_attention_heads": 14,
        "num_key_value_heads": 2,
        "vocab_size": 8,
        "rope_parameters": {"rope_type": "default", "rope_theta": 1e6},
    }
    config = transformers.DeepseekOcr2Config(
        text_config=_OCR_TEXT | {"mlp_layer_types": ["dense", "sparse"]},
        vision_config={"encoder_config": encoder},
        image_token_id=_SPECIAL.index("<image>"),
    )
    return config, transformers.DeepseekOcr2Processor(
        transformers.DeepseekOcr2ImageProcessor(), byte_tokenizer()
    )


def _as_published(folder):
    """Return a folder with the same weights, under the published config that vLLM reads."""
    published = new_folder("published")
    for file in Path(folder).iterdir():
        if file.name.startswith(("model", "tokenizer")):
            (published / file.name).symlink_to(file)
    plain = dict.fromkeys(("qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim"), 0)
    text = {"architectures": ["DeepseekV2ForCausalLM"], "first_k_dense_replace": 1}
    config = {
        "architectures": ["DeepseekOCR2ForCausalLM"],
        "model_type": "deepseek_vl_v2",
        "tile_tag": "2D",
        "language_config": _OCR_TEXT | plain | text | {"kv_lora_rank": None, "q_lora_rank": None},
        "vision_config": {"image_size": 1024},
        "projector_config": {"projector_type": "linear", "input_dim": 896, "n_embed": 128},
    }
    (published / "config.json").write_text(json.dumps(config))
    return str(published)


_FAMILIES = {
    "smolvlm": _smolvlm,
    "qwen2_5_vl": _qwen2_5_vl,
    "qwen3_vl": _qwen3_vl,
    "qwen3_5": _qwen3_5,
    "qwen3_5_moe": _qwen3_5_moe,
    "deepseek_ocr2": _deepseek_ocr2,
    "gemma3": _gemma3,
    "gemma4": _gemma4,
    "glm5_next": _glm5_next,
}
FAMILIES = tuple(_FAMILIES)
# With the widths of gemma-3-4b-it and gemma-4-26B-A4B.
_WIDE_TOWER = {"hidden_size": 1152, "intermediate_size": 4304, "num_attention_heads": 16}
_AT_PUBLISHED_WIDTHS = {
    "gemma3 wide": partial(
        _gemma3,
        {"hidden_size": 2560, "intermediate_size": 10240, "head_dim": 256}
        | {"num_attention_heads": 8, "num_key_value_heads": 4},
        _WIDE_TOWER | {"num_hidden_layers": 1},
    ),
    "gemma4 wide": partial(
        _gemma4,
        {"hidden_size": 2816, "intermediate_size": 2112, "moe_intermediate_size": 704}
        | {"num_attention_heads": 16, "num_key_value_heads": 8, "head_dim": 256}
        | {"num_global_key_value_heads": 2, "global_head_dim": 512, "attention_k_eq_v": True},
        _WIDE_TOWER
        | {"num_hidden_layers": 1, "num_key_value_heads": 16, "head_dim": 72, "standardize": True},
    ),
}
WIDE_FAMILIES = tuple(_AT_PUBLISHED_WIDTHS)
OPTIONS = {"skip_tokenizer_init": False, "max_model_len": 512, "limit_mm_per_prompt": {"image": 2}}


@cache
def _saved(family):
    (config, processor), folder = (_FAMILIES | _AT_PUBLISHED_WIDTHS)[family](), new_folder(family)
    processor.save_pretrained(folder)
    return write_checkpoint(config, folder, transformers.AutoModelForImageTextToText)


@cache
def checkpoint(family):
    """Return the folder of a family's tiny random checkpoint, written once in each process."""
    return _as_published(_saved(family)) if family == "deepseek_ocr2" else _saved(family)


def options_for(family):
    """Return an engine's options. An image whose tokens all see each other must fit in a step."""
    whole = {
        "max_num_batched_tokens": 100,
        "limit_mm_per_prompt": {"image": 2, "video": 0, "audio": 0},
    }
    return OPTIONS | (whole if family.startswith("gemma") else {})


def random_image(width, height, seed=0):
    """Return a smooth random RGB image."""
    coarse = np.random.default_rng(seed).integers(256, size=(9, 9, 3), dtype=np.uint8)
    return Image.fromarray(coarse).resize((width, height), Image.Resampling.BICUBIC)


def image_prompt(family, text, *images):
    """Return a prompt in which each `{}` of `text` is the placeholder for one of `images`."""
    placeholder = "<|vision_start|><|image_pad|><|vision_end|>" if "qwen" in family else "<image>"
    placeholder = {"gemma3": _QWEN[0], "gemma4": _QWEN[2]}.get(family.split()[0], placeholder)
    if family == "glm5_next":
        placeholder = "<|begin_of_image|><|image|><|end_of_image|>"
    data = {"multi_modal_data": {"image": list(images)}} if images else {}
    return {"prompt": text.format(*[placeholder] * len(images))} | data


def prompts(family):
    """Return prompts whose images span prefill chunks. The third repeats the first one's image."""
    if family == "deepseek_ocr2":
        return [image_prompt(family, "Read {} aloud.", random_image(512, 512))]
    wide, tall = random_image(300, 200), random_image(90, 170, seed=1)
    return [
        image_prompt(family, "Look: {} What is it?", wide),
        image_prompt(family, "{} is not like {}, because", tall, random_image(120, 120, seed=2)),
        image_prompt(family, "Something else, and then {}", wide),
        image_prompt(family, "No image at all"),
        # The first step of 100 tokens would end inside this image.
        image_prompt(family, "x" * 60 + " {} What is it?", tall),
    ]


class ImageOracle(Oracle):
    """transformers' vision-language model, for the `outputs` that answer `prompts`."""

    def __init__(self, folder, prompts, outputs, dtype=torch.float32):
        kind = transformers.AutoModelForImageTextToText
        super().__init__(
            kind.from_pretrained(
                folder, dtype=dtype, attn_implementation="eager", experts_implementation="eager"
            )
        )
        self._processor = transformers.AutoProcessor.from_pretrained(folder)
        self.read(prompts, outputs)

    def read(self, prompts, outputs):
        """Preprocess the images of `prompts`, so that `expected` can be called for `outputs`."""
        self._images = {}
        for prompt, output in zip(prompts, outputs, strict=True):
            images = prompt.get("multi_modal_data", {}).get("image")
            image_inputs = self._processor(
                text=prompt["prompt"], images=images, return_tensors="pt"
            )
            self._images[id(output)] = {
                k: x for k, x in image_inputs.items() if k not in ("input_ids", "attention_mask")
            }

    @classmethod
    def of(cls, family, *rest):
        """Return the oracle for `checkpoint(family)`. Other arguments go to the constructor."""
        return cls(_saved(family), *rest)

    def expected(self, output, tokens=None, **inputs):
        image_inputs = {
            name: x.to(self.model.dtype) if x.is_floating_point() else x
            for name, x in self._images[id(output)].items()
        }
        for name in image_inputs.keys() & {"mm_token_type_ids", "token_type_ids"}:
            generated = 0, len(output.outputs[0].token_ids)
            image_inputs[name] = torch.nn.functional.pad(image_inputs[name], generated)
        with Float64Matmuls():
            return super().expected(output, tokens, **image_inputs | inputs)


# Without this limit, a random model would generate image placeholder tokens.
TEXT_TOKENS_ONLY = {"allowed_token_ids": list(range(len(_SPECIAL), VOCAB_SIZE))}
