"""Maps the modules that a LoRA adapter names to the model's fused, sharded layers.

The mapping comes from the load: an update belongs wherever its base weight was copied to.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from functools import reduce
from typing import Any, NamedTuple

from torch import nn
from transformers.conversion_mapping import get_checkpoint_conversion_mapping
from transformers.core_model_loading import WeightRenaming
from vllm.config import VllmConfig
from vllm.model_executor.layers.attention import MLAAttention
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.linear import LinearBase, QKVParallelLinear
from vllm.model_executor.layers.logits_processor import LogitsProcessor
from vllm.model_executor.layers.vocab_parallel_embedding import (
    ParallelLMHead,
    VocabParallelEmbedding,
)

from vllm_piton.plugin.attention.mla import LinearByHead
from vllm_piton.plugin.lora.base_matrix import (
    LM_HEAD,
    BaseMatrix,
    ColumnSample,
    MatrixKind,
    canonical_name,
    experts_name,
)
from vllm_piton.quant.matrix import Matrix

_EXPERT_MODULES = "experts", "gate_proj", "up_proj", "down_proj", "gate_up_proj", "w1", "w2", "w3"


class Submatrix(NamedTuple):
    """A rectangle of a weight [N, K]: `rows` are output channels, `columns` are input channels."""

    rows: range
    columns: range


class LoadedTensor(NamedTuple):
    """A checkpoint tensor, and the parameter rows that each part of it was copied to."""

    name: str
    shape: tuple[int, ...]
    destinations: list[tuple[nn.Parameter, range, Submatrix]]
    # Returns the tensor's values, if it can be read again.
    reread: Callable[[], Matrix] | None = None


class LoRATarget(NamedTuple):
    """One checkpoint weight's part of a linear layer on this rank, such as q_proj in qkv_proj.

    `name` is the weight's canonical name, and `submatrix` the rows and columns loaded from it.
    `outputs` is the range of the layer's output channels that they fill.
    """

    name: str
    submatrix: Submatrix
    outputs: range


class LoRATargets(NamedTuple):
    """Where LoRA applies on this rank."""

    # The slices of each linear layer, in output order.
    by_layer: dict[LinearBase, list[LoRATarget]]
    # The embeddings, logits processors, routed experts and pooler layers, and their matrices.
    by_module: dict[Any, BaseMatrix]
    # The base matrices, under every name that an adapter may use for them.
    matrices: dict[str, BaseMatrix]
    # Of an encoder-decoder model: the layers that run on one request's audio, before its step.
    encoder_layers: Collection[nn.Module] = ()


def _language_model(model: Any, config: VllmConfig) -> Any:
    has_tower = (
        config.model_config.is_multimodal_model and not config.model_config.is_encoder_decoder
    )
    return model.get_language_model() if has_tower else model


def _encoder_layers(model: Any, config: VllmConfig) -> set[nn.Module]:
    if not config.model_config.is_encoder_decoder:
        return set()
    crossing = (x.kv_proj for x in model.modules() if hasattr(x, "kv_proj"))
    return {*model.model.encoder.modules(), *crossing}


def _reordered_targets(
    layer: Any, value: LoRATarget, name: str, is_adapter_reordered: bool
) -> Iterator[tuple[LoRATarget, BaseMatrix]]:
    """Yield the targets for Q and K, whose origin is lost if the model has reordered their rows.

    `value` is the target for V, and `name` its name in transformers.
    """
    head_size, (kv_rows, columns) = layer.head_size, value.submatrix
    size = layer.num_heads * head_size
    parts = (
        ("q_proj", range(layer.tp_rank * size, (layer.tp_rank + 1) * size), 0),
        ("k_proj", kv_rows, size),
    )
    total_heads = layer.total_num_heads, layer.total_num_kv_heads
    for (part, rows, start), num_heads in zip(parts, total_heads, strict=True):
        matrix = BaseMatrix(
            name.replace("v_proj", part),
            (num_heads * head_size, len(columns)),
            deinterleaved_head_size=head_size * is_adapter_reordered,
        )
        outputs = range(start, start + len(rows))
        yield LoRATarget(matrix.name, Submatrix(rows, columns), outputs), matrix


def _pooler_modules(*models: Any) -> list[nn.Module]:
    """Return the modules that run after a step, on pooled hidden states."""
    heads = (getattr(x, name, None) for x in models for name in ("classifier", "score", "pooler"))
    return [*{layer: None for head in heads if head for layer in head.modules()}]


def _adaptable_layers(model: Any, config: VllmConfig) -> dict[nn.Parameter, LinearBase]:
    """Return the language model's linear layers, by weight."""
    inner = _language_model(model, config)
    absorbed = (x.kv_b_proj for x in inner.modules() if isinstance(x, MLAAttention))
    excluded = {*absorbed, *_pooler_modules(model, inner)}
    layers = (
        x for x in inner.modules() if isinstance(x, LinearBase) and not isinstance(x, LinearByHead)
    )
    return {x.weight: x for x in layers if x not in excluded and x.weight.dim() == 2}  # type: ignore[misc, operator]


