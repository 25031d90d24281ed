"""Tiny MiniMax M3 checkpoints, as published and quantized, and their oracles."""

import json
import re
import shutil
from functools import cache
from pathlib import Path

import numpy as np
import torch
import transformers
from safetensors.torch import load_file, save_file
from torch.overrides import TorchFunctionMode

from tests.support.checkpoints import VOCAB_SIZE, write_checkpoint
from tests.support.drafters.networks import Eagle3
from tests.support.drafters.training import TrainedDrafter
from tests.support.families import images, new_folder, spellings
from tests.support.formats.decoding import round_per_token
from tests.support.oracle import Oracle, all_tokens, reported, rows_of
from vllm_piton.selftest.checkpoints import randomize_weights

IMAGE, VIDEO = "]<]image[>[", "]<]video[>["
_VISION_TOKENS = IMAGE, VIDEO, "]<]start of image[>[", "]<]end of image[>["
_TOWER = {
    "hidden_size": 160,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "vision_segment_max_frames": 4,
}
VISION_OPTIONS = images.OPTIONS | {"limit_mm_per_prompt": {"image": 2, "video": 1}}
# Without this limit, a random model would generate placeholder tokens.
TEXT_TOKENS_ONLY = {"allowed_token_ids": list(range(60, 300))}
# Relative to the largest score of a block, as for DSA.
_TIE = 1e-5


def text_config(block_size=32, top_k=3, num_local_blocks=1, **changes):
    """Return the keys of a tiny language model, spelled as in the published config.json."""
    sparse = {
        "sparse_attention_freq": [0, 1, 1, 1],
        "sparse_index_dim": 128,
        "sparse_num_index_heads": changes.get("num_key_value_heads", 2),
        "sparse_block_size": block_size,
        "sparse_topk_blocks": top_k,
        "sparse_local_block": num_local_blocks,
    }
    return {
        "vocab_size": VOCAB_SIZE,
        "hidden_size": 128,
        "num_hidden_layers": 4,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 128,
        "max_position_embeddings": 1024,
        "rope_theta": 10000,
        "partial_rotary_factor": 0.5,
        "hidden_act": "swigluoai",
        # Low enough that it clamps.
        "swiglu_limit": 1.5,
        "dense_intermediate_size": 192,
        "intermediate_size": 64,
        "shared_intermediate_size": 128,
        "num_local_experts": 8,
        "num_experts_per_tok": 2,
        "moe_layer_freq": [0, 0, 1, 1],
        "sparse_attention_config": sparse,
        "bos_token_id": 1,
        "eos_token_id": 2,
    } | changes


def edit_config(folder, **changes):
    """Change keys of a checkpoint's config.json."""
    file = Path(folder, "config.json")
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


def copy_of(folder):
    """Return a new folder with the same files."""
    return str(shutil.copytree(folder, new_folder("minimax_m3") / "model"))


@cache
def checkpoint(**text):
    """Return a checkpoint with the published names and a processor. `text` is `text_config`'s."""
    folder, tokenizer = new_folder("minimax_m3"), images.byte_tokenizer(*_VISION_TOKENS)
    tokenizer.add_special_tokens({"additional_special_tokens": list(_VISION_TOKENS)})
    image_id, video_id = tokenizer.convert_tokens_to_ids([IMAGE, VIDEO])
    config = transformers.MiniMaxM3VLConfig(
        text_config=text_config(**text),
        vision_config=dict(_TOWER),
        projector_hidden_size=96,
        image_token_index=image_id,
        video_token_index=video_id,
    )
    processors = transformers.MiniMaxM3VLImageProcessor(), transformers.MiniMaxM3VLVideoProcessor()
    for part in (tokenizer, *processors):
        part.save_pretrained(folder)
    write_checkpoint(config, folder, transformers.AutoModelForImageTextToText)
    edit_config(folder, text_config=text_config(**text))
    return str(folder)


def language_model(**text):
    """Return a checkpoint of the language model alone, as transformers saves it."""
    config = transformers.MiniMaxM3VLTextConfig(**text_config(**text))
    return write_checkpoint(config, new_folder("minimax_m3"))


class _FirstTie(TorchFunctionMode):
    """Records in `position` the first token whose last selected block nearly ties with the next."""

    def __init__(self, num_tokens):
        super().__init__()
        self.position = num_tokens

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function.__name__ == "topk" and args[0].dim() == 4 and args[0].shape[3] > args[1]:
            scores, top_k = args[0][0].sort(descending=True).values, args[1]
            gaps = scores[..., top_k - 1] - scores[..., top_k]
            tied = gaps < _TIE * scores.nan_to_num(0, 0, 0).abs().amax(2)
            self.position = min([self.position, *tied.nonzero()[:, 1].tolist()])
        return function(*args, **kwargs or {})


class M3Oracle(Oracle):
    """transformers' model of a checkpoint, compared up to the indexer's first near-tie."""

    def __init__(self, folder, dtype=torch.float32):
        kind = transformers.MiniMaxM3SparseForConditionalGeneration
        eager = {"attn_implementation": "eager", "experts_implementation": "eager"}
        super().__init__(kind.from_pretrained(folder, dtype=dtype, **eager))

    @property
    def indexers(self):
        """The indexer of each block-sparse layer."""
        layers = self.model.model.language_model.layers
        return [layer.self_attn.indexer for layer in layers if layer.self_attn.indexer]

    def worst_error(self, outputs, **inputs):
        """Return the largest logprob error before each output's first tie: either is right."""
        errors = []
        for output in outputs:
            with _FirstTie(len(all_tokens(output))) as tie:
                difference = (reported(output) - self.expected(output, **inputs)).abs()
            errors.append(difference[rows_of(output) < tie.position])
        assert sum(map(len, errors)) > 0.6 * sum(len(reported(output)) for output in outputs)
        return float(torch.cat(errors).max())


