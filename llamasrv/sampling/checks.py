"""Finds the tokens that decide a draw by asking a grammar about the likeliest, which costs less than its whole mask."""

import math
from collections.abc import Callable, Iterator

import numpy as np
from numpy.typing import NDArray

from llamasrv.sampling.candidates import Mask
from llamasrv.sampling.logits import require_finite
from llamasrv.sampling.usual import NOT_FINITE, Usual, rank_best

Check = Callable[[int], bool | None]
"""Whether a token is allowed, or None if it has taken too long to be asked more."""

MOST_WANTED = 128
_DEPTHS = (8, 64, 192)  # each is a pass over the logits, and most draws need only the first
_MOST_REFUSED = 16  # more than have passed. Where a grammar allows so little, its mask is quick
_ROUNDING = 1e-9


def _ranked(row: NDArray[np.float32], allowed: Mask, least: int = 0) -> Iterator[int]:
    """The likeliest tokens, in order. Of equals, the lowest id is first."""
    given = 0
    for depth in (depth for depth in _DEPTHS if depth >= least):
        count = rank_best(row, allowed, ids := np.empty(depth, np.int64), depth)
        require_finite(count != NOT_FINITE)
        yield from ids[given:count].tolist()
        given = count


def deciding_usual(row: NDArray[np.float32], allowed: Mask, check: Check, usual: Usual) -> list[int] | None:
    """Tokens past min-p's cut only add to top-p's total, so they are needed only while top-p might cut sooner."""
    found: list[int] = []
    best = total = before_last = 0.0
    for asked, token in enumerate(_ranked(row, allowed)):
        gap = row.item(token) - best
        if found and gap < usual.least_gap and before_last <= max(0, usual.top_p * total * (1 - _ROUNDING)):
            return found
        if asked - 2 * len(found) > _MOST_REFUSED or (passes := check(token)) is None:
            break
        if passes:
            if not found:
                best, gap = row.item(token), 0
            before_last = total if gap >= usual.least_gap else before_last
            total += math.exp(gap)
            found.append(token)
            if len(found) == usual.top_k:
                return found
    return None


def deciding_top_k(row: NDArray[np.float32], allowed: Mask, check: Check, top_k: int, lowered: Mask) -> Mask | None:
    """Nothing can survive a top-k from below the k-th token that keeps its score."""
    found: list[int] = []
    for asked, token in enumerate(_ranked(row, allowed, top_k)):
        if asked - 2 * len(found) > _MOST_REFUSED or (passes := check(token)) is None:
            break
        if passes:
            found.append(token)
            top_k -= not lowered[token]
            if not top_k:
                (among := np.zeros_like(allowed))[found] = True
                return among
    return None
