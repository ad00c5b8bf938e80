"""Finds the parts of a grammar that are regular expressions, and what a lexer can meet in each."""

from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from graphlib import CycleError, TopologicalSorter
from typing import NamedTuple

from llamasrv.grammar.effort import Effort
from llamasrv.grammar.expressions import Call, Characters, Choice, Expression, Repeat, Rules, Sequence, any_of

_DEEPEST = 64
_MOST_OPTIONAL = 200  # in a row: the lexer's time grows with their square, and has no limit
NOT_ASCII = 128
_EMPTY = Sequence()


class Outline(NamedTuple):
    """Each set may be too large, never too small. It has a bit for each ASCII character, and one for all others."""

    may_be_empty: bool
    first: int
    beyond: int
    """What can carry a match on after a point at which it could have ended."""
    within: int
    optional: int = 0
    """If it may be empty: how many optional parts it has in a row."""


class Regular:
    def __init__(self, rules: Rules) -> None:
        self._effort = Effort()
        self.outlines: dict[Expression, Outline] = {}
        """Of the regular expressions in `rules`."""
        self.rules = {name: self._without_tail_calls(name, body) for name, body in rules.items()}
        """With each call of a regular rule replaced by its body."""
        calls = {name: set(self._calls(body)) for name, body in self.rules.items()}
        for name in dict.fromkeys([*_clear_of_cycles(calls, self._effort), *rules]):
            self.rules[name] = self._inlined(self.rules[name])

    def outlined(self, expression: Expression) -> Expression:
        """A new expression, made of outlined ones, and now among them."""
        outline = self._outline(expression)
        assert outline
        self.outlines[expression] = outline
        return expression

    def _calls(self, body: Expression) -> Iterator[str]:
        for expression in body.walk():
            self._effort.spend()
            if isinstance(expression, Call):
                yield expression.rule

    def _without_tail_calls(self, name: str, body: Expression) -> Expression:
        """A rule that ends by calling itself is a loop, which costs an Earley parser far less."""
        again, done = self._peeled(name, body)
        return Sequence((Repeat((again,)), done)) if again and done else body

    def _peeled(self, name: str, expression: Expression) -> tuple[Expression | None, Expression | None]:
        """What comes before a last call of `name`, and what matches without one."""
        self._effort.spend(2)
        match expression:
            case Call(rule=rule) if rule == name:
                return _EMPTY, None
            case Repeat(parts=(part,), least=0, most=1):
                again, done = self._peeled(name, Choice((part, _EMPTY)))
            case Choice(parts=parts):
                sides = zip(*(self._peeled(name, part) for part in parts), strict=True)
                again, done = map(any_of, sides)
            case Sequence(parts=(*head, last)):
                again, done = (side and Sequence((*head, side)) for side in self._peeled(name, last))
            case _:
                return None, expression
        return again, done if again else expression

    def _inlined(self, expression: Expression) -> Expression:
        self._effort.spend(4)
        if isinstance(expression, Call):
            body = self.rules[expression.rule]
            return body if body in self.outlines and body.depth <= _DEEPEST else expression
        if expression.parts:
            expression = replace(expression, parts=tuple(map(self._inlined, expression.parts)))
        if outline := self._outline(expression):
            self.outlines[expression] = outline
        return expression

    def _outline(self, expression: Expression) -> Outline | None:
        if not all(part in self.outlines for part in expression.parts):
            return None
        parts = [self.outlines[part] for part in expression.parts]
        may_be_empty, first, beyond, within, is_ambiguous = isinstance(expression, Sequence), 0, 0, 0, False
        optional = max((part.optional for part in parts), default=0)
        match expression:
            case Characters(ranges=ranges):
                for low, high in ranges:
                    first = within = first | (2 << min(high, NOT_ASCII)) - (1 << min(low, NOT_ASCII))
            case Repeat(least=least, most=most):
                may_be_empty, first, beyond, within, _ = parts[0]
                if most != 1:
                    is_ambiguous = bool(beyond & first)
                    beyond |= first if may_be_empty or least != most else 0
                may_be_empty |= not least
            case Choice():
                for part in parts:
                    self._effort.spend()
                    is_ambiguous |= bool(first & part.first)
                    may_be_empty |= part.may_be_empty
                    first, beyond, within = first | part.first, beyond | part.beyond, within | part.within
            case Sequence():
                optional = 0
                for part in parts:
                    self._effort.spend()
                    is_ambiguous |= bool((beyond | first * may_be_empty) & part.first)
                    beyond = part.beyond | (beyond | part.first * bool(within)) * part.may_be_empty
                    first, within = first | part.first * may_be_empty, within | part.within
                    may_be_empty &= part.may_be_empty
                    optional = optional + part.optional if part.optional else 0
                    if optional > _MOST_OPTIONAL:
                        return None
            case _:
                return None
        return Outline(may_be_empty, first, within if is_ambiguous else beyond, within, max(optional, 1) * may_be_empty)


def _clear_of_cycles(needs: Mapping[str, Collection[str]], effort: Effort) -> Iterator[str]:
    """The names that lead to no cycle, each after those that it needs."""
    sorter = TopologicalSorter[str]()
    for name, needed in needs.items():
        effort.spend(1 + len(needed))
        sorter.add(name, *needed)
    with suppress(CycleError):
        sorter.prepare()
    while sorter.is_active():
        for name in sorter.get_ready():
            effort.spend()
            sorter.done(name)
            yield name
