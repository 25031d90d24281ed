"""Random tensors in each of GGUF's types, and small files from the `gguf` package's writer."""

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type

HELD_TYPES = [
    Type[name]
    for name in [
        "Q4_0",
        "Q4_1",
        "Q5_0",
        "Q5_1",
        "Q8_0",
        "Q2_K",
        "Q3_K",
        "Q4_K",
        "Q5_K",
        "Q6_K",
        "IQ4_NL",
        "IQ4_XS",
        "MXFP4",
    ]
]


def random_blocks(type, *shape, seed=0):
    """Return the raw bytes of a tensor whose weights have this shape, and are below 1/4."""
    (block_size, block_bytes), generator = gguf.GGML_QUANT_SIZES[type], np.random.default_rng(seed)
    count, kept = np.prod(shape) // block_size, np.empty((0, block_bytes), np.uint8)
    while len(kept) < count:
        blocks = generator.integers(256, size=(16 * count, block_bytes), dtype=np.uint8)
        with np.errstate(all="ignore"):
            peaks = abs(gguf.dequantize(blocks, type)).max(-1)
        kept = np.concatenate((kept, blocks[(peaks > 1e-3) & (peaks < 0.25)]))
    return kept[:count].reshape(*shape[:-1], -1)


def write_llama(file, types=None, metadata=(), architecture="llama", **options):
    """Write a Llama of one layer, 256 wide. `types` gives some matrices another than Q8_0."""
    writer = gguf.GGUFWriter(file, architecture, **options)
    writer.add_block_count(1)
    writer.add_context_length(512)
    writer.add_embedding_length(256)
    writer.add_feed_forward_length(256)
    writer.add_head_count(4)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("gpt-2")
    writer.add_token_list(["<s>", "a", "b", "ab", *(f"[{x}]" for x in range(252))])
    writer.add_token_types([3] + [1] * 255)
    writer.add_token_merges(["a b"])
    writer.add_eos_token_id(0)
    for key, value in dict(metadata).items():
        writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name in ("output_norm", "blk.0.attn_norm", "blk.0.ffn_norm"):
        writer.add_tensor(f"{name}.weight", np.ones(256, np.float32))
    matrices = ["attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down"]
    for seed, name in enumerate(("token_embd", *(f"blk.0.{x}" for x in matrices))):
        type = (types or {}).get(name.removeprefix("blk.0."), Type.Q8_0)
        rows = np.tile(random_blocks(type, 32, 256, seed=seed), (8, 1))
        writer.add_tensor(f"{name}.weight", rows, raw_dtype=type)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return file
