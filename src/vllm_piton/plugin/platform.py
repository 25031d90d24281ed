"""`PitonPlatform`: the vLLM `Platform` through which vLLM finds all else in Piton.

vLLM loads this module in every process, whatever its release. So the hooks import the rest of the
plugin lazily, after the release has been checked.
"""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from vllm.platforms.interface import Platform, PlatformEnum

from vllm_piton.devices import identity_of, open_device
from vllm_piton.errors import StartupError
from vllm_piton.migration.translate import VARIABLE_PREFIXES, VARIABLES
from vllm_piton.plugin.compat.caller import is_called_by
from vllm_piton.plugin.compat.device_choice import ON_RAY_WORKER, chosen_device
from vllm_piton.plugin.compat.versions import require_supported_vllm
from vllm_piton.settings import Settings

if TYPE_CHECKING:
    from vllm.config import VllmConfig
    from vllm.config.kernel import IrOpPriorityConfig

    from vllm_piton.devices.interface.device import Device

_IDENTITY = identity_of(chosen_device())
_IR_OPERATORS = "rms_norm", "fused_add_rms_norm", "rotary_embedding"
# The ASGI middlewares that `vllm serve` gets by default.
MIDDLEWARES = (
    "vllm_piton.plugin.kv_connector.query_route.QueryMiddleware",
    "vllm_piton.plugin.lora.http_status.BlameBadAdapters",
    "vllm_piton.plugin.server.middleware.HealthMiddleware",
)


def _open_device() -> "Device":
    return open_device(chosen_device(), Settings())


@contextmanager
def _exit_without_traceback() -> Iterator[None]:
    """End the `vllm` command with the message and no traceback. A program gets the exception."""
    try:
        yield
    except StartupError as error:
        if Path(sys.argv[0]).name == "vllm":
            raise SystemExit(f"Piton cannot start: {error}") from None
        raise


def _checked_model_name(name: str) -> str:
    with _exit_without_traceback():
        require_supported_vllm()
        from vllm_piton.plugin.config.preflight import require_model
        from vllm_piton.plugin.gguf.names import offline_path_of

        require_model(name, sys.argv)
        return offline_path_of(name, sys.argv)


def _extend_parser(parser: Any) -> None:
    """Extend vLLM's argument parser. Nothing is checked yet, as this may be for `--help`."""
    for action in parser._actions:
        # No later hook sees the model's name before vLLM has failed on a wrong one.
        if action.dest == "model_tag":
            action.type = _checked_model_name
        # `--middleware` appends to the default. `vllm snapshot` refuses any middleware.
        elif action.dest == "middleware" and "snapshot" not in parser.prog:
            action.default = list(MIDDLEWARES)


