"""The oracle for quantized cases: transformers on dequantized weights, with rounded activations."""

import torch
from torch import nn

from tests.support.formats.cases import CASES
from tests.support.formats.decoding import Decoded, decode_modelslim, decode_unpacked, read_tensors
from tests.support.formats.plain import plain_model, published_name
from tests.support.formats.store import case_folder, quantized_checkpoint


def dequantized_weights(case):
    """Return each quantized module's float32 weight [N, K], by its name in the checkpoint."""
    return _decode(case).weights


def dequantized_model(case, dtype=torch.float32, round_activations=True, round_cache=None):
    """Return the transformers model of a case, with dequantized weights.

    An int8 KV cache is rounded if activations are, unless `round_cache` says otherwise.
    """
    decoded = _decode(case)
    model = _load(quantized_checkpoint(case), decoded, dtype)
    if round_activations:
        for name, module in _published_modules(model):
            # Absorbed MLA never forms the input of kv_b_proj.
            if name in decoded.inputs and not name.endswith("kv_b_proj"):
                rounding = decoded.inputs[name]
                module.register_forward_pre_hook(lambda _, inputs, f=rounding: f(inputs[0]))
    if decoded.caches and (round_activations if round_cache is None else round_cache):
        for name, module in _published_modules(model):
            if f"{name}.k_proj" in decoded.caches:
                roundings = [decoded.caches[f"{name}.{part}_proj"] for part in "kv"]
                round_cached(module, roundings)
    return model


def source_model(case, dtype=torch.float32):
    """Return the float transformers model that a case was quantized from."""
    folder = case_folder(case) / "source"
    return _load(folder, Decoded(read_tensors(folder)), dtype)


def _decode(case):
    decode = decode_modelslim if CASES[case].format == "modelslim" else decode_unpacked
    return decode(case_folder(case))


def _published_modules(model):
    model_type = model.config.model_type
    return [(published_name(name, model_type), module) for name, module in model.named_modules()]


def _load(folder, decoded, dtype):
    model = plain_model(folder, dtype)
    tensors = decoded.tensors | {f"{name}.weight": x for name, x in decoded.weights.items()}
    if model.config.tie_word_embeddings:
        tensors.setdefault("lm_head.weight", tensors["model.embed_tokens.weight"])
    for name, module in _published_modules(model):
        # Smoothing gives biases to norms and linear layers that had none.
        if f"{name}.bias" in tensors and getattr(module, "bias", None) is None:
            module.bias = nn.Parameter(tensors[f"{name}.bias"].to(dtype), requires_grad=False)
            if not isinstance(module, nn.Linear):
                module.register_forward_hook(lambda norm, _, output: output + norm.bias)
    model_type = model.config.model_type
    model.load_state_dict(
        {key: tensors[published_name(key, model_type)] for key in model.state_dict()}
    )
    return model


class _RoundingCache:
    """Wraps a transformers KV cache, and rounds K (after RoPE) and V before they are stored."""

    def __init__(self, cache, roundings):
        self.cache, self.roundings = cache, roundings

    def update(self, keys, values, *args, **kwargs):
        # K and V are [batch, num_heads, num_tokens, head_size], scales [num_heads * head_size].
        kv = [
            rounding(x.transpose(1, 2).flatten(2)).unflatten(2, (x.shape[1], -1))
            for rounding, x in zip(self.roundings, (keys, values), strict=True)
        ]
        kv = [x.transpose(1, 2) for x in kv]
        return kv if self.cache is None else self.cache.update(*kv, *args, **kwargs)


def round_cached(attention, roundings):
    """Make a transformers attention module apply `roundings`, a pair of functions, to K and V."""

    def swap(_, args, kwargs):
        # The older vLLM pins a transformers that has the second name.
        name = "cache" if "cache" in kwargs else "past_key_values"
        return args, kwargs | {name: _RoundingCache(kwargs[name], roundings)}

    attention.register_forward_pre_hook(swap, with_kwargs=True)
