"""Takes a reply apart into thoughts, text and tool calls, as it is generated."""

import secrets
import string
from dataclasses import dataclass, field
from functools import partial
from typing import Literal

from llamasrv.chat.cursor import Cursor, Emit, Reading
from llamasrv.chat.forms import ANSWER_KEY, ARGS, CALL_ID, CALLS_KEY, FALLBACK, ID_LENGTH, Form
from llamasrv.chat.messages import END_THINK, THINK

Kind = Literal["thought", "text", "call"]


def random_id(length: int) -> str:
    return "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(length))


@dataclass(frozen=True)
class Expectation:
    form: Form = FALLBACK
    tools: frozenset[str] = frozenset()
    has_format: bool = False
    """The client asked for its answer as JSON."""
    is_single: bool = False
    is_thinking: bool = False
    """The prompt ends inside a thought."""
    is_continued: bool = False
    """The prompt ends with words that the client began the reply with."""
    separates_thoughts: bool = True


@dataclass(eq=False)
class Part:
    """For a call, the text is its arguments."""

    kind: Kind
    name: str = ""
    id: str = ""
    pieces: list[str] = field(default_factory=list)

    @property
    def text(self) -> str:
        return "".join(self.pieces)


@dataclass(frozen=True)
class Delta:
    part: Part
    text: str
    is_first: bool


def _discard(text: str) -> None:
    pass


class Reply:
    """What only looks like the start of a call, or names no tool on offer, stays text."""

    def __init__(self, expected: Expectation) -> None:
        self.parts: list[Part] = []
        self.calls: list[Part] = []
        self._expected, self._form, self._cursor = expected, expected.form, Cursor()
        self._say, self._think = partial(self._add, "text"), partial(self._add, "thought")
        self._reading = self._read()

    def feed(self, text: str, *, is_last: bool = False) -> list[Delta]:
        self._cursor.characters += text
        self._cursor.is_complete = is_last
        known, told = len(self.parts), len(self.parts[-1].pieces) if self.parts else 0
        next(self._reading, None)
        grown = [Delta(part, "".join(part.pieces[told:]), False) for part in self.parts[known - 1 : known] if known]
        return [delta for delta in grown if delta.text] + [Delta(part, part.text, True) for part in self.parts[known:]]

    def _add(self, kind: Kind, text: str) -> None:
        if text:
            if not self.parts or self.parts[-1].kind != kind:
                self.parts.append(Part(kind))
            self.parts[-1].pieces.append(text)

    def _begin_call(self, name: str) -> Emit:
        if self._expected.is_single and self.calls:
            return _discard
        self.calls.append(call := Part("call", name, random_id(ID_LENGTH)))
        self.parts.append(call)
        return call.pieces.append

    def _read(self) -> Reading[None]:
        expected, form, cursor = self._expected, self._form, self._cursor
        yield from self._thought()
        if expected.tools and form is FALLBACK:
            yield from self._wrapped()
            return
        opener = form.opener if expected.tools else ""
        if expected.tools and form.is_bare and not expected.is_continued:
            yield from self._calls_or_text(cursor.position)
        if expected.has_format:  # from here on, an opener would be inside one of the answer's strings
            yield from cursor.space()
            opener = opener if (yield from cursor.has(opener)) else ""
        while (gap := (yield from cursor.until(opener, self._say))) is not None:
            yield from self._calls_or_text(cursor.position - len(gap + opener))

    def _thought(self) -> Reading[None]:
        expected, cursor = self._expected, self._cursor
        if not expected.is_thinking and (expected.is_continued or not (yield from cursor.symbol(THINK))):
            cursor.position = 0
        elif expected.separates_thoughts:
            if not expected.is_continued:
                yield from cursor.space()
            yield from cursor.until(END_THINK, self._think)
            yield from cursor.space()
        else:
            self._say(cursor.since(0))
            if (gap := (yield from cursor.until(END_THINK, self._say))) is not None:
                self._say(gap + END_THINK)

    def _wrapped(self) -> Reading[None]:
        cursor = self._cursor
        key = (yield from self._key()) if (yield from cursor.symbol("{")) else None
        if key == CALLS_KEY:
            yield from self._calls()
        elif key == ANSWER_KEY:
            yield from (cursor.json_value if self._expected.has_format else cursor.json_string)(self._say)

    def _calls_or_text(self, start: int) -> Reading[None]:
        cursor = self._cursor
        if (yield from self._calls()):
            yield from cursor.symbol(self._form.closer)
            yield from cursor.space()
        elif cursor.since(start).isspace():
            cursor.position = start  # an opener may follow, and claim the space
        else:
            self._say(cursor.since(start))

    def _calls(self) -> Reading[bool]:
        """One call or several, in an array or not. Whether there was any."""
        cursor = self._cursor
        is_array = yield from cursor.symbol("[")
        if self._form.is_named and not is_array:
            return (yield from self._named_call())
        if not (yield from self._call()):
            return False
        while True:
            yield from cursor.span(lambda character: character.isspace() or character in ",;")
            start = cursor.position
            if (yield from cursor.peek()) != "{":
                break
            if not (yield from self._call()):
                self._say(cursor.since(start))
                break
        if is_array:
            yield from cursor.accept("]")
        return True

    def _named_call(self) -> Reading[bool]:
        """As Mistral's later models write one: the name, perhaps an id, and the arguments."""
        cursor = self._cursor
        name = yield from cursor.span(lambda character: character not in "[{" and not character.isspace())
        if name not in self._expected.tools:
            return False
        if (yield from cursor.symbol(CALL_ID)):
            yield from cursor.span(lambda character: character not in "[{")
        yield from cursor.accept(ARGS)
        yield from self._arguments(self._begin_call(name))
        return True

    def _call(self) -> Reading[bool]:
        """An object with a name and arguments, in either order. It is a call from the time that both have begun."""
        cursor, name, has_begun = self._cursor, None, False
        early: list[str] = []
        if not (yield from cursor.symbol("{")):
            return False
        while (key := (yield from self._key())) is not None:
            if has_begun or key in ("id", "type"):
                yield from cursor.json_value(_discard)
            elif key == "name":
                if (name := (yield from cursor.string())) not in self._expected.tools:
                    return False
            elif key in ("arguments", "parameters"):
                has_begun = name is not None
                yield from self._arguments(early.append if name is None else self._begin_call(name))
            else:
                return False
            if not (yield from cursor.symbol(",")):
                break
        is_closed = yield from cursor.symbol("}")
        if has_begun or name is None or not is_closed:
            return has_begun
        self._begin_call(name)("".join(early) or "{}")
        return True

    def _key(self) -> Reading[str | None]:
        key = yield from self._cursor.string()
        if key is None or not (yield from self._cursor.symbol(":")):
            return None
        yield from self._cursor.space()
        return key

    def _arguments(self, emit: Emit) -> Reading[None]:
        """Some models write them as OpenAI's answers do, in a string."""
        cursor = self._cursor
        yield from cursor.space()
        yield from (cursor.json_string if (yield from cursor.peek()) == '"' else cursor.json_value)(emit)
