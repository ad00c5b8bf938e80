"""Random weights in any format, for checks and measurements."""

from dataclasses import dataclass

import numpy as np
from gguf import GGMLQuantizationType
from gguf.quants import dequantize, quantize
from numpy.typing import NDArray

from llamasrv_kernels.formats import FLOATS, QUANTIZED


def random_tensor(
    rng: np.random.Generator, rows: int, columns: int, kind: GGMLQuantizationType, spread: float | None = None
) -> NDArray[np.uint8]:
    """Raw bytes that use every bit of the format, and decode to values of about `spread`."""
    spread = spread or columns**-0.5
    if kind in FLOATS:
        values = (spread * rng.standard_normal((rows, columns))).astype(np.float32)
        return quantize(values, kind).view(np.uint8)
    stored = QUANTIZED[kind]
    blocks = rng.integers(0, 256, (rows * columns // stored.block, stored.size), np.uint8)
    offsets = [offset for offset in (stored.d, stored.dmin) if offset is not None]
    factors = rng.uniform(0.5, 1.5, (len(offsets), len(blocks), 1)) * rng.choice([-1, 1], (len(blocks), 1))

    def scale_by(scale: float) -> None:
        for offset, factor in zip(offsets, factors, strict=True):
            blocks[:, offset : offset + 2] = (scale * factor).astype(np.float16).view(np.uint8)

    scale_by(1)
    scale_by(spread / dequantize(blocks, kind).std())
    return blocks.reshape(rows, -1)


@dataclass(frozen=True, eq=False)
class RandomWeight:
    """Its rows repeat after `stored` ends, so it can be of any size."""

    name: str
    type: GGMLQuantizationType
    shape: tuple[int, ...]
    stored: NDArray[np.uint8]

    def read(self, first_row: int, rows: int) -> NDArray[np.uint8]:
        return self.stored[np.arange(first_row, first_row + rows) % len(self.stored)]


def random_weight(
    rng: np.random.Generator, name: str, kind: GGMLQuantizationType, *shape: int, spread: float | None = None
) -> RandomWeight:
    distinct_rows = min(shape[0], 251) if len(shape) == 2 else 1  # a prime, so that no two bands are alike
    return RandomWeight(name, kind, shape, random_tensor(rng, distinct_rows, shape[-1], kind, spread))
