"""Reads llama.cpp's notation for grammars."""

import re
import sys
from functools import lru_cache
from typing import NoReturn

from llamasrv.errors import InvalidRequestError
from llamasrv.grammar.effort import Effort
from llamasrv.grammar.expressions import (
    ROOT,
    Call,
    Characters,
    Choice,
    Expression,
    Repeat,
    Rules,
    Sequence,
    Tokens,
    outside,
)
from llamasrv.grammar.vocabulary import Vocabulary

MOST_NESTED, MOST_REPEATS = 256, 100_000
_DEEPEST = 32  # a deeper expression becomes a rule, so that later passes can recurse
_SURROGATES = (0xD800, 0xDFFF)
_SPACE, _LINES = re.compile(r"(?:[ \t]+|#[^\r\n]*)*+"), re.compile(r"(?:[ \t\r\n]+|#[^\r\n]*)*+")
_BAR = re.compile(rf"{_LINES.pattern}\|")
_LINE_END = re.compile(r"\r\n?|\n")
_NAME = re.compile(r"[a-zA-Z0-9_-]+")
_CHARACTER = re.compile(r'([^\\])|\\([]["\\trn-])|\\(x[0-9a-fA-F]{2}|u[0-9a-fA-F]{4}|U[0-9a-fA-F]{8})')
_RANGE_DASH = re.compile(r"-(?!])")
_COUNTS = re.compile(r"[*+?]|\{\s*([0-9]{1,18})\s*(,\s*([0-9]{1,18})?\s*)?}")
_TOKEN = re.compile(r"<[^>]{0,256}>")
_IDS = re.compile(r"([0-9]{1,18})(?:-([0-9]{1,18}))?")
_BAD_ESCAPE = r"unknown or incomplete escape; there are \t \r \n \\ \" \[ \] \- \xHH \uHHHH \UHHHHHHHH"
_ESCAPED = {"t": "\t", "r": "\r", "n": "\n"}
_SIGNS = {"*": (0, None), "+": (1, None), "?": (0, 1)}


