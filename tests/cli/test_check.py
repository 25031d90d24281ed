"""`piton check` tells what a start would do, from the config and the files' headers."""

import json
import re
import shutil
import struct
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.support.engines import SMOL, engine, generate, tokens_of, worker_of
from tests.support.families import spellings
from tests.support.families.speech import WHISPER_TINY
from tests.support.formats import quantized_checkpoint
from vllm_piton.cli.main import main
from vllm_piton.kv_cache.budget import format_bytes
from vllm_piton.plugin.loader.weight_memory import model_weights

full = pytest.mark.full


@pytest.fixture
def check(capsys, monkeypatch):
    monkeypatch.setenv("VLLM_LOGGING_LEVEL", "ERROR")

    def check(model, *flags, status=0):
        code = main(["check", str(model), "--skip-tokenizer-init", *flags])
        output = "".join(capsys.readouterr())
        assert code == status, output
        return output

    return check


def test_it_names_the_kernels_and_reads_no_weight(check, tmp_path):
    folder, _, _ = spellings.write("gpt_oss", tmp_path)
    content = (file := Path(folder, "model.safetensors")).read_bytes()
    start = 8 + struct.unpack("<Q", content[:8])[0]
    # As scales, these bytes are NaN, which a start refuses.
    file.write_bytes(content[:start] + b"\xff" * (len(content) - start))
    report = check(folder)
    assert "GptOssForCausalLM" in report and "1 sliding-window, 1 full" in report
    assert re.search(r"experts, [\d.]+ M: .*FP4", report)
    assert "Piton found no obstacle." in report


def test_it_lists_every_obstacle_at_once(check, tiny, tmp_path):
    shutil.copytree(tiny("llama"), tmp_path, dirs_exist_ok=True)
    tensors = load_file(file := tmp_path / "model.safetensors")
    save_file(tensors | {"model.layers.0.mlp.down_proj.novel": torch.ones(3)}, file)
    flags = "--kv-cache-dtype=nvfp4", "--enable-dbo", "--kv-cache-memory-bytes=900G"
    report = check(tmp_path, *flags, status=1)
    for cause in ("NVFP4", "--enable-dbo", "down_proj.novel", "900"):
        assert cause in report.partition("obstacles:")[2]


def test_it_answers_for_a_card_that_is_not_here(check):
    folder = quantized_checkpoint("modelslim-published-deepseek")
    report = check(folder, "--chip=A2", "--dtype=bfloat16", "-tp=2")
    assert "Ascend A2, 2 ranks" in report and "W8A8" in report and "of 61.00 GiB" in report
    assert "A2, A3" in check(folder, "--chip=A9", status=1)


@full
def test_a_model_that_does_not_fit_is_an_obstacle(check, tiny, tmp_path):
    shutil.copytree(tiny("llama"), tmp_path, dirs_exist_ok=True)
    config = json.loads((file := tmp_path / "config.json").read_text())
    file.write_text(json.dumps(config | {"max_position_embeddings": 1 << 24}))
    assert "--max-model-len" in check(tmp_path, "--chip=A2", "--memory=4", status=1)


@full
@pytest.mark.parametrize(("model", "method"), [(SMOL, None), (SMOL, "int4"), (WHISPER_TINY, None)])
def test_a_model_on_the_hub_takes_the_memory_that_it_says(check, model, method):
    report = check(model, *["--quantization", method] * bool(method))
    with engine(model, dtype="bfloat16", quantization=method, max_num_batched_tokens=1500) as llm:
        held = sum(x.nbytes for x in model_weights(worker_of(llm).model))
    said = re.search(r"weights ([\d.]+) MiB", report)
    assert said, (report, format_bytes(held))
    assert float(said[1]) * 2**20 == pytest.approx(held, rel=0.1)


def test_a_model_starts_in_the_process_that_has_checked_it(check, tmp_path):
    folder, _, _ = spellings.write("llama4", tmp_path)
    # Only one of its two layers keeps the KV cache of all 65,536 tokens.
    config = json.loads((file := Path(folder, "config.json")).read_text())
    file.write_text(json.dumps(config | {"max_position_embeddings": 1 << 16}))
    check(folder, "--dtype=float32", "--kv-cache-memory-bytes=100M")
    with engine(folder, max_model_len=1 << 16, kv_cache_memory_bytes=100 << 20) as llm:
        assert len(tokens_of(generate(llm, [[5, 6]]))[0]) == 12
