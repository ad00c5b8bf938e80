"""Traced access to a panel's parts: as it is stored, or expanded in scratch memory for many tokens to share."""

from functools import reduce
from operator import or_

from llamasrv_kernels.cpu import simd
from llamasrv_kernels.cpu.layout import HALVES_BYTES, UNIT_WORDS, Layout, Piece, layout_of, unit_offset
from llamasrv_kernels.cpu.tracing import VECTOR_BYTES, Int, Vec, traced

EACH_BYTE, EACH_SHORT = 0x01010101, 0x00010001


def _load_word(start: Int, pieces: list[Piece]) -> Vec:
    def load(piece: Piece) -> Vec:
        stored = simd.load_ints(start + piece.vector * VECTOR_BYTES)
        shift = piece.source - piece.target
        moved = stored >> shift if shift >= 0 else stored << -shift
        return moved & ((1 << piece.width) - 1 << piece.target) * EACH_BYTE

    return reduce(or_, map(load, pieces))


class StoredPanel:
    def __init__(self, layout: Layout, weights: list[Int], index: Int) -> None:
        heads, planes, plane_bytes = weights
        self.layout = layout
        self._head = heads + index * layout.head_bytes
        units = [index * layout.units + unit for unit in range(layout.units)]
        self._units = [planes + unit_offset(unit, layout.unit_bytes, plane_bytes) for unit in units]

    def quants(self, word: int) -> Vec:
        unit, word = divmod(word, UNIT_WORDS)
        quants = _load_word(self._units[unit], self.layout.quant_pieces[word])
        return simd.look_up(self.layout.format.codebook, quants) if self.layout.format.codebook else quants

    def scale(self, group: int) -> Vec:
        """In both shorts of each lane."""
        field = self.layout.format.scales
        assert field
        word, zero = self._factors(group), field.zero
        if field.signed:
            word, zero = word ^ 128 * EACH_BYTE, 128
        return simd.add_shorts(simd.bytes_to_shorts(word, group % 4, group % 4), (-zero & 0xFFFF) * EACH_SHORT)

    def mins(self, pair: int) -> Vec:
        """Those of two groups, as the shorts of each lane."""
        first = 2 * pair
        return simd.bytes_to_shorts(self._factors(self.layout.groups + first), first % 4, first % 4 + 1)

    def half(self, which: int) -> Vec:
        """`d` or `dmin`."""
        return simd.load_halves(self._head + which * HALVES_BYTES)

    def _factors(self, index: int) -> Vec:
        return _load_word(self._head + self.layout.factors_start, self.layout.factor_pieces[index // 4])


def expanded_offsets(layout: Layout) -> tuple[int, int, int]:
    """Where the quants, the scales and the mins start. The halves come first."""
    quants = len(layout.halves) * VECTOR_BYTES
    scales = quants + layout.format.block // 4 * VECTOR_BYTES
    return quants, scales, scales + layout.groups * VECTOR_BYTES


class ExpandedPanel:
    """One vector for each thing that a `StoredPanel` gives."""

    MOST_BYTES = (64 + 16 + 8 + 2) * VECTOR_BYTES

    def __init__(self, layout: Layout, start: Int) -> None:
        self.layout = layout
        self._halves = start
        self._quants, self._scales, self._mins = (start + offset for offset in expanded_offsets(layout))

    def fill(self, stored: StoredPanel) -> None:
        layout = self.layout
        for start, count, read in (
            (self._halves, len(layout.halves), stored.half),
            (self._quants, layout.format.block // 4, stored.quants),
            (self._scales, layout.groups if layout.format.scales else 0, stored.scale),
            (self._mins, layout.groups // 2 if layout.format.mins else 0, stored.mins),
        ):
            for index in range(count):
                simd.store(start + index * VECTOR_BYTES, read(index))

    def quants(self, word: int) -> Vec:
        return simd.load_ints(self._quants + word * VECTOR_BYTES)

    def scale(self, group: int) -> Vec:
        return simd.load_ints(self._scales + group * VECTOR_BYTES)

    def mins(self, pair: int) -> Vec:
        return simd.load_ints(self._mins + pair * VECTOR_BYTES)

    def half(self, which: int) -> Vec:
        return simd.load_floats(self._halves + which * VECTOR_BYTES)


Panel = StoredPanel | ExpandedPanel


@traced
def expand(type_id: int, weights: list[Int], index: Int, expanded: Int) -> None:
    layout = layout_of(type_id)
    ExpandedPanel(layout, expanded).fill(StoredPanel(layout, weights, index))
