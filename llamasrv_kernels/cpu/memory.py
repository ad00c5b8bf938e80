"""Memory for kernels: aligned, zeroed, and taken from the system only as it is touched."""

import math
import mmap
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray


def round_up(count: int, multiple: int) -> int:
    return -(-count // multiple) * multiple


def allocate(shape: tuple[int, ...], dtype: DTypeLike = np.uint8, *, huge_pages: bool = False) -> NDArray[Any]:
    count = math.prod(shape)
    region = mmap.mmap(-1, max(count, 1) * np.dtype(dtype).itemsize, flags=mmap.MAP_PRIVATE)
    if huge_pages:
        with suppress(AttributeError, OSError):  # only a hint, which not every system takes
            region.madvise(mmap.MADV_HUGEPAGE)
    return np.frombuffer(region, dtype, count).reshape(shape)
