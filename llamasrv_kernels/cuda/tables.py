"""All that changes from step to step, in one buffer. A graph's arguments are frozen, so kernels read it from here."""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from llamasrv_kernels.backend import PAGE_TOKENS, Batch, Capacity, Row
from llamasrv_kernels.cuda.device import Memory
from llamasrv_kernels.cuda.primitives import load_long
from llamasrv_kernels.cuda.tracing import Address
from llamasrv_kernels.plan import Plan

TILE_QUERIES = 16
ALL_ROWS, KEPT_ROWS, OUTPUT_ROWS, TILES = range(4)
"""What is counted."""


class Rows(NamedTuple):
    counter: int
    table: int
    pages: int


def read_row(rows: Rows, index: Address) -> Row:
    return Row(*(load_long(rows.table + 8 * (len(Row._fields) * index + i)) for i in range(len(Row._fields))))


def tiles_of(rows: list[Row], group: int) -> list[tuple[int, int]]:
    """The first and the number of up to 16 queries that attend together, of `group` to a row and key head.

    A tile's rows follow each other in one sequence, so what they see lies between what its first and last see.
    """

    def continues(before: Row, row: Row) -> bool:
        is_next = (
            row.position == before.position + 1 and row.head >= before.head and row.tail_start >= before.tail_start
        )
        return is_next and (row.head_table, row.tail_table) == (before.head_table, before.tail_table)

    starts = [0, *(i for i, pair in enumerate(pairwise(rows), 1) if not continues(*pair)), len(rows)]
    return [
        (first, min(TILE_QUERIES, stop * group - first))
        for start, stop in pairwise(starts)
        for first in range(start * group, stop * group, TILE_QUERIES)
    ]


class Tables:
    def __init__(self, plan: Plan, capacity: Capacity, memory: Memory) -> None:
        self._memory, self._group, self._sequences = memory, plan.heads.queries // plan.heads.keys, capacity.outputs
        most_pages = (capacity.window + capacity.rows) // PAGE_TOKENS + 5  # of one sequence
        dtype = np.dtype(
            [
                ("rows", np.int64, (capacity.rows, len(Row._fields))),
                ("tiles", np.int32, (self.most_tiles(capacity.rows), 2)),
                ("counts", np.int32, (4,)),
                ("kept", np.int32, (capacity.rows,)),
                ("scales", np.float32, (plan.adapters, capacity.rows)),
                ("kept_scales", np.float32, (plan.adapters, capacity.rows)),
                ("pages", np.int32, (self._sequences * most_pages,)),  # last, to be sent in part
            ]
        )
        self._staged, self._address = memory.staging(dtype.itemsize), memory.allocate(dtype.itemsize)
        self._fields = {name: self._staged.view(dtype)[name][0] for name in dtype.names or ()}
        self.rows = Rows(self.count(ALL_ROWS), self.address("rows"), self.address("pages"))

    def most_tiles(self, rows: int) -> int:
        """A sequence may end a tile early twice: where its prompt was cut, and where its rows end."""
        return min(rows * -(-self._group // TILE_QUERIES), rows * self._group // TILE_QUERIES + 2 * self._sequences)

    def address(self, name: str, index: int = 0) -> int:
        return int(self._address + self._fields[name][index:].ctypes.data - self._staged.ctypes.data)

    def count(self, what: int) -> int:
        return self.address("counts", what)

    def send(self, batch: Batch) -> None:
        kept, tiles = batch.outputs + batch.states, tiles_of(batch.rows, self._group)
        if len(tiles) > self.most_tiles(len(batch.rows)):
            raise ValueError("the batch has more sequences than the back end has room for")
        counts = [len(batch.rows), len(kept), len(batch.outputs), len(tiles)]
        given: dict[str, Sequence[object]] = {"rows": batch.rows, "pages": batch.pages, "kept": kept, "tiles": tiles}
        for name, items in (given | {"counts": counts}).items():
            self._fields[name][: len(items)] = items
        if len(scales := self._fields["scales"]):
            scales.T[: len(batch.rows)] = batch.adapter_scales or 0
            self._fields["kept_scales"][:, : len(kept)] = scales[:, kept]
        self._memory.upload(self._address, self._staged[: self.rows.pages - self._address + 4 * len(batch.pages)])
