"""The samplers that keep no state."""

import math

import numpy as np

from llamasrv.sampling.candidates import TINY, Candidates, bounded


def top_p(candidates: Candidates, mass: float, min_keep: int) -> Candidates:
    """The fewest of the likeliest tokens whose probabilities reach `mass`."""
    probabilities = candidates.probabilities()
    # Tokens under this floor total less than 1 - mass, so the cut comes before them and they need no sorting.
    head = probabilities[probabilities >= (1 - mass) / len(candidates)]
    head.sort()
    return candidates.best(max(int(np.add.accumulate(head[::-1]).searchsorted(mass)) + 1, min_keep))


def min_p(candidates: Candidates, ratio: float, min_keep: int) -> Candidates:
    """Tokens at least `ratio` times as likely as the best."""
    kept = candidates.where(candidates.gaps() >= math.log(ratio))
    return kept if len(kept) >= min_keep else candidates.best(min_keep)


def typical(candidates: Candidates, mass: float, min_keep: int) -> Candidates:
    """The tokens whose surprise is nearest the entropy, until their probabilities exceed `mass`."""
    surprises = candidates.surprises()
    probabilities = np.exp(-surprises)
    order = np.abs(surprises - (probabilities * surprises).sum()).argsort(kind="stable")
    count = int(probabilities[order].cumsum().searchsorted(mass, side="right")) + 1
    kept = np.zeros(len(candidates), np.bool_)
    kept[order[: max(count, min_keep)]] = True
    return candidates.where(kept)


def tail_free(candidates: Candidates, share: float, min_keep: int) -> Candidates:
    """The head of the sorted probabilities that holds no more than `share` of their total curvature."""
    if len(candidates) <= 2:
        return candidates
    curvature = np.abs(np.diff(np.sort(candidates.probabilities())[::-1], 2))
    if curvature.sum() <= 1e-6:  # a straight line, whose curvature is only rounding
        curvature[:] = 1
    count = max(int(curvature.cumsum().searchsorted(share * curvature.sum(), side="right")), min_keep, 1)
    return candidates.best(count) if count < len(curvature) else candidates


def top_n_sigma(candidates: Candidates, deviations: float) -> Candidates:
    """Tokens whose score is within so many standard deviations of the best."""
    return candidates.where(candidates.gaps() >= -bounded(deviations) * candidates.scores.std())


def exclude_top_choices(candidates: Candidates, threshold: float, min_keep: int) -> Candidates:
    """Of the tokens with a probability of `threshold` or more, only the least likely stays."""
    count = int(np.count_nonzero(candidates.probabilities() >= threshold)) - 1
    if count < 1 or len(candidates) - count < min_keep:
        return candidates
    return candidates.where(~np.isin(candidates.ids, candidates.best(count).ids))


def temperature(candidates: Candidates, value: float) -> Candidates:
    return Candidates(candidates.ids, candidates.scores / bounded(value, TINY))


def dynamic_temperature(candidates: Candidates, middle: float, spread: float, exponent: float) -> Candidates:
    """A temperature that rises with the entropy, from `middle - spread` to `middle + spread`."""
    if len(candidates) == 1:
        return candidates
    surprises = candidates.surprises()
    evenness = min(float((np.exp(-surprises) * surprises).sum()) / math.log(len(candidates)), 1.0)
    lowest, highest = bounded(middle - spread, 0), bounded(middle + spread)
    return temperature(candidates, lowest + (highest - lowest) * evenness**exponent)
