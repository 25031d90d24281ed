"""The platform class.

vLLM loads it in every process, of any release, so it imports the rest only once that is checked.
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
from vllm_piton.migration import SETTING_BY_ENV_VAR
from vllm_piton.plugin.compat.device_choice import ON_RAY_WORKER, chosen_device
from vllm_piton.plugin.compat.versions import VERSION_ENV_VAR, require_supported_vllm
from vllm_piton.settings import Settings

if TYPE_CHECKING:
    from vllm.config import VllmConfig
    from vllm.config.kernel import IrOpPriorityConfig

    from vllm_piton.devices.interface.device import Device

_IDENTITY = identity_of(chosen_device())
_IR_OPERATORS = "rms_norm", "fused_add_rms_norm", "rotary_embedding"


def _device() -> "Device":
    return open_device(chosen_device(), Settings())


@contextmanager
def _one_message() -> Iterator[None]:
    """Ends the `vllm` command with the message alone. A program gets the exception."""
    try:
        yield
    except StartupError as error:
        if Path(sys.argv[0]).name == "vllm":
            raise SystemExit(f"Piton cannot start: {error}") from None
        raise


def _checked_model(name: str) -> str:
    with _one_message():
        require_supported_vllm()
        from vllm_piton.plugin.config.preflight import require_model

        require_model(name, sys.argv)
    return name


class PitonPlatform(Platform):
    _enum = PlatformEnum.OOT
    device_name = device_type = _IDENTITY.torch_type
    dispatch_key = _IDENTITY.dispatch_key
    dist_backend = "gloo"
    device_control_env_var = _IDENTITY.visible_variable or Platform.device_control_env_var
    # Each of vLLM's workers on Ray looks up its ids of this resource, and Ray has none for cores.
    ray_device_key = "NPU" if os.environ.get(ON_RAY_WORKER) else _IDENTITY.resource
    ray_noset_device_env_vars = [f"RAY_EXPERIMENTAL_NOSET_{device_control_env_var}"]  # noqa: RUF012
    simple_compile_backend = "eager"

    @property
    def supported_dtypes(self) -> list[torch.dtype]:
        # vLLM fails on a list with no type for the model. The worker's refusal names the chip.
        return list(dict.fromkeys([*_device().dtypes, torch.float32]))

    @classmethod
    def pre_register_and_update(cls, parser: Any = None) -> None:
        if parser is None:
            with _one_message():
                require_supported_vllm()
                # Before vLLM names the device to torch, which may not know it yet.
                _device()
                from vllm_piton.plugin.engine.configure import prepare_arguments

                # The one hook before vLLM reads config.json is not given the engine's arguments.
                prepare_arguments(sys._getframe(1).f_locals.get("self"))
            return
        # vLLM is only building its command line, perhaps for `--help`. No later hook sees the name
        # of the model before vLLM has tripped over a wrong one.
        for argument in parser._actions:
            if argument.dest == "model_tag":
                argument.type = _checked_model
            # `--middleware` appends to this. `vllm snapshot` refuses any.
            elif argument.dest == "middleware" and "snapshot" not in parser.prog:
                argument.default = [
                    "vllm_piton.plugin.compat.server_shutdown.EndOpenRequests",
                    "vllm_piton.plugin.kv_connector.query_route.QueryMiddleware",
                    "vllm_piton.plugin.lora.http_status.BlameBadAdapters",
                ]

    @classmethod
    def apply_config_platform_defaults(cls, vllm_config: "VllmConfig") -> None:
        from vllm_piton.plugin.engine.configure import configure

        with _one_message():
            configure(vllm_config)

    @classmethod
    def validate_environ(cls, hard_fail: bool) -> None:
        """vLLM would call the variables unknown that Piton reads."""
        ours = {
            name: os.environ.pop(name)
            for name in (*SETTING_BY_ENV_VAR, VERSION_ENV_VAR)
            if name in os.environ
        }
        try:
            super().validate_environ(hard_fail)
        finally:
            os.environ.update(ours)

    @classmethod
    def validate_request(cls, processed_inputs: Any, params: Any) -> None:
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
        import vllm_piton.plugin.layers.basic  # noqa: F401

    @classmethod
    def get_default_ir_op_priority(cls, vllm_config: "VllmConfig") -> "IrOpPriorityConfig":
        from vllm.config.kernel import IrOpPriorityConfig

        ours = {name: ["piton", "native"] for name in _IR_OPERATORS}
        return IrOpPriorityConfig.with_default(["native"], **ours)

    @classmethod
    def import_kernels(cls) -> None:
        """vLLM's own are for CUDA."""

    @classmethod
    def get_device_name(cls, device_id: int = 0) -> str:
        return cls.device_name

    @classmethod
    def set_device(cls, device: torch.device) -> None:
        torch.get_device_module(device).set_device(device)

    @classmethod
    def manual_seed_all(cls, seed: int) -> None:
        """torch.manual_seed has seeded every device."""

    @classmethod
    def is_pin_memory_available(cls) -> bool:
        return False

    def is_sleep_mode_available(self) -> bool:
        return True

    @classmethod
    def update_block_size_for_backend(cls, vllm_config: "VllmConfig") -> None:
        """The worker sizes a hybrid's blocks, since only its device knows the size of a page."""
        if not vllm_config.model_config.is_hybrid:
            super().update_block_size_for_backend(vllm_config)

    @classmethod
    def current_device(cls) -> torch.device:
        """Some layers make their parameters there, and all are loaded on the host."""
        return torch.device("cpu")

    @classmethod
    def support_hybrid_kv_cache(cls) -> bool:
        return True
