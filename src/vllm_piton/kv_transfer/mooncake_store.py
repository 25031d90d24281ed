"""The `mooncake_store` KV transport, through a pool of host memory under a `mooncake_master`.

Anyone can read and write the memory that a Mooncake client registers. It only ever holds
encrypted entries, and it belongs to a subprocess, which has no KV cache and no key.
"""

from importlib.util import find_spec

from vllm_piton.kv_transfer.settings import TransferSettings
from vllm_piton.kv_transfer.store.interface import Store
from vllm_piton.kv_transfer.store.remote import RemoteStore
from vllm_piton.kv_transfer.store.transport import StoreTransport

if not find_spec("mooncake"):
    raise ModuleNotFoundError("No module named 'mooncake'")


class MooncakeStoreTransport(StoreTransport):
    """A `StoreTransport` on which each rank lends `global_segment_size` bytes to the pool."""

    @staticmethod
    def open_stores(settings: TransferSettings, host: str, is_rank: bool) -> dict[str, Store]:
        options = {
            "local_hostname": host,
            "master_server_addr": settings.store,
            "metadata_server": settings.metadata_server,
            "global_segment_size": settings.global_segment_size if is_rank else 0,
            "protocol": settings.protocol,
            "rdma_devices": settings.device_name,
        }
        store = RemoteStore("mooncake_process", settings.store, options)
        store.require_connection("Start mooncake_master, or correct its address.")
        return {"mooncake": store}
