"""What a checkpoint's weights would become on a device, from its safetensors headers alone."""

import math
from collections import Counter
from collections.abc import Iterator, Mapping
from functools import cache, partial
from typing import NamedTuple

import torch
from torch import Tensor
from vllm.config import VllmConfig

from vllm_piton.devices.interface.profile import DeviceProfile, WeightForm
from vllm_piton.devices.interface.weights import WeightRole, WeightUsage
from vllm_piton.errors import StartupError
from vllm_piton.plugin.config.parallel import layout_of
from vllm_piton.plugin.config.preflight import dtype_of
from vllm_piton.plugin.config.quantization import online_quant_method
from vllm_piton.plugin.loader.pack_weights import online_quantizer
from vllm_piton.quant.checkpoint import StoredModule
from vllm_piton.quant.format import CheckpointFormat, qweight_part
from vllm_piton.quant.matrix import QuantizedMatrix
from vllm_piton.quant.online import WeightSite

_EMBEDDING_NAMES = "embed", "wte", "wpe"
_ROUTER_NAMES = "gate", "router", "shared_expert_gate"
_DESCRIPTIONS = (
    (WeightRole.EXPERTS, "experts"),
    (WeightRole.LINEAR, "linear layers"),
    (WeightRole.TIED_EMBEDDING, "tied embedding"),
)


class WeightReport(NamedTuple):
    """The result of `describe_weights`."""

    # How many weights of each kind, such as "experts", each kernel would multiply by.
    counts: Counter[tuple[str, str]]
    rank_bytes: int
    # One for each kind of module that cannot be decoded.
    obstacles: list[str]


def _role_of(config: VllmConfig, name: str) -> WeightRole:
    last = name.rpartition(".")[2]
    if ".experts." in name or last in ("input_linear", "output_linear"):
        return WeightRole.EXPERTS
    if any(word in last for word in _EMBEDDING_NAMES):
        is_tied = getattr(config.model_config.hf_text_config, "tie_word_embeddings", False)
        is_generative = config.model_config.runner_type == "generate"
        return WeightRole.TIED_EMBEDDING if is_tied and is_generative else WeightRole.EMBEDDING
    return WeightRole.MOE_ROUTER if last in _ROUTER_NAMES else WeightRole.LINEAR


def _matrix_of(module: StoredModule, transposes: bool) -> StoredModule:
    return module if module.stack_size is None else module.expert(0, transposes)


def _quantized_online(
    profile: DeviceProfile, method: str, role: WeightRole, site: WeightSite, in_features: int
) -> QuantizedMatrix | None:
    quantize = online_quantizer(profile, method, role, site)
    return quantize([torch.zeros(8, in_features)]) if quantize else None


def describe_weights(
    config: VllmConfig,
    modules: Mapping[str, StoredModule],
    format: CheckpointFormat | None,
    profile: DeviceProfile,
    transposes: bool,
) -> WeightReport:
    """Choose each module's kernel, and add up one rank's share of the bytes.

    `transposes` says whether stacks of experts are stored as [num_experts, K, N].
    """
    layout, dtype, online = (
        layout_of(config),
        dtype_of(config),
        online_quant_method(config.model_config),
    )
    counts: Counter[tuple[str, str]] = Counter()
    # By the problem, without the name of the first module that has it.
    obstacles: dict[str, str] = {}
    quantized_online = cache(partial(_quantized_online, profile))
    total, num_layers = 0.0, config.model_config.get_total_num_hidden_layers()
    for name, module in modules.items():
        usage, outline = WeightUsage(dtype, _role_of(config, name)), None
        count = sum(math.prod(info.shape) for info in module.parts.values())
        shape = max((info.shape for info in module.parts.values()), key=math.prod)
        try:
            if format and format.is_quantized(module):
                format.check(module)
                matrix = _matrix_of(module, transposes)
                outline, shape = format.outline(matrix), format.shape(matrix)
                count = (module.stack_size or 1) * math.prod(shape)
            elif part := qweight_part(module):
                raise module.error(part, "is quantized, but no config says how")
        except StartupError as error:
            obstacles.setdefault(str(error).rpartition(name)[2], str(error))
            continue
        is_gemm = len(shape) > 1 and usage.role in dict(_DESCRIPTIONS)
        if online and is_gemm and not format:
            is_lm_head = usage.role is WeightRole.TIED_EMBEDDING or name.endswith("lm_head")
            # A layer's experts are all quantized alike.
            site = WeightSite(name.partition(".experts.")[0] + ".", num_layers, is_lm_head)
            outline = quantized_online(online, usage.role, site, shape[-1])
        form = (
            profile.weight_form(outline, usage)
            if len(shape) > 1
            else WeightForm("", 8 * dtype.itemsize)
        )
        if is_gemm:
            counts[dict(_DESCRIPTIONS)[usage.role], form.kernel] += count
        num_ranks = (
            layout.world_size
            if usage.role is WeightRole.EXPERTS
            else layout.tp_size * layout.pp_size
        )
        total += count * form.bits / 8 / num_ranks
    return WeightReport(counts, int(total), list(obstacles.values()))


def blank_weights(
    modules: Mapping[str, StoredModule],
    format: CheckpointFormat | None,
    dtype: torch.dtype,
    transposes: bool,
) -> Iterator[tuple[str, Tensor]]:
    """Yield what the loader would offer to the model, on the meta device, with only expert 0."""
    for name, module in modules.items():
        expert = name.partition(".experts.")[2].partition(".")[0]
        if expert.isdecimal() and int(expert):
            continue
        if not (format and format.is_quantized(module)):
            for part, info in module.parts.items():
                if not (format and format.hides_tensor(module, part)):
                    yield info.name, torch.empty(info.shape, dtype=info.dtype, device="meta")
            continue
        matrix = torch.empty(
            format.shape(_matrix_of(module, transposes)), dtype=dtype, device="meta"
        )
        if module.stack_size is None:
            yield f"{name}.weight", matrix
        else:
            yield name, (matrix.T if transposes else matrix).repeat(module.stack_size, 1, 1)
