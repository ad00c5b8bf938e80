"""The tokens that may still be drawn, which every sampler takes and returns."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
Mask = NDArray[np.bool_]
Tokens = NDArray[np.integer[Any]]

# Settings saturate here. A chain multiplies only a few of them together, so no score overflows a float64.
HUGE = 1e30
TINY = 1 / HUGE


def bounded(value: float, least: float = -HUGE) -> float:
    return max(least, min(value, HUGE))


@dataclass(slots=True)
class Candidates:
    """Never empty, with finite scores. Ids ascend, so nothing needs sorting and the first of a tie is the lowest id."""

    ids: Tokens
    scores: Floats

    def __len__(self) -> int:
        return len(self.ids)

    def where(self, kept: Mask) -> "Candidates":
        return Candidates(self.ids[kept], self.scores[kept])

    def best(self, count: int) -> "Candidates":
        """The `count` highest scores, and at least one."""
        surplus = len(self) - max(count, 1)
        if surplus <= 0:
            return self
        scores = self.scores.copy()
        scores.partition(surplus)
        kept = self.scores >= scores[surplus]
        if tied := np.count_nonzero(kept) - (len(self) - surplus):
            kept[np.flatnonzero(self.scores == scores[surplus])[-tied:]] = False
        return self.where(kept)

    def ranking(self) -> Tokens:
        """Positions from the highest score to the lowest."""
        return (-self.scores).argsort(kind="stable")

    def gaps(self) -> Floats:
        """Each score less the highest: the logarithm of its probability relative to the best."""
        gaps: Floats = self.scores - self.scores[self.scores.argmax()]
        return gaps

    def probabilities(self) -> Floats:
        weights = np.exp(self.gaps())
        weights /= np.add.reduce(weights)
        return weights

    def surprises(self) -> Floats:
        """Negative log-probabilities, finite even where the probability rounds to zero."""
        gaps = self.gaps()
        surprises: Floats = np.log(np.exp(gaps).sum()) - gaps
        return surprises
