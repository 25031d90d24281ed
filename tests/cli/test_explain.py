"""`piton explain` on the CPU."""

import re

import pytest

from vllm_piton.cli.main import main


@pytest.fixture
def explain(tiny, capsys, monkeypatch):
    monkeypatch.setenv("VLLM_LOGGING_LEVEL", "ERROR")

    def explain(family, *flags):
        small = "--skip-tokenizer-init", "--kv-cache-memory-bytes=8M", "--context=100"
        assert main(["explain", tiny(family), *small, *flags]) == 0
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
