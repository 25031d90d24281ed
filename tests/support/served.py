"""Serve the same prompts under any parallel layout, and check them against transformers."""

from tests.support.checkpoints import random_prompts
from tests.support.cluster import cluster
from tests.support.oracle import FLOAT32_BOUND, Oracle

PROMPTS = random_prompts(1, 2, 31, 101, 150)


def served(model, **options):
    """Check the engine's logprobs, and return each rank's `facts` and recorded steps."""
    with cluster(model, **options) as ranks:
        ranks.ask("record")
        # Steps of one token, while any other engine idles.
        outputs = ranks.generate(PROMPTS[:1], engines=[options.get("dp", 1) - 1])
        outputs += ranks.generate(PROMPTS, prompt_logprobs=2)
        assert Oracle(model).worst_error(outputs) < FLOAT32_BOUND
        return ranks.ask("facts"), ranks.ask("steps")
