"""Turns a GGUF file's RoPE keys, and Llama 3's tensor of factors, into `rope_parameters`."""

from typing import Any

import numpy as np

from vllm_piton.quant.gguf.lazy import LazyTensor
from vllm_piton.quant.gguf.model import GgufModel

# `low_freq_factor`, `high_freq_factor` and the trained length of every Llama 3.
_LLAMA3_BAND = 1.0, 4.0, 8192
_WAY_OUT = "Give the checkpoint's config with --hf-config-path."


def rope_parameters(model: GgufModel) -> dict[str, Any]:
    """Return transformers' `rope_parameters` of the layers with full attention."""
    default_theta = 1e6 if model.architecture == "gemma3" else 1e4
    # The second key is Ollama's, for Gemma 3.
    theta = model.number(".rope.freq_base", model.number(".rope.global.freq_base", default_theta))
    factor = model.number(".rope.scaling.factor", 0) or model.number(".rope.scale_linear", 0)
    kind = model.text(".rope.scaling.type", "linear")
    if factors := model.tensors.get("rope_freqs.weight"):
        return {"rope_theta": theta, **_llama3(model, theta, LazyTensor.of(factors))}
    if kind not in ("none", "linear", "yarn"):
        raise model.error(f"scales its RoPE by {kind!r}, which Piton cannot read there. {_WAY_OUT}")
    if kind == "none" or factor in (0, 1):
        return {"rope_theta": theta, "rope_type": "default"}
    return {"rope_theta": theta, "rope_type": kind, "factor": factor} | (
        _yarn(model) if kind == "yarn" else {}
    )


def _yarn(model: GgufModel) -> dict[str, Any]:
    trained_len = model.count(".rope.scaling.original_context_length", 0)
    truncate = model.get(".rope.scaling.yarn_truncate")
    # The file has `mscale_all_dim`, which equals `mscale` in every published model.
    mscale = model.number(".rope.scaling.yarn_log_multiplier", None)
    stated = {
        "original_max_position_embeddings": trained_len or model.count(".context_length"),
        "beta_fast": model.number(".rope.scaling.yarn_beta_fast", None),
        "beta_slow": model.number(".rope.scaling.yarn_beta_slow", None),
        "attention_factor": model.number(".rope.scaling.yarn_attn_factor", None),
        "truncate": model.architecture != "gpt-oss" if truncate is None else bool(truncate),
    }
    if mscale and model.architecture == "deepseek2":
        mscale = round(10 * mscale, 6)
    stated |= {"mscale": mscale, "mscale_all_dim": mscale}
    return {key: value for key, value in stated.items() if value is not None}


def _llama3(model: GgufModel, theta: float, tensor: LazyTensor) -> dict[str, Any]:
    """Return the parameters of Llama 3's scaling that give each frequency its stored factor."""
    tensor.require(len(tensor.shape) == 1 and tensor.shape[0] <= 4096)
    factors = tensor.values().astype(float)
    if (factors == 1).all():
        return {"rope_type": "default"}
    with np.errstate(all="ignore"):
        # In turns per token. Within the band, the unscaled share rises linearly with them.
        speeds = np.float64(theta) ** -(np.arange(len(factors)) / len(factors)) / (2 * np.pi)
        shares = (1 / factors - 1 / factors.max()) / (1 - 1 / factors.max())
        bands = [_LLAMA3_BAND]
        if (in_band := np.flatnonzero((shares > 1e-4) & (shares < 1 - 1e-4))).size > 1:
            (first, last), (high, low) = speeds[in_band[[0, -1]]], shares[in_band[[0, -1]]]
            slope = (high - low) / (first - last)
            intercept = slope * last - low
            bands.append((1.0, float(1 + 1 / intercept), np.round(slope / intercept)))
        for low, high, trained_len in bands:
            expected = ((trained_len * speeds - low) / (high - low)).clip(0, 1)
            if np.allclose(expected, shares, rtol=0, atol=1e-4):
                return {
                    "rope_type": "llama3",
                    "factor": float(factors.max()),
                    "low_freq_factor": low,
                    "high_freq_factor": high,
                    "original_max_position_embeddings": int(trained_len),
                }
    raise model.error(f"has RoPE factors that are not of Llama 3's form. {_WAY_OUT}")
