"""The scheduling situations that context parallelism (PCP and DCP) must handle, on any device."""

from typing import NamedTuple

from vllm import SamplingParams

from tests.support.checkpoints import random_prompts
from tests.support.engines import preemptions


class Boundaries(NamedTuple):
    """The block size and the prefill chunk size, around which prompts are tested."""

    # The tokens in one block, summed over the DCP ranks that shard it.
    block: int
    chunk: int

    @property
    def stretch(self):
        """The smallest whole number of blocks, in tokens, that covers two prefill chunks."""
        return max(self.block, 2 * self.chunk + -2 * self.chunk % self.block)

    @property
    def options(self):
        """Engine options with a KV cache too small for two requests to outgrow `stretch`."""
        return {
            "max_num_batched_tokens": self.chunk,
            "max_model_len": self.stretch + 64,
            "num_gpu_blocks_override": 2 * self.stretch // self.block + 2,
        }


def _until(tokens):
    return SamplingParams(temperature=0, max_tokens=tokens, logprobs=3, ignore_eos=True)


def _steps_of(ranks, prompts, *params, **options):
    ranks.ask("record")
    outputs = ranks.generate(prompts, params, together=True, **options)
    return outputs, ranks.ask("spans")[0]


def in_every_situation(ranks, boundaries, local_block_size):
    """Generate through boundaries, mixed batches, preemption and prefix hits. Return the outputs.

    Asserts that each situation really occurred. The last output has a prefix hit of `stretch`.
    """
    block, chunk = boundaries
    around = {
        edge + step for edge in (local_block_size, block, chunk, 2 * chunk) for step in (-1, 0, 1)
    }
    outputs = []
    for prompt in random_prompts(1, 2, 3, *sorted(around)):
        outputs += ranks.generate([prompt], max_tokens=3, prompt_logprobs=2)

    prompts = random_prompts(chunk + 21, 2, chunk + 5, seed=1)
    between, steps = _steps_of(ranks, prompts, prompt_logprobs=2, max_tokens=4)
    assert sorted([21, 2, chunk - 23]) in map(sorted, steps)

    finishing, steps = _steps_of(ranks, random_prompts(7, 8, 9, seed=2), *map(_until, (8, 3, 8)))
    assert steps == [[7, 8, 9], *[[1, 1, 1]] * 2, *[[1, 1]] * 5]

    prompts = random_prompts(*[boundaries.stretch - 3] * 2, seed=3)
    crowded = ranks.generate(prompts, together=True, max_tokens=boundaries.stretch // chunk + 8)
    assert preemptions(crowded) > 0

    # The second request hits blocks that the first fills in the same step. The third hits later.
    (shared,) = random_prompts(boundaries.stretch + 5, seed=4)
    hits = ranks.generate([shared, [*shared, 9]], together=True) + ranks.generate([shared])
    assert [output.num_cached_tokens for output in hits] == [
        0,
        boundaries.stretch,
        boundaries.stretch,
    ]
    return outputs + between + finishing + crowded + hits
