"""The schema of `--additional-config`: Piton's settings. See docs/reference/settings.md."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Annotated, Any, Literal, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from vllm_piton.errors import Obstacles, StartupError
from vllm_piton.migration import translate
from vllm_piton.migration.entry import Entry
from vllm_piton.migration.translate import Translation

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


class AscendEPLBConfig(SettingsModel):
    """`eplb_config`: vllm-ascend's spelling of `--enable-eplb` and `--eplb-config`."""

    dynamic_eplb: bool = False
    num_redundant_experts: Count = 0
    expert_heat_collection_interval: int = Field(default=600, ge=1)
    algorithm_execution_interval: Count = 50


class RLConfig(SettingsModel):
    """`rl_config`: vllm-ascend's switch for serving a trainer."""

    enabled: bool = False
    enable_batch_invariant: bool = False


# The process groups that `hccl_buffer_megabytes` can size.
Purpose = Literal[
    "tensor", "data", "balancing", "head", "embedding", "o_proj", "o_proj_rows", "mlp",
    "layer_sharding", "context", "cache", "fused_experts",
]  # fmt: skip


class Settings(SettingsModel):
    """The parsed `--additional-config`. docs/reference/settings.md describes each field."""

    enable_graph_mode: bool | None = None
    self_drafting: bool | None = None
    fixed_draft_length: bool = False
    prefill_tokens_beside_decode: Count | None = None
    recompute_scheduler_enable: bool = False
    kv_store_dir: str | None = Field(default=None, pattern=r"^[^\x00]+$")
    # `--kv-offloading-size` is moved here.
    kv_offloading_size: float = Field(default=0, ge=0, le=1 << 20)
    kv_store_gib: float = Field(default=50, gt=0, le=1 << 30)

    enable_flashcomm1: bool = False
    enable_sp_by_pass: bool = False
    finegrained_tp_config: FinegrainedTPConfig = FinegrainedTPConfig()
    enable_flashcomm2_parallel_size: Count = 0
    enable_shared_expert_dp: bool = False
    layer_sharding: list[str] | None = None
    enable_matmul_allreduce: bool = False
    enable_dsa_cp: bool = False

    # These stand for flags of vLLM.
    eplb_config: AscendEPLBConfig = AscendEPLBConfig()
    rl_config: RLConfig = RLConfig()
    enable_sparse_li_c8: bool = False
    enable_sparse_sfa_c8: bool = False

    cpu_instruction_set: Literal[
        "auto", "amx", "avx512_bf16", "avx512_vnni", "avx512", "avx_vnni", "avx2",
        "neon_i8mm", "neon_bf16", "neon_dot", "neon", "portable",
    ] = "auto"  # fmt: skip
    cpu_threads: int | None = Field(default=None, ge=1, le=1024)
    cpu_bind: str = "auto"
    cpu_reserved_cores: Count = 0
    cpu_kv_cache_gib: Count = 0
    compress_weights: bool | None = None
    weight_cache_gib: float = Field(default=50, ge=0, allow_inf_nan=False)
    always_share_weights: bool = False

    weight_nz_mode: int = Field(default=1, ge=0, le=2)
    weight_prefetch_config: WeightPrefetchConfig = WeightPrefetchConfig()
    multistream_overlap_shared_expert: bool = True
    enable_cpu_binding: bool = True
    npu_graph_sizes: list[Annotated[int, Field(ge=1, le=4096)]] | None = None
    npu_graph_prefills: bool = False
    enable_mc2_hierarchy_comm: bool = False
    enable_fused_mc2: bool = False
    hccl_buffer_megabytes: dict[Purpose, Annotated[int, Field(ge=1)]] = {}

    @property
    def sequence_parallel(self) -> bool:
        """Whether any of the settings that imply sequence parallelism is on."""
        for_dsa = self.enable_dsa_cp and "enable_flashcomm1" not in self.model_fields_set
        return any(
            (self.enable_flashcomm1, self.enable_sp_by_pass, self.enable_shared_expert_dp, for_dsa)
        )

    @property
    def asks_for_batch_invariance(self) -> bool:
        """Whether `rl_config` stands for `VLLM_BATCH_INVARIANT=1`."""
        return self.rl_config.enabled and self.rl_config.enable_batch_invariant

    def without_nz(self) -> "Settings":
        """Return a copy with `weight_nz_mode` 0, as if that were the default."""
        return self.model_construct(self.model_fields_set, **dict(self) | {"weight_nz_mode": 0})

    def with_defaults(self, keys: Iterable[str]) -> "Settings":
        """Return a copy in which `keys` are set to their defaults."""
        return self.model_copy(update={key: Settings.model_fields[key].default for key in keys})

    def as_additional_config(self) -> dict[str, Any]:
        """Return the `--additional-config` that gives these settings in the same environment."""
        return self.model_dump(include=self.model_fields_set)

    def for_drafter(self) -> dict[str, Any]:
        """Return the `--additional-config` of the draft model.

        Of the fine-grained TP sizes, it keeps those of the layers that a drafter may share with its
        target: the embedding and the `lm_head`.
        """
        shared_layers = {"lmhead_tensor_parallel_size", "embedding_tensor_parallel_size"}
        kept = dict.fromkeys(("enable_matmul_allreduce", "recompute_scheduler_enable"), True)
        values = self.model_dump(include={"finegrained_tp_config": shared_layers, **kept})
        # If these keys were missing, vllm-ascend's variables could turn them on.
        return values | {"enable_flashcomm1": False, "enable_fused_mc2": False}

    def no_effect_notes(self, keys: Iterable[str], device: str) -> list[str]:
        """Return a log line for each of `keys` that is set, saying that `device` ignores it."""
        given = (key for key in keys if key in self.model_fields_set)
        return [f"{translate.with_variable(key)} has no effect on {device}." for key in given]


