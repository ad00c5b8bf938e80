"""Reads text that is still arriving. Its methods are generators, which pause until there is enough to decide.

A reader that is written with them cannot tell where the text was cut.
"""

import json
import string
from collections.abc import Callable, Generator
from typing import TypeVar

T = TypeVar("T")
Reading = Generator[None, None, T]
Emit = Callable[[str], object]
_HEX_DIGITS = frozenset(string.hexdigits)


class Cursor:
    def __init__(self) -> None:
        self.characters: list[str] = []
        self.position = 0
        self.is_complete = False

    def since(self, start: int) -> str:
        return "".join(self.characters[start : self.position])

    def peek(self, ahead: int = 0) -> Reading[str]:
        """A character, or none at the end."""
        while self.position + ahead >= len(self.characters):
            if self.is_complete:
                return ""
            yield
        return self.characters[self.position + ahead]

    def take(self) -> Reading[str]:
        character = yield from self.peek()
        self.position += len(character)
        return character

    def has(self, literal: str) -> Reading[bool]:
        for ahead, character in enumerate(literal):
            if (yield from self.peek(ahead)) != character:
                return False
        return bool(literal)

    def accept(self, literal: str) -> Reading[bool]:
        is_next = yield from self.has(literal)
        self.position += len(literal) * is_next
        return is_next

    def span(self, belongs: Callable[[str], bool]) -> Reading[str]:
        start = self.position
        while (character := (yield from self.peek())) and belongs(character):
            self.position += 1
        return self.since(start)

    def space(self) -> Reading[str]:
        return self.span(str.isspace)

    def symbol(self, literal: str) -> Reading[bool]:
        """Skips the space before it, whether or not it is there."""
        yield from self.space()
        return (yield from self.accept(literal))

    def until(self, marker: str, emit: Emit) -> Reading[str | None]:
        """Emit what precedes `marker`, and return the space just before it. None if the text ends first."""
        while True:
            gap = (yield from self.space()) if marker else ""
            if (yield from self.accept(marker)):
                return gap
            emit(gap)
            if not (character := (yield from self.take())):
                return None
            emit(character)

    def json_value(self, emit: Emit) -> Reading[None]:
        """Emit one value as it is written. Only its brackets and quotes are checked."""
        depth, is_quoted = 0, False
        while (character := (yield from self.peek())) and (depth or is_quoted or character not in ",]}"):
            self.position += 1
            emit(character)
            if is_quoted and character == "\\":
                emit((yield from self.take()))
            elif character == '"':
                is_quoted = not is_quoted
            elif not is_quoted:
                depth += (character in "[{") - (character in "]}")
            if not depth and not is_quoted and character in '"]}':
                return

    def json_string(self, emit: Emit) -> Reading[bool]:
        """Emit the text that a string stands for. Whether there was a whole one."""
        if not (yield from self.symbol('"')):
            return False
        while (character := (yield from self.take())) not in ("", '"'):
            if character != "\\":
                emit(character)
            elif (yield from self.accept("u")):
                emit((yield from self._code_point()))
            else:
                letter = yield from self.take()
                emit(json.loads(f'"\\{letter}"') if letter and letter in "bfnrt" else letter)
        return bool(character)

    def string(self) -> Reading[str | None]:
        characters: list[str] = []
        return "".join(characters) if (yield from self.json_string(characters.append)) else None

    def _code_point(self) -> Reading[str]:
        units = yield from self._code_unit()
        if b"\xd8" <= units < b"\xdc" and (yield from self.accept("\\u")):
            units += yield from self._code_unit()
        return units.decode("utf-16-be", "replace")

    def _code_unit(self) -> Reading[bytes]:
        digits = ""
        while len(digits) < 4 and (yield from self.peek()) in _HEX_DIGITS:
            digits += yield from self.take()
        return bytes.fromhex(digits if len(digits) == 4 else "fffd")
