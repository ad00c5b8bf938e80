"""Writes a GBNF grammar in llguidance's notation, in which upper-case names are the lexer's."""

from llamasrv.grammar.effort import Effort
from llamasrv.grammar.expressions import ROOT, Call, Characters, Choice, Expression, Repeat, Rules, Tokens
from llamasrv.grammar.lexemes import Lexeme, with_lexemes
from llamasrv.grammar.regular import Regular


def to_lark(rules: Rules) -> str:
    return _Writer(with_lexemes(Regular(rules))).text


class _Writer:
    def __init__(self, rules: Rules) -> None:
        self._effort, self._rules = Effort(), rules
        self._names: dict[tuple[Expression, bool], str] = {}
        self._unwritten: list[tuple[Expression, bool]] = []
        lines = [f"start: {self._term(Call(rule=ROOT), False)}"]
        while self._unwritten:
            named = self._unwritten.pop()
            lines.append(f"{self._names[named]}: {self._definition(*named)}")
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
        if named not in self._names:
            self._names[named] = f"{'L' if in_lexeme else 'r'}{len(self._names)}"
            self._unwritten.append(named)
        return self._names[named]

    def _definition(self, expression: Expression, in_lexeme: bool) -> str:
        if isinstance(expression, Lexeme | Characters | Tokens | Call):
            return self._term(expression, in_lexeme)
        terms = [self._term(part, in_lexeme) for part in expression.parts]
        match expression:
            case Repeat(least=least, most=most):
                return '""' if most == 0 else f"{terms[0]}{{{least},{most or ''}}}"
            case Choice():
                return " | ".join(terms)
        return " ".join(terms).replace("/ /", "" if in_lexeme else "/ /") or '""'


def _class(characters: Characters) -> str:
    listed = "".join(rf"\x{{{low:x}}}" + rf"-\x{{{high:x}}}" * (high > low) for low, high in characters.ranges)
    return f"[{listed}]"
