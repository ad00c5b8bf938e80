"""Paged attention on tensor cores, with a softmax that is kept up page by page.

Keys are dealt to 16 *splits* by position, two pages at a time. A warp takes a tile of queries that share a key
head through one split, and a second kernel merges the splits in order. A key that a query does not see leaves its
sums exactly as they were, so no query's result depends on the others of its tile.
"""

from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np
from numba import cuda

from llamasrv_kernels.backend import PAGE_TOKENS
from llamasrv_kernels.cache_types import BLOCK, CacheType
from llamasrv_kernels.cuda.compiler import Kernel, kernel
from llamasrv_kernels.cuda.instruction import WARP
from llamasrv_kernels.cuda.paged import STEPS, Layer, Slab, block_bytes
from llamasrv_kernels.cuda.primitives import (
    as_real,
    as_word,
    divide,
    exp2,
    fma,
    fma_halves,
    load,
    load2,
    load4,
    maximum,
    mma_16_halves,
    permute,
    quotient,
    store2,
    to_halves,
)
from llamasrv_kernels.cuda.records import SPAN, Target, columns_of, write_span
from llamasrv_kernels.cuda.rowwise import SPAN_WARPS
from llamasrv_kernels.cuda.tables import Rows, read_row
from llamasrv_kernels.cuda.tracing import ZERO, Address, Real, Word, narrowed, select, unrolled, when
from llamasrv_kernels.cuda.warp import (
    LOG2_E,
    added,
    capped,
    folded,
    greater,
    lesser,
    load_real,
    maximum_across,
    sum_across,
)

SPLITS = 16
MOST_WARPS = 4
NO_WINDOW = 2**62
_NO_PEAK = np.float32(-1e30)  # finite, so that the gap between two of them is zero
_MOST_VALUE_BLOCKS = 4  # more would not fit in registers


class Work(NamedTuple):
    tile_count: int
    tiles: int
    queries: int
    """As the kernel that rotates them left them."""
    partials: int
    """[row][head][split], each a peak, a total weight, two spare floats and the weighted sum of values."""
    window: int


def partial_bytes(blocks: int) -> int:
    return 16 + 4 * BLOCK * blocks


def value_parts(slab: Slab) -> int:
    """Warps that share a large head, each taking some of its values' dimensions."""
    return next(n for n in range(1, slab.blocks + 1) if not slab.blocks % n and slab.blocks <= n * _MOST_VALUE_BLOCKS)


def _eight_halves(block: Address, kind: CacheType, cell: Address, steps: list[Word]) -> list[Word]:
    if kind == "f16":
        return list(load4(block + 2 * cell))
    # A byte below 0x64 is the float16 that is 1024 more.
    biased = [permute(word ^ 0x80808080, 0x64, picks) for word in load2(block + cell) for picks in (0x4140, 0x4342)]
    return [
        fma_halves(fma_halves(pair, 0x3C003C00, 0xE480E480), step, 0) for pair, step in zip(biased, steps, strict=True)
    ]


def _scores(slab: Slab, keys: Address, queries: list[Address], lane: Word) -> list[list[Real]]:
    """For each of the lane's two queries, those of keys `8t` to `8t + 7`: the ones whose values it reads together."""
    g, t, kind, totals = lane >> 2, lane & 3, slab.types.keys, [[0.0] * 4] * 4
    for i in range(slab.blocks):
        upper, lower = (load4(query + 16 * t + 2 * BLOCK * i) for query in queries)
        for j in range(4):
            block, token = keys + i * block_bytes(kind), 8 * (g >> 1) + (g & 1) + 2 * j
            steps = [] if kind == "f16" else [to_halves(*[load_real(block + STEPS + 4 * token)] * 2)] * 4
            key = _eight_halves(block, kind, BLOCK * token + 8 * t, steps)
            for k in (0, 2):
                totals[j] = mma_16_halves(upper[k], lower[k], upper[k + 1], lower[k + 1], *key[k : k + 2], *totals[j])
    return [[total[2 * query + i] for total in totals for i in (0, 1)] for query in (0, 1)]


