"""Decides when a guess is worth its rows."""

from array import array
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

_ROW_COST = 0.25  # of a one-token step, which waits for memory and so has time to spare for a few more rows
MOST_STREAMS = 3  # with more, a row costs as much as it could save
_ALLOWANCE = 0.02  # the share of a task's time that wrong guesses may take
_FIRST_CREDIT, _MOST_CREDIT = 0.5, 4.0


class Drafter(Protocol):
    @property
    def cost(self) -> float:
        """The time it takes over one token, in steps of the main model."""

    def guess(self, slot_id: int, history: "array[int]", fresh: list[int], most: int) -> list[int]:
        """Up to `most` tokens to follow `history` and then `fresh`."""


@dataclass(frozen=True)
class Drafting:
    drafters: Sequence[Drafter] = ()
    """The first with a guess gives it."""
    most: int = 0
    least: int = 0

    def rows_for_each(self, streams: int, rows: int) -> int:
        """How many guesses each of `streams` may add to a batch of at most `rows`."""
        return min(self.most, rows // streams - 1) if streams <= MOST_STREAMS else 0


class Account:
    """The time that guessing has saved a task, in steps. It guesses only while that is positive."""

    def __init__(self, drafting: Drafting, slot_id: int) -> None:
        self._drafting, self._slot_id = drafting, slot_id
        self._credit = _FIRST_CREDIT
        self.draft: list[int] = []
        self.drafted = self.accepted = 0

    def settle(self, drafted: int, accepted: int, streams: int) -> None:
        self.drafted += drafted
        self.accepted += accepted
        self._credit = min(_MOST_CREDIT, self._credit + _ALLOWANCE + accepted - drafted * streams * _ROW_COST)

    def guess(self, history: "array[int]", fresh: list[int], most: int) -> None:
        self.draft = []
        for drafter in self._drafting.drafters if most > 0 and self._credit > 0 else ():
            affordable = max(self._drafting.least, int((self._credit + 1) / (_ROW_COST + drafter.cost)), 1)
            draft = drafter.guess(self._slot_id, history, fresh, min(most, affordable))
            self._credit -= drafter.cost * max(1, len(draft))
            if len(draft) >= max(1, self._drafting.least):
                self.draft = draft
                return
