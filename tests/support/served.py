"""Serves the same prompts under any layout, and checks them against transformers."""

from tests.support.checkpoints import random_prompts
from tests.support.cluster import cluster
from tests.support.oracle import FLOAT32_BOUND, Oracle

PROMPTS = random_prompts(1, 2, 31, 101, 150)


def served(model, **options):
    """Each rank's facts and steps, once its text is found right."""
    with cluster(model, **options) as ranks:
        ranks.ask("record")
        # Steps of one token, while any other engine idles.
        outputs = ranks.generate(PROMPTS[:1], engines=[options.get("dp", 1) - 1])
        outputs += ranks.generate(PROMPTS, prompt_logprobs=2)
        assert Oracle(model).worst_error(outputs) < FLOAT32_BOUND
        return ranks.ask("facts"), ranks.ask("steps")
