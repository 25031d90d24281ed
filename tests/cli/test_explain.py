"""`piton explain` on the CPU."""

import re

import pytest

from tests.support import families
from vllm_piton.cli.main import main


@pytest.fixture
def explain(tiny, capsys, monkeypatch):
    monkeypatch.setenv("VLLM_LOGGING_LEVEL", "ERROR")

    def folder_of(family):
        return families.checkpoint(family) if family in families.SSM_FAMILIES else tiny(family)

    def explain(family, *flags):
        small = "--skip-tokenizer-init", "--kv-cache-memory-bytes=8M", "--context=100"
        assert main(["explain", folder_of(family), *small, *flags]) == 0
        return capsys.readouterr().out

    return explain


def test_explain_prints_kernels_fusions_arena_size_and_times(explain):
    report = explain("llama")
    assert re.search(r"backbone: \d+ nodes, 0 on the host, arena [\d.]+ MiB", report)
    assert "fused 2 x RoPE + KV cache write" in report
    assert re.search(r"decode +prefill of 100", report)
    assert re.search(r"piton::paged_attention +2 +[\d.]+ ms +[\d.]+ ms", report)


def test_explain_says_why_a_node_runs_on_the_host(explain):
    assert re.search(
        r"on the host \d+ x aten::mean\S*: Piton has no kernel for it", explain("cohere")
    )


def test_explain_refuses_a_missing_model(tmp_path, capsys):
    assert main(["explain", str(tmp_path / "absent")]) == 1
    assert "There is no model at" in capsys.readouterr().err


@pytest.mark.parametrize(
    "family", ["qwen3_next", pytest.param("deepseek_v3", marks=pytest.mark.full)]
)
def test_explain_computes_a_step_on_many_cores_and_says_so(explain, family):
    report = explain(family, "--cores=96", "--requests=3", "--bandwidth=499.8")
    assert report.count("Computed for 96 cores, not measured.") == 1
    assert "3.3 us, and memory to give 500 GB/s" in report
    for title in "decode of 3 requests at 100 tokens", "prefill of 100 tokens":
        assert re.search(rf"{title}: [\d.]+ ms, [\d.]+ times as fast as one core", report)
    assert len(re.findall(r"moe_experts +\d+( +[\d.]+){5} +[\d.]+%", report)) == 2
    assert len(re.findall(r"Serial: .*Python and torch between kernels", report)) == 2


@pytest.mark.parametrize("flags", [["--cores=0"], ["--cores=1025"], ["--requests=2"]])
def test_explain_refuses_a_machine_that_it_cannot_model(flags, capsys):
    with pytest.raises(SystemExit):
        main(["explain", "model", *flags])
    assert "--cores" in capsys.readouterr().err.splitlines()[-1]


def test_explain_models_only_one_rank(tiny, capsys):
    assert main(["explain", tiny("llama"), "--cores=8", "-tp=2"]) == 1
    assert "Leave out the parallel sizes" in capsys.readouterr().err
