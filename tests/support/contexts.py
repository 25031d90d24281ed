"""The steps that context parallelism must get right, on any device."""

from typing import NamedTuple

from vllm import SamplingParams

from tests.support.checkpoints import random_prompts
from tests.support.engines import preemptions


class Boundaries(NamedTuple):
    block: int  # The tokens of one, over all the ranks that share it.
    chunk: int

    @property
    def stretch(self):
        return max(self.block, 2 * self.chunk + -2 * self.chunk % self.block)

    @property
    def options(self):
        """A cache that is too small for two requests to grow beyond one stretch each."""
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


def in_every_situation(ranks, edges, own_block):
    """The outputs, once each situation is found to have arisen. The last has a whole stretch."""
    block, chunk = edges
    around = {edge + step for edge in (own_block, block, chunk, 2 * chunk) for step in (-1, 0, 1)}
    outputs = []
    for prompt in random_prompts(1, 2, 3, *sorted(around)):
        outputs += ranks.generate([prompt], max_tokens=3, prompt_logprobs=2)

    prompts = random_prompts(chunk + 21, 2, chunk + 5, seed=1)
    between, steps = _steps_of(ranks, prompts, prompt_logprobs=2, max_tokens=4)
    assert [21, 2, chunk - 23] in steps

    finishing, steps = _steps_of(ranks, random_prompts(7, 8, 9, seed=2), *map(_until, (8, 3, 8)))
    assert steps == [[7, 8, 9], *[[1, 1, 1]] * 2, *[[1, 1]] * 5]

    prompts = random_prompts(*[edges.stretch - 3] * 2, seed=3)
    crowded = ranks.generate(prompts, together=True, max_tokens=edges.stretch // chunk + 8)
    assert preemptions(crowded) > 0

    # The second hits what the first computes in the same step, and the third hits later.
    (shared,) = random_prompts(edges.stretch + 5, seed=4)
    hits = ranks.generate([shared, [*shared, 9]], together=True) + ranks.generate([shared])
    assert [each.num_cached_tokens for each in hits] == [0, edges.stretch, edges.stretch]
    return outputs + between + finishing + crowded + hits
