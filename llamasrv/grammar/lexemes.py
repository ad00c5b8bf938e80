"""Divides a grammar into lexemes, without changing its language.

llguidance's lexer is far quicker than its parser, but greedy: while one lexeme can go on, it ends none, and it
never goes back. So a regular expression is left whole only where no other lexeme can start with the same character
at the same point, and nothing that could carry it on can follow it. Otherwise it is split, if need be into single
characters, which are always safe. A wide class that only competes at its start is peeled instead.
"""

from collections import defaultdict
from dataclasses import dataclass, replace
from functools import cache, partial, reduce
from itertools import count, pairwise
from operator import or_

from llamasrv.grammar.effort import Effort, OverspentError
from llamasrv.grammar.expressions import ROOT, Call, Choice, Expression, Repeat, Rules, Sequence, Tokens
from llamasrv.grammar.peeling import peel
from llamasrv.grammar.regular import Outline, Regular

_MOST_EFFORT = 1_000_000
_MOST_PEELS = 128  # a rival that is itself a loop would go on for ever
_ANY_TOKEN = 1 << 129
_TOKENS = Outline(False, _ANY_TOKEN, 0, _ANY_TOKEN)
Points = frozenset[int]


@dataclass(eq=False, kw_only=True)
class Lexeme(Expression):
    """One place in the grammar where `whole` stands."""

    whole: Expression
    split: Expression | None = None


def with_lexemes(regular: Regular) -> Rules:
    """If the proof takes too long, the rules come back with no lexemes: slower to match, and as exact."""
    try:
        return _Automaton(regular).divide()
    except OverspentError:
        return regular.rules


class _Automaton:
    """Has a path for each parse, and some more: a rule can return to any of its callers."""

    def __init__(self, regular: Regular) -> None:
        self._outlines, self._effort, self._points = regular.outlines, Effort(_MOST_EFFORT), count()
        self._peel = cache(partial(peel, regular))  # the places of one expression must go on sharing its parts
        self._peels_left = _MOST_PEELS
        self._rules = {name: self._marked(body) for name, body in regular.rules.items()}
        self._skips: dict[int, list[int]] = defaultdict(list)
        self._steps: dict[int, tuple[Lexeme, int]] = {}
        self._following: dict[int, int] = {}
        self._ends = {name: (next(self._points), next(self._points)) for name in self._rules}
        for name, body in self._rules.items():
            self._link(body, *self._ends[name])

    def divide(self) -> Rules:
        while self._split_unsafe_lexemes():
            pass
        return self._rules

    def _marked(self, expression: Expression) -> Expression:
        if expression in self._outlines or isinstance(expression, Tokens):
            return Lexeme(whole=expression)
        return self._with_marked_parts(expression)

    def _with_marked_parts(self, expression: Expression) -> Expression:
        self._effort.spend(2 + 2 * len(expression.parts))
        return replace(expression, parts=tuple(map(self._marked, expression.parts)))

    def _outline(self, whole: Expression) -> Outline:
        return self._outlines.get(whole, _TOKENS)

    def _link(self, expression: Expression, before: int, after: int) -> None:
        self._effort.spend(3)
        start, end = next(self._points), next(self._points)
        match expression:
            case Lexeme(whole=whole):
                self._steps[start] = expression, end
                self._skips[start] += [end] * self._outline(whole).may_be_empty
            case Call(rule=rule):
                start, end = self._ends[rule]
            case Choice(parts=parts):
                for part in parts:
                    self._link(part, start, end)
            case Sequence(parts=parts):
                joints = [start, *(next(self._points) for _ in parts)]
                end = joints[-1]
                for part, ends in zip(parts, pairwise(joints), strict=True):
                    self._link(part, *ends)
            case Repeat(parts=(part,), least=least, most=most):
                self._link(part, start, end)
                self._skips[end] += [start] * (most != 1)
                self._skips[start] += [end] * (not least)
        self._skips[before].append(start)
        self._skips[end].append(after)

    def _expected(self, points: Points) -> list[tuple[Lexeme, int]]:
        """The lexemes that can come next, each with the point after it."""
        waiting, seen, expected = list(points), set(points), []
        while waiting:
            self._effort.spend()
            if step := self._steps.get(point := waiting.pop()):
                if step[0].split:
                    del self._steps[point]
                    self._link(step[0].split, point, step[1])
                else:
                    expected.append(step)
            fresh = set(self._skips[point]) - seen
            seen |= fresh
            waiting += fresh
        return expected

    def _split_unsafe_lexemes(self) -> bool:
        """Visit each set of points that one text can lead to. False if nothing had to be split."""
        waiting, has_split = [frozenset([self._ends[ROOT][0]])], False
        seen = set(waiting)
        while waiting:
            expected = self._expected(waiting[-1])
            afters: dict[Expression, set[int]] = defaultdict(set)
            for lexeme, after in expected:
                afters[lexeme.whole].add(after)
            taken = contested = 0
            for whole in afters:
                first = self._outline(whole).first
                taken, contested = taken | first, contested | taken & first
            rivals = [each for each, _ in expected if each.whole.parts and self._outline(each.whole).first & contested]
            running_on = [lexeme for lexeme, after in expected if self._runs_on(lexeme.whole, after)]
            for lexeme in running_on:
                lexeme.split = lexeme.split or self._with_marked_parts(lexeme.whole)
            for lexeme in rivals:
                whole = lexeme.whole
                lexeme.split = lexeme.split or self._peeled(whole, contested) or self._with_marked_parts(whole)
            if rivals or running_on:
                has_split = True
                continue
            following = set(map(frozenset, afters.values()))
            for bit in (1 << place for place in range(contested.bit_length()) if contested >> place & 1):
                self._effort.spend(1 + len(expected) // 4)
                following.add(frozenset(after for each, after in expected if self._outline(each.whole).first & bit))
            waiting[-1:] = following - seen
            seen |= following
        return has_split

    def _peeled(self, whole: Expression, contested: int) -> Expression | None:
        if not self._peels_left or not (peeled := self._peel(whole, contested)):
            return None
        self._peels_left -= 1
        self._effort.spend(50)
        step, rest, free = map(self._marked, peeled)
        return Choice((Sequence((step, rest)), free, *[Sequence()] * self._outline(whole).may_be_empty))

    def _runs_on(self, whole: Expression, after: int) -> bool:
        """Whether what can follow it could also carry it on."""
        beyond = self._outline(whole).beyond
        if beyond and after not in self._following:
            firsts = (self._outline(lexeme.whole).first for lexeme, _ in self._expected(frozenset([after])))
            self._following[after] = reduce(or_, firsts, 0)
        return bool(beyond and beyond & self._following[after])
