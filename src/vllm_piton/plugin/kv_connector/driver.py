"""Takes a rank's connector through each step.

vLLM would keep it in a global, which two engines of one process cannot share.
"""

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
from vllm_piton.plugin.kv_connector.cache_layout import site_of
from vllm_piton.plugin.kv_connector.metadata import instructions_in, piton_connectors


class KVConnectorDriver:
    def __init__(
        self,
        config: VllmConfig,
        device: Device,
        plan: KVCacheConfig,
        target: RankModel,
        model_name: str,
    ) -> None:
        assert config.kv_transfer_config
        site = site_of(config, device, plan, target, model_name)
        self.connector: Any = KVConnectorFactory.create_connector(
            config, KVConnectorRole.WORKER, plan
        )
        parts = piton_connectors(self.connector)
        for part in parts:
            part.attach(site)
        # A MultiConnector's first is the one that answers requests.
        self.engine_token: str | None = parts[0].get_handshake_metadata().card
        self.kernels = {**device.kernels, ops.layer_written.name: self._layer_written}
        self.is_first_rank = site.rank == 0

    def begin_step(self, scheduled: SchedulerOutput, requests: RequestTable) -> None:
        # None of the blocks of a void request may be sent.
        for request_id in scheduled.num_scheduled_tokens:
            if requests[request_id].has_invalid_blocks:
                for instructions in instructions_in(scheduled.kv_connector_metadata):
                    instructions.progress.pop(request_id, None)
        self.connector.bind_connector_metadata(scheduled.kv_connector_metadata)
        self.connector.start_load_kv(None)

    def end_step(self, scheduled: SchedulerOutput) -> KVConnectorOutput:
        connector = self.connector
        connector.wait_for_save()
        results = connector.get_transfer_results(scheduled.finished_req_ids)
        output = KVConnectorOutput(
            finished_recving=results.finished_recving,
            failed_recving=results.failed_recving,
            kv_connector_worker_meta=connector.build_connector_worker_meta(),
            kv_connector_stats=connector.get_kv_connector_stats(),
        )
        connector.clear_connector_metadata()
        return output

    def _layer_written(self, keys: Tensor, name: str) -> None:
        self.connector.save_kv_layer(name, keys, None)
