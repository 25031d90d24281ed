"""`extract_hidden_states`: a request's inner states, as a file to train a drafter on.

They travel with each step's output, and the scheduler writes them. So the file is whole when the
answer names it, and lies on the host that took the request.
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
_LONGEST_NAME = 200


class ExtractionSettings(SettingsModel):
    shared_storage_path: str = "/tmp"
    allow_custom_save_path: bool = False
    # vLLM's own connector has these, for writing after the answer.
    use_synchronization_lock: bool = True
    num_writer_threads: int = 1


def parse_extraction_settings(given: Mapping[str, Any]) -> ExtractionSettings:
    return parse_model(ExtractionSettings, given, "kv_connector_extra_config")


def layers_of(config: VllmConfig) -> list[int]:
    assert config.speculative_config
    described = config.speculative_config.draft_model_config.hf_config
    return sorted(getattr(described, "eagle_aux_hidden_state_layer_ids", None) or ())


class HiddenStatesRecorder:
    """A proposer that never drafts."""

    def __init__(self, config: VllmConfig) -> None:
        self._shape = len(layers_of(config)), config.model_config.get_hidden_size()

    def offers(self, step: Step, wanted: DraftLengths) -> list[DraftCandidate]:
        return []

    def round_seconds(self, depth: int, requests: int) -> float:
        return 0.0

    def propose(self, step: Step, states: HiddenStates, lengths: DraftLengths) -> None:
        for span in step.spans:
            places = states.token_indices[span.first_index : span.first_index + len(span.tokens)]
            rows = torch.embedding(states.tensor, torch.tensor(places, device=states.tensor.device))
            own = rows[:, -self._shape[0] * self._shape[1] :].unflatten(1, self._shape)
            span.request.extracted_hidden_states = span.first_position, own.cpu()


class _Collected(NamedTuple):
    # How many positions are wanted.
    most: int
    chunks: dict[int, Tensor]


class HiddenStatesConnector(KVConnectorBase_V1, SupportsHMA):
    """Only the scheduler has one."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        extra = self._kv_transfer_config.kv_connector_extra_config
        self._settings = parse_extraction_settings(extra)
        self._requests: dict[str, _Collected] = {}

    def on_new_request(self, request: Request) -> None:
        # The cache has keys, and no states.
        request.prefix_cache_hit_limit = 0
        further = request.max_tokens if transfer_params(request).get("include_output_tokens") else 0
        self._requests[request.request_id] = _Collected(request.num_prompt_tokens + further, {})

    def collect(self, states: Mapping[str, tuple[int, Tensor]]) -> None:
        for name, (position, rows) in states.items():
            if (own := self._requests.get(name)) and position < own.most:
                # After a preemption it starts again.
                if position == 0:
                    own.chunks.clear()
                own.chunks[position] = rows

    def request_finished_all_groups(
        self, request: Request, block_ids: tuple[list[int], ...]
    ) -> tuple[bool, dict[str, Any] | None]:
        own = self._requests.pop(request.request_id, None)
        if not own or not request.num_output_tokens:
            return False, None
        tokens = request.all_token_ids[: min(own.most, request.num_tokens - 1)]
        states = torch.cat(list(own.chunks.values()))[: len(tokens)]
        tensors = {"hidden_states": states, "token_ids": torch.tensor(tokens[: len(states)])}
        path = self._path_of(request)
        try:
            self._write(tensors, path)
        except (OSError, SafetensorError, ValueError) as error:
            logger.error("The hidden states of request %r are lost: %r", request.request_id, error)
            return False, {"hidden_states_error": str(error)}
        return False, {"hidden_states_path": str(path)}

    def _path_of(self, request: Request) -> Path:
        if self._settings.allow_custom_save_path and (
            own := transfer_param_str(request, "hidden_states_path")
        ):
            return Path(own)
        # A client chooses the id.
        name = quote(request.request_id, safe="", errors="backslashreplace")
        if len(name) > _LONGEST_NAME:
            name = hashlib.sha256(name.encode()).hexdigest()
        return Path(self._settings.shared_storage_path, f"{name}.safetensors")

    def _write(self, tensors: dict[str, Tensor], path: Path) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        layers = ",".join(map(str, layers_of(self._vllm_config)))
        save_file(tensors, path, {"version": _VERSION, "layers": layers})
        # vLLM's `load_hidden_states` opens it first.
        if self._settings.use_synchronization_lock:
            Path(f"{path}.lock").touch()

    def get_num_new_matched_tokens(self, *_: Any, **__: Any) -> tuple[int, bool]:
        return 0, False

    def build_connector_meta(self, scheduler_output: Any) -> KVConnectorMetadata:
        return KVConnectorMetadata()

    def _nothing(self, *_: Any, **__: Any) -> None:
        """No cache moves."""

    update_state_after_alloc = start_load_kv = wait_for_layer_load = _nothing
    save_kv_layer = wait_for_save = _nothing