class PitonPlatform(Platform):
    """vLLM's out-of-tree platform for the CPU or an Ascend NPU, as `chosen_device` says."""

    _enum = PlatformEnum.OOT
    device_name = device_type = _IDENTITY.torch_type
    dispatch_key = _IDENTITY.dispatch_key
    dist_backend = "gloo"
    device_control_env_var = _IDENTITY.visible_variable or Platform.device_control_env_var
    # Each Ray worker looks up its ids of this resource, and Ray gives no ids for CPUs.
    ray_device_key = "NPU" if os.environ.get(ON_RAY_WORKER) else _IDENTITY.resource
    ray_noset_device_env_vars = [f"RAY_EXPERIMENTAL_NOSET_{device_control_env_var}"]  # noqa: RUF012
    simple_compile_backend = "eager"

    @property
    def supported_dtypes(self) -> list[torch.dtype]:
        # vLLM fails obscurely if no listed dtype suits the model. The worker's error is clearer.
        return list(dict.fromkeys([*_open_device().dtypes, torch.float32]))

    def is_cpu(self) -> bool:
        """Pass for vLLM's CPU platform in two checks.

        One refuses ungated experts elsewhere. The other empties an accelerator's cache at
        shutdown, which fails in the CPU build of torch.
        """
        return is_called_by("FusedMoEConfig.__post_init__") or (
            is_called_by("cleanup_dist_env_and_memory")
            and torch.accelerator.current_accelerator() is None
        )

    def uses_host_device_handling(self) -> bool:
        """Have vLLM leave `DeviceConfig.device` unset while torch does not know the device type.

        vLLM builds a default `DeviceConfig` for its command line, before any hook in which Piton
        could load torch-npu or say that it is missing.
        """
        try:
            torch.device(self.device_type)
        except RuntimeError:
            return True
        return False

    @classmethod
    def pre_register_and_update(cls, parser: Any = None) -> None:
        """Extend vLLM's command line or, with no `parser`, prepare the engine's arguments.

        vLLM makes the second call at the top of `EngineArgs.create_engine_config`.
        """
        if parser is not None:
            _extend_parser(parser)
            return
        with _exit_without_traceback():
            require_supported_vllm()
            # Before vLLM names the device to torch, which may not know its type yet.
            _open_device()
            from vllm_piton.plugin.engine.configure import before_engine_config

            before_engine_config()

    @classmethod
    def apply_config_platform_defaults(cls, vllm_config: "VllmConfig") -> None:
        """Run Piton's start-up checks, and select its worker, scheduler and executor."""
        from vllm_piton.plugin.engine.configure import configure

        with _exit_without_traceback():
            configure(vllm_config)

    @classmethod
    def validate_environ(cls, hard_fail: bool) -> None:
        """Hide the `VLLM_*` variables that only Piton reads, which vLLM would call unknown."""
        names = [x for x in os.environ if x in VARIABLES or x.startswith(VARIABLE_PREFIXES)]
        hidden = {name: os.environ.pop(name) for name in names}
        try:
            super().validate_environ(hard_fail)
        finally:
            os.environ.update(hidden)

    @classmethod
    def validate_request(cls, processed_inputs: Any, params: Any) -> None:
        """Refuse, in the front end, parameters that cannot be sent to the engine core."""
        from vllm.pooling_params import PoolingParams

        from vllm_piton.plugin.compat.offline_errors import report_pooling_errors
        from vllm_piton.plugin.forward.request_table import validate_sampling_params

        validate_sampling_params(params)
        if isinstance(params, PoolingParams):
            report_pooling_errors()

    @classmethod
    def get_attn_backend_cls(
        cls, selected_backend: Any, attn_selector_config: Any, num_heads: int | None = None
    ) -> str:
        if attn_selector_config.use_sparse:
            return "vllm_piton.plugin.attention.mla.PitonDSABackend"
        if attn_selector_config.use_mla:
            return "vllm_piton.plugin.attention.mla.PitonMLABackend"
        return "vllm_piton.plugin.attention.backend.PitonAttentionBackend"

    @classmethod
    def get_mla_prefill_backend_cls(cls, mla_selector_config: Any) -> Any:
        from vllm_piton.plugin.attention.mla import NoMLAPrefillBackend

        return NoMLAPrefillBackend

    @classmethod
    def get_device_communicator_cls(cls) -> str:
        return "vllm_piton.plugin.engine.distributed_init.PitonCommunicator"

    @classmethod
    def supports_eplb(cls) -> bool:
        return True

    @classmethod
    def import_ir_kernels(cls) -> None:
        """Register Piton's implementations of vLLM's IR operators."""
        import vllm_piton.plugin.layers.basic  # noqa: F401

    @classmethod
    def get_default_ir_op_priority(cls, vllm_config: "VllmConfig") -> "IrOpPriorityConfig":
        from vllm.config.kernel import IrOpPriorityConfig

        priorities = {name: ["piton", "native"] for name in _IR_OPERATORS}
        return IrOpPriorityConfig.with_default(["native"], **priorities)

    @classmethod
    def import_kernels(cls) -> None:
        """Import nothing: vLLM's compiled kernels are for CUDA."""

    @classmethod
    def get_device_name(cls, device_id: int = 0) -> str:
        return cls.device_name

    @classmethod
    def set_device(cls, device: torch.device) -> None:
        torch.get_device_module(device).set_device(device)

    @classmethod
    def manual_seed_all(cls, seed: int) -> None:
        """Do nothing: `torch.manual_seed` has already seeded every device."""

    @classmethod
    def is_pin_memory_available(cls) -> bool:
        return False

    def is_sleep_mode_available(self) -> bool:
        return True

    @classmethod
    def update_block_size_for_backend(cls, vllm_config: "VllmConfig") -> None:
        """Leave a hybrid model's block size to the worker, whose device knows the page size."""
        if not vllm_config.model_config.is_hybrid:
            super().update_block_size_for_backend(vllm_config)

    @classmethod
    def current_device(cls) -> torch.device:
        """Return the CPU: some layers create parameters here, and all weights load on the host."""
        return torch.device("cpu")

    @classmethod
    def support_hybrid_kv_cache(cls) -> bool:
        return True