class Gbnf:
    def __init__(self, text: str, vocabulary: Vocabulary) -> None:
        self.rules: Rules = {}
        self._text, self._vocabulary, self._at, self._effort = text.removeprefix("\ufeff"), vocabulary, 0, Effort()
        self._first_calls: dict[str, int] = {}
        self._match(_LINES)
        while self._at < len(self._text):
            self._rule()
        for name, at in self._first_calls.items():
            if name not in self.rules:
                self._fail(f"the rule {name[:64]} is not defined", at)
        if ROOT not in self.rules:
            self._fail(f"no rule is named {ROOT}")

    def _rule(self) -> None:
        name = self._match(_NAME) or self._fail("expected the name of a rule")
        self._match(_SPACE)
        self._expect("::=")
        self._match(_LINES)
        self.rules[name[0]] = self._choice(0)
        if self._text[self._at : self._at + 1] not in "\r\n":
            self._fail("expected the end of the line")
        self._match(_LINES)

    def _choice(self, nested: int) -> Expression:
        if nested > MOST_NESTED:
            self._fail(f"over {MOST_NESTED} parentheses are open")
        space, options, items = _LINES if nested else _SPACE, [], []
        while True:
            while item := self._item(nested):
                self._match(space)
                while counts := self._counts():
                    item = self._shallow(Repeat((item,), *counts))
                    self._match(space)
                items.append(item)
            options.append(items[0] if len(items) == 1 else Sequence(tuple(items)))
            if not self._match(_BAR):
                return self._shallow(options[0] if len(options) == 1 else Choice(tuple(options)))
            self._match(_LINES)
            items = []

    def _item(self, nested: int) -> Expression | None:
        start = self._at
        if name := self._match(_NAME):
            self._first_calls.setdefault(name[0], start)
            return Call(rule=name[0])
        if self._take("("):
            self._match(_LINES)
            group = self._choice(nested + 1)
            self._expect(")")
            return group
        if self._take('"'):
            characters = []
            while not self._take('"'):
                characters.append(self._character(start))
            if any(_SURROGATES[0] <= code <= _SURROGATES[1] or code > sys.maxunicode for code in characters):
                self._fail("the string has a code that is not a character", start)
            return _only(characters[0]) if len(characters) == 1 else Sequence(tuple(map(_only, characters)))
        if self._take("["):
            return self._class(start)
        if self._take("."):
            return Characters(ranges=outside([_SURROGATES], sys.maxunicode))
        return self._tokens() if self._text.startswith(("<", "!"), start) else None

    def _class(self, start: int) -> Expression:
        is_negated, listed = self._take("^"), []
        while not self._take("]"):
            low = self._character(start)
            listed.append((low, self._character(start) if self._match(_RANGE_DASH) else low))
        if not listed:
            return Sequence()
        excluded = listed if is_negated else outside(listed, sys.maxunicode)
        ranges = outside([*excluded, _SURROGATES], sys.maxunicode)
        return Characters(ranges=ranges or self._fail("the class matches no character", start))

    def _character(self, opened_at: int) -> int:
        if self._at == len(self._text):
            self._fail(f"the {self._text[opened_at]} is never closed", opened_at)
        plain, escaped, coded = (self._match(_CHARACTER) or self._fail(_BAD_ESCAPE)).groups()
        return int(coded[1:], 16) if coded else ord(plain or _ESCAPED.get(escaped, escaped))

    def _tokens(self) -> Expression:
        start, is_negated, last = self._at, self._take("!"), self._vocabulary.size - 1
        spelled = (self._match(_TOKEN) or self._fail("expected a token, such as <think> or <[7]>"))[0]
        if spelled.startswith("<[") and spelled.endswith("]>"):
            ids = [_IDS.fullmatch(each) or self._fail("expected token ids", start) for each in spelled[2:-2].split(",")]
            listed = [(int(each[1]), int(each[2] or each[1])) for each in ids]
        elif len(tokens := self._vocabulary.tokenizer.encode(spelled)) == 1:
            listed = [(tokens[0], tokens[0])]
        else:
            self._fail(f"{spelled} is not one token of this model", start)
        self._effort.spend(100)
        if any(not low <= high <= last for low, high in listed):
            self._fail(f"a token id is outside the vocabulary of {last + 1} tokens", start)
        if is_negated:
            excluded = [*listed, *((token, token) for token in self._vocabulary.end_tokens)]
            return Tokens(ranges=outside(excluded, last) or self._fail("no token is left", start))
        return Tokens(ranges=outside(outside(listed, last), last))

    def _counts(self) -> tuple[int, int | None] | None:
        start = self._at
        if not (found := self._match(_COUNTS)):
            return self._fail("expected {m}, {m,} or {m,n}") if self._text.startswith("{", start) else None
        if found[0] in _SIGNS:
            return _SIGNS[found[0]]
        least = int(found[1])
        most = int(found[3]) if found[3] else None if found[2] else least
        if not least <= (least if most is None else most) <= MOST_REPEATS:
            self._fail(f"the counts must be in order, and at most {MOST_REPEATS}", start)
        return least, most

    def _shallow(self, expression: Expression) -> Expression:
        if expression.depth <= _DEEPEST:
            return expression
        self.rules[name := f"({len(self.rules)})"] = expression
        return Call(rule=name)

    def _match(self, pattern: re.Pattern[str]) -> re.Match[str] | None:
        self._effort.spend(2)
        if found := pattern.match(self._text, self._at):
            self._at = found.end()
        return found

    def _take(self, text: str) -> bool:
        is_next = self._text.startswith(text, self._at)
        self._at += len(text) * is_next
        return is_next

    def _expect(self, text: str) -> None:
        if not self._take(text):
            self._fail(f"expected {text}")

    def _fail(self, fault: str, at: int | None = None) -> NoReturn:
        before = self._text[: self._at if at is None else at]
        lines = _LINE_END.split(before)
        line, column = len(lines), len(lines[-1]) + 1
        if fault.startswith("expected") and (found := self._text[len(before) : len(before) + 1]):
            fault += f", not {found!r}"  # it may be a curly quote, or a space that only looks like one
        raise InvalidRequestError(f"grammar: line {line}, column {column}: {fault}")


@lru_cache(1024)
def _only(code: int) -> Characters:
    return Characters(ranges=((code, code),))
