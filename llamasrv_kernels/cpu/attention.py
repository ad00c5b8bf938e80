"""Attention of one token over its pages, for a few query heads that share their keys.

Every sum runs in an order fixed by the keys' positions, so no other row can change a result.
"""

import math
from collections.abc import Callable
from functools import cache
from operator import add
from typing import Any

import numpy as np
from numba.extending import register_jitable
from numpy.typing import NDArray

from llamasrv_kernels.backend import PAGE_TOKENS
from llamasrv_kernels.cpu import simd
from llamasrv_kernels.cpu.memory import round_up
from llamasrv_kernels.cpu.native import pointer
from llamasrv_kernels.cpu.paged import (
    HEAD,
    HEAD_TABLE,
    POSITION,
    TAIL_START,
    TAIL_TABLE,
    PagedCache,
    padded_size,
    rotate,
    row_at,
    slab_at,
)
from llamasrv_kernels.cpu.stage import Arguments, Stage
from llamasrv_kernels.cpu.tile import zeros
from llamasrv_kernels.cpu.tracing import LANES, VECTOR_BYTES, Int, Vec, constant, traced

_MOST_HEADS = 4
_HALVES_BYTES = 2 * LANES


def _width(heads: int) -> int:
    """Vectors of totals for each head: enough independent sums to keep the multipliers busy."""
    return 2 if heads <= 2 else 1


def _cells(heads: int, start: Int, stride: Int) -> list[Int]:
    return [start + stride * head + VECTOR_BYTES * i for head in range(heads) for i in range(_width(heads))]


@traced
def _load_totals(heads: int, start: Int, stride: Int) -> list[Vec]:
    return [simd.load_floats(cell) for cell in _cells(heads, start, stride)]


@traced
def _store_totals(heads: int, totals: list[Vec], start: Int, stride: Int) -> None:
    for cell, total in zip(_cells(heads, start, stride), totals, strict=True):
        simd.store(cell, total)


@traced
def _add_products(
    heads: int, totals: list[Vec], factors: Int, stride: Int, halves: Int, gap: Int, upcoming: Int
) -> list[Vec]:
    """Add each head's factor times vectors of cached halves, `gap` bytes apart."""
    cached = [simd.load_halves(halves + gap * i) for i in range(_width(heads))]
    for i in range(_width(heads)):
        simd.prefetch(halves + upcoming + gap * i)
    pairs = [(simd.broadcast_float(factors + stride * head), vector) for head in range(heads) for vector in cached]
    return [simd.multiply_add(*pair, total) for pair, total in zip(pairs, totals, strict=True)]


@traced
def _lowest() -> Vec:
    return constant(-math.inf)


@traced
def _raise_peak(peak: Vec, scores: Int) -> Vec:
    return simd.maximum(peak, simd.load_floats(scores))


@traced
def _highest_lane(peak: Vec) -> Vec:
    return simd.fold(simd.maximum, peak)


@traced
def _weigh(total: list[Vec], scores: Int, peak: Vec, scale: Vec) -> list[Vec]:
    weights = simd.exp((simd.load_floats(scores) - peak) * scale)
    simd.store(scores, weights)
    return [total[0] + weights]


@traced
def _store_inverse_sum(target: Int, total: list[Vec]) -> None:
    simd.store_first(target, constant(1.0) / simd.fold(add, total[0]))


@register_jitable
def _soften(scores: int, count: int, scale: float, inverse_sum: int) -> None:
    """Turn scores into softmax weights, all but for their division by the sum."""
    peak, total = _lowest(), zeros(1)
    for vector in range(scores, scores + 4 * count, VECTOR_BYTES):
        peak = _raise_peak(peak, vector)
    peak = _highest_lane(peak)
    for vector in range(scores, scores + 4 * count, VECTOR_BYTES):
        total = _weigh(total, vector, peak, scale)
    _store_inverse_sum(inverse_sum, total)


@register_jitable
def _span(row: Any, is_head: int) -> tuple[int, int, int]:
    """The page table, first position and end of what a row sees of its head or its tail."""
    if is_head:
        return row[HEAD_TABLE], 0, row[HEAD]
    return row[TAIL_TABLE], row[TAIL_START], row[POSITION] + 1


@register_jitable
def _slab_and_next(a: Any, table: int, page_start: int, end: int, key_head: int) -> tuple[int, int]:
    """A slab and the distance to the next, which the processor cannot guess."""
    slab = slab_at(a, table, page_start, key_head)
    return slab, slab_at(a, table, min(page_start + PAGE_TOKENS, end - 1), key_head) - slab