def _mixed(kind: CacheType, values: Address, weights: list[list[Word]], sums: list[Real], lane: Word) -> list[Real]:
    (upper, lower), t, results = weights, lane & 3, []
    for i in range(len(sums) // 16):
        block, steps = values + i * block_bytes(kind), []
        if kind != "f16":
            reals = [as_real(word) for half in (0, 16) for word in load4(block + STEPS + 32 * t + half)]
            steps = [to_halves(*reals[k : k + 2]) for k in range(0, 8, 2)]
        for j in range(4):
            value, total = _eight_halves(block, kind, 8 * lane + 8 * PAGE_TOKENS * j, steps), sums[16 * i + 4 * j :][:4]
            for k in (0, 2):
                total = mma_16_halves(upper[k], lower[k], upper[k + 1], lower[k + 1], *value[k : k + 2], *total)
            results += total
    return results


@unrolled
def _seen(rows: Rows, row: Address, is_head: Address, window: Address) -> list[Address]:
    """The first position, the end, and the page table of a row's head or tail."""
    seen = read_row(rows, row)
    head = [greater(seen.head + seen.position - seen.tail_start - window + 1, 0), seen.head, seen.head_table]
    tail = [greater(seen.position - window + 1, seen.tail_start), seen.position + 1, seen.tail_table]
    return [select(is_head != 0, a, b) for a, b in zip(head, tail, strict=True)]


@cache
def attention_kernel(slab: Slab) -> Kernel:
    parts, query_bytes, slab_bytes = value_parts(slab), 2 * BLOCK * slab.blocks, slab.size
    blocks = slab.blocks // parts
    nothing = ((_NO_PEAK, _NO_PEAK), (ZERO, ZERO), (ZERO,) * (16 * blocks))

    @unrolled
    def take_page(state: Any, start: Address, part: Address, queries: Any, ranges: Any, shaping: Any, at: Any) -> Any:
        (peaks, totals, sums), (scale, cap), first_position, lane = state, shaping, at[0], narrowed(at[1])
        plain = [score * scale for row in _scores(slab, start, queries, lane) for score in row]
        shaped = when(cap > 0.0, lambda: [capped(score, cap) for score in plain], plain)
        new_peaks, new_totals, weights, fadings = [], [], [], []
        for i, bounds in enumerate(ranges):
            low, high = (
                narrowed(lesser(greater(b - first_position, 0), PAGE_TOKENS)) - 8 * (lane & 3) for b in bounds[:2]
            )
            scores = [select((low <= k) & (high > k), shaped[8 * i + k] * LOG2_E, -np.inf) for k in range(8)]
            new_peaks.append(maximum(peaks[i], maximum_across(4, folded(maximum, scores))))
            fadings.append(exp2(peaks[i] - new_peaks[i]))
            shares = [exp2(score - new_peaks[i]) for score in scores]
            new_totals.append(fma(totals[i], fadings[i], folded(added, shares)))
            weights.append([to_halves(*shares[k : k + 2]) for k in range(0, 8, 2)])
        values = start + slab.values_start + part * (blocks * block_bytes(slab.types.values))
        faded = [total * fadings[i // 2 % 2] for i, total in enumerate(sums)]
        return new_peaks, new_totals, _mixed(slab.types.values, values, weights, faded, lane)

    @unrolled
    def hand_over(state: Any, places: list[Address], count: Address, part: Address, lane: Address) -> None:
        def write(i: int, total: Real) -> None:
            def write_sums() -> None:
                start = places[i] + 16 + part * (4 * BLOCK * blocks) + 8 * (lane & 3)
                for j in range(4 * blocks):
                    store2(start + 32 * j, *map(as_word, state[2][4 * j + 2 * i :][:2]))

            store2(places[i], as_word(state[0][i]), as_word(total))
            when(as_word(total) != 0, write_sums)

        for i in (0, 1):
            when((lane >> 2) + 8 * i < count, partial(write, i, sum_across(4, state[1][i])))

    each_partial = partial_bytes(slab.blocks)

    @kernel(WARP * MOST_WARPS, slab)
    def attend(rows: Rows, layer: Layer, work: Work, scale: float, cap: float) -> None:
        lane, tiles, group = cuda.threadIdx.x, load(work.tile_count), quotient(layer.query_heads, layer.key_heads)
        item = cuda.blockIdx.x * cuda.blockDim.y + cuda.threadIdx.y
        while item < tiles * layer.key_heads * parts * SPLITS:
            # Tiles vary fastest, so that a block's warps find each other's pages in the first-level cache.
            others = quotient(item, tiles)
            key_head = quotient(others, parts * SPLITS)
            part, split = quotient(others, SPLITS) - key_head * parts, others & (SPLITS - 1)
            first, count = load2(work.tiles + 8 * (item - others * tiles))
            upper, lower = first + min(lane >> 2, count - 1), first + min((lane >> 2) + 8, count - 1)
            upper_row, lower_row = quotient(upper, group), quotient(lower, group)
            upper += upper_row * (layer.query_heads - group) + key_head * group  # now, among all heads of all rows
            lower += lower_row * (layer.query_heads - group) + key_head * group
            state = nothing
            for is_head in range(1, -1, -1):
                queries = (
                    work.queries + (2 * upper + is_head) * query_bytes,
                    work.queries + (2 * lower + is_head) * query_bytes,
                )
                ranges = _seen(rows, upper_row, is_head, work.window), _seen(rows, lower_row, is_head, work.window)
                lowest = 0 if is_head else _seen(rows, quotient(first, group), 0, work.window)[0] >> 5
                _, end, table = _seen(rows, quotient(first + count - 1, group), is_head, work.window)
                page = (lowest & -2 * SPLITS) + 2 * split
                while page * PAGE_TOKENS < end:
                    if page >= lowest:
                        start = (
                            layer.slabs
                            + (load(rows.pages + 4 * (table + page)) * layer.key_heads + key_head) * slab_bytes
                        )
                        state = take_page(state, start, part, queries, ranges, (scale, cap), (page * PAGE_TOKENS, lane))
                    page += 2 * SPLITS - 1 if page & 1 else 1
            start = work.partials + split * each_partial
            hand_over(
                state, (start + upper * SPLITS * each_partial, start + lower * SPLITS * each_partial), count, part, lane
            )
            item += cuda.gridDim.x * cuda.blockDim.y

    return attend


@cache
def merge_kernel(size: int) -> Kernel:
    run, each_partial = 1 if size % 4 else 4, partial_bytes(-(-size // BLOCK))

    def merge_run(start: Address, dimension: Address) -> list[Real]:
        places = [start + split * each_partial for split in range(SPLITS)]
        heads = [load2(place) for place in places]
        peak, total, sums = folded(maximum, [as_real(head[0]) for head in heads]), 0.0, [0.0] * run

        def read(place: Address) -> list[Real]:
            return [as_real(word) for word in (load4(place) if run == 4 else [load(place)])]

        for place, (own_peak, own_total) in zip(places, heads, strict=True):
            values = when(own_total != 0, partial(read, place + 16 + 4 * dimension), [0.0] * run)
            weight = exp2(as_real(own_peak) - peak)
            total = fma(as_real(own_total), weight, total)
            sums = [fma(value, weight, before) for value, before in zip(values, sums, strict=True)]
        return [divide(value, total) for value in sums]

    @unrolled
    def merged(partials: Address, heads: Address, row: Address, span: Address, lane: Address) -> list[Real]:
        results = []
        for column in columns_of(span, lane)[::run]:
            inside = lesser(column, heads * size - run)
            head = quotient(inside, size)
            results += merge_run(partials + (row * heads + head) * (SPLITS * each_partial), inside - head * size)
        return results

    @kernel(WARP * SPAN_WARPS, size)
    def merge(count: int, partials: int, heads: int, out: Target) -> None:
        row, span, lane = cuda.blockIdx.x, cuda.blockIdx.y * cuda.blockDim.y + cuda.threadIdx.y, cuda.threadIdx.x
        if row < load(count) and span * SPAN < out.width:
            write_span(out, row, span, lane, merged(partials, heads, row, span, lane))

    return merge
