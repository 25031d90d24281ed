"""An oracle for DSA models, which allows for near-ties in the indexer's top-k."""

import torch
from torch.overrides import TorchFunctionMode

from tests.support.oracle import Oracle, all_tokens, reported, rows_of

# Relative to the largest indexer score. After a few layers, float32 sums in another order differ by
# a third of this.
_TIE = 1e-5


class _FirstTie(TorchFunctionMode):
    """Records in `position` the first token whose last selected key nearly ties with the next."""

    def __init__(self, top_k, num_tokens):
        super().__init__()
        self._top_k, self.position = top_k, num_tokens

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function.__name__ == "topk" and args[0].dim() == 3 and args[0].shape[2] > self._top_k:
            scores = args[0][0].where(args[0][0] > -1e30, -torch.inf).sort(descending=True).values
            gaps = scores[:, self._top_k - 1] - scores[:, self._top_k]
            tied = gaps < _TIE * scores.nan_to_num(neginf=0).abs().amax(1)
            self.position = min([self.position, *tied.nonzero()[:, 0].tolist()])
        return function(*args, **kwargs or {})


class DSAOracle(Oracle):
    """An `Oracle` that compares only the tokens before the indexer's first near-tie."""

    def worst_error(self, outputs):
        """Return the largest logprob error before each output's first tie: either key is right."""
        errors, config = [], self.model.config.get_text_config()
        top_k = config.index_topk // getattr(config, "index_kpool", 1)
        for output in outputs:
            with _FirstTie(top_k, len(all_tokens(output))) as tie:
                difference = (reported(output) - self.expected(output)).abs()
            errors += difference[rows_of(output) < tie.position].tolist()
        assert len(errors) > 0.6 * sum(len(reported(output)) for output in outputs)
        return max(errors)
