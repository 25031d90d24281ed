"""The test files of `make test-unit`, which start no engine and do not import vLLM."""

from pathlib import Path

# Folders and files under tests/. `make test` runs them too.
UNIT_TESTS = (
    "attention_metadata",
    "batch",
    "devices",
    "graph",
    "kv_cache",
    "ops",
    "scaling",
    "kv_transfer/store/test_disk.py",
    "kv_transfer/store/test_load_policy.py",
    "kv_transfer/store/test_loader.py",
    "kv_transfer/store/test_lookup.py",
    "kv_transfer/store/test_tiers.py",
    "kv_transfer/test_read_write_tokens.py",
    "kv_transfer/test_wire.py",
    "kv_transfer/test_golden.py",
    "native/test_stub.py",
    "packages/test_documented_links.py",
    "packages/test_documented_messages.py",
    "parallel/test_partition.py",
    "plugin/forward/test_lm_head.py",
    "plugin/loader/weight_cache/test_files.py",
    "quant/gguf",
    "quant/test_compressed_tensors.py",
    "quant/test_hadamard.py",
    "quant/test_online.py",
    "quant/test_safetensors_reader.py",
    "quant/test_unread.py",
    "sampling/test_logprobs.py",
    "sampling/test_sampler.py",
    "sampling/test_token_lists.py",
    "spec_decode/test_ngram.py",
)


def is_unit_test(file):
    return any(file.is_relative_to(Path(__file__).parent / path) for path in UNIT_TESTS)
