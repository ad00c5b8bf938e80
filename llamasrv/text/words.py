"""Applies a pre-tokenizer's patterns to many words at a time, so that Python does no work per word."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import islice

import regex

from llamasrv.text.merging import BREAK

_BREAK = bytes([BREAK]).decode(errors="surrogateescape")
_PARTS_PER_BLOCK = 2048  # the GIL is held for about one block at a time
_LONG_TEXT = 1 << 14


class WordSplitter:
    def __init__(self, patterns: Sequence[str]) -> None:
        self._patterns = [regex.compile(f"({_within_words(pattern)})") for pattern in patterns]

    def split(self, text: bytes) -> Iterator[bytes]:
        """The text in blocks of whole words, with BREAK between the words."""
        blocks: Iterable[str] = [text.decode(errors="surrogateescape")]
        for pattern in self._patterns:
            blocks = _cut(pattern, blocks)
        return (block.encode(errors="surrogateescape") for block in blocks)


def _within_words(pattern: str) -> str:
    """BREAK and SPECIAL decode to surrogates: make the pattern treat those as the end of the text."""
    return pattern.replace("[^", r"[^\p{Cs}").replace(r"\S", r"[^\p{Cs}\s]").replace("$", r"(?!\P{Cs})")


def _cut(pattern: regex.Pattern[str], blocks: Iterable[str]) -> Iterator[str]:
    for block in blocks:
        # Releasing the GIL for every match is slower, and pays only where one match can take long.
        parts = pattern.splititer(block, concurrent=len(block) > _LONG_TEXT)
        while batch := list(islice(parts, _PARTS_PER_BLOCK)):
            yield _BREAK.join(filter(None, batch))
