"""The schema of `--additional-config`: Piton's settings. See docs/reference/settings.md."""

import difflib
from collections.abc import Callable, Iterable, Mapping
from typing import Annotated, Any, Literal, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from vllm_piton import migration
from vllm_piton.errors import StartupError

Ratio = Annotated[float, Field(ge=0, le=1)]
Count = Annotated[int, Field(ge=0)]


class SettingsModel(BaseModel):
    """Base of the settings records: frozen, and with no coercion between types."""

    model_config = ConfigDict(frozen=True, strict=True)


SettingsT = TypeVar("SettingsT", bound=SettingsModel)


class AttentionPrefetchRatios(SettingsModel):
    """The fraction of each attention projection's weight to prefetch."""

    qkv: Ratio = 1.0
    o: Ratio = 1.0


class MLPPrefetchRatios(SettingsModel):
    """The fraction of each dense MLP projection's weight to prefetch."""

    gate_up: Ratio = 1.0
    down: Ratio = 1.0


class MoEPrefetchRatios(SettingsModel):
    """The fraction of the MoE experts' weight to prefetch."""

    gate_up: Ratio = 0.8


class PrefetchRatios(SettingsModel):
    """The fraction of each kind of weight to prefetch, from 0 to 1."""

    attn: AttentionPrefetchRatios = AttentionPrefetchRatios()
    mlp: MLPPrefetchRatios = MLPPrefetchRatios()
    moe: MoEPrefetchRatios = MoEPrefetchRatios()


class WeightPrefetchConfig(SettingsModel):
    """`weight_prefetch_config`: on an NPU, fetch weights ahead of the GEMMs that read them."""

    enabled: bool = False
    prefetch_ratio: PrefetchRatios = PrefetchRatios()


class FinegrainedTPConfig(SettingsModel):
    """`finegrained_tp_config`: over how many DP ranks each kind of layer is sharded.

    0 and 1 both mean no such sharding.
    """

    lmhead_tensor_parallel_size: Count = 0
    embedding_tensor_parallel_size: Count = 0
    oproj_tensor_parallel_size: Count = 0
    mlp_tensor_parallel_size: Count = 0
    olora_tensor_parallel_size: Count = 0


# The process groups that `hccl_buffer_megabytes` can size.
Purpose = Literal[
    "tensor", "data", "balancing", "head", "embedding", "o_proj", "o_proj_rows", "mlp",
    "layer_sharding", "context", "cache",
]  # fmt: skip


class Settings(SettingsModel):
    """The parsed `--additional-config`. docs/reference/settings.md describes each field."""

    enable_graph_mode: bool | None = None
    fixed_draft_length: bool = False
    recompute_scheduler_enable: bool = False

    enable_flashcomm1: bool = False
    enable_sp_by_pass: bool = False
    finegrained_tp_config: FinegrainedTPConfig = FinegrainedTPConfig()
    enable_flashcomm2_parallel_size: Count = 0
    enable_shared_expert_dp: bool = False
    layer_sharding: list[str] | None = None
    enable_matmul_allreduce: bool = False
    enable_dsa_cp: bool = False

    cpu_instruction_set: Literal[
        "auto", "avx512_bf16", "avx512_vnni", "avx512", "avx2",
        "neon_bf16", "neon_dot", "neon", "portable",
    ] = "auto"  # fmt: skip
    cpu_threads: int | None = Field(default=None, ge=1, le=1024)
    compress_weights: bool | None = None

    weight_nz_mode: int = Field(default=1, ge=0, le=2)
    weight_prefetch_config: WeightPrefetchConfig = WeightPrefetchConfig()
    multistream_overlap_shared_expert: bool = True
    enable_cpu_binding: bool = True
    npu_graph_sizes: list[Annotated[int, Field(ge=1, le=4096)]] | None = None
    npu_graph_prefills: bool = False
    enable_mc2_hierarchy_comm: bool = False
    hccl_buffer_megabytes: dict[Purpose, Annotated[int, Field(ge=1)]] = {}

    @property
    def sequence_parallel(self) -> bool:
        """Whether any of the settings that imply sequence parallelism is on."""
        return self.enable_flashcomm1 or self.enable_sp_by_pass or self.enable_shared_expert_dp

    def without_nz(self) -> "Settings":
        """Return a copy with `weight_nz_mode` 0, as if that were the default."""
        return self.model_construct(self.model_fields_set, **dict(self) | {"weight_nz_mode": 0})

    def for_drafter(self) -> dict[str, Any]:
        """Return the `--additional-config` of the draft model.

        Of the fine-grained TP sizes, it keeps those of the layers that a drafter may share with its
        target: the embedding and the `lm_head`.
        """
        shared_layers = {"lmhead_tensor_parallel_size", "embedding_tensor_parallel_size"}
        kept = dict.fromkeys(("enable_matmul_allreduce", "recompute_scheduler_enable"), True)
        values = self.model_dump(include={"finegrained_tp_config": shared_layers, **kept})
        # If the key were missing, VLLM_ASCEND_ENABLE_FLASHCOMM1 could turn it on.
        return values | {"enable_flashcomm1": False}

    def no_effect_notes(self, keys: Iterable[str], device: str) -> list[str]:
        """Return a log line for each of `keys` that is set, saying that `device` ignores it."""
        return [f"{key} has no effect on {device}." for key in keys if key in self.model_fields_set]


