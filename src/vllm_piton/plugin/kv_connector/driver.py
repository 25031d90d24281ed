"""Creates a worker's KV connector, and makes its calls before, during and after each step.

vLLM would keep the connector in a global, which two engines in one process cannot share.
"""

from itertools import chain
from typing import Any

from torch import Tensor
from vllm.config import VllmConfig
from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory
from vllm.distributed.kv_transfer.kv_connector.v1 import KVConnectorRole
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.kv_cache_interface import KVCacheConfig
from vllm.v1.outputs import KVConnectorOutput

from vllm_piton import ops
from vllm_piton.devices.interface.device import Device
from vllm_piton.plugin.forward.rank_model import RankModel
from vllm_piton.plugin.forward.request_table import RequestTable
from vllm_piton.plugin.kv_connector.cache_layout import cache_layout_of
from vllm_piton.plugin.kv_connector.metadata import piton_connectors, step_metadata_in


class KVConnectorDriver:
    """The model runner's handle on its KV connector, a `PitonConnector` or a `MultiConnector`."""

    def __init__(
        self,
        config: VllmConfig,
        device: Device,
        kv_cache_config: KVCacheConfig,
        target: RankModel,
        model_fingerprint: str,
    ) -> None:
        assert config.kv_transfer_config
        layout = cache_layout_of(config, device, kv_cache_config, target, model_fingerprint)
        self.connector: Any = KVConnectorFactory.create_connector(
            config, KVConnectorRole.WORKER, kv_cache_config
        )
        connectors = piton_connectors(self.connector)
        for connector in connectors:
            connector.attach(layout)
        # In a MultiConnector, the first connector is the one that acts on `kv_transfer_params`.
        self.engine_token: str | None = connectors[0].get_handshake_metadata().engine_token
        # The kernels for a step: the device's, and one that reports each layer to the connector.
        self.kernels = {**device.kernels, ops.layer_written.name: self._layer_written}
        self.is_first_rank = layout.rank == 0

    def begin_step(
        self, scheduler_output: SchedulerOutput, requests: RequestTable, invalid_blocks: set[int]
    ) -> None:
        """Pass the scheduler's metadata to the connector, which starts new sends and receives."""
        # Invalid blocks must never be sent.
        for metadata in step_metadata_in(scheduler_output.kv_connector_metadata):
            for lease_id, progress in list(metadata.progress.items()):
                if (
                    requests[lease_id].has_invalid_blocks
                    if lease_id in scheduler_output.num_scheduled_tokens
                    else not invalid_blocks.isdisjoint(chain(*progress.block_ids))
                ):
                    del metadata.progress[lease_id]
        self.connector.bind_connector_metadata(scheduler_output.kv_connector_metadata)
        self.connector.start_load_kv(None)

    def end_step(self, scheduler_output: SchedulerOutput) -> KVConnectorOutput:
        """Move KV chunks in and out of the KV cache, and return the output for the scheduler."""
        connector = self.connector
        connector.wait_for_save()
        results = connector.get_transfer_results(scheduler_output.finished_req_ids)
        output = KVConnectorOutput(
            finished_recving=results.finished_recving,
            failed_recving=results.failed_recving,
            kv_connector_worker_meta=connector.build_connector_worker_meta(),
            kv_connector_stats=connector.get_kv_connector_stats(),
        )
        connector.clear_connector_metadata()
        return output

    def _layer_written(self, key_cache: Tensor, layer_name: str) -> None:
        self.connector.save_kv_layer(layer_name, key_cache, None)
