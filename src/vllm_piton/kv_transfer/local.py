"""The `local` KV transport, through this host's stores: one in memory, one on disk, or both."""

from pathlib import Path

from vllm_piton.kv_transfer.settings import TransferSettings
from vllm_piton.kv_transfer.store.disk import DiskStore
from vllm_piton.kv_transfer.store.interface import Store
from vllm_piton.kv_transfer.store.memory import MemoryStore
from vllm_piton.kv_transfer.store.transport import StoreTransport


class LocalTransport(StoreTransport):
    """A `StoreTransport` for `--kv-offloading-size` and `kv_store_dir`."""

    @staticmethod
    def open_stores(settings: TransferSettings, host: str, is_rank: bool) -> dict[str, Store]:
        assert settings.local
        classes = {"memory": MemoryStore, "disk": DiskStore}
        stores: dict[str, DiskStore] = {
            name: classes[name](Path(tier.folder), tier.max_bytes)
            for name, tier in settings.local.tiers.items()
        }
        for store in stores.values() if is_rank else ():
            store.files.warm_up()
        return dict(stores)
