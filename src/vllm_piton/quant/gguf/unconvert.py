"""Undoes what llama.cpp's converter does to a checkpoint's tensors: names, order and values."""

import re
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import numpy as np
from gguf import GGMLQuantizationType as Type

from vllm_piton.quant.gguf.families import MODEL_NAMES, Family, family_of
from vllm_piton.quant.gguf.lazy import FLOAT_TYPES, LazyTensor
from vllm_piton.quant.gguf.model import GgufModel

# The part of a module that says which of its weight's runs of columns each run of inputs meets.
INPUT_ORDER = "input_order"
_LAYER_TENSOR = re.compile(r"blk\.(\d{1,9})\.(.*)", re.DOTALL)
# The config says what these hold.
_ROPE_TENSORS = "rope_freqs.weight", "rope_factors_long.weight", "rope_factors_short.weight"
_MAX_EXPERTS = 4096
_QWEN_MTP_NAMES = (
    ("eh_proj.", "fc."),
    ("enorm.", "pre_fc_norm_embedding."),
    ("hnorm.", "pre_fc_norm_hidden."),
    ("shared_head.norm.", "norm."),
)

# Tensors by their names within a layer, such as "attn_q.weight".
Layer = dict[str, LazyTensor]


def checkpoint_tensors(model: GgufModel) -> dict[str, LazyTensor]:
    """Return the tensors of the checkpoint that `model` was converted from, by their names."""
    family = family_of(model)
    layers: dict[int, Layer] = defaultdict(dict)
    outside: Layer = {}
    for name, stored in model.tensors.items():
        if match := _LAYER_TENSOR.fullmatch(name):
            layers[int(match[1])][match[2]] = LazyTensor.of(stored)
        elif name not in _ROPE_TENSORS:
            outside[name] = LazyTensor.of(stored)
    tensors = dict(_renamed(model, family, outside, MODEL_NAMES))
    for index, layer in sorted(layers.items()):
        in_layer = dict(_restored_layer(model, family, layer))
        tensors |= {_full_name(model, index, name): x for name, x in in_layer.items()}
    return tensors


def _full_name(model: GgufModel, index: int, name: str) -> str:
    if index < model.num_layers or not model.architecture.startswith("qwen35"):
        return f"model.layers.{index}.{name}"
    for ours, theirs in _QWEN_MTP_NAMES:
        if name.startswith(ours):
            return f"mtp.{theirs}{name.removeprefix(ours)}"
    return f"mtp.layers.{index - model.num_layers}.{name}"


def _restored_layer(
    model: GgufModel, family: Family, layer: Layer
) -> Iterator[tuple[str, LazyTensor]]:
    if "ssm_conv1d.weight" in layer:
        yield from _restore_gated_delta_net(model, layer)
    else:
        _split_qkv(model, layer)
    if family.permutes_heads:
        _unpermute_heads(model, layer)
    if "attn_k_b.weight" in layer and "attn_v_b.weight" in layer:
        halves = layer.pop("attn_k_b.weight"), layer.pop("attn_v_b.weight")
        if "attn_kv_b.weight" not in layer:
            layer["attn_kv_b.weight"] = _joined_kv_b(*halves)
    if gate := layer.get("ffn_gate_inp_shexp.weight"):
        layer["ffn_gate_inp_shexp.weight"] = gate.reshaped(1, gate.shape[-1])
    _split_gate_and_up(layer)
    if model.architecture == "gpt-oss":
        yield from _gpt_oss_experts(layer)
    yield from _renamed(model, family, layer, family.layer_names)


