"""A second start maps the packed weights, gives the same logprobs, and never meets stale ones."""

import json
import os
import shutil
import subprocess
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.support.checkpoints import random_prompts
from tests.support.cluster import cluster
from tests.support.engines import SMOL, engine, generate
from tests.support.formats import quantized_checkpoint
from tests.support.oracle import FLOAT32_BOUND, Oracle, reported
from tests.support.server import COMMANDS, running, serve, serve_command, wait_for
from vllm_piton.cli.main import main
from vllm_piton.plugin.loader import pack_weights
from vllm_piton.plugin.loader.weight_cache import cache
from vllm_piton.plugin.loader.weight_cache.location import cache_folder

full = pytest.mark.full
PROMPTS = random_prompts(5, 70)
EAGER = {"enforce_eager": True}


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("PITON_WEIGHT_CACHE_DIR", str(tmp_path / "cache"))
    return cache_folder()


def logprobs(model, **options):
    with engine(str(model), **options) as llm:
        return torch.cat(list(map(reported, generate(llm, PROMPTS))))


@contextmanager
def packing_forbidden():
    with mock.patch.object(pack_weights.ModelPacker, "_quantizer", side_effect=AssertionError):
        yield


def flip_a_byte(path):
    with path.open("r+b") as file:
        middle = path.stat().st_size // 2
        os.pwrite(file.fileno(), bytes([os.pread(file.fileno(), 1, middle)[0] ^ 64]), middle)


@pytest.mark.parametrize(
    ("model", "options"),
    [
        ("qwen2", {"quantization": "int4", "dtype": "bfloat16"}),
        ("modelslim-published-deepseek", EAGER),
        *(
            pytest.param(*case, marks=full)
            for case in (
                ("llama", {"dtype": "bfloat16"}),
                ("llama", {"quantization": "int8", "enable_sleep_mode": True}),
                ("mixtral", {"quantization": "fp8", "dtype": "bfloat16", "enable_lora": True}),
                ("gptq-w4-actorder-mixtral", {}),
                ("modelopt-nvfp4-qwen3moe", {}),
                ("modelslim-mixed-qkv-qwen2", {}),
                ("ct-w4a16-vocab-qwen2", {}),
                ("ct-w8a8-static-asym-qwen2", {}),
            )
        ),
    ],
)
def test_a_second_start_packs_nothing_and_gives_the_same_bits(model, options, tiny, folder):
    path = quantized_checkpoint(model) if "-" in model else tiny(model)
    uncached = logprobs(path, additional_config={"weight_cache_gib": 0}, **options)
    assert not folder.path.exists()
    assert torch.equal(logprobs(path, **options), uncached)
    with packing_forbidden():
        assert torch.equal(logprobs(path, **options), uncached)


def test_an_entry_is_named_by_the_checkpoints_content_and_not_its_path(tiny, folder, tmp_path):
    old = logprobs(tiny("qwen2"), **EAGER)
    copy = shutil.copytree(tiny("qwen2"), tmp_path / "copy")
    with packing_forbidden():
        assert torch.equal(logprobs(copy, **EAGER), old)

    file = copy / "model.safetensors"
    status, tensors = file.stat(), {name: x.clone() for name, x in load_file(file).items()}
    tensors["model.layers.1.mlp.down_proj.weight"] *= -1
    save_file(tensors, file, {"format": "pt"})
    os.utime(file, ns=(status.st_atime_ns, status.st_mtime_ns))
    with engine(str(copy), **EAGER) as llm:
        assert Oracle(str(copy)).worst_error(generate(llm, PROMPTS)) < FLOAT32_BOUND
    assert len(folder.entries()) == 2


@full
def test_each_option_instruction_set_and_release_has_its_own_entry(tiny, folder, monkeypatch):
    variants = [
        {},
        {"dtype": "bfloat16"},
        {"dtype": "bfloat16", "additional_config": {"compress_weights": False}},
        {"quantization": "int8"},
        {"quantization": "int4"},
        {"additional_config": {"cpu_instruction_set": "portable", "compress_weights": True}},
    ]
    for options in variants:
        logprobs(tiny("llama"), **EAGER, **options)
    monkeypatch.setattr(cache, "code_digest", lambda _: "another release")
    logprobs(tiny("llama"), **EAGER)
    assert len(folder.entries()) == len(variants) + 1
    with packing_forbidden():
        logprobs(tiny("llama"), max_model_len=128, max_num_seqs=3, seed=4)


@full
def test_another_quantization_config_for_the_same_tensors_is_another_entry(folder, tmp_path):
    copy = shutil.copytree(quantized_checkpoint("ct-w8a8-dynamic-qwen2"), tmp_path / "copy")
    with_rounded_inputs = logprobs(copy, **EAGER)
    config = json.loads((copy / "config.json").read_text())
    for group in config["quantization_config"]["config_groups"].values():
        group["input_activations"] = None
    (copy / "config.json").write_text(json.dumps(config))
    uncached = logprobs(copy, additional_config={"weight_cache_gib": 0}, **EAGER)
    assert not torch.equal(uncached, with_rounded_inputs)
    assert torch.equal(logprobs(copy, **EAGER), uncached)