def _adaptable_experts(model: Any, config: VllmConfig) -> dict[Any, BaseMatrix]:
    """Return the routed experts, unless they get other ranks' tokens or move between ranks."""
    parallel = config.parallel_config
    if (
        parallel.data_parallel_size * parallel.prefill_context_parallel_size > 1
        or parallel.enable_eplb
    ):
        return {}
    layers = (x for x in _language_model(model, config).modules() if isinstance(x, RoutedExperts))
    names = {layer: experts_name(layer.layer_name) for layer in layers}
    counts, matrices = Counter(names.values()), {}
    for layer, name in names.items():
        moe, kind = layer.moe_config, MatrixKind.EXPERTS
        if not moe.is_act_and_mul:
            kind = MatrixKind.UNGATED_EXPERTS
        elif layer.activation.value == "swigluoai":
            kind = MatrixKind.INTERLEAVED_EXPERTS
        size = moe.intermediate_size_per_partition * moe.tp_size
        if name and counts[name] == 1:
            matrices[layer] = BaseMatrix(
                name, (moe.num_logical_experts, size, moe.hidden_dim), kind
            )
    return matrices


def vocab_shapes(model: nn.Module) -> set[tuple[int, ...]]:
    """Return the shapes of the tensors that `find_lora_targets` reads again, to sample them."""
    layers = (x for x in model.modules() if isinstance(x, VocabParallelEmbedding))
    return {(x.org_vocab_size, x.embedding_dim) for x in layers}


def _vocab_matrices(
    model: Any, config: VllmConfig, sources: Mapping[nn.Parameter, dict[str, LoadedTensor]]
) -> Iterator[tuple[Any, BaseMatrix, Collection[str]]]:
    """Yield the token embedding and the logits processor, with their matrices and all names."""
    inner, vocab_size = _language_model(model, config), config.model_config.get_vocab_size()
    layers = (x for x in inner.modules() if isinstance(x, VocabParallelEmbedding))
    by_kind: dict[bool, Any] = {
        isinstance(x, ParallelLMHead): x
        for x in [x for x in layers if x.org_vocab_size == vocab_size][::-1]
    }

    def matrix_of(name: str, layer: Any, kind: MatrixKind) -> BaseMatrix:
        reread = next((x.reread for x in sources[layer.weight].values()), None)
        return BaseMatrix(
            name, (vocab_size, layer.embedding_dim), kind, reread and ColumnSample.of(reread())
        )

    embedding = by_kind.get(False)
    if embedding and (names := [name for name in sources[embedding.weight] if name != LM_HEAD]):
        yield embedding, matrix_of(names[0], embedding, MatrixKind.EMBEDDING), names
    processors = [x for x in inner.modules() if isinstance(x, LogitsProcessor)]
    if len(processors) == 1 and (lm_head := by_kind.get(True, embedding)):
        names = [
            x
            for x in sources[lm_head.weight]
            if not embedding or x not in sources[embedding.weight]
        ]
        yield processors[0], matrix_of(LM_HEAD, lm_head, MatrixKind.LINEAR), [LM_HEAD, *names]


