"""Kernels that work on each row alone, and round their result for the products that follow."""

import math
from collections.abc import Callable
from functools import cache
from typing import Any, Literal, NamedTuple

from numba import cuda

from llamasrv_kernels.cuda.compiler import Kernel, Step, kernel
from llamasrv_kernels.cuda.instruction import WARP
from llamasrv_kernels.cuda.primitives import (
    as_real,
    as_word,
    divide,
    fma,
    inverse_root,
    load,
    load_shared,
    shared_memory,
    store_shared,
    to_real,
    uniform,
)
from llamasrv_kernels.cuda.records import SPAN, Floats, Target, columns_of, read_span, spans_of, write_span
from llamasrv_kernels.cuda.tracing import ZERO, Address, Real, narrowed, select, unrolled, when
from llamasrv_kernels.cuda.warp import added, capped, folded, load_real, logistic, sum_across

SPAN_WARPS = 4
_NORM_WARPS = 16
_norm_sums = shared_memory(2 * 4 * _NORM_WARPS)


def by_span(each: Kernel, *arguments: object, out: Target) -> Step:
    """A warp for each span of each row."""
    warps = min(SPAN_WARPS, spans := spans_of(out.width))
    return lambda rows: each((rows, -(-spans // warps)), (WARP, warps), *arguments, out)


class Norming(NamedTuple):
    weight: int
    bias: int
    is_centered: int
    accumulates: int


@unrolled
def _add_span(total: Real, values: list[Real]) -> Real:
    return total + folded(added, values)


@unrolled
def _add_squares(total: Real, values: list[Real], mean: Real, width: Address, span: Address, lane: Address) -> Real:
    for column, value in zip(columns_of(span, lane), values, strict=True):
        deviation = select(column < narrowed(width), value - mean, 0.0)
        total = fma(deviation, deviation, total)
    return total


@unrolled
def _offer(place: Address, total: Real) -> None:
    store_shared(place, as_word(sum_across(WARP, total)))


@unrolled
def _mean(places: Address, warps: Address, lane: Address, width: Address) -> Real:
    [part] = when(lane < warps, lambda: [as_real(load_shared(places + 4 * lane))], [0.0])
    return divide(sum_across(WARP, part), to_real(width))


@unrolled
def _inverse_size(mean_square: Real, epsilon: Real) -> Real:
    return inverse_root(mean_square + epsilon)


@unrolled
def _normed(
    values: list[Real], mean: Real, scale: Real, how: Norming, out: Target, row: Address, at: list[Address]
) -> list[Real]:
    def plus(start: Address) -> Callable[[], list[Real]]:
        return lambda: [a + b for a, b in zip(values, read_span(start, out.width, *at), strict=True)]

    values = [(x - mean) * scale * w for x, w in zip(values, read_span(how.weight, out.width, *at), strict=True)]
    values = when(how.bias != 0, plus(how.bias), values)
    return when(how.accumulates != 0, plus(out.floats + row * out.stride), values)


@kernel(WARP * _NORM_WARPS)
def norm(count: int, source: Floats, how: Norming, epsilon: float, out: Target) -> None:
    """A block for each row and run. Only a row of one run can be rounded."""
    row, run, lane = cuda.blockIdx.x, cuda.blockIdx.y, cuda.threadIdx.x
    warp, warps = uniform(cuda.threadIdx.y), cuda.blockDim.y
    if row >= load(count):
        return
    width, common, mean, squares = out.width, _norm_sums(), ZERO, ZERO
    start, spans = source.address + row * source.stride + 4 * run * width, (width + SPAN - 1) >> 8
    if how.is_centered:
        total, span = ZERO, warp
        while span < spans:
            total, span = _add_span(total, read_span(start, width, span, lane)), span + warps
        _offer(common + 4 * (_NORM_WARPS + warp), total)
        cuda.syncthreads()
        mean = _mean(common + 4 * _NORM_WARPS, warps, lane, width)
    span = warp
    while span < spans:
        squares, span = (
            _add_squares(squares, read_span(start, width, span, lane), mean, width, span, lane),
            span + warps,
        )
    _offer(common + 4 * warp, squares)
    cuda.syncthreads()
    scale, span = _inverse_size(_mean(common, warps, lane, width), epsilon), warp
    target = Target(out.floats + 4 * run * width, out.stride, width, out.coarse, out.fine, out.halves)
    while span < spans:
        values = _normed(read_span(start, width, span, lane), mean, scale, how, target, row, (span, lane))
        write_span(target, row, span, lane, values)
        span += warps


def norm_step(count: int, source: Floats, how: Norming, epsilon: float, out: Target) -> Step:
    block = (WARP, min(_NORM_WARPS, spans_of(out.width)))
    return lambda rows: norm((rows, source.width // out.width), block, count, source, how, epsilon, out)


def _gelu(x: Real, _: Real) -> Real:
    return x * logistic(fma(x * x, 0.044715, 1.0) * x * math.sqrt(8 / math.pi))


_FUNCTIONS: dict[str, Callable[[Real, Real], Real]] = {
    "silu": lambda x, _: x * logistic(x),
    "gelu": _gelu,
    "cap": capped,
}


@cache
def activation_kernel(name: Literal["silu", "gelu", "cap"]) -> Kernel:
    @unrolled
    def activated(gate: Floats, up: Address, cap: Real, row: Address, span: Address, lane: Address) -> list[Real]:
        def read(start: Address) -> Any:
            return read_span(start + row * gate.stride, gate.width, span, lane)

        factors = when(up != 0, lambda: read(up), [1.0] * 8)
        return [_FUNCTIONS[name](x, cap) * factor for x, factor in zip(read(gate.address), factors, strict=True)]

    @kernel(WARP * SPAN_WARPS, name)
    def activation(count: int, gate: Floats, up: int, cap: float, out: Target) -> None:
        row, span, lane = cuda.blockIdx.x, cuda.blockIdx.y * cuda.blockDim.y + cuda.threadIdx.y, cuda.threadIdx.x
        if row < load(count) and span * SPAN < out.width:
            write_span(out, row, span, lane, activated(gate, up, cap, row, span, lane))

    return activation


@unrolled
def _scaled(values: list[Real], scales: Address, row: Address) -> list[Real]:
    [scale] = when(scales != 0, lambda: [load_real(scales + 4 * row)], [1.0])
    return [select(scale == 0.0, 0.0, value * scale) for value in values]  # even if the value is not finite


@kernel(WARP * SPAN_WARPS)
def gather(count: int, source: Floats, indexes: int, scales: int, out: Target) -> None:
    """Row i is row `indexes[i]` times `scales[i]`. Either may be absent."""
    row, span, lane = cuda.blockIdx.x, cuda.blockIdx.y * cuda.blockDim.y + cuda.threadIdx.y, cuda.threadIdx.x
    if row < load(count) and span * SPAN < out.width:
        start = source.address + (load(indexes + 4 * row) if indexes else row) * source.stride
        write_span(out, row, span, lane, _scaled(read_span(start, source.width, span, lane), scales, row))
