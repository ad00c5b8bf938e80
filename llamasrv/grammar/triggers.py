"""What has to be generated before a grammar applies."""

from collections.abc import Iterator
from dataclasses import dataclass

from llamasrv.grammar.vocabulary import Vocabulary


@dataclass(frozen=True)
class Trigger:
    """Any of some words and tokens."""

    words: tuple[bytes, ...]
    tokens: frozenset[int] = frozenset()
    is_matched: bool = True
    """Whether the grammar starts with it, or after it."""


@dataclass(frozen=True)
class Wait:
    triggers: tuple[Trigger, ...]
    """Those yet to come, in order."""
    begun: bytes = b""
    """The longest end of the text with which a word of the first starts."""

    def after(self, token: int, vocabulary: Vocabulary) -> "Wait | list[int]":
        """The wait that `token` leaves or, if it is over, the tokens with which the grammar starts."""
        piece = vocabulary.tokenizer.pieces[token]
        text = self.begun + piece
        for index, trigger in enumerate(self.triggers):
            if token in trigger.tokens:
                return [token]
            found = [(start, start + len(word)) for word in trigger.words if (start := text.find(word)) >= 0]
            if not found:
                ends = (text[start:] for start in range(len(text) + 1))
                begun = next((end for end in ends if any(word.startswith(end) for word in trigger.words)), b"")
                return Wait(self.triggers[index:], begun)
            start, end = min(found)
            text = text[start if trigger.is_matched else end :]
        return [token] if text == piece else vocabulary.spelling(text)

    def enders(self, vocabulary: Vocabulary) -> Iterator[int]:
        """Tokens among which are all that end the wait."""
        yield from self.triggers[0].tokens
        for word in self.triggers[0].words:
            for length in range(len(self.begun) + 1):
                if self.begun.endswith(word[:length]):
                    yield from vocabulary.holding(word[length:], at_start=length > 0)
