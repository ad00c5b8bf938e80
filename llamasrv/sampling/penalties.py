"""The repeat, presence and frequency penalties on recently used tokens."""

import math

import numpy as np

from llamasrv.sampling.candidates import TINY, Candidates, Mask, bounded
from llamasrv.sampling.history import History
from llamasrv.sampling.settings import SamplingSettings
from llamasrv.sampling.vocabulary import Vocabulary


class Penalties:
    def __init__(self, settings: SamplingSettings, vocabulary: Vocabulary, history: History) -> None:
        self._repeat = bounded(settings.repeat_penalty, TINY)
        self._presence = bounded(settings.presence_penalty)
        self._frequency = bounded(settings.frequency_penalty)
        only_lowers = self._repeat >= 1 and min(self._presence, self._frequency) >= 0
        self.most_lowered = history.limit if only_lowers else math.inf
        """How many tokens it can lower at once, or infinity if it can raise one."""
        self._history = history
        self._counts = np.bincount(history.tokens, minlength=len(vocabulary))
        # Encoding may put a space before the newline.
        newline = [] if settings.penalize_nl else vocabulary.encode("\n")
        self._exempt = [token for token in newline if vocabulary.pieces[token] == b"\n"]
        self.affected: Mask = self._counts > 0
        self.affected[self._exempt] = False

    def __call__(self, candidates: Candidates) -> Candidates:
        scores = candidates.scores
        # Dividing a negative score would raise it.
        penalized = np.where(scores > 0, scores / self._repeat, scores * self._repeat)
        if self._presence or self._frequency:
            penalized -= self._counts[candidates.ids] * self._frequency + self._presence
        return Candidates(candidates.ids, np.where(self.affected[candidates.ids], penalized, scores))

    def record(self, token: int) -> None:
        recent = self._history.tokens
        if len(recent) == self._history.limit:
            oldest = int(recent[0])
            self._counts[oldest] -= 1
            if not self._counts[oldest]:
                self.affected[oldest] = False
        self._history.append(token)
        self._counts[token] += 1
        self.affected[token] = token not in self._exempt
