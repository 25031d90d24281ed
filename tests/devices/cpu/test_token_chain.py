"""A recorded program runs consecutive per-token calls as one job, wherever that is safe."""

import pytest
import torch

from tests.support.kernels import assert_same_bits, cpu, normal
from vllm_piton.devices.cpu import _native

NUM_TOKENS, WIDTH = 64, 1024


def gated_norm(launcher, memory):
    x, gate, normed, _ = memory
    launcher.rms_norm(normed.unflatten(1, (8, -1)), x.unflatten(1, (8, -1)), None, 1e-6)
    launcher.activation(x, gate, "silu")
    launcher.elementwise(normed, normed, x, 0, "multiply")


def concatenation(launcher, memory):
    left, right = memory[2].chunk(2, dim=1)
    launcher.elementwise(left, memory[0, :, : WIDTH // 2], None, 0, "copy")
    launcher.elementwise(right, memory[1, :, : WIDTH // 2], None, 3, "add")


def narrower_rows_in_a_freed_buffer(launcher, memory):
    launcher.activation(memory[1], memory[0], "silu")
    reused = memory[0].view(-1, WIDTH // 2)[:NUM_TOKENS]
    launcher.elementwise(reused, memory[1, :, : WIDTH // 2], None, 3, "add")


def reading_the_next_token(launcher, memory):
    launcher.activation(memory[1], memory[0], "silu")
    launcher.activation(memory[3], memory.view(-1, WIDTH)[NUM_TOKENS + 1 :][:NUM_TOKENS], "silu")


def a_weight_that_was_just_written(launcher, memory):
    launcher.activation(memory[1], memory[0], "silu")
    launcher.rms_norm(memory[2], memory[0], memory[1, -1], 1e-6)


@pytest.mark.parametrize(
    ("calls", "kernels"),
    [
        (gated_norm, ["token_chain"]),
        (concatenation, ["token_chain"]),
        (narrower_rows_in_a_freed_buffer, ["activate", "elementwise"]),
        (reading_the_next_token, ["activate", "activate"]),
        (a_weight_that_was_just_written, ["activate", "norm"]),
    ],
)
@pytest.mark.parametrize("num_threads", [2, 7, 96])
def test_a_program_chains_calls_unless_tokens_share_memory(device, num_threads, calls, kernels):
    threaded = cpu(device.instruction_set, num_threads)
    memory = normal(torch.Generator(), 4, NUM_TOKENS, WIDTH, dtype=torch.bfloat16)
    expected, program = memory.clone(), _native.Program(threaded.runtime, NUM_TOKENS)
    calls(cpu(device.instruction_set, 1).runtime, expected)
    calls(program, memory)
    program.run(NUM_TOKENS, 0, len(program))
    assert_same_bits(memory, expected)
    _, *traced = threaded.trace(lambda: program.run(NUM_TOKENS, 0, len(program)), 7)
    assert [call.kernel for call in traced] == kernels


def test_a_part_of_a_chain_runs_alone():
    memory = normal(torch.Generator(), 4, NUM_TOKENS, WIDTH)
    expected, program = memory.clone(), _native.Program(cpu().runtime, NUM_TOKENS)
    gated_norm(program, memory)
    program.run(5, 1, 3)
    x, gate, normed, _ = expected[:, :5]
    cpu().runtime.activation(x, gate, "silu")
    normed *= x
    assert_same_bits(memory, expected)
