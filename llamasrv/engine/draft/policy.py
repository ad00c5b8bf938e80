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

    def guess(self, slot_id: int, history: "array[int]", fresh: list[int], most: int) -> list[int] | None:
        """Up to `most` tokens to follow `history` and then `fresh`. None if it has yet more of them to read."""


@dataclass(frozen=True)
class Drafting:
    drafters: Sequence[Drafter] = ()
    """The first with a guess gives it."""
    most: int = 0
    least: int = 0

    def rows_for_each(self, streams: int, rows: int) -> int:
        """How many guesses each of `streams` may add to a batch of at most `rows`."""
        return min(self.most, rows // streams - 1) if streams <= MOST_STREAMS else 0


@dataclass
class _Balance:
    drafter: Drafter
    credit: float = _FIRST_CREDIT
    missed: int = 0
    """Tokens that came while it was not asked, which it must read before its next guess."""


class Account:
    """The time that each drafter has saved a task, in steps. It is asked only while that is positive."""

    def __init__(self, drafting: Drafting, slot_id: int) -> None:
        self._least, self._slot_id = drafting.least, slot_id
        self._balances = [_Balance(drafter) for drafter in drafting.drafters]
        self._author: _Balance | None = None
        self.draft: list[int] = []
        self.drafted = self.accepted = 0

    def settle(self, drafted: int, accepted: int, streams: int) -> None:
        self.drafted += drafted
        self.accepted += accepted
        for balance in self._balances:
            saved = accepted - drafted * streams * _ROW_COST if balance is self._author else 0
            balance.credit = min(_MOST_CREDIT, balance.credit + _ALLOWANCE + saved)

    def guess(self, history: "array[int]", fresh: list[int], most: int) -> None:
        self.draft, self._author = [], None
        for balance in self._balances:
            if self.draft or most < 1 or balance.credit <= 0:
                balance.missed += len(fresh)
                continue
            cost = balance.drafter.cost
            affordable = max(self._least, int((balance.credit + 1) / (_ROW_COST + cost)), 1)
            draft = balance.drafter.guess(self._slot_id, history, fresh, min(most, affordable))
            passes = 0 if draft is None else max(1, len(draft))  # reading a prompt is part of its prefill
            balance.credit -= cost * (passes + balance.missed * _ROW_COST)
            balance.missed = 0
            if draft and len(draft) >= self._least:
                self.draft, self._author = draft, balance
