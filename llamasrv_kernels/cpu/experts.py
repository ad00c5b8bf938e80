"""A mixture of experts. Each expert runs the ordinary stages, with the rows that chose it as its batch."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from llamasrv_kernels.cpu.float_product import float_product_stage
from llamasrv_kernels.cpu.layout import Rounding
from llamasrv_kernels.cpu.matrix import FloatMatrix, Matrix
from llamasrv_kernels.cpu.native import call, pointer
from llamasrv_kernels.cpu.quantized_product import quantized_product_stage
from llamasrv_kernels.cpu.rounding import allocate_records, rounding_stage
from llamasrv_kernels.cpu.routing import Routing
from llamasrv_kernels.cpu.rowwise import Buffer, activation_stage, allocate_buffer, gather_stage
from llamasrv_kernels.cpu.stage import Arguments, Stage
from llamasrv_kernels.plan import Experts, Weight

_WORDS = 16  # more than any stage here has arguments, and a whole number of vectors
_ENTRY_BYTES = 8 * (1 + 2 * _WORDS)  # a function, its arguments, and how far each of them moves with a seat


def _run_by_expert(a: Arguments, rows: int, first: int, last: int, scratch: int) -> None:
    """Every choice of an expert makes `parts` items. They map evenly onto the items of that expert's own stage."""
    arguments, begin = pointer(scratch, np.int64), 0
    for expert in range(a.experts):
        count = pointer(a.counts, np.int64)[expert]
        ours, own = count * a.parts, (count + a.tile_rows - 1) // a.tile_rows * a.parts
        low, high = max(first - begin, 0), min(last - begin, ours)
        begin += ours
        if low < high:
            entry = pointer(a.table + expert % a.entries * _ENTRY_BYTES, np.int64)
            for i in range(_WORDS):
                arguments[i] = entry[1 + i] + entry[1 + _WORDS + i] * pointer(a.starts, np.int64)[expert]
            call(entry[0], (scratch, count, low * own // ours, high * own // ours, scratch + 8 * _WORDS))


class Mixer:
    """Holds the buffers, with a row for each seat, that all layers of one shape share."""

    def __init__(self, op: Experts, rows: int, matrices: dict[str, Matrix], no_bias: Buffer) -> None:
        self._matrices, self._no_bias = matrices, no_bias
        self._routing = Routing(rows, len(op.gates), op.used)
        seats, (inner, width) = len(self._routing.sitters), op.gates[0].shape
        self._seated, self._gate, self._up = (allocate_buffer(seats, size) for size in (width, inner, inner))
        self._records: dict[tuple[int, Rounding], NDArray[np.uint8]] = {}

    def stages(self, op: Experts, source: Buffer, scores: Buffer, out: Buffer) -> Iterator[Stage]:
        seated, gate, up = self._seated, self._gate, self._up
        yield from self._routing.seat_stages(scores)
        yield self._by_expert([gather_stage(source, self._routing.sitters, seated)])
        yield from self._products(seated, (op.gates, gate), (op.ups, up))
        yield self._by_expert([activation_stage("silu", gate, up, gate)])
        yield from self._products(gate, (op.downs, seated))
        yield self._routing.mix_stage(seated, out)

    def _products(self, source: Buffer, *targets: tuple[Sequence[Weight], Buffer]) -> list[Stage]:
        roundings: dict[Rounding, Stage] = {}

        def product(matrix: Matrix, out: Buffer) -> Stage:
            if isinstance(matrix, FloatMatrix):
                return float_product_stage(matrix, source, out, self._no_bias, False)
            rounding = matrix.layout.rounding
            if (key := (matrix.blocks, rounding)) not in self._records:
                self._records[key] = allocate_records(rounding, len(source), matrix.blocks)
            if rounding not in roundings:
                roundings[rounding] = self._by_expert([rounding_stage(matrix.type, source, self._records[key])])
            return quantized_product_stage(matrix, self._records[key], out, self._no_bias, False)

        products = [self._by_expert([product(self._matrices[w.name], out) for w in each]) for each, out in targets]
        return [*roundings.values(), *products]

    def _by_expert(self, stages: Sequence[Stage]) -> Stage:
        """Runs each expert's stage, or the only one, on its seats. An expert that no row chose is never touched."""
        routing, first = self._routing, stages[0]
        seated = {id(array) for array in (routing.sitters, self._seated, self._gate, self._up, *self._records.values())}
        table = np.zeros((len(stages), _ENTRY_BYTES // 8), np.int64)
        for entry, stage in zip(table, stages, strict=True):
            entry[0], packed = stage.pack()
            steps = [value.strides[0] if id(value) in seated else 0 for value in stage.arguments.values()]
            entry[1:].reshape(2, _WORDS)[:, : len(steps)] = packed.view(np.int64), steps
        reads: dict[int, NDArray[Any]] = {id(array): array for stage in stages for array in stage.reads}
        shape = {"entries": len(table), "experts": len(routing.counts), "parts": first.parts}
        tables = {"table": table, "starts": routing.starts, "counts": routing.counts}
        return Stage(
            _run_by_expert,
            {**shape, **tables, "tile_rows": first.tile_rows},
            reads=(routing.starts, routing.counts, *reads.values()),
            writes=first.writes,
            parts=routing.used * first.parts,
            scratch_bytes=8 * _WORDS + max(stage.scratch_bytes for stage in stages),
        )
