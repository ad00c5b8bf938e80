"""Writes a GBNF grammar in llguidance's notation, in which upper-case names are the lexer's."""

from llamasrv.errors import InvalidRequestError
from llamasrv.grammar.effort import Effort
from llamasrv.grammar.expressions import ROOT, Call, Characters, Choice, Expression, Repeat, Rules, Tokens
from llamasrv.grammar.lexemes import Lexeme, with_lexemes
from llamasrv.grammar.regular import Regular

_DEEPEST = 1000  # llguidance recurses, and would overflow its stack at a few thousand
Named = tuple[Expression, bool]
"""An expression, and whether it is the lexer's."""


def to_lark(rules: Rules) -> str:
    return _Writer(with_lexemes(Regular(rules))).text


class _Writer:
    def __init__(self, rules: Rules) -> None:
        self._effort, self._rules = Effort(), rules
        self._names: dict[Named, str] = {}
        self._used: list[Named] = []
        lines, written = [f"start: {self._term(Call(rule=ROOT), False)}"], set()
        path = [iter(self._used)]
        while path:  # depth first, as llguidance will read it
            if len(path) > _DEEPEST:
                raise InvalidRequestError(f"grammar: its rules and groups lie over {_DEEPEST} deep in one another")
            if named := next((each for each in path[-1] if each not in written), None):
                written.add(named)
                self._used = []
                lines.append(f"{self._names[named]}: {self._definition(*named)}")
                path.append(iter(self._used))
            else:
                path.pop()
        self.text = "\n".join(lines)

    def _term(self, expression: Expression, in_lexeme: bool) -> str:
        self._effort.spend(2)
        match expression:
            case Lexeme(whole=whole, split=split):
                return self._term(split or whole, not split)
            case Characters():
                return f"/{_class(expression)}/"
            case Tokens(ranges=ranges):
                return f"<[{','.join(f'{low}-{high}' for low, high in ranges)}]>"
        named = (self._rules[expression.rule] if isinstance(expression, Call) else expression, in_lexeme)
        self._used.append(named)
        return self._names.setdefault(named, f"{'L' if in_lexeme else 'r'}{len(self._names)}")

    def _definition(self, expression: Expression, in_lexeme: bool) -> str:
        if isinstance(expression, Lexeme | Characters | Tokens | Call):
            return self._term(expression, in_lexeme)
        terms = [self._term(part, in_lexeme) for part in expression.parts]
        match expression:
            case Repeat(least=least, most=most):
                return '""' if most == 0 else f"{terms[0]}{{{least},{most or ''}}}"
            case Choice():
                return " | ".join(terms)
        spaced = " ".join(terms) or '""'
        return spaced.replace("/ /", "") if in_lexeme else spaced


def _class(characters: Characters) -> str:
    listed = "".join(rf"\x{{{low:x}}}" + rf"-\x{{{high:x}}}" * (high > low) for low, high in characters.ranges)
    return f"[{listed}]"
