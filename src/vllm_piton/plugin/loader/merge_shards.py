"""Reads the pieces of one parameter, and joins them into as few matrices as their formats allow."""

from typing import NamedTuple

from torch import Tensor, nn

from vllm_piton.plugin.compat.logger import logger
from vllm_piton.plugin.loader.copy_tracker import CopyTracker, as_rows, overlap
from vllm_piton.quant.matrix import Matrix, QuantizedMatrix, concat_matrices, stack_matrices
from vllm_piton.quant.online import Quantizer


class _Run(NamedTuple):
    rows: range
    # None for floats, which lie in the parameter.
    matrix: QuantizedMatrix | None

    def continues(self, earlier: "_Run") -> bool:
        if self.matrix is None or earlier.matrix is None:
            return self.matrix is earlier.matrix
        return self.matrix.can_concat_with(earlier.matrix)


class MergedShards:
    def __init__(
        self, placement: CopyTracker, parameter: nn.Parameter, quantize: Quantizer | None = None
    ) -> None:
        """With `quantize`, it quantizes the pieces that are in float."""
        self._data, self._rows = parameter.data, as_rows(parameter.data)
        self._runs: list[_Run] = []
        start = 0
        for piece in placement.take(parameter):
            rows = range(start, start + piece.shape[0])
            if not isinstance(piece, Tensor):
                self._runs.append(_Run(rows, piece))
            elif quantize:
                self._runs.append(_Run(rows, quantize(piece)))
            else:
                self._floats(rows).copy_(piece)
                self._runs.append(_Run(rows, None))
            start = rows.stop

    def parts(self, within: range | None = None) -> list[Matrix]:
        """The rows, cut wherever their format changes."""
        groups: list[list[_Run]] = []
        for run in self._runs_within(within or range(len(self._rows))):
            if groups and run.continues(groups[-1][0]):
                groups[-1].append(run)
            else:
                groups.append([run])
        return [
            concat_matrices([run.matrix for run in group if run.matrix])
            if group[0].matrix
            else self._floats(range(group[0].rows.start, group[-1].rows.stop))
            for group in groups
        ]

    def stack(self, name: str) -> Matrix:
        if not any(run.matrix for run in self._runs):
            return self._data
        height = self._data.shape[1]
        each = [
            self.parts(range(start, start + height)) for start in range(0, len(self._rows), height)
        ]
        whole = [
            parts[0] for parts in each if len(parts) == 1 and isinstance(parts[0], QuantizedMatrix)
        ]
        if len(whole) == len(each) and all(matrix.can_stack_with(whole[0]) for matrix in whole):
            return stack_matrices(whole)
        logger.warning(
            "Piton holds a projection of %s in float: its experts are not all quantized alike.",
            name,
        )
        return self.in_float()

    def in_float(self) -> Tensor:
        for rows, matrix in self._runs:
            if matrix:
                self._floats(rows).copy_(matrix.dequantized())
        return self._data

    def _floats(self, rows: range) -> Tensor:
        return self._rows[rows.start : rows.stop]

    def _runs_within(self, wanted: range) -> list[_Run]:
        runs = []
        for rows, matrix in (run for run in self._runs if overlap(run.rows, wanted)):
            start, stop = max(rows.start, wanted.start), min(rows.stop, wanted.stop)
            own = range(start - rows.start, stop - rows.start)
            runs.append(_Run(range(start, stop), matrix and matrix.slice_outputs(own)))
        return runs
