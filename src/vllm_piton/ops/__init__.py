"""The operators. Each is defined by a plain torch reference, for which a device has a kernel."""

from vllm_piton.ops.activation import activation, gated_activation
from vllm_piton.ops.attention import paged_attention, rotary_write_cache, write_cache
from vllm_piton.ops.debug import device_print
from vllm_piton.ops.experts import experts, route
from vllm_piton.ops.latent import cheaper_expanded_from, latent_attention
from vllm_piton.ops.linear import GATE_MULTIPLE, embedding, gated_linear, linear
from vllm_piton.ops.norm import add_rms_norm, layer_norm, rms_norm
from vllm_piton.ops.operator import Kernels, Operator, use_kernels
from vllm_piton.ops.rotary import rotary
from vllm_piton.ops.sampling import NO_TOKEN, penalize, sample, token_weights

__all__ = [
    "GATE_MULTIPLE",
    "NO_TOKEN",
    "Kernels",
    "Operator",
    "activation",
    "add_rms_norm",
    "cheaper_expanded_from",
    "device_print",
    "embedding",
    "experts",
    "gated_activation",
    "gated_linear",
    "latent_attention",
    "layer_norm",
    "linear",
    "paged_attention",
    "penalize",
    "rms_norm",
    "rotary",
    "rotary_write_cache",
    "route",
    "sample",
    "token_weights",
    "use_kernels",
    "write_cache",
]
