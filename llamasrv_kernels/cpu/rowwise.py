"""Operations on one token's row at a time. Rows are padded with zeros to whole vectors."""

import math
from operator import add

import numpy as np
from numpy.typing import NDArray

from llamasrv_kernels.cpu import simd
from llamasrv_kernels.cpu.native import pointer
from llamasrv_kernels.cpu.stage import Arguments, Stage
from llamasrv_kernels.cpu.tracing import VECTOR_BYTES, Int, Vec, constant, traced

Buffer = NDArray[np.float32]


@traced
def _zero() -> Vec:
    return constant(0.0)


@traced
def _add_squares(total: Vec, source: Int) -> Vec:
    values = simd.load_floats(source)
    return simd.multiply_add(values, values, total)


@traced
def _store_sum(target: Int, total: Vec) -> None:
    simd.store_first(target, simd.fold(add, total))


@traced
def _scale(source: Int, factor: Vec, weight: Int, out: Int) -> None:
    simd.store(out, simd.load_floats(source) * factor * simd.load_floats(weight))


def _normalize(a: Arguments, rows: int, first: int, last: int, scratch: int) -> None:
    for start in range(first * a.stride, last * a.stride, a.stride):
        squares = _zero()
        for offset in range(0, a.stride, VECTOR_BYTES):
            squares = _add_squares(squares, a.source + start + offset)
        _store_sum(scratch, squares)
        factor = 1 / math.sqrt(pointer(scratch, np.float32)[0] / a.width + a.epsilon)
        for offset in range(0, a.stride, VECTOR_BYTES):
            _scale(a.source + start + offset, factor, a.weight + offset, a.out + start + offset)


def norm_stage(source: Buffer, width: int, weight: Buffer, epsilon: float, out: Buffer) -> Stage:
    arguments = {"width": width, "stride": source.strides[0], "epsilon": epsilon}
    buffers = {"source": source, "weight": weight, "out": out}
    return Stage(_normalize, {**arguments, **buffers}, reads=(source,), writes=(out,), scratch_bytes=4)


@traced
def _silu_times(gate: Int, up: Int, out: Int) -> None:
    x = simd.load_floats(gate)
    decay = simd.exp(simd.maximum(x, -80.0) * -1.0)
    simd.store(out, x / (decay + 1.0) * simd.load_floats(up))


def _activate(a: Arguments, rows: int, first: int, last: int, scratch: int) -> None:
    for offset in range(first * a.stride, last * a.stride, VECTOR_BYTES):
        _silu_times(a.gate + offset, a.up + offset, a.out + offset)


def activation_stage(gate: Buffer, up: Buffer, out: Buffer) -> Stage:
    return Stage(_activate, {"gate": gate, "up": up, "out": out, "stride": out.strides[0]}, (gate, up), (out,))


def _gather(a: Arguments, rows: int, first: int, last: int, scratch: int) -> None:
    for row in range(first, last):
        source = pointer(a.source + pointer(a.chosen, np.int64)[row] * a.stride, np.float32)
        out = pointer(a.out + row * a.stride, np.float32)
        for i in range(a.stride // 4):
            out[i] = source[i]


def gather_stage(source: Buffer, chosen: NDArray[np.int64], out: Buffer) -> Stage:
    arguments = {"source": source, "chosen": chosen, "out": out}
    return Stage(_gather, {**arguments, "stride": out.strides[0]}, reads=(source,), writes=(out,))
