"""Runs the checks of `piton check`, and writes its report."""

from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

from vllm import EngineArgs
from vllm.config import VllmConfig
from vllm.entrypoints.cli.serve import make_arg_parser
from vllm.utils.argparse_utils import FlexibleArgumentParser

from vllm_piton.devices import profile_of
from vllm_piton.devices.interface.profile import DeviceProfile
from vllm_piton.errors import Obstacles, StartupError, collecting
from vllm_piton.kv_cache.budget import (
    MemoryDemand,
    format_bytes,
    kv_cache_bytes,
    require_memory_for_weights,
)
from vllm_piton.plugin.attention.kv_cache import kv_cache_layers
from vllm_piton.plugin.compat.saved_layouts import orient_experts
from vllm_piton.plugin.config.parallel import layout_of
from vllm_piton.plugin.config.preflight import dtype_of, require_model
from vllm_piton.plugin.config.quantization import quant_format_of
from vllm_piton.plugin.config.weight_sizes import loaded_tensors, stored_tensors
from vllm_piton.plugin.gguf.names import offline_path_of
from vllm_piton.plugin.gguf.stand_in import open_gguf_models
from vllm_piton.plugin.tools.check.model import blank_model, kv_cache_bytes_of_request, try_weights
from vllm_piton.plugin.tools.check.weights import WeightReport, blank_weights, describe_weights
from vllm_piton.quant.checkpoint import group_by_module
from vllm_piton.quant.safetensors_reader import TensorInfo
from vllm_piton.settings import CHIP, NOTES, read_settings

_USAGE = "piton check MODEL [--chip CHIP] [--memory GIB] [the flags of vllm serve]"


class Report(NamedTuple):
    """What `piton check` has found: facts by their headings, and all that prevents a start."""

    facts: dict[str, str]
    obstacles: list[str]
    # What a start would log about the launch line.
    notes: list[str]

    def __str__(self) -> str:
        lines = [
            f"{heading + ':':<12}{text}".replace("\n", "\n" + " " * 12)
            for heading, text in self.facts.items()
        ]
        lines += [""] * bool(self.notes) + [f"Note: {x}" for x in dict.fromkeys(self.notes)]
        if not self.obstacles:
            return "\n".join([*lines, "", "Piton found no obstacle."])
        count = "1 obstacle" if len(self.obstacles) == 1 else f"{len(self.obstacles)} obstacles"
        return "\n".join(
            [*lines, "", f"Piton found {count}:", *(f"- {x}" for x in self.obstacles)]
        ).lstrip()


def check(
    model: str, flags: list[str], device: str, chip: str | None, memory_bytes: int | None
) -> Report:
    """Check `model` with `vllm serve`'s `flags`, for the device of this name or an Ascend `chip`.

    `memory_bytes` replaces the memory that the device has.
    """
    report = Report({}, [], [])
    with collecting(report.obstacles), TemporaryDirectory() as scratch:
        require_model(model, flags)
        arguments = _parse(offline_path_of(model, flags), flags)
        report.notes.extend(open_gguf_models(arguments, Path(scratch)))
        settings, given = read_settings(arguments.additional_config)
        report.obstacles.extend(given.problems)
        profile = profile_of(device, chip, settings)
        if memory_bytes:
            profile.memory = replace(profile.memory, total=memory_bytes, available=memory_bytes)
        other_device = profile.no_effect_notes(settings)
        config = _config_of(arguments, profile, report.obstacles)
        additional: Any = config.additional_config
        report.notes.extend([*additional[NOTES], *other_device])
        model_config, layout = config.model_config, layout_of(config)
        dtype = str(model_config.dtype).removeprefix("torch.")
        report.facts["Model"] = (
            f"{model_config.architecture} in {dtype}, up to {model_config.max_model_len:,} tokens"
        )
        report.facts["Device"] = (
            f"{profile.name}, {layout.world_size} rank{'s' * (layout.world_size > 1)}"
        )
        _check_model(config, profile, report)
    return report


def _parse(model: str, flags: list[str]) -> EngineArgs:
    parser: Any = make_arg_parser(FlexibleArgumentParser(prog="piton check", usage=_USAGE))
    parsed = parser.parse_args([model, *flags])
    # With a worker of its own, the config is not checked against this host's memory.
    parsed.model, parsed.worker_cls = model, "none"
    return EngineArgs.from_cli_args(parsed)


