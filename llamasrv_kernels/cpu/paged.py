"""The cache's memory, the table of the batch's rows, and the kernels that rotate keys and store them.

A page holds [layer, key head] slabs of float16. A slab is keys as [half of the page, dimension, 16 tokens], so
that one vector scores 16 tokens, followed by values as [token, dimension].
"""

import math
from typing import Any

import numpy as np
from numba.extending import register_jitable
from numpy.typing import NDArray

from llamasrv_kernels.backend import PAGE_TOKENS, Batch, Capacity, Row
from llamasrv_kernels.cpu import simd
from llamasrv_kernels.cpu.memory import allocate, round_up
from llamasrv_kernels.cpu.native import pointer
from llamasrv_kernels.cpu.stage import Arguments, Stage
from llamasrv_kernels.cpu.tracing import LANES, Int, traced
from llamasrv_kernels.plan import Heads, Plan

TOKEN, POSITION, HEAD, TAIL_START, HEAD_TABLE, TAIL_TABLE = range(len(Row._fields))
_ROW_BYTES = 8 * len(Row._fields)


def padded_size(heads: Heads) -> int:
    return round_up(heads.size, 2 * LANES)


def page_bytes(plan: Plan) -> int:
    return plan.layers * plan.heads.keys * 2 * PAGE_TOKENS * padded_size(plan.heads) * 2


