"""An embedding in progress: the final states of an input's tokens, pooled."""

from typing import Literal

import numpy as np
from numpy.typing import NDArray

from llamasrv.errors import ApiError

Pooling = Literal["none", "mean", "cls", "last"]


class Embedding:
    def __init__(self, pooling: Pooling) -> None:
        self.pooling = pooling
        self._held: list[NDArray[np.floating]] = []
        self._count = 0

    def add(self, states: NDArray[np.float32]) -> None:
        if not np.isfinite(states).all():
            raise ApiError("the model gave an embedding that is not finite")
        self._count += len(states)
        match self.pooling:
            case "none":
                self._held.append(states.copy())
            case "mean":  # adds row after row, so the way the input was split changes nothing
                self._held = [np.vstack([*self._held, states], dtype=np.float64).sum(axis=0, keepdims=True)]
            case "cls":
                self._held = self._held or [states[:1].copy()]
            case "last":
                self._held = [states[-1:].copy()]

    def vectors(self) -> NDArray[np.float32]:
        """One row if pooled, and otherwise one for each token."""
        return (np.vstack(self._held) / (self._count if self.pooling == "mean" else 1)).astype(np.float32)
