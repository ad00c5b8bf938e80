"""Passes over a whole row of the model's logits."""

import heapq
import math

import numpy as np
from numpy.typing import NDArray

from llamasrv.errors import ApiError
from llamasrv.sampling.candidates import Mask
from llamasrv_kernels.jit import kernel

_BLOCK = 32


@kernel
def _mark_best(logits: NDArray[np.float32], count: int, marked: Mask) -> bool:
    lowest = np.float32(-np.inf)
    heap = [(lowest, 0) for _ in range(max(count, 1))]  # (logit, -token): the root is the first to give way
    bar = lowest if count else np.finfo(np.float32).max
    for start in range(0, len(logits), _BLOCK):
        # Few blocks hold anything above the bar, and this test for them compiles to vector instructions.
        dull = start + _BLOCK <= len(logits)
        if dull:
            for offset in range(_BLOCK):
                logit = logits[np.uintp(start + offset)]  # an unsigned index needs no wraparound
                dull &= (logit > lowest) & (logit <= bar)
        if dull:
            continue
        for token in range(start, min(start + _BLOCK, len(logits))):
            logit = logits[np.uintp(token)]
            if not math.isfinite(logit):
                return False
            if logit > bar and not marked[token]:
                heapq.heapreplace(heap, (logit, -token))
                bar = heap[0][0]
    for logit, negated in heap:
        if logit > lowest:
            marked[-negated] = True
    return True


def mark_best(logits: NDArray[np.float32], count: int, marked: Mask) -> None:
    """Check every logit, and mark the `count` highest that are not marked yet. The lowest id wins a tie."""
    if logits.shape != marked.shape:
        raise ValueError(f"expected logits of shape {marked.shape}, not {logits.shape}")
    # Numba compiles once for each layout, and again for read-only arrays, so it is shown only one kind.
    row = np.ascontiguousarray(logits, np.float32).view()
    row.setflags(write=False)
    if not _mark_best(row, min(count, len(row)), marked):
        raise ApiError("the model produced logits that are NaN or infinite")


def log_probabilities(logits: NDArray[np.float32], token: int, count: int) -> tuple[float, list[tuple[int, float]]]:
    """The model's own log-probability of `token`, and its `count` likeliest tokens with theirs."""
    marked = np.zeros(len(logits), np.bool_)
    mark_best(logits, max(count, 1), marked)
    ids = marked.nonzero()[0]
    ids = ids[(-logits[ids]).argsort(kind="stable")]
    highest = float(logits[ids[0]])
    with np.errstate(over="ignore"):  # a gap too wide for a float32 rightly has no weight
        log_total = math.log(np.exp(logits - highest).sum())
    values = logits[ids[:count]].astype(np.float64) - highest - log_total
    return float(logits[token]) - highest - log_total, list(zip(ids[:count].tolist(), values.tolist(), strict=True))
