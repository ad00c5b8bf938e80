"""Passes over a whole row of the model's logits."""

import math

import numpy as np
from numpy.typing import NDArray

from llamasrv.errors import ApiError
from llamasrv.sampling.candidates import Mask
from llamasrv_kernels.jit import kernel

_GROUPS = 512


@kernel
def _find_peaks(logits: NDArray[np.float32], skipped: Mask, peaks: NDArray[np.float32]) -> bool:
    """Deal the logits into groups and note the highest of each. Returns whether every logit is finite."""
    lowest = np.float32(-np.inf)
    for group in range(len(peaks)):
        peaks[group] = lowest
    finite = True
    for start in range(0, len(logits), len(peaks)):
        for group in range(min(len(peaks), len(logits) - start)):  # no branches, so it compiles to vector code
            token = np.uintp(start + group)  # an unsigned index needs no wraparound
            logit = logits[token]
            finite &= abs(logit) < -lowest
            # Adding zero keeps this from becoming a masked store, which is five times slower on AMD processors.
            peaks[group] = max(peaks[group], lowest if skipped[token] else logit) + np.float32(0)
    return finite


def kernel_row(logits: NDArray[np.float32], size: int) -> NDArray[np.float32]:
    """Numba compiles once for each layout, and again for read-only arrays, so it is shown only one kind."""
    if logits.shape != (size,):
        raise ValueError(f"expected logits of shape {(size,)}, not {logits.shape}")
    row = np.ascontiguousarray(logits, np.float32).view()
    row.setflags(write=False)
    return row


def require_finite(are_finite: bool) -> None:
    if not are_finite:
        raise ApiError("the model produced logits that are NaN or infinite")


def mark_best(logits: NDArray[np.float32], count: int, marked: Mask) -> None:
    """Check every logit, and mark the `count` highest that are not marked yet, with their ties and a few more."""
    row, peaks = kernel_row(logits, len(marked)), np.empty(max(_GROUPS, 2 * count), np.float32)
    require_finite(_find_peaks(row, marked, peaks))
    if count:
        # At least `count` logits reach the peak of that rank, so nothing below it is wanted.
        peaks.partition(-count)
        marked |= row >= peaks[-count]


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
