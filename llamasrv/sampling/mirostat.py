"""Mirostat: cut the tail by feedback, so that the surprise of the drawn tokens averages a target."""

import math

import numpy as np

from llamasrv.sampling.candidates import TINY, Candidates, bounded

_FITTED_RANKS = 100


class Mirostat:
    def __init__(self, version: int, target: float, rate: float) -> None:
        self._version = version
        self._target = bounded(target)
        self._rate = bounded(rate)
        self._most_bits = 2 * self._target

    def __call__(self, candidates: Candidates) -> Candidates:
        most_surprise = self._most_bits * math.log(2)
        if self._version == 1:
            return candidates.best(_zipf_count(candidates, most_surprise))
        kept = candidates.surprises() <= most_surprise
        return candidates.where(kept) if kept.any() else candidates.best(1)

    def observe(self, probability: float) -> None:
        """Learn from the probability that the drawn token had after the cut."""
        self._most_bits -= self._rate * (-math.log2(probability) - self._target)


def _zipf_count(candidates: Candidates, surprise: float) -> int:
    """Fit Zipf's law to the likeliest tokens, and return how many of them it takes to give `surprise`."""
    if len(candidates) == 1:
        return 1
    scores = np.sort(candidates.best(_FITTED_RANKS).scores)[::-1]
    rank_steps = np.diff(np.log(np.arange(1, len(scores) + 1)))
    exponent = max(float((rank_steps * -np.diff(scores)).sum() / (rank_steps**2).sum()), TINY)
    excess = exponent - 1 or TINY  # the formula has a limit at zero, but no value
    log_size = math.log(len(candidates))
    log_count = (math.log(excess / -math.expm1(-excess * log_size)) + surprise) / exponent
    return len(candidates) if log_count >= log_size else int(math.exp(log_count))