def _renamed(
    model: GgufModel, family: Family, tensors: Layer, names: Any
) -> Iterator[tuple[str, LazyTensor]]:
    for name, tensor in tensors.items():
        stem = name.removesuffix(".weight").removesuffix(".bias")
        if stem not in names:
            raise model.error(
                f"has the tensor {tensor.origin.name!r}, which Piton does not read for "
                f"{model.architecture}. Serve the checkpoint that it was converted from instead."
            )
        if family.shifts_norms and stem.endswith("norm") and stem != "ssm_norm":
            tensor = tensor.computed(tensor.shape, lambda x: x - 1)
        renamed = names[stem][:-1] if names[stem][-1] == "!" else names[stem] + name[len(stem) :]
        if "{}" in renamed:
            tensor.require(len(tensor.shape) == 3 and tensor.shape[0] <= _MAX_EXPERTS)
            yield from ((renamed.format(i), tensor.entry(i)) for i in range(tensor.shape[0]))
        else:
            yield renamed, tensor


def _split_qkv(model: GgufModel, layer: Layer) -> None:
    """Undo the converter's `--fuse-qkv`."""
    for kind in ("weight", "bias"):
        if fused := layer.pop(f"attn_qkv.{kind}", None):
            num_heads = model.count(".attention.head_count")
            head_size = model.count(".attention.key_length", 0)
            head_size = head_size or model.count(".embedding_length") // num_heads
            kv_size = model.count(".attention.head_count_kv", num_heads) * head_size
            parts = fused.split(fused.shape[0] - 2 * kv_size, kv_size, kv_size)
            layer |= {f"attn_{x}.{kind}": part for x, part in zip("qkv", parts, strict=True)}


