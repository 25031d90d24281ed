"""How a device copies tokens between its KV cache and the host, for P/D disaggregation."""

from collections.abc import Sequence
from typing import Protocol

import torch

from vllm_piton.kv_cache.spec import KVBlockShape, LayerKVCache


class DeviceKVTransfer(Protocol):
    """What the KV connector needs of one device: `Device.kv_transfer`."""

    def read_tokens(
        self, kv_cache: LayerKVCache, shape: KVBlockShape, slots: torch.Tensor
    ) -> list[torch.Tensor]:
        """Copy out the keys, the values and any per-token scales in `slots`, in the stored dtype.

        Each result is [num_tokens, num_kv_heads, size] on the host, where `slots` is too.
        """

    def write_tokens(
        self,
        kv_cache: LayerKVCache,
        shape: KVBlockShape,
        slots: torch.Tensor,
        parts: Sequence[torch.Tensor],
    ) -> None:
        """Store `parts`, as `read_tokens` returns them, in `slots` without quantizing again."""

    def allocate_buffer(self, size: int) -> torch.Tensor:
        """Return `size` bytes of host memory that Mooncake's transfer engine can register."""

    def prepare_mooncake(self, endpoints_folder: str | None) -> str:
        """Set up the environment of Mooncake's engine, and return the name of its protocol.

        `endpoints_folder` is the setting `ascend_local_comm_res_path`.
        """
