"""An oracle that knows where an indexer's choice hangs on the last bits of a float32."""

import torch
from torch.overrides import TorchFunctionMode

from tests.support.oracle import Oracle, all_tokens, reported, rows_of

# Of the largest score. After a few layers, sums in another order differ by a third of this.
_TIE = 1e-5


class _FirstTie(TorchFunctionMode):
    def __init__(self, top_k, rows):
        super().__init__()
        self._top_k, self.row = top_k, rows

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function.__name__ == "topk" and args[0].dim() == 3 and args[0].shape[2] > self._top_k:
            scores = args[0][0].where(args[0][0] > -1e30, -torch.inf).sort(descending=True).values
            gaps = scores[:, self._top_k - 1] - scores[:, self._top_k]
            tied = gaps < _TIE * scores.nan_to_num(neginf=0).abs().amax(1)
            self.row = min([self.row, *tied.nonzero()[:, 0].tolist()])
        return function(*args, **kwargs or {})


class DSAOracle(Oracle):
    def worst_error(self, outputs):
        """Up to each output's first tie, since either key is right there."""
        errors = []
        for output in outputs:
            with _FirstTie(self.model.config.index_topk, len(all_tokens(output))) as tie:
                own = (reported(output) - self.expected(output)).abs()
            errors += own[rows_of(output) < tie.row].tolist()
        assert len(errors) > 0.6 * sum(len(reported(each)) for each in outputs)
        return max(errors)