CPU_SETTINGS = (
    "cpu_instruction_set",
    "cpu_threads",
    "cpu_bind",
    "cpu_reserved_cores",
    "cpu_kv_cache_gib",
    "compress_weights",
    "weight_cache_gib",
    "always_share_weights",
)
NPU_SETTINGS = (
    "weight_nz_mode",
    "weight_prefetch_config",
    "multistream_overlap_shared_expert",
    "enable_cpu_binding",
    "npu_graph_sizes",
    "npu_graph_prefills",
    "enable_mc2_hierarchy_comm",
    "enable_fused_mc2",
    "hccl_buffer_megabytes",
)
# Not a setting: the key under which the front end tells the workers how many DP engines share their
# host. vLLM tells each engine of a dense model that it is the only one.
ENGINES_ON_HOST = "_engines_on_host"
# Not a setting: the key of the notes on the launch line, for the log and `piton check`.
NOTES = "_notes"
# Not a setting: the key of the chip that `piton check` asks about, on the CPU's platform.
CHIP = "_chip"


_FLAG = "--additional-config"


def _unknown_keys(
    values: Mapping[str, Any], schema: object, table: Collection[Entry], prefix: str = ""
) -> Iterator[str]:
    """Yield the end of an error for each key that neither the schema nor the table has."""
    fields = getattr(schema, "model_fields", {})
    known = {*fields, *translate.keys_under(prefix, table)}
    for key, value in values.items():
        path, default = f"{prefix}{key}", fields[key].default if key in fields else None
        if key not in known:
            yield f"has no setting {path!r}.{translate.suggestion(str(key), known, prefix)}"
        elif key not in fields and not isinstance(value, Mapping):
            yield f"sets {path} to {value!r}. Set it to an object."
        elif isinstance(value, Mapping) and (key not in fields or isinstance(default, BaseModel)):
            yield from _unknown_keys(value, type(default), table, f"{path}.")


def validated(
    schema: type[SettingsT], given: Translation, flag: str, table: Collection[Entry] = ()
) -> SettingsT:
    """Return the settings in `given`, which `table` has translated from the value of `flag`.

    A wrong key is moved from `given.values` to `given.problems`, and has its default in the result.
    """
    given.problems += (f"{flag} {x}" for x in _unknown_keys(given.values, schema, table))
    given.values = {key: x for key, x in given.values.items() if key in schema.model_fields}
    try:
        return schema(**given.values)
    except ValidationError as invalid:
        for error in invalid.errors():
            key = ".".join(map(str, error["loc"]))
            origin = given.variables.get(key, flag)
            given.problems.append(f"{origin} sets {key} to {error['input']!r}. {error['msg']}.")
            given.values.pop(str(error["loc"][0]), None)
    return schema(**given.values)


def parse_model(schema: type[SettingsT], values: Mapping[str, Any], flag: str) -> SettingsT:
    """Validate the value of `flag` against `schema`, or raise `StartupError` with each problem."""
    settings = validated(schema, given := Translation(dict(values)), flag)
    if given.problems:
        raise Obstacles(given.problems)
    return settings


def read_settings(additional_config: object) -> tuple[Settings, Translation]:
    """Return the valid settings of `--additional-config` and the environment, and what else is."""
    if not isinstance(additional_config, Mapping):
        raise StartupError(f"{_FLAG} must be a JSON object, not {additional_config!r}.")
    given = translate.translate_settings(additional_config)
    for key in (ENGINES_ON_HOST, CHIP):
        given.values.pop(key, None)
    if isinstance(earlier := given.values.pop(NOTES, None), list):
        given.notes[:0] = map(str, earlier)
    return validated(Settings, given, _FLAG, translate.SETTINGS), given


def parse_settings(additional_config: object) -> Settings:
    """Return the settings, or raise `StartupError` with each problem of `read_settings`."""
    settings, given = read_settings(additional_config)
    if given.problems:
        raise Obstacles(given.problems)
    return settings
