"""The parts of a GBNF rule."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

Ranges = tuple[tuple[int, int], ...]
"""Inclusive, in order and apart."""


@dataclass(eq=False)
class Expression:
    parts: tuple["Expression", ...] = ()
    depth: int = field(init=False)

    def __post_init__(self) -> None:
        self.depth = 1 + max((part.depth for part in self.parts), default=0)

    def walk(self) -> Iterator["Expression"]:
        waiting = [self]
        while waiting:
            yield (expression := waiting.pop())
            waiting += expression.parts


class Sequence(Expression):
    pass


class Choice(Expression):
    pass


@dataclass(eq=False)
class Repeat(Expression):
    least: int = 0
    most: int | None = None


@dataclass(eq=False)
class Characters(Expression):
    """Any one of some code points."""

    ranges: Ranges = ()


@dataclass(eq=False)
class Tokens(Expression):
    """Any one of some tokens."""

    ranges: Ranges = ()


@dataclass(eq=False)
class Call(Expression):
    rule: str = ""


Rules = dict[str, Expression]
ROOT = "root"


def any_of(options: Iterable[Expression | None]) -> Choice | None:
    """None stands for what matches nothing."""
    return Choice(kept) if (kept := tuple(filter(None, options))) else None


def outside(ranges: Iterable[tuple[int, int]], last: int) -> Ranges:
    """The numbers from 0 to `last` that are in none of `ranges`, which may overlap or be empty."""
    gaps, start = [], 0
    for low, high in [*sorted((low, high) for low, high in ranges if low <= min(high, last)), (last + 1, last + 1)]:
        if low > start:
            gaps.append((start, low - 1))
        start = max(start, high + 1)
    return tuple(gaps)
