"""The latest tokens of a task, prompt included."""

import numpy as np
from numpy.typing import NDArray

from llamasrv.sampling.candidates import Tokens


class History:
    """Holds up to `limit` tokens, at least one, in memory that follows how many there are."""

    def __init__(self, prompt: Tokens, limit: int) -> None:
        self.limit = limit
        self._restart(prompt[-limit:])

    @property
    def tokens(self) -> NDArray[np.int32]:
        return self._buffer[max(self._end - self.limit, 0) : self._end]

    def append(self, token: int) -> None:
        if self._end == len(self._buffer):
            self._restart(self.tokens)
        self._buffer[self._end] = token
        self._end += 1

    def _restart(self, tokens: Tokens) -> None:
        self._buffer = np.empty(2 * len(tokens) + 1, np.int32)
        self._end = len(tokens)
        self._buffer[: self._end] = tokens