@full
def test_a_bin_checkpoint_is_cached_by_its_values(tiny, folder, tmp_path):
    copy = shutil.copytree(
        tiny("qwen2"), tmp_path / "copy", ignore=lambda *_: ["model.safetensors"]
    )
    tensors = load_file(Path(tiny("qwen2"), "model.safetensors"))
    for sign in 1, -1:
        name = "model.layers.0.mlp.up_proj.weight"
        torch.save(tensors | {name: sign * tensors[name]}, copy / "pytorch_model.bin")
        with engine(str(copy), **EAGER) as llm:
            assert Oracle(str(copy)).worst_error(generate(llm, PROMPTS)) < FLOAT32_BOUND
    with packing_forbidden():
        logprobs(copy, **EAGER)


@full
def test_each_rank_and_a_drafter_have_an_entry(tiny, folder):
    drafter = {"model": tiny("qwen2"), "method": "draft_model", "num_speculative_tokens": 2}
    environment, written = {"PITON_WEIGHT_CACHE_DIR": str(folder.path)}, []
    for _ in range(2):
        with cluster(tiny("llama"), 2, environment, speculative_config=drafter) as ranks:
            assert Oracle(tiny("llama")).worst_error(ranks.generate(PROMPTS)) < FLOAT32_BOUND
        written.append({(x.path, x.path.stat().st_mtime_ns) for x in folder.entries()})
    assert len(written[0]) == 4 and written[0] == written[1]


def test_a_flipped_byte_ends_a_running_engine_and_the_next_start_rebuilds(tiny, folder, capsys):
    options = EAGER | {"additional_config": {"always_share_weights": True}}
    with engine(tiny("llama"), **options) as llm:
        (entry,) = folder.entries()
        assert entry.is_in_use
        entry.path.touch()
        expected = torch.cat(list(map(reported, generate(llm, PROMPTS))))
        flip_a_byte(entry.path)
        with pytest.raises(RuntimeError, match="was changed while this server was using"):
            generate(llm, PROMPTS)
    damaged = entry.path.read_bytes()
    assert torch.equal(logprobs(tiny("llama"), **options), expected)
    assert entry.path.read_bytes() != damaged

    capsys.readouterr()
    assert main(["cache"]) == 0
    assert f"{tiny('llama')} (float32, " in capsys.readouterr().out
    assert main(["cache", "clear", "another/model"]) == 1 and folder.entries()
    assert main(["cache", "clear", tiny("llama")]) == 0 and not folder.entries()


@pytest.mark.parametrize("obstacle", ["file", pytest.param("limit", marks=full)])
def test_a_cache_that_cannot_be_written_is_skipped(obstacle, tiny, folder):
    if obstacle == "file":
        folder.path.touch()
    settings = {"weight_cache_gib": 1e-4} if obstacle == "limit" else {}
    with engine(tiny("llama"), additional_config=settings, **EAGER) as llm:
        assert Oracle(tiny("llama")).worst_error(generate(llm, PROMPTS)) < FLOAT32_BOUND
    assert not list(folder.path.parent.rglob("*.weights"))


def text_of(server):
    answer = server.client.completions.create(model=SMOL, prompt="Paris is", temperature=0)
    return answer.choices[0].text


@full
def test_a_kill_in_mid_write_costs_nothing_and_two_servers_hold_one_copy(folder, tmp_path):
    flags = "--max-model-len=256", '--additional-config={"always_share_weights": true}'
    with running(serve_command(SMOL, *flags)[0], tmp_path / "killed.log") as process:
        wait_for(lambda: any(folder.path.glob("*.partial")) or process.poll(), 600, 0.002)
    assert list(folder.path.glob("*.partial")) and not folder.entries()

    with (
        serve(SMOL, *flags, log=tmp_path / "first.log") as first,
        serve(SMOL, *flags, log=tmp_path / "second.log") as second,
    ):
        (entry,) = folder.entries()
        for server in first, second:
            (mapped,) = (x for x in server.engine().memory_maps() if x.path == str(entry.path))
            assert mapped.pss == pytest.approx(entry.size / 2, rel=0.01)
        subprocess.run([COMMANDS / "piton", "cache", "clear"], check=True)
        assert not folder.entries() and not list(folder.path.glob("*.partial"))
        texts = {text_of(first), text_of(second)}
    off = '--additional-config={"weight_cache_gib": 0}'
    with serve(SMOL, off, log=tmp_path / "uncached.log") as server:
        assert {text_of(server)} == texts


@full
def test_an_idle_default_server_holds_at_most_two_and_a_half_gigabytes(folder, tmp_path):
    with serve(SMOL, log=tmp_path / "log") as server:
        assert sum(x.memory_full_info().pss for x in server.processes()) <= 2.5e9
