"""GGUF files with TP, LoRA, speculation, the weight cache, `piton check` and vLLM's flags."""

import json
import re
import shutil
from pathlib import Path
from unittest import mock

import pytest
import torch

from benchmarks.llama_cpp import gguf, program, run
from tests.support.checkpoints import random_prompts
from tests.support.cluster import cluster
from tests.support.engines import SMOL, engine, generate, tokens_of, worker_of
from tests.support.families.adapters import make_lora
from tests.support.oracle import FLOAT32_BOUND, reported
from vllm_piton.cli.main import main
from vllm_piton.errors import StartupError
from vllm_piton.plugin.loader.weight_memory import weight_bytes
from vllm_piton.quant.gguf.format import Gguf

pytestmark = pytest.mark.llama_cpp
full = pytest.mark.full
PROMPTS = random_prompts(1, 31, 150)
ROOMY = {"kv_cache_memory_bytes": 256 << 20}


def draft_counts(llm):
    counts = {x.name: getattr(x, "value", 0) for x in llm.get_metrics()}
    return [counts[f"vllm:spec_decode_num_{x}_tokens"] for x in ("draft", "accepted")]


@pytest.mark.parametrize(
    ("name", "sizes"),
    [
        ("qwen3_5", {"tp": 2}),
        pytest.param("llama", {"pp": 2}, marks=full),
        pytest.param("deepseek_v3", {"tp": 2}, marks=full),
        pytest.param("gpt_oss", {"tp": 2, "ep": True}, marks=full),
    ],
    ids=str,
)
def test_ranks_take_their_shards(converted, name, sizes):
    file, oracle, _ = converted(name)
    with cluster(file, **sizes, **ROOMY) as ranks:
        assert oracle.worst_error(ranks.generate(PROMPTS)) < FLOAT32_BOUND


def test_an_adapter_of_the_checkpoint_applies_to_the_file(converted):
    file, base, _ = converted("llama")
    adapter = make_lora(base)
    with engine(file, enable_lora=True) as llm:
        params = llm.get_default_sampling_params()
        params.temperature, params.logprobs = 0, 3
        outputs = llm.generate(PROMPTS, params, lora_request=adapter.request, use_tqdm=False)
    assert adapter.oracle.worst_error(outputs) < FLOAT32_BOUND < base.worst_error(outputs) / 10


def test_a_file_drafts_for_its_checkpoint(converted):
    file, _, checkpoint = converted("mistral")
    drafter = {"method": "draft_model", "model": file, "num_speculative_tokens": 2}
    with engine(str(checkpoint)) as llm:
        expected = tokens_of(generate(llm, PROMPTS, max_tokens=30))
    fixed = {"additional_config": {"fixed_draft_length": True}}
    with engine(str(checkpoint), speculative_config=drafter, **fixed) as llm:
        assert tokens_of(generate(llm, PROMPTS, max_tokens=30)) == expected
        drafted, accepted = draft_counts(llm)
    assert accepted > drafted / 2


@pytest.mark.parametrize("name", ["glm4_moe", pytest.param("qwen3_5", marks=full)])
def test_a_files_mtp_layer_drafts(converted, name):
    file, oracle, _ = converted(name)
    drafter = {"method": "mtp", "num_speculative_tokens": 1}
    with engine(file, speculative_config=drafter, **ROOMY) as llm:
        assert oracle.worst_error(generate(llm, PROMPTS)) < FLOAT32_BOUND
        assert draft_counts(llm)[0] > 0


def test_a_split_file_is_cached_and_a_new_file_at_its_path_is_not_stale(converted, tmp_path):
    exact = Path(converted("qwen3").file).with_name("exact.gguf")

    def logprobs(file):
        with engine(str(file), enforce_eager=True) as llm:
            return torch.cat(list(map(reported, generate(llm, PROMPTS))))

    shutil.copy(converted("qwen3").file, file := tmp_path / "sha256-0123")
    first = logprobs(file)
    with mock.patch.object(Gguf, "decode", side_effect=AssertionError):
        assert torch.equal(logprobs(file), first)
    run(program("llama-quantize"), exact, file, "Q8_0")
    assert not torch.equal(logprobs(file), first)

    checkpoint, parts = converted("qwen3").checkpoint, tmp_path / "parts"
    parts.mkdir()
    converted.convert(
        checkpoint, "--outtype=f32", f"--outfile={tmp_path}/a.gguf", "--split-max-tensors=9"
    )
    split = min(tmp_path.glob("a-*.gguf"))
    run(program("llama-quantize"), "--keep-split", split, parts / "m.gguf", "Q4_1")
    assert len(list(parts.iterdir())) == 3
    assert torch.equal(logprobs(parts), first)


def test_the_flags_override_the_config_and_the_tokenizer(converted, tmp_path):
    file, oracle, checkpoint = converted("qwen3")
    config = json.loads((checkpoint / "config.json").read_text()) | {"max_position_embeddings": 300}
    (tmp_path / "config.json").write_text(json.dumps({"text_config": config, "vision_config": {}}))
    flags = {"hf_config_path": str(tmp_path), "tokenizer": SMOL, "skip_tokenizer_init": False}
    flags |= {"quantization": "gguf", "load_format": "gguf", "max_model_len": None}
    with engine(file, **flags) as llm:
        assert (llm.model_config.max_model_len, len(llm.get_tokenizer())) == (300, 49152)
        assert llm.model_config.served_model_name == file
        assert oracle.worst_error(generate(llm, PROMPTS)) < FLOAT32_BOUND
    with pytest.raises(StartupError, match="is a GGUF file"), engine(file, quantization="int4"):
        pass


def test_check_names_the_kernels_and_the_memory(capsys):
    file = str(gguf(SMOL, "Q4_K_M"))
    assert main(["check", file]) == 0
    report = capsys.readouterr().out
    assert re.search(r"linear layers, [\d.]+ M: 6-bit GEMM in blocks of 16", report)
    with engine(file, dtype="auto", enforce_eager=True) as llm:
        held = weight_bytes(worker_of(llm).model) / 2**20
    assert float(re.search(r"weights ([\d.]+) MiB", report)[1]) == pytest.approx(held, rel=0.01)