@cache
def _kernel(heads: int) -> Callable[..., None]:
    cells, span_lanes = heads * _width(heads), _width(heads) * LANES

    def attend(a: Arguments, rows: int, first: int, last: int, scratch: int) -> None:
        stride, score_stride, size = 4 * a.padded, a.score_stride, a.size
        queries, mixed, inverse_sums = scratch, scratch + heads * stride, scratch + 2 * heads * stride
        scores = inverse_sums + VECTOR_BYTES
        for item in range(first, last):
            # Neighbouring items share their keys, which so stay in the processor's cache.
            tile, index, key_head = item % a.tiles, item // a.tiles % rows, item // (a.tiles * rows)
            row = row_at(a, index)
            first_head, used = key_head * a.group + tile * heads, min(heads, a.group - tile * heads)
            start = index * a.stride + 4 * first_head * size

            count = 0  # scores take whole pages: the head's, then the tail's
            for is_head in range(1 if row[HEAD] else 0, -1, -1):
                table, begin, end = _span(row, is_head)
                for head in range(heads):
                    rotate(
                        a, index, is_head, a.queries + start + 4 * min(head, used - 1) * size, queries + head * stride
                    )
                origin = count - begin // PAGE_TOKENS * PAGE_TOKENS
                for page_start in range(count - origin, end, PAGE_TOKENS):
                    slab, upcoming = _slab_and_next(a, table, page_start, end, key_head)
                    for token in range(0, min(PAGE_TOKENS, end - page_start), span_lanes):
                        totals, keys, gap = zeros(cells), slab + 2 * token * a.padded, _HALVES_BYTES * a.padded
                        for i in range(size):
                            key = keys + i * _HALVES_BYTES
                            totals = _add_products(heads, totals, queries + 4 * i, stride, key, gap, upcoming)
                        _store_totals(heads, totals, scores + 4 * (origin + page_start + token), score_stride)
                span_end = origin + (end + PAGE_TOKENS - 1) // PAGE_TOKENS * PAGE_TOKENS
                for head in range(heads):
                    unseen = pointer(scores + head * score_stride, np.float32)
                    for i in range(count, origin + begin):
                        unseen[i] = -math.inf
                    for i in range(origin + end, span_end):
                        unseen[i] = -math.inf
                count = span_end

            for head in range(heads):
                _soften(scores + head * score_stride, count, a.scale, inverse_sums + 4 * head)
            for i in range(heads * a.padded):
                pointer(mixed, np.float32)[i] = 0

            weights = scores
            for is_head in range(1 if row[HEAD] else 0, -1, -1):
                table, begin, end = _span(row, is_head)
                for page_start in range(begin // PAGE_TOKENS * PAGE_TOKENS, end, PAGE_TOKENS):
                    slab, upcoming = _slab_and_next(a, table, page_start, end, key_head)
                    for i in range(0, size, span_lanes):
                        totals, values = _load_totals(heads, mixed + 4 * i, stride), slab + a.slab_bytes // 2 + 2 * i
                        for token in range(max(begin - page_start, 0), min(PAGE_TOKENS, end - page_start)):
                            weight, value = weights + 4 * token, values + 2 * token * a.padded
                            totals = _add_products(heads, totals, weight, score_stride, value, _HALVES_BYTES, upcoming)
                        _store_totals(heads, totals, mixed + 4 * i, stride)
                    weights += 4 * PAGE_TOKENS

            for head in range(used):
                out, total = pointer(a.out + start, np.float32), pointer(mixed + head * stride, np.float32)
                inverse_sum = pointer(inverse_sums, np.float32)[head]
                for i in range(size):
                    out[head * size + i] = total[i] * inverse_sum

    return attend


def attention_stage(paged: PagedCache, layer: int, queries: NDArray[np.float32], out: NDArray[np.float32]) -> Stage:
    group = paged.heads.queries // paged.heads.keys
    tiles = math.ceil(group / _MOST_HEADS)
    heads = math.ceil(group / tiles)
    score_stride = 4 * (round_up(paged.window, PAGE_TOKENS) + 3 * PAGE_TOKENS)  # the spans' ends cut three pages
    shape = {"group": group, "tiles": tiles, "score_stride": score_stride, "scale": paged.heads.size**-0.5}
    return Stage(
        _kernel(heads),
        paged.arguments(layer) | shape | {"queries": queries, "out": out, "stride": out.strides[0]},
        reads=(queries, paged.pool, paged.turns),
        writes=(out,),
        parts=paged.heads.keys * tiles,
        scratch_bytes=heads * (8 * padded_size(paged.heads) + score_stride) + VECTOR_BYTES,
    )