class PagedCache:
    def __init__(self, plan: Plan, capacity: Capacity) -> None:
        self.heads, self.window = plan.heads, capacity.window
        shape = (capacity.pages, plan.layers, plan.heads.keys, 2 * PAGE_TOKENS * padded_size(plan.heads))
        self.pool = allocate(shape, np.float16, huge_pages=True)
        self.rows = np.zeros((capacity.rows, len(Row._fields)), np.int64)
        self.turns = np.zeros((capacity.rows, 2, len(plan.heads.frequencies), 2), np.float32)
        """[row, at its true position or as the head sees it, pair, cosine or sine]"""
        self._table_address = np.zeros(1, np.int64)

    def begin(self, batch: Batch) -> None:
        # Moves go layer by layer, so that only one layer of them is ever held aside.
        for layers in np.split(self.pool, self.pool.shape[1], axis=1) if batch.moves else [self.pool]:
            self._rearrange(layers, batch)
        self.rows[: len(batch.rows)] = batch.rows
        self._table = np.array(batch.pages, np.int64)
        self._table_address[0] = self._table.ctypes.data

    def _rearrange(self, pool: NDArray[np.float16], batch: Batch) -> None:
        moved = [[part[place] for part, place in self._locate(pool, move.sources)] for move in batch.moves]
        for source, target in batch.copies:
            pool[target] = pool[source]
        for move, (keys, values) in zip(batch.moves, moved, strict=True):
            turned = self.heads.rotate(keys.astype(np.float64), move.shift)
            for (part, place), entries in zip(self._locate(pool, move.targets), (turned, values), strict=True):
                part[place] = entries

    def _locate(self, pool: NDArray[np.float16], tokens: list[int]) -> list[tuple[NDArray[np.float16], Any]]:
        """For keys and values: a view of `pool`, and the index that gives `tokens` as [token, layer, head, size]."""
        pages, places = np.divmod(tokens, PAGE_TOKENS)
        keys, values = np.split(pool, 2, axis=-1)
        keys = keys.reshape(*pool.shape[:3], PAGE_TOKENS // LANES, -1, LANES)
        values = values.reshape(*pool.shape[:3], PAGE_TOKENS, -1)
        size = self.heads.size
        return [
            (keys, np.s_[pages, :, :, places // LANES, :size, places % LANES]),
            (values, np.s_[pages, :, :, places, :size]),
        ]

    def arguments(self, layer: int) -> dict[str, Any]:
        return {
            "rows": self.rows,
            "table_address": self._table_address,
            "slabs": self.pool[0, layer],
            "page_bytes": self.pool.strides[0],
            "slab_bytes": self.pool.strides[2],
            "turns": self.turns,
            "pairs": len(self.heads.frequencies),
            "adjacent_pairs": int(self.heads.adjacent_pairs),
            "key_heads": self.heads.keys,
            "size": self.heads.size,
            "padded": padded_size(self.heads),
        }


@register_jitable
def row_at(a: Any, row: int) -> Any:
    return pointer(a.rows + row * _ROW_BYTES, np.int64)


@register_jitable
def slab_at(a: Any, table: int, position: int, key_head: int) -> Any:
    page = pointer(pointer(a.table_address, np.int64)[0], np.int64)[table + position // PAGE_TOKENS]
    return a.slabs + page * a.page_bytes + key_head * a.slab_bytes


@register_jitable
def _turn(source: Any, target: Any, i: int, j: int, cosine: float, sine: float) -> None:
    x, y = source[i], source[j]
    target[i], target[j] = x * cosine - y * sine, x * sine + y * cosine


@register_jitable
def rotate(a: Any, row: int, for_head: int, source_address: int, target_address: int) -> None:
    turns = pointer(a.turns + (2 * row + for_head) * a.pairs * 8, np.float32)
    source, target = pointer(source_address, np.float32), pointer(target_address, np.float32)
    if a.adjacent_pairs:
        for pair in range(a.pairs):
            _turn(source, target, 2 * pair, 2 * pair + 1, turns[2 * pair], turns[2 * pair + 1])
    else:
        for pair in range(a.pairs):
            _turn(source, target, pair, a.pairs + pair, turns[2 * pair], turns[2 * pair + 1])
    for i in range(2 * a.pairs, a.size):
        target[i] = source[i]


def _find_turns(a: Arguments, rows: int, first: int, last: int, scratch: int) -> None:
    for index in range(first, last):
        row = row_at(a, index)
        for for_head in range(2 if row[HEAD] else 1):
            position = row[POSITION] - for_head * (row[TAIL_START] - row[HEAD])
            turns = pointer(a.turns + (2 * index + for_head) * a.pairs * 8, np.float32)
            for pair in range(a.pairs):
                angle = position * pointer(a.frequencies, np.float64)[pair]  # float64: positions have no bound
                turns[2 * pair], turns[2 * pair + 1] = math.cos(angle), math.sin(angle)


def turns_stage(cache: PagedCache) -> Stage:
    frequencies = np.array(cache.heads.frequencies)
    return Stage(_find_turns, {**cache.arguments(0), "frequencies": frequencies}, reads=(), writes=(cache.turns,))


@traced
def _to_halves(source: Int, target: Int) -> None:
    simd.store_halves(target, simd.load_floats(source))


def _store(a: Arguments, rows: int, first: int, last: int, scratch: int) -> None:
    for index in range(first, last):
        row = row_at(a, index)
        place = row[POSITION] % PAGE_TOKENS
        for key_head in range(a.key_heads):
            slab = slab_at(a, row[TAIL_TABLE], row[POSITION], key_head)
            start = index * a.stride + 4 * key_head * a.size
            rotate(a, index, 0, a.keys + start, scratch)
            value = slab + a.slab_bytes // 2 + 2 * place * a.padded
            for i in range(0, a.size, LANES):  # what this copies past `size` is never part of a result
                _to_halves(scratch + 4 * i, scratch + 2 * i)
                _to_halves(a.values + start + 4 * i, value + 2 * i)
            key = pointer(slab + 2 * (place // LANES * LANES * a.padded + place % LANES), np.uint16)
            for i in range(a.size):
                key[i * LANES] = pointer(scratch, np.uint16)[i]


def store_stage(cache: PagedCache, layer: int, keys: NDArray[np.float32], values: NDArray[np.float32]) -> Stage:
    return Stage(
        _store,
        {**cache.arguments(layer), "keys": keys, "values": values, "stride": keys.strides[0]},
        reads=(keys, values, cache.turns),
        writes=(cache.pool,),
        scratch_bytes=4 * padded_size(cache.heads),
    )
