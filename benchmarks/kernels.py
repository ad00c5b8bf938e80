"""This machine's limits, and each quantized product as a share of them. Prints a Markdown table."""

import argparse
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass

import numpy as np
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType
from numpy.typing import NDArray

from llamasrv.machine import usable_cores
from llamasrv_kernels.cpu import simd
from llamasrv_kernels.cpu.matrix import QuantizedMatrix, load_matrices
from llamasrv_kernels.cpu.memory import allocate
from llamasrv_kernels.cpu.quantized_product import quantized_product_stage
from llamasrv_kernels.cpu.rounding import allocate_records, rounding_stage
from llamasrv_kernels.cpu.stage import Arguments, Stage
from llamasrv_kernels.cpu.tracing import LANES, VECTOR_BYTES, Int, constant, traced
from llamasrv_kernels.cpu.workers import Workers

_COLUMNS, _SMALL_ROWS, _LARGE_ROWS, _PROMPT = 2048, 4096, 200 * 1024, 512
_STREAMS, _PIECE_BYTES, _PIECES = 4, 1 << 14, 1 << 13
_WORDS, _TOKENS, _ROUNDS = 64, 4, 1000


@traced
def _read_lines(start: Int, gap: Int, sink: Int) -> None:
    lines = [simd.load_ints(start + gap * stream) for stream in range(_STREAMS)]
    simd.store(sink, simd.settled(sum(lines, constant(0))))


def _read(a: Arguments, rows: int, first: int, last: int, scratch: int) -> None:
    for offset in range(first * _PIECE_BYTES, last * _PIECE_BYTES, VECTOR_BYTES):
        _read_lines(a.memory + offset, _PIECES * _PIECE_BYTES, scratch)


@traced
def _bare_products(data: Int) -> None:
    weights, totals = simd.load_ints(data), [constant(0)] * _TOKENS
    for index in range(_WORDS * _TOKENS):
        products = simd.dot_bytes(weights, simd.broadcast_int(data + 4 * index))
        totals[index % _TOKENS] = simd.settled(simd.add_shorts(totals[index % _TOKENS], products))
    simd.store(data + 4 * _WORDS * _TOKENS, sum(totals, constant(0)))


def _multiply(a: Arguments, rows: int, first: int, last: int, scratch: int) -> None:
    for _ in range((last - first) * _ROUNDS):
        _bare_products(scratch)


@dataclass
class _Ones:
    """Speed does not depend on the values, and the byte 0x3C makes every scale an ordinary number."""

    type: GGMLQuantizationType
    shape: tuple[int, ...]
    name: str = "weight"

    def read(self, first_row: int, rows: int) -> NDArray[np.uint8]:
        block, size = GGML_QUANT_SIZES[self.type]
        return np.full((rows, _COLUMNS // block * size), 0x3C, np.uint8)


@contextmanager
def _timer(stages: list[Stage], threads: int) -> Iterator[Callable[[int], float]]:
    def best_seconds(rows: int) -> float:
        times: list[float] = []
        while len(times) < 15 or sum(times) < 3:  # on a shared host, other tenants can take seconds
            began = time.perf_counter()
            workers.run(rows)
            times.append(time.perf_counter() - began)
        return min(times)

    with closing(Workers([stages], threads)) as workers:
        yield best_seconds


def _product(kind: GGMLQuantizationType, rows: int, tokens: int) -> tuple[list[Stage], int]:
    matrix = load_matrices([_Ones(kind, (rows, _COLUMNS))], 1)["weight"]
    assert isinstance(matrix, QuantizedMatrix)
    source, out = np.ones((tokens, _COLUMNS), np.float32), allocate((tokens, rows + LANES), np.float32)
    records = allocate_records(matrix.layout.rounding, tokens, matrix.blocks)
    product = quantized_product_stage(matrix, records, out, np.zeros(rows, np.float32), False)
    return [rounding_stage(kind, source, records), product], matrix.size


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("types", nargs="*", default=["Q4_0", "Q4_K", "Q5_K", "Q6_K", "Q8_0"])
    parser.add_argument("--threads", type=int, default=usable_cores())
    args = parser.parse_args()
    memory = allocate((_STREAMS * _PIECES * _PIECE_BYTES,), huge_pages=True)
    memory[:] = 1
    with _timer([Stage(_read, {"memory": memory}, (), (), parts=_PIECES, scratch_bytes=64)], args.threads) as seconds:
        bandwidth = memory.size / seconds(1) / 1e9
    with _timer([Stage(_multiply, {"unused": 0}, (), (), parts=256, scratch_bytes=4096)], args.threads) as seconds:
        peak = 256 * _ROUNDS * _WORDS * _TOKENS * VECTOR_BYTES / seconds(1) / 1e9
    print(f"{args.threads} threads read {bandwidth:.1f} GB/s, and do {peak:.0f} G int8 multiply-adds a second.\n")
    print("| Type | 1 token, GB/s | 4 tokens, G/s | 8 tokens, G/s | 512 tokens, G/s |\n|---|---|---|---|---|")
    for name in args.types:
        stages, size = _product(GGMLQuantizationType[name], _LARGE_ROWS, 8)
        with _timer(stages, args.threads) as seconds:
            streamed = size / seconds(1) / 1e9
            rates = [tokens * _LARGE_ROWS * _COLUMNS / seconds(tokens) / 1e9 for tokens in (4, 8)]
        with _timer(_product(GGMLQuantizationType[name], _SMALL_ROWS, _PROMPT)[0], args.threads) as seconds:
            rates.append(_PROMPT * _SMALL_ROWS * _COLUMNS / seconds(_PROMPT) / 1e9)
        cells = [f"{streamed:.1f} ({streamed / bandwidth:.0%})", *(f"{rate:.0f} ({rate / peak:.0%})" for rate in rates)]
        print(f"| {name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