def _split_gate_and_up(layer: Layer) -> None:
    """Undo the converter's `--fuse-gate-up-exps`."""

    def half(fused: LazyTensor, index: int) -> LazyTensor:
        count, size, *rest = fused.shape
        rows = slice(index * size // 2, (index + 1) * size // 2)
        where = (..., rows, slice(None)) if rest else (..., rows)
        return fused._replace(shape=(count, size // 2, *rest), read=lambda x: fused.read(x)[where])

    for kind in ("weight", "bias"):
        if fused := layer.pop(f"ffn_gate_up_exps.{kind}", None):
            is_stack = len(fused.shape) == 3 or (len(fused.shape) == 2 and fused.type == Type.F32)
            fused.require(is_stack and fused.shape[1] % 2 == 0)
            layer |= {f"ffn_{x}_exps.{kind}": half(fused, i) for i, x in enumerate(("gate", "up"))}


def _unpermute_heads(model: GgufModel, layer: Layer) -> None:
    num_heads = model.count(".attention.head_count")
    counts = {"q": num_heads, "k": model.count(".attention.head_count_kv", num_heads)}
    for name in [f"attn_{x}.{kind}" for x in counts for kind in ("weight", "bias")]:
        if tensor := layer.get(name):
            tensor.require(tensor.shape[0] % (2 * (count := counts[name[5]])) == 0)
            order = np.arange(tensor.shape[0]).reshape(count, -1, 2).swapaxes(1, 2)
            layer[name] = tensor.rows(order.flatten())


def _joined_kv_b(keys: LazyTensor, values: LazyTensor) -> LazyTensor:
    """Join MLA's [num_heads, rank, key size] and [num_heads, value size, rank] again."""
    keys.require(len(keys.shape) == 3 and keys.shape[:2] == values.shape[::2])
    values.require(len(values.shape) == 3)
    num_heads, rank, key_size = keys.shape
    shape = num_heads * (key_size + values.shape[1]), rank
    return keys.computed(shape, lambda x: np.concatenate((x.swapaxes(1, 2), values.values()), 1))


def _restore_gated_delta_net(model: GgufModel, layer: Layer) -> Iterator[tuple[str, LazyTensor]]:
    """Restore a Qwen3.5 SSM layer. The converter deals its value heads out among the key heads."""
    num_key_heads, num_heads = model.count(".ssm.group_count"), model.count(".ssm.time_step_rank")
    value_size, qk_size = model.count(".ssm.inner_size"), 2 * model.count(".ssm.state_size")
    qk_size *= num_key_heads
    conv = layer["ssm_conv1d.weight"]
    conv.require(conv.shape[:-1] == (qk_size + value_size,))
    conv.require(value_size % num_heads == 0 and num_heads % num_key_heads == 0)
    for name, names, sizes in (
        ("attn_qkv_gate", ("attn_qkv", "attn_gate"), (qk_size + value_size, value_size)),
        ("ssm_beta_alpha", ("ssm_beta", "ssm_alpha"), (num_heads, num_heads)),
    ):
        if fused := layer.pop(f"{name}.weight", None):
            layer |= zip((f"{x}.weight" for x in names), fused.split(*sizes), strict=True)

    heads = np.arange(num_heads).reshape(-1, num_key_heads).T.flatten()
    values = np.arange(value_size).reshape(num_heads, -1)[heads].flatten()
    after_keys = np.concatenate((np.arange(qk_size), qk_size + values))
    orders = dict.fromkeys(("attn_qkv.weight", "ssm_conv1d.weight"), after_keys)
    orders |= dict.fromkeys(("ssm_beta.weight", "ssm_alpha.weight", "ssm_a", "ssm_dt.bias"), heads)
    for name, order in (orders | {"attn_gate.weight": values}).items():
        if tensor := layer.get(name):
            tensor.require(tensor.shape[0] == len(order))
            layer[name] = tensor.rows(order)
    layer["ssm_conv1d.weight"] = layer["ssm_conv1d.weight"].reshaped(
        conv.shape[0], 1, conv.shape[1]
    )
    if decay := layer.get("ssm_a"):
        layer["ssm_a"] = decay.computed(decay.shape, lambda x: np.log(-x))
    if (out := layer.get("ssm_out.weight")) and num_heads > num_key_heads:
        out.require(out.shape[1:] == (value_size,))
        if out.type in FLOAT_TYPES:
            layer["ssm_out.weight"] = out._replace(read=lambda x: out.read(x)[..., values])
        else:
            # A block's columns cannot be moved before it is decoded.
            runs = heads.astype(np.float32)
            order = LazyTensor(out.origin, Type.F32, runs.shape, runs.__getitem__)
            yield f"linear_attn.out_proj.{INPUT_ORDER}", order


def _gpt_oss_experts(layer: Layer) -> Iterator[tuple[str, LazyTensor]]:
    """Yield gpt-oss's stacks of experts, in which the rows of gate and up alternate."""
    for kind, suffix in (("weight", ""), ("bias", "_bias")):
        names = [f"ffn_{x}_exps.{kind}" for x in ("gate", "up", "down")]
        if not layer.keys() >= set(names):
            continue
        gate, up, down = map(layer.pop, names)
        for stack in (gate, up, down):
            stack.require(len(stack.shape) == (2 if suffix else 3))
        up.require(up.shape == gate.shape)
        if gate.type != up.type or suffix:
            gate, up = (x._replace(type=Type.F32, read=x.values) for x in (gate, up))
        for name, stack in (("gate_up_proj", _interleaved(gate, up)), ("down_proj", down)):
            is_transposed = not suffix and stack.type in FLOAT_TYPES
            yield f"mlp.experts.{name}{suffix}", _transposed(stack) if is_transposed else stack


def _interleaved(gate: LazyTensor, up: LazyTensor) -> LazyTensor:
    count, size, *rest = gate.shape

    def read(index: Any) -> np.ndarray:
        pairs = np.stack((gate.read(index), up.read(index)), axis=-1 - len(rest))
        axis = pairs.ndim - 2 - len(rest)
        return pairs.reshape(*pairs.shape[:axis], -1, *pairs.shape[axis + 2 :])

    return gate._replace(shape=(count, 2 * size, *rest), read=read)


def _transposed(stack: LazyTensor) -> LazyTensor:
    count, n, k = stack.shape
    return stack._replace(shape=(count, k, n), read=lambda x: stack.read(x).swapaxes(-1, -2))
