"""The memory that the weights and the KV cache take, during and after loading."""

from pathlib import Path

import pytest
import transformers
from huggingface_hub import hf_hub_download

from tests.support.cluster import cluster
from tests.support.engines import SMOL, engine, generate, worker_of
from tests.support.inspection import measure_loading
from vllm_piton.devices.host import Host
from vllm_piton.kv_cache.budget import MemoryInfo
from vllm_piton.plugin.loader.weight_memory import weight_bytes

MIB = 2**20


def kv_cache_size(llm):
    return worker_of(llm).runner.kv_cache.allocations[0].nbytes


def test_a_tied_embedding_shares_the_packed_lm_head(tiny):
    parameters = transformers.AutoModelForCausalLM.from_pretrained(tiny("llama")).num_parameters()
    with engine(tiny("llama")) as llm:
        model = worker_of(llm).model
        assert model.lm_head.quant_method is model.model.embed_tokens.quant_method
        # vLLM pads the vocabulary from 331 to 384.
        assert weight_bytes(model) == 4 * (parameters + 53 * 96)


def test_the_kv_cache_takes_a_quarter_of_free_memory_unless_a_flag_is_set(tiny, monkeypatch):
    monkeypatch.setattr(Host, "memory", lambda _: MemoryInfo(1000 * MIB, 800 * MIB))
    with engine(tiny("llama"), kv_cache_memory_bytes=None) as llm:
        assert 199 * MIB < kv_cache_size(llm) <= 200 * MIB
    with engine(tiny("llama"), kv_cache_memory_bytes=300 * MIB) as llm:
        assert 299 * MIB < kv_cache_size(llm) <= 300 * MIB
    with engine(tiny("llama"), kv_cache_memory_bytes=None, gpu_memory_utilization=0.5) as llm:
        demand = worker_of(llm).demand
        assert 499 * MIB < kv_cache_size(llm) + demand.weights + demand.worst_step <= 500 * MIB


def test_the_kv_cache_grows_to_hold_one_request_of_max_model_len(tiny, monkeypatch):
    monkeypatch.setattr(Host, "memory", lambda _: MemoryInfo(1000 * MIB, 800 * MIB))
    longer = {"max_position_embeddings": 2**17}
    options = {"kv_cache_memory_bytes": None, "max_model_len": 2**17, "hf_overrides": longer}
    with engine(tiny("gemma3"), **options) as llm:
        assert kv_cache_size(llm) == worker_of(llm).demand.min_kv_cache > 200 * MIB
        assert len(generate(llm, [[5, 6]])[0].outputs[0].token_ids) == 12


@pytest.mark.parametrize(
    ("options", "steady_ratio", "peak_ratio"),
    [
        ({"additional_config": {"compress_weights": True}}, 0.8, 1.1),
        pytest.param(
            {"additional_config": {"compress_weights": False}}, 1.02, 1.1, marks=pytest.mark.full
        ),
        pytest.param({"quantization": "int4"}, 0.35, 0.6, marks=pytest.mark.full),
    ],
)
def test_weights_never_take_much_more_than_their_checkpoint(options, steady_ratio, peak_ratio):
    # In a separate process: in this one, earlier tests decide which free pages are resident.
    with cluster(SMOL, dtype="bfloat16", prepare=measure_loading, **options) as ranks:
        ((weights, growth, peak_growth),) = ranks.ask("loading_memory")
    size = Path(hf_hub_download(SMOL, "model.safetensors")).stat().st_size
    assert weights < steady_ratio * size
    assert 0.6 * steady_ratio * size < growth <= peak_growth < peak_ratio * size
