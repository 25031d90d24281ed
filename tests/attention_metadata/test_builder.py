"""`TokenLayout` converts per-token values between step, gathered and local order."""

import subprocess
import sys

import pytest

from tests.support.layouts import layout, on_pcp_rank, request


def five_tokens(num_padded_tokens):
    """A prefill chunk at positions 2 to 5, and a decode at position 7."""
    return layout(num_padded_tokens, (request(9, computed=2), 4), (request(8, computed=7), 1))


def test_positions_and_per_request_values_are_in_step_order():
    assert five_tokens(8).positions() == [2, 3, 4, 5, 7]
    assert five_tokens(8).per_token("ab") == list("aaaab")


def test_without_pcp_values_are_only_padded():
    assert five_tokens(7).to_gathered("abcde", "-") == list("abcde--")
    assert five_tokens(7).to_local("abcde", "-") == list("abcde--")


@pytest.mark.parametrize(("rank", "local"), [(0, "ade"), (1, "bc-")])
def test_with_pcp_each_rank_takes_every_second_gathered_value(rank, local):
    split = on_pcp_rank(five_tokens(3), rank, [0, 1, 3, 2, 4])
    assert split.to_gathered("abcde", "-") == list("abdce-")
    assert split.to_local("abcde", "-") == list(local)


def test_an_empty_step_is_all_padding():
    assert on_pcp_rank(layout(2), 1, [0]).to_gathered([], -1) == [-1] * 4


def test_the_builders_do_not_import_vllm():
    modules = ", ".join(
        f"vllm_piton.attention_metadata.{name}" for name in ("dsa", "per_token", "rope", "ssm")
    )
    script = f"import sys; sys.modules['vllm'] = None; import {modules}"
    subprocess.run([sys.executable, "-c", script], check=True)
