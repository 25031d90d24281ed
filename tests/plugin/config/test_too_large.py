"""A model that does not fit is refused with its sizes, and one that fits is not."""

import json
import math
import re
import resource
import shutil
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from vllm import EngineArgs

from tests.support.checkpoints import random_prompts
from tests.support.engines import engine, generate
from tests.support.families import images
from tests.support.formats import quantized_checkpoint
from tests.support.oracle import FLOAT32_BOUND, Oracle
from vllm_piton.devices.host import Host
from vllm_piton.errors import StartupError
from vllm_piton.kv_cache.budget import MemoryInfo

full = pytest.mark.full
MIB, GIB = 2**20, 2**30
ITEM_BYTES = {"BF16": 2, "I8": 1, "F8_E8M0": 1}
TOWER, DECODER = "model.visual.blocks.0.w.weight", "model.language_model.layers.0.w.weight"


def write_sparse(folder, template, tensors, **config_changes):
    """Write a checkpoint that takes no disk space. `tensors` maps names to (dtype, shape)."""
    shutil.copytree(
        template, folder, dirs_exist_ok=True, ignore=shutil.ignore_patterns("*.safetensors*")
    )
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | config_changes))
    header, end = {}, 0
    for name, (dtype, shape) in tensors.items():
        start, end = end, end + math.prod(shape) * ITEM_BYTES[dtype]
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": [start, end]}
    encoded = json.dumps(header).encode()
    with (folder / "model.safetensors").open("wb") as file:
        file.write(len(encoded).to_bytes(8, "little") + encoded)
        file.truncate(file.tell() + end)
    return str(folder)


def bf16_tensor(gibibytes):
    return "BF16", [gibibytes << 14, 1 << 15]


def configure(model, **options):
    EngineArgs(model, dtype="bfloat16", max_model_len=256, **options).create_engine_config()


@pytest.fixture
def set_available_memory(monkeypatch):
    return lambda size: monkeypatch.setattr(Host, "memory", lambda _: MemoryInfo(size, size))


@contextmanager
def ulimit(flag, headroom):
    """Set a real `ulimit` on this process, at `headroom` bytes above its present use."""
    kind, usage = {"-v": (resource.RLIMIT_AS, "VmSize"), "-d": (resource.RLIMIT_DATA, "VmData")}[
        flag
    ]
    used = int(re.search(rf"{usage}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) * 1024
    before = resource.getrlimit(kind)
    resource.setrlimit(kind, (used + headroom, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(kind, before)


def test_a_multimodal_checkpoint_counts_the_parts_that_are_loaded(tmp_path, set_available_memory):
    tensors = {
        DECODER: bf16_tensor(6),
        TOWER: bf16_tensor(3),
        "talker.layers.0.w.weight": bf16_tensor(5),
    }
    model = write_sparse(tmp_path, images.checkpoint("qwen3_vl"), tensors)
    set_available_memory(8 * GIB)
    with pytest.raises(StartupError, match=r"weights take 9\.00 GiB, but only 8\.00 GiB"):
        configure(model)
    configure(model, language_model_only=True)


def test_fp4_weights_count_as_4_bits_and_a_byte_for_each_scale(
    tiny, tmp_path, set_available_memory
):
    tensors = {
        "model.layers.0.w.weight": ("I8", [1 << 16, 1 << 16]),
        "model.layers.0.w.scale": ("F8_E8M0", [1 << 16, 1 << 12]),
    }
    scheme = {"quant_method": "fp8", "weight_block_size": [128, 128]}
    model = write_sparse(tmp_path, tiny("llama"), tensors, quantization_config=scheme)
    set_available_memory(4 * GIB)
    with pytest.raises(StartupError, match=r"weights take 4\.25 GiB, but only 4\.00 GiB"):
        configure(model)
    set_available_memory(5 * GIB)
    configure(model)


def test_layers_that_an_override_leaves_out_do_not_count(tiny, tmp_path, set_available_memory):
    tensors = {f"model.layers.{index}.w.weight": bf16_tensor(5) for index in range(2)}
    model = write_sparse(tmp_path, tiny("llama"), tensors)
    set_available_memory(8 * GIB)
    configure(model, hf_overrides={"num_hidden_layers": 1})


@pytest.mark.parametrize("flag", ["-v", pytest.param("-d", marks=full)])
def test_a_ulimit_is_named_before_loading(tiny, tmp_path, flag):
    model = write_sparse(tmp_path, tiny("llama"), {"model.layers.0.w.weight": bf16_tensor(2)})
    message = rf"takes 4\.00 GiB of address space .* ulimit {flag} leaves only [23]\.\d\d GiB"
    with ulimit(flag, 3 * GIB), pytest.raises(StartupError, match=message):
        configure(model)


@pytest.mark.parametrize("flag", ["-v", pytest.param("-d", marks=full)])
def test_under_a_ulimit_a_model_that_fits_gets_a_kv_cache_that_fits(tiny, flag):
    oracle = Oracle(tiny("qwen3"))
    with ulimit(flag, GIB), engine(tiny("qwen3"), kv_cache_memory_bytes=None) as llm:
        outputs = generate(llm, random_prompts(20))
    assert oracle.worst_error(outputs) < FLOAT32_BOUND


def test_a_model_that_cannot_be_built_under_a_ulimit_is_refused(tiny):
    wide = {"load_format": "dummy", "hf_overrides": {"intermediate_size": 2**21}}
    message = r"takes over [\d.]+ GiB, but only .* is available under ulimit -v"
    with (
        ulimit("-v", GIB),
        pytest.raises(StartupError, match=message),
        engine(tiny("qwen3"), **wide),
    ):
        pass


def refusal_of_reload(llm, set_available_memory, size, **kwargs):
    """A reload has only the worker's memory checks, as do a drafter and a ModelScope model."""
    set_available_memory(size)
    with pytest.raises(StartupError, match="The model's weights take") as caught:
        llm.collective_rpc("reload_weights", kwargs=kwargs)
    return str(caught.value)


@full
def test_the_worker_counts_quantized_weights_at_their_quantized_size(set_available_memory):
    model = quantized_checkpoint("fp8-block-deepseek")
    size = sum(x.nbytes for x in load_file(next(Path(model).glob("*.safetensors"))).values())
    with engine(str(model), dtype="bfloat16") as llm:
        refusal_of_reload(llm, set_available_memory, size)
        set_available_memory(2 * size)
        llm.collective_rpc("reload_weights")


@full
def test_a_bin_checkpoint_is_held_in_float_until_it_is_quantized(
    tiny, tmp_path, set_available_memory
):
    shutil.copy(Path(tiny("qwen3"), "config.json"), tmp_path)
    tensors = load_file(Path(tiny("qwen3"), "model.safetensors"))
    torch.save(tensors, tmp_path / "pytorch_model.bin")
    size = sum(x.nbytes for x in tensors.values())
    with engine(tiny("qwen3"), quantization="int4") as llm:
        set_available_memory(size * 3 // 4)
        llm.collective_rpc("reload_weights")
        refusal_of_reload(llm, set_available_memory, size * 3 // 4, weights_path=str(tmp_path))