def vision_prompts():
    """Return a prompt with two images and one with a video, and transformers' inputs for each.

    The sides are multiples of 28 pixels, which vLLM does not resize.
    """
    pictures = [images.random_image(224, 168), images.random_image(168, 196, seed=1)]
    frames = np.stack([images.random_image(196, 168, seed) for seed in range(4)])
    video = frames, {"fps": 1, "total_num_frames": 4, "frames_indices": [0, 1, 2, 3]}
    prompts = [
        {"prompt": f"{IMAGE} is not {IMAGE}, as", "multi_modal_data": {"image": pictures}},
        {"prompt": f"In {VIDEO} we see", "multi_modal_data": {"video": [video]}},
    ]
    as_is = {"do_resize": False, "return_tensors": "pt"}
    return prompts, (
        transformers.MiniMaxM3VLImageProcessor()(pictures, **as_is),
        transformers.MiniMaxM3VLVideoProcessor()([frames], do_sample_frames=False, **as_is),
    )


def with_eagle3(model):
    """Return an untrained EAGLE-3 drafter for a checkpoint, which is also its oracle."""
    whole = M3Oracle(model).model
    target = transformers.MiniMaxM3VLForCausalLM(whole.config.text_config)
    target.model, target.lm_head = whole.model.language_model, whole.lm_head
    drafter, folder = Eagle3(target.eval()), new_folder("eagle3")

    randomize_weights(drafter)
    drafter.config.save_pretrained(folder)
    save_file(drafter.state_dict(), folder / "model.safetensors")
    config = {"method": "eagle3", "model": str(folder), "num_speculative_tokens": 3}
    return TrainedDrafter(model, config, target, drafter.eval())


def _quantized(source, quantize):
    """Return copies of `source` with quantized projections, and with their values in float."""
    folders = [copy_of(source) for _ in range(2)]
    stored, floats = (load_file(Path(folder, "model.safetensors")) for folder in folders)
    torch.default_generator.manual_seed(0)
    for name in [x for x in stored if re.search(r"^language.*(_proj|\.w[123])\.weight$", x)]:
        parts, floats[name] = quantize(name, stored[name])
        stored |= parts
    for folder, tensors in zip(folders, (stored, floats), strict=True):
        copies = {name: x.clone() for name, x in tensors.items()}
        save_file(copies, Path(folder, "model.safetensors"), {"format": "pt"})
    return *folders, stored


def in_modelopt(source):
    """Return a checkpoint as NVIDIA's, with NVFP4 experts and MXFP8 elsewhere, and its oracle."""
    layers = {}

    def quantize(name, weight):
        module = name.removesuffix(".weight")
        if ".experts." in name:
            layers[module] = {"quant_algo": "NVFP4", "group_size": 16}
            return spellings.SPELLINGS["llama4"].quantize(name, weight)
        layers[module] = {"quant_algo": "MXFP8"}
        parts, values = spellings.SPELLINGS["mxfp8"].quantize(name, weight)
        return {key.replace("_scale", "_scale_inv"): x for key, x in parts.items()}, values

    folder, dequantized, _ = _quantized(source, quantize)
    mixed = {"quant_algo": "MIXED_PRECISION", "quantized_layers": layers}
    edit_config(folder, quantization_config=mixed | {"quant_method": "modelopt"})
    return folder, M3Oracle(dequantized)


def in_w8a8(source):
    """Return a ModelSlim W8A8 checkpoint whose indexer is in float, and its weights in float."""

    def quantize(name, weight):
        if ".index_" in name:
            return {}, weight
        scales = weight.abs().amax(1, keepdim=True) / 127
        qweight = (weight / scales).round().to(torch.int8)
        parts = {name: qweight, f"{name}_scale": scales, f"{name}_offset": 0 * scales}
        return parts, qweight * scales

    folder, dequantized, stored = _quantized(source, quantize)
    modules = {name.rpartition(".")[0] for name, x in stored.items() if x.dtype == torch.int8}
    description = {
        name: "W8A8_DYNAMIC" if name.rpartition(".")[0] in modules else "FLOAT" for name in stored
    }
    Path(folder, "quant_model_description.json").write_text(json.dumps(description))
    Path(folder, "model.safetensors").rename(Path(folder, "quant_model_weights.safetensors"))
    return folder, dequantized


def with_int8_activations(oracle):
    """Round the inputs of the layers that `in_w8a8` quantizes, as W8A8 does. Return `oracle`."""

    def rounded(x):
        return round_per_token(x.float()).to(x.dtype)

    for path, module in oracle.model.model.language_model.named_modules():
        if isinstance(module, torch.nn.Linear) and "indexer" not in path:
            module.register_forward_pre_hook(lambda _, inputs: rounded(inputs[0]))
        elif path.endswith(".experts"):
            module.register_forward_pre_hook(lambda _, inputs: (rounded(inputs[0]), *inputs[1:]))
            module._apply_gate = lambda x, gate=module._apply_gate: rounded(gate(x))
    return oracle