def _pooler_matrices(
    model: Any, sources: Mapping[nn.Parameter, dict[str, LoadedTensor]]
) -> Iterator[tuple[Any, BaseMatrix, Collection[str]]]:
    """Yield the linear layers that the model's pooler runs, with their matrices and all names."""
    paths = {module: canonical_name(path) for path, module in model.named_modules()}
    for layer in _pooler_modules(model):
        if isinstance(layer, nn.Linear | LinearBase):
            weight: Any = layer.weight
            names = [*sources[weight]] or [paths[layer]]
            yield layer, BaseMatrix(names[0], tuple(weight.shape), MatrixKind.POOLER), names


def _transformers_renamer(model: Any, *model_types: str) -> Callable[[str], str]:
    """Return the map from a tensor's checkpoint name to its transformers name, which PEFT uses.

    It is that of the first of `model_types` for which transformers has one.
    """
    conversions = next(filter(None, map(get_checkpoint_conversion_mapping, model_types)), ())
    rules = [rule for rule in conversions if isinstance(rule, WeightRenaming)]
    of_mistral = getattr(model, "mistral_mapping", {})

    def rename(tensor: str) -> str:
        name = ".".join(of_mistral.get(part, part) for part in tensor.split("."))
        return reduce(lambda name, rule: rule.rename_source_key(name)[0], rules, name)

    return rename


def find_lora_targets(
    model: nn.Module, loaded: Iterable[LoadedTensor], config: VllmConfig
) -> LoRATargets:
    """Find the layers that adapters can update, within `--lora-target-modules` if that is set."""
    assert config.lora_config
    layers, target_modules = _adaptable_layers(model, config), config.lora_config.target_modules
    model_type = config.model_config.hf_text_config.model_type
    outer_type = config.model_config.hf_config.model_type
    rename = _transformers_renamer(_language_model(model, config), model_type, outer_type)
    by_layer: dict[LinearBase, list[LoRATarget]] = defaultdict(list)
    matrices: dict[str, BaseMatrix] = {}
    sources: dict[nn.Parameter, dict[str, LoadedTensor]] = defaultdict(dict)
    for source in loaded:
        name, alias = (
            canonical_name(x.removesuffix(".weight")) for x in (source.name, rename(source.name))
        )
        for parameter, outputs, submatrix in source.destinations:
            sources[parameter] |= {name: source, alias: source}
            if parameter in layers:
                by_layer[layers[parameter]].append(LoRATarget(name, submatrix, outputs))
                matrices[name] = matrices[alias] = BaseMatrix(name, source.shape)
    for layer, targets in by_layer.items():
        if not (isinstance(layer, QKVParallelLinear) and len(targets) == 1):
            continue
        aliases = [name for name, x in matrices.items() if x.name == targets[0].name]
        if "v_proj" in aliases[-1]:
            # Mistral's own layout is reordered into transformers', and Llama 4's out of it.
            is_llama4 = model_type.startswith("llama4")
            for target, matrix in list(
                _reordered_targets(layer, targets[0], aliases[-1], is_llama4)
            ):
                targets.append(target)
                matrices[matrix.name] = matrix

    def is_selected(names: Iterable[str]) -> bool:
        return not target_modules or any(x.rpartition(".")[2] in target_modules for x in names)

    def names_of(layer: LinearBase) -> list[str]:
        stored = {target.name for target in by_layer[layer]}
        return [layer.prefix, *(name for name, x in matrices.items() if x.name in stored)]

    selected = {
        layer: sorted(targets, key=lambda target: target.outputs.start)
        for layer, targets in by_layer.items()
        if not target_modules or is_selected(names_of(layer))
    }
    stored = {target.name for targets in selected.values() for target in targets}
    matrices = {name: x for name, x in matrices.items() if x.name in stored}
    by_module = _adaptable_experts(model, config) if is_selected(_EXPERT_MODULES) else {}
    matrices |= {matrix.name: matrix for matrix in by_module.values()}
    for module, matrix, names in (
        *_vocab_matrices(model, config, sources),
        *_pooler_matrices(model, sources),
    ):
        if is_selected(names):
            by_module[module] = matrix
            matrices |= dict.fromkeys(names, matrix)
    return LoRATargets(selected, by_module, matrices, _encoder_layers(model, config))
