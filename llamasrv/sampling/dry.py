"""DRY ("don't repeat yourself"): a penalty on tokens that would extend a sequence seen before."""

import math
from bisect import bisect_left
from itertools import accumulate

import numpy as np
from numpy.typing import NDArray

from llamasrv.sampling.candidates import HUGE, Candidates, Mask, bounded
from llamasrv.sampling.history import History
from llamasrv.sampling.settings import SamplingSettings
from llamasrv.sampling.vocabulary import Vocabulary
from llamasrv_kernels.jit import kernel

_BREAKER_BYTES = 40


@kernel
def measure_repeats(tokens: NDArray[np.int32], longest: NDArray[np.int32]) -> None:
    """Raise `longest[t]` to the length of the longest ending of `tokens` that came earlier, followed by t.

    This is the Z algorithm run from the end, which is linear even when every token is the same.
    """
    last = len(tokens) - 1
    matched = np.empty(len(tokens), np.int32)  # by distance from the end
    start = reach = 0  # the match that reaches furthest back
    for distance in range(1, len(tokens)):
        length = min(matched[distance - start], reach - distance) if distance < reach else 0
        while distance + length <= last and tokens[last - length] == tokens[last - distance - length]:
            length += 1
        if distance + length > reach:
            start, reach = distance, distance + length
        matched[distance] = length
        follower = tokens[last - distance + 1]
        longest[follower] = max(longest[follower], length)


class Dry:
    def __init__(self, settings: SamplingSettings, vocabulary: Vocabulary, history: History) -> None:
        self._multiplier = bounded(settings.dry_multiplier)
        self.most_lowered = history.limit if self._multiplier > 0 else math.inf
        self._log_base = math.log(settings.dry_base)
        self._allowed = settings.dry_allowed_length
        self._breakers = [text.encode()[:_BREAKER_BYTES] for text in settings.dry_sequence_breakers if text]
        self._pieces = vocabulary.pieces
        self._history = history
        self._recent_text = b""
        self._unbroken = 0  # tokens since the last breaker
        self._longest = np.empty(len(vocabulary), np.int32)
        self._holds_breaker: dict[int, bool] = {}
        self._read(history.tokens.tolist())
        self.affected = self._find_repeats()

    def __call__(self, candidates: Candidates) -> Candidates:
        repeats = self.affected[candidates.ids]
        excess = np.minimum(self._longest[candidates.ids[repeats]], self._unbroken) - self._allowed
        scores = candidates.scores.copy()
        scores[repeats] -= self._multiplier * np.exp(np.minimum(excess * self._log_base, math.log(HUGE)))
        return Candidates(candidates.ids, scores)

    def record(self, token: int) -> None:
        self._history.append(token)
        self._read([token])
        self.affected = self._find_repeats()

    def _read(self, tokens: list[int]) -> None:
        """Look for breakers in the text, which finds them however they were split into tokens."""
        pieces = [self._pieces[token] for token in tokens]
        text = self._recent_text + b"".join(pieces)
        end = max((start + len(each) for each in self._breakers if (start := text.rfind(each)) >= 0), default=0)
        if end > len(self._recent_text):
            starts = list(accumulate(map(len, pieces), initial=len(self._recent_text)))
            self._unbroken = len(pieces) - bisect_left(starts, end)
        else:
            self._unbroken += len(pieces)
        self._recent_text = text[-_BREAKER_BYTES:]

    def _find_repeats(self) -> Mask:
        self._longest.fill(-1)
        if self._unbroken >= self._allowed:
            measure_repeats(self._history.tokens, self._longest)
        repeats = self._longest >= self._allowed
        for token in repeats.nonzero()[0].tolist():
            if token not in self._holds_breaker:
                self._holds_breaker[token] = any(each in self._pieces[token] for each in self._breakers)
            repeats[token] = not self._holds_breaker[token]
        return repeats
