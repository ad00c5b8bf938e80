"""Quantized weights times int8 activations. Sums within a block are exact integers."""

from collections.abc import Callable
from functools import cache, reduce
from operator import or_
from typing import Any

import numpy as np
from numba.extending import register_jitable
from numpy.typing import NDArray

from llamasrv_kernels.cpu import simd
from llamasrv_kernels.cpu.layout import HALVES_BYTES, TILE_TOKENS, UNIT_WORDS, Layout, Piece, layout_of, unit_offset
from llamasrv_kernels.cpu.matrix import QuantizedMatrix
from llamasrv_kernels.cpu.rounding import first_record
from llamasrv_kernels.cpu.stage import Arguments, Stage
from llamasrv_kernels.cpu.tile import CHUNK_TOKENS, output_arguments, write_tile, zeros
from llamasrv_kernels.cpu.tracing import VECTOR_BYTES, Int, Vec, constant, traced

_EACH_BYTE, _EACH_SHORT = 0x01010101, 0x00010001
_PREFETCH_BYTES = 512


def _load_word(start: Int, pieces: list[Piece]) -> Vec:
    def load(piece: Piece) -> Vec:
        stored = simd.load_ints(start + piece.vector * VECTOR_BYTES)
        shift = piece.source - piece.target
        moved = stored >> shift if shift >= 0 else stored << -shift
        return moved & ((1 << piece.width) - 1 << piece.target) * _EACH_BYTE

    return reduce(or_, map(load, pieces))


def _load_scale(layout: Layout, head: Int, group: int) -> Vec:
    """A group's scale, in both shorts of each lane."""
    field = layout.format.scales
    if not field:
        return constant(_EACH_SHORT)
    word, zero = _load_word(head + layout.factors_start, layout.factor_pieces[group // 4]), field.zero
    if field.signed:
        word, zero = word ^ 128 * _EACH_BYTE, 128
    return simd.add_shorts(simd.bytes_to_shorts(word, group % 4, group % 4), (-zero & 0xFFFF) * _EACH_SHORT)


def _scaled_products(layout: Layout, head: Int, units: list[Int], records: list[Int]) -> list[Vec]:
    """For each token, the block's sum of `scale * quant * activation`."""
    stored, rounding = layout.format, layout.rounding
    totals = [constant(0)] * len(records)
    for first in range(0, stored.block // 4, layout.run_words):
        group = 4 * first // stored.group
        starts = [record + rounding.extras + 4 * group for record in records]
        shorts = [simd.broadcast_int(start) if rounding.zero else constant(0) for start in starts]
        for word in range(first, first + layout.run_words):
            if word % UNIT_WORDS == 0 and _PREFETCH_BYTES:
                for line in range(0, layout.unit_bytes, VECTOR_BYTES):
                    simd.prefetch(units[word // UNIT_WORDS] + line + _PREFETCH_BYTES)
            quants = _load_word(units[word // UNIT_WORDS], layout.quant_pieces[word % UNIT_WORDS])
            if stored.codebook:
                quants = simd.look_up(stored.codebook, quants)
            for t, record in enumerate(records):
                products = simd.dot_bytes(quants, simd.broadcast_int(record + 4 * word), left_is_signed=layout.signed)
                shorts[t] = products if layout.signed else simd.settled(simd.add_shorts(shorts[t], products))
                if word == first + layout.run_words - 1:
                    totals[t] = simd.settled(totals[t] + simd.dot_shorts(shorts[t], _load_scale(layout, head, group)))
    return totals


def _min_products(layout: Layout, head: Int, record: Int) -> Vec:
    """The block's sum of `min * activation`."""
    sums = record + layout.rounding.extras
    if not layout.format.mins:
        return simd.dot_shorts(simd.broadcast_int(sums), 1)
    total = constant(0)
    for group in range(0, layout.groups, 2):
        word = _load_word(head + layout.factors_start, layout.factor_pieces[(layout.groups + group) // 4])
        mins = simd.bytes_to_shorts(word, group % 4, group % 4 + 1)
        total -= simd.dot_shorts(mins, simd.broadcast_int(sums + 2 * group))
    return total


@traced
def _add_panel(
    type_id: int, totals: list[Vec], heads: Int, planes: Int, plane_bytes: Int, panel: Int, first: Int
) -> list[Vec]:
    layout = layout_of(type_id)
    head = heads + panel * layout.head_bytes
    if _PREFETCH_BYTES:
        for line in range(0, layout.head_bytes, VECTOR_BYTES):
            simd.prefetch(head + line + _PREFETCH_BYTES)
    units = [
        planes + unit_offset(panel * layout.units + u, layout.unit_bytes, plane_bytes) for u in range(layout.units)
    ]
    records = [first + t * layout.rounding.size for t in range(len(totals))]
    results = []
    for total, record, products in zip(totals, records, _scaled_products(layout, head, units, records), strict=True):
        value = simd.to_floats(products) * simd.load_halves(head)
        if layout.format.dmin is not None:
            offsets = simd.to_floats(_min_products(layout, head, record))
            value = simd.multiply_add(offsets, simd.load_halves(head + HALVES_BYTES), value)
        results.append(simd.multiply_add(value, simd.broadcast_float(record + layout.rounding.step), total))
    return results


@register_jitable(inline="always")
def _multiply_tile(type_id: int, size: int, a: Any, band: int, token: int, totals: Any) -> None:
    record = first_record(a.records, token, a.blocks, size)
    for panel in range(band * a.blocks, (band + 1) * a.blocks):
        totals = _add_panel(type_id, totals, a.heads, a.planes, a.plane_bytes, panel, record)
        record += TILE_TOKENS * size
    write_tile(a, band, token, totals)


@cache
def _kernel(type_id: int) -> Callable[..., None]:
    size = layout_of(type_id).rounding.size

    def multiply(a: Arguments, rows: int, first: int, last: int, scratch: int) -> None:
        for item in range(first, last):
            band, start = item % a.bands, item // a.bands * CHUNK_TOKENS
            for token in range(start, min(start + CHUNK_TOKENS, rows), TILE_TOKENS):
                if token == rows - 1:
                    _multiply_tile(type_id, size, a, band, token, zeros(1))
                else:
                    _multiply_tile(type_id, size, a, band, token, zeros(TILE_TOKENS))

    return multiply


def quantized_product_stage(
    matrix: QuantizedMatrix,
    records: NDArray[np.uint8],
    out: NDArray[np.float32],
    bias: NDArray[np.float32],
    accumulate: bool,
) -> Stage:
    weights = {"heads": matrix.heads, "planes": matrix.planes, "plane_bytes": matrix.plane_bytes, "bands": matrix.bands}
    return Stage(
        _kernel(int(matrix.type)),
        {"records": records, "blocks": matrix.blocks} | weights | output_arguments(out, bias, accumulate),
        reads=(records,),
        writes=(out,),
        parts=matrix.bands,
        tile_rows=CHUNK_TOKENS,
    )