CPU_SETTINGS = ("cpu_instruction_set", "cpu_threads", "compress_weights")
NPU_SETTINGS = (
    "weight_nz_mode",
    "weight_prefetch_config",
    "multistream_overlap_shared_expert",
    "enable_cpu_binding",
    "npu_graph_sizes",
    "npu_graph_prefills",
    "enable_mc2_hierarchy_comm",
    "hccl_buffer_megabytes",
)
# Not a setting: the key under which the front end tells the workers how many DP engines share their
# host. vLLM tells each engine of a dense model that it is the only one.
ENGINES_ON_HOST = "_engines_on_host"


def _require_known_keys(
    values: Mapping[str, Any], schema: type[SettingsModel], flag: str, prefix: str = ""
) -> None:
    known = [prefix + name for name in schema.model_fields]
    for key, value in values.items():
        if key not in schema.model_fields:
            (nearest,) = difflib.get_close_matches(f"{prefix}{key}", known, n=1, cutoff=0)
            raise StartupError(
                f"{flag} has no setting {f'{prefix}{key}'!r}. Did you mean "
                f"{nearest!r}? The settings are: {', '.join(known)}."
            )
        default = schema.model_fields[key].default
        if isinstance(default, SettingsModel) and isinstance(value, Mapping):
            _require_known_keys(value, type(default), flag, f"{prefix}{key}.")


def parse_model(
    schema: type[SettingsT],
    values: Mapping[str, Any],
    flag: str,
    origin_of: Callable[[str], str] | None = None,
) -> SettingsT:
    """Validate `values` against `schema`, or raise a `StartupError` that names the wrong key.

    The error blames `flag`, unless `origin_of` names another source for the key.
    """
    _require_known_keys(values, schema, flag)
    try:
        return schema(**values)
    except ValidationError as invalid:
        error = invalid.errors()[0]
        key = ".".join(map(str, error["loc"]))
        origin = origin_of(key) if origin_of else flag
        raise StartupError(f"{origin} sets {key} to {error['input']!r}. {error['msg']}.") from None


def parse_settings(additional_config: object) -> Settings:
    """Parse `--additional-config`, together with vllm-ascend's environment variables."""
    if not isinstance(additional_config, Mapping):
        raise StartupError(f"--additional-config must be a JSON object, not {additional_config!r}.")
    values = migration.to_piton_settings(additional_config)
    values.pop(ENGINES_ON_HOST, None)
    return parse_model(
        Settings,
        values,
        "--additional-config",
        lambda key: migration.origin_of(key, additional_config),
    )
