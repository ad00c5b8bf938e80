"""What the quantized and the float products share: a tile of 16 weight rows by a few tokens."""

from typing import Any

import numpy as np
from numba.extending import register_jitable
from numpy.typing import NDArray

from llamasrv_kernels.cpu import simd
from llamasrv_kernels.cpu.tracing import VECTOR_BYTES, Int, Vec, constant, traced

CHUNK_TOKENS = 64  # their activations stay in the second-level cache while the weights stream past


def output_arguments(out: NDArray[np.float32], bias: NDArray[np.float32], accumulate: bool) -> dict[str, Any]:
    return {"out": out, "out_stride": out.strides[0], "bias": bias, "accumulate": int(accumulate)}


@traced
def zeros(count: int) -> list[Vec]:
    return [constant(0.0)] * count


@traced
def _add_rows(totals: list[Vec], start: Int, stride: Int) -> list[Vec]:
    return [total + simd.load_floats(start + stride * t) for t, total in enumerate(totals)]


@traced
def store_rows(totals: list[Vec], start: Int, stride: Int) -> None:
    for t, total in enumerate(totals):
        simd.store(start + stride * t, total)


@register_jitable(inline="always")
def write_tile(a: Any, band: int, token: int, totals: Any) -> None:
    out = a.out + token * a.out_stride + band * VECTOR_BYTES
    totals = _add_rows(totals, a.bias + band * VECTOR_BYTES, 0)
    if a.accumulate:
        totals = _add_rows(totals, out, a.out_stride)
    store_rows(totals, out, a.out_stride)
