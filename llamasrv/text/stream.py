"""Turns the bytes of generated tokens into text that is safe to send."""

import codecs
from collections.abc import Sequence

from llamasrv.text.stops import StopMatcher


class TextStream:
    """Holds back unfinished UTF-8 characters and whatever may become a stop string."""

    def __init__(self, stops: Sequence[str]) -> None:
        self.stopping_word: str | None = None
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._matcher = StopMatcher(stops)
        self._held = ""

    def push(self, piece: bytes) -> str:
        """The text that `piece` makes safe to send. Nothing from a stop string on is ever returned."""
        return self._release(self._decoder.decode(piece), final=False)

    def flush(self) -> str:
        """End the stream and return what was held back."""
        return self._release(self._decoder.decode(b"", final=True), final=True)

    def _release(self, new: str, *, final: bool) -> str:
        if self.stopping_word is not None:
            return ""
        text = self._held + new
        if found := self._matcher.feed(new):
            offset, self.stopping_word = found
            return text[: len(self._held) + offset]
        safe = len(text) if final else len(text) - self._matcher.pending
        self._held = text[safe:]
        return text[:safe]
