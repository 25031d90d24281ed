"""Reads and merges the shards of a fused weight, such as `qkv_proj` or a stack of MoE experts."""

from bisect import bisect_left, bisect_right
from typing import NamedTuple

from torch import Tensor, nn

from vllm_piton.plugin.compat.logger import logger
from vllm_piton.plugin.loader.copy_tracker import CopyTracker, as_rows
from vllm_piton.quant.matrix import (
    Matrix,
    QuantizedMatrix,
    concat_matrices,
    in_one_format,
    stack_matrices,
)
from vllm_piton.quant.online import Quantizer


class _Shard(NamedTuple):
    rows: range
    # None for a float shard, whose values are in the parameter itself.
    matrix: QuantizedMatrix | None

    def can_follow(self, earlier: "_Shard") -> bool:
        if self.matrix is None or earlier.matrix is None:
            return self.matrix is earlier.matrix
        return self.matrix.can_concat_with(earlier.matrix)


class MergedShards:
    """The loaded contents of one weight, whose shards may have different formats."""

    def __init__(
        self, tracker: CopyTracker, parameter: nn.Parameter, quantize: Quantizer | None = None
    ) -> None:
        """Read the deferred copies into `parameter`. `quantize` is applied to float shards."""
        self._data, self._rows = parameter.data, as_rows(parameter.data)
        self._shards: list[_Shard] = []
        self._quantize = quantize
        # The float shards that await the rest of their matrix, with which they are quantized.
        self._waiting: list[Tensor] = []
        self._num_read = 0
        for shard in tracker.take_shards(parameter):
            self._add(shard)
        self._quantize_waiting()

    def as_matrices(self, within: range | None = None) -> list[Matrix]:
        """Return all rows, or those `within` a range, split only where their format changes."""
        groups: list[list[_Shard]] = []
        for shard in self._shards_within(within or range(len(self._rows))):
            if groups and shard.can_follow(groups[-1][0]):
                groups[-1].append(shard)
            else:
                groups.append([shard])
        return [
            concat_matrices([shard.matrix for shard in group if shard.matrix])
            if group[0].matrix
            else self._float_rows(range(group[0].rows.start, group[-1].rows.stop))
            for group in groups
        ]

    def as_expert_stack(self, layer_name: str) -> Matrix:
        """Return MoE weights [num_experts, N, K], in float unless all have the same format."""
        if not any(shard.matrix for shard in self._shards):
            return self._data
        n = self._data.shape[1]
        self._unify_blocks()
        experts = [self.as_matrices(range(row, row + n)) for row in range(0, len(self._rows), n)]
        quantized = [x[0] for x in experts if len(x) == 1 and isinstance(x[0], QuantizedMatrix)]
        if len(quantized) == len(experts) and all(
            matrix.can_stack_with(quantized[0]) for matrix in quantized
        ):
            return stack_matrices(quantized)
        logger.warning(
            "Piton holds a projection of %s in float: its experts are not all quantized alike.",
            layer_name,
        )
        return self.as_float()

    def as_float(self) -> Tensor:
        """Dequantize all shards into the parameter, and return the parameter's data."""
        for rows, matrix in self._shards:
            if matrix:
                self._float_rows(rows).copy_(matrix.dequantized())
        return self._data

    def _add(self, shard: Matrix) -> None:
        start, n = self._num_read, self._data.shape[-2]
        rows = range(start, start + shard.shape[0])
        if not isinstance(shard, Tensor):
            self._quantize_waiting()
            self._shards.append(_Shard(rows, shard))
        elif not self._quantize:
            self._float_rows(rows).copy_(shard)
            self._shards.append(_Shard(rows, None))
        else:
            # One shard of a stack may hold several experts.
            for part in shard.tensor_split(list(range(n - start % n, len(rows), n))):
                self._waiting.append(part)
                self._num_read += len(part)
                if self._num_read % n == 0:
                    self._quantize_waiting()
        self._num_read = rows.stop

    def _quantize_waiting(self) -> None:
        if self._waiting and self._quantize:
            matrix, self._waiting = self._quantize(self._waiting), []
            self._shards.append(
                _Shard(range(self._num_read - matrix.shape[0], self._num_read), matrix)
            )

    def _unify_blocks(self) -> None:
        """Give one format to shards in several of GGUF's types, as a gate and an up projection."""
        matrices = [x.matrix for x in self._shards if x.matrix and x.matrix.block_size]
        is_mixed = any(not x.can_stack_with(matrices[0]) for x in matrices)
        if is_mixed and len(matrices) == len(self._shards):
            logger.warning_once(
                "Some experts' gate and up projections have different types. Piton holds both in "
                "a wider one, which takes more memory than the file."
            )
            pairs = zip(self._shards, in_one_format(matrices), strict=True)
            self._shards = [_Shard(shard.rows, matrix) for shard, matrix in pairs]

    def _float_rows(self, rows: range) -> Tensor:
        return self._rows[rows.start : rows.stop]

    def _shards_within(self, bounds: range) -> list[_Shard]:
        first = bisect_right(self._shards, bounds.start, key=lambda x: x.rows.stop)
        end = bisect_left(self._shards, bounds.stop, key=lambda x: x.rows.start)
        shards = []
        for rows, matrix in (x for x in self._shards[first:end] if x.rows):
            start, stop = max(rows.start, bounds.start), min(rows.stop, bounds.stop)
            local_rows = range(start - rows.start, stop - rows.start)
            shards.append(_Shard(range(start, stop), matrix and matrix.slice_outputs(local_rows)))
        return shards