def _config_of(arguments: EngineArgs, profile: DeviceProfile, obstacles: list[str]) -> VllmConfig:
    arguments.additional_config |= {CHIP: profile.chip}
    if arguments.dtype == "auto" and len(profile.dtypes) == 1:
        arguments.dtype = profile.dtypes[0]  # type: ignore[assignment]
    try:
        config = arguments.create_engine_config()
    except Obstacles as found:
        if not isinstance(found.config, VllmConfig):
            raise
        config = found.config
        obstacles += [x for x in found.reasons if x not in obstacles]
    except StartupError:
        raise
    except Exception as error:
        raise StartupError(f"vLLM refuses this model or these flags: {_cause(error)}") from error
    return config


def _cause(error: Exception) -> str:
    details: Callable[[], Any] | None = getattr(error, "errors", None)
    text = details()[0]["msg"].removeprefix("Value error, ") if details else str(error)
    return " ".join(text.split())[:400] or type(error).__name__


def _check_model(config: VllmConfig, profile: DeviceProfile, report: Report) -> None:
    model_config, format, modules = config.model_config, None, {}
    tensors: dict[str, TensorInfo] = {}
    with collecting(report.obstacles):
        format = quant_format_of(model_config)
        tensors = stored_tensors(model_config)
        modules = group_by_module(loaded_tensors(model_config, tensors, if_unsure=True))
    weights, kv_bytes = None, 0
    with collecting(report.obstacles):
        try:
            with blank_model(config) as model:
                transposes = orient_experts(model, tensors)
                weights = describe_weights(config, modules, format, profile, transposes)
                report.facts["Attention"] = _describe_attention(config)
                if modules and not weights.obstacles:
                    with collecting(report.obstacles):
                        sure = group_by_module(loaded_tensors(model_config, tensors, False))
                        blanks = blank_weights(sure, format, dtype_of(config), transposes)
                        try_weights(model, model_config.hf_text_config.model_type, blanks)
                kv_bytes = kv_cache_bytes_of_request(config, profile)
        except StartupError:
            raise
        except Exception as error:
            raise StartupError(f"vLLM cannot build this model here: {_cause(error)}") from error
    weights = weights or describe_weights(config, modules, format, profile, False)
    report.obstacles.extend(weights.obstacles)
    if modules:
        _check_memory(config, profile, weights, kv_bytes, report)
    else:
        report.facts["Weights"] = "not checked, for lack of safetensors headers"


def _describe_attention(config: VllmConfig) -> str:
    kinds = Counter(_attention_kind(layer) for layer in kv_cache_layers(config).values())
    cache_dtype = config.cache_config.cache_dtype
    suffix = "" if cache_dtype == "auto" else f", with the KV cache in {cache_dtype}"
    return (
        ", ".join(f"{count} {kind}" for kind, count in kinds.items()) + suffix
        if kinds
        else "without a KV cache"
    )


def _attention_kind(layer: Any) -> str:
    spec = layer.impl.spec
    if getattr(layer.impl, "is_sparse", False):
        return "DSA"
    if kind := type(spec).__name__.removesuffix("LayerSpec"):
        return kind
    if spec.is_cross or hasattr(layer, "attention_chunk_size"):
        return "cross" if spec.is_cross else "chunked"
    return "sliding-window" if spec.sliding_window else "full"


def _check_memory(
    config: VllmConfig, profile: DeviceProfile, weights: WeightReport, kv_bytes: int, report: Report
) -> None:
    report.facts["Weights"] = "\n".join(
        f"{kind}, {count / 1e6:,.1f} M: {kernel}"
        for (kind, kernel), count in weights.counts.most_common()
    )
    memory, cache = profile.memory, config.cache_config
    if not memory.dedicated:
        # The ranks of a host share its memory.
        count = max(layout_of(config).world_size // config.parallel_config.nnodes, 1)
        memory = replace(memory, total=memory.total // count, available=memory.available // count)
    report.facts["Memory"] = (
        f"for each rank, of {format_bytes(memory.available)} available: "
        f"weights {format_bytes(weights.rank_bytes)}, "
        f"KV cache of one full-length request {format_bytes(kv_bytes)}, and a step's activations"
    )
    # Weights that do not fit are left out below, to tell whether the KV cache alone would.
    weight_bytes = 0
    with collecting(report.obstacles):
        require_memory_for_weights(weights.rank_bytes, memory)
        weight_bytes = weights.rank_bytes
    with collecting(report.obstacles):
        kv_cache_bytes(
            memory.after_loading(weight_bytes),
            MemoryDemand(weight_bytes, profile.scratch_bytes, kv_bytes),
            cache.kv_cache_memory_bytes,
            cache.gpu_memory_utilization,
            config.model_config.original_max_model_len == -1,
        )
