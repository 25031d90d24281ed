"""`extract_hidden_states`: saves each request's aux hidden states, to train a drafter on.

The hidden states travel with each step's output, and the scheduler writes the safetensors file. So
the file is complete when the response names it, and is on the host that took the request.
"""

import hashlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import quote

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor
from vllm.config import VllmConfig
from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorBase_V1,
    KVConnectorMetadata,
    SupportsHMA,
)
from vllm.v1.request import Request

from vllm_piton.batch.step import HiddenStates, Step
from vllm_piton.plugin.compat.logger import logger
from vllm_piton.plugin.kv_connector.prompt_id import transfer_param_str, transfer_params
from vllm_piton.settings import SettingsModel, parse_model
from vllm_piton.spec_decode.proposer import DraftCandidate, DraftLengths

CONNECTOR_NAMES = "PitonHiddenStatesConnector", "ExampleHiddenStatesConnector"
_VERSION = "1"
_MAX_FILENAME_CHARS = 200


class ExtractionSettings(SettingsModel):
    """The keys of `kv_connector_extra_config` for `PitonHiddenStatesConnector`."""

    shared_storage_path: str = "/tmp"
    allow_custom_save_path: bool = False
    # Accepted for compatibility with vLLM's connector, which writes after the response.
    use_synchronization_lock: bool = True
    num_writer_threads: int = 1


def parse_extraction_settings(extra_config: Mapping[str, Any]) -> ExtractionSettings:
    """Parse `kv_connector_extra_config`. Raises StartupError for an unknown key or a bad value."""
    return parse_model(ExtractionSettings, extra_config, "kv_connector_extra_config")


def aux_layer_ids(config: VllmConfig) -> list[int]:
    """Return the layers whose aux hidden states are extracted, in rising order."""
    assert config.speculative_config
    hf_config = config.speculative_config.draft_model_config.hf_config
    return sorted(getattr(hf_config, "eagle_aux_hidden_state_layer_ids", None) or ())


class HiddenStatesRecorder:
    """A `Proposer` that makes no drafts, and only copies each step's aux hidden states out."""

    def __init__(self, config: VllmConfig) -> None:
        self._shape = len(aux_layer_ids(config)), config.model_config.get_hidden_size()

    def candidates(self, step: Step, max_lengths: DraftLengths) -> list[DraftCandidate]:
        return []

    def pass_seconds(self, depth: int, num_reqs: int) -> float:
        return 0.0

    def propose(self, step: Step, hidden_states: HiddenStates, lengths: DraftLengths) -> None:
        """Put each request's `[num_tokens, num_layers, hidden_size]` in its record, on the CPU."""
        for span in step.spans:
            indices = hidden_states.token_indices[
                span.first_index : span.first_index + len(span.tokens)
            ]
            selected = torch.embedding(
                hidden_states.tensor, torch.tensor(indices, device=hidden_states.tensor.device)
            )
            aux = selected[:, -self._shape[0] * self._shape[1] :].unflatten(1, self._shape)
            span.request.extracted_hidden_states = span.first_position, aux.cpu()


class _RequestStates(NamedTuple):
    max_num_tokens: int
    # By first position, each step's `[num_tokens, num_layers, hidden_size]`.
    chunks: dict[int, Tensor]


class HiddenStatesConnector(KVConnectorBase_V1, SupportsHMA):
    """A KV connector that moves no KV cache, and writes a hidden-states file per request.

    Only the scheduler has an instance.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        extra = self._kv_transfer_config.kv_connector_extra_config
        self._settings = parse_extraction_settings(extra)
        self._requests: dict[str, _RequestStates] = {}

    def on_new_request(self, request: Request) -> None:
        # A prefix cache hit would skip tokens, and their hidden states are not cached.
        request.prefix_cache_hit_limit = 0
        num_output = (
            request.max_tokens if transfer_params(request).get("include_output_tokens") else 0
        )
        self._requests[request.request_id] = _RequestStates(
            request.num_prompt_tokens + num_output, {}
        )

    def collect(self, hidden_states: Mapping[str, tuple[int, Tensor]]) -> None:
        """Keep a step's hidden states, given by request id with their first position."""
        for request_id, (position, chunk) in hidden_states.items():
            if (entry := self._requests.get(request_id)) and position < entry.max_num_tokens:
                # A preempted request is computed again from position 0.
                if position == 0:
                    entry.chunks.clear()
                entry.chunks[position] = chunk

    def request_finished_all_groups(
        self, request: Request, block_ids: tuple[list[int], ...]
    ) -> tuple[bool, dict[str, Any] | None]:
        """Write the request's file, and return its path or the error as `kv_transfer_params`."""
        entry = self._requests.pop(request.request_id, None)
        if not entry or not request.num_output_tokens:
            return False, None
        token_ids = request.all_token_ids[: min(entry.max_num_tokens, request.num_tokens - 1)]
        hidden_states = torch.cat(list(entry.chunks.values()))[: len(token_ids)]
        tensors = {
            "hidden_states": hidden_states,
            "token_ids": torch.tensor(token_ids[: len(hidden_states)]),
        }
        path = self._path_of(request)
        try:
            self._write(tensors, path)
        except (OSError, SafetensorError, ValueError) as error:
            logger.error(
                "The hidden states of request %r could not be saved: %r", request.request_id, error
            )
            return False, {"hidden_states_error": str(error)}
        return False, {"hidden_states_path": str(path)}

    def _path_of(self, request: Request) -> Path:
        if self._settings.allow_custom_save_path and (
            custom_path := transfer_param_str(request, "hidden_states_path")
        ):
            return Path(custom_path)
        # The client chooses the request id, so it is escaped.
        name = quote(request.request_id, safe="", errors="backslashreplace")
        if len(name) > _MAX_FILENAME_CHARS:
            name = hashlib.sha256(name.encode()).hexdigest()
        return Path(self._settings.shared_storage_path, f"{name}.safetensors")

    def _write(self, tensors: dict[str, Tensor], path: Path) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        layers = ",".join(map(str, aux_layer_ids(self._vllm_config)))
        save_file(tensors, path, {"version": _VERSION, "layers": layers})
        # vLLM's `load_hidden_states` opens the lock file first.
        if self._settings.use_synchronization_lock:
            Path(f"{path}.lock").touch()

    def get_num_new_matched_tokens(self, *_: Any, **__: Any) -> tuple[int, bool]:
        return 0, False

    def build_connector_meta(self, scheduler_output: Any) -> KVConnectorMetadata:
        return KVConnectorMetadata()

    def _no_op(self, *_: Any, **__: Any) -> None:
        """Do nothing: this connector moves no KV cache."""

    update_state_after_alloc = start_load_kv = wait_for_layer_load = _no_op
    save_kv_layer = wait_for_save = _no_op
