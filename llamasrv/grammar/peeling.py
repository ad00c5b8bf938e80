"""Takes the first step off a wide, repeated class, so that a text which competes with it leaves the rest a lexeme."""

from sys import maxunicode
from typing import NamedTuple

from llamasrv.grammar.expressions import Characters, Choice, Expression, Repeat, Sequence, any_of, outside
from llamasrv.grammar.regular import NOT_ASCII, Regular

_WIDE = 20  # characters; with fewer, the parser meets few tokens anyway

Sides = tuple[Expression | None, Expression | None]


class Peeled(NamedTuple):
    """The same texts, but for an empty one, as `contested` and then `rest`, or else as `free`."""

    contested: Expression
    rest: Expression
    free: Expression


def peel(regular: Regular, whole: Expression, contested: int) -> Peeled | None:
    """`free` starts with none of the characters in `contested`. None if it would not be wide."""
    match whole:
        case Repeat(parts=(step,), least=least, most=most) if most is None or most > 1:
            rest: Expression = regular.outlined(Repeat((step,), max(0, least - 1), most and most - 1))
        case Sequence(parts=(step, Repeat() as rest)):
            pass
        case _:
            return None
    if regular.outlines[step].may_be_empty:
        return None
    shared, own = _sides(regular, step, contested)
    if not shared or not own or regular.outlines[own].first.bit_count() < _WIDE:
        return None
    return Peeled(shared, rest, regular.outlined(Sequence((own, rest))))


def _sides(regular: Regular, step: Expression, contested: int) -> Sides:
    """What may start with one of `contested`, and what cannot."""
    if not regular.outlines[step].first & contested:
        return None, step
    sides: list[Expression | None]
    match step:
        case Characters(ranges=ranges):
            codes = (code for code in range(NOT_ASCII + 1) if contested >> code & 1)
            taken = [(code, code if code < NOT_ASCII else maxunicode) for code in codes]
            gaps = outside(ranges, maxunicode)
            both = (outside([*gaps, *others], maxunicode) for others in (outside(taken, maxunicode), taken))
            sides = [Characters(ranges=kept) if kept else None for kept in both]
        case Choice(parts=parts):
            each = zip(*(_sides(regular, part, contested) for part in parts), strict=True)
            sides = [any_of(side) for side in each]
        case _:
            return step, None
    shared, own = (side and regular.outlined(side) for side in sides)
    return shared, own
