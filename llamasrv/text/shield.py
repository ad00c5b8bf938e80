"""Keeps a client's text from being read as special tokens, wherever a template then puts it.

A BREAK goes into each spelling, so that it is not found, and tokenizing drops the BREAK. In a string it is a lone
surrogate, which no client can send: its own become U+FFFD first.
"""

from collections.abc import Collection
from typing import Any

import numpy as np

from llamasrv.text.merging import BREAK
from llamasrv.text.special import SpecialTokens
from llamasrv.text.table import as_array
from llamasrv.text.tokenizer import to_utf8


class Shield:
    def __init__(self, spellings: Collection[bytes]) -> None:
        spellings = [spelling for spelling in spellings if len(spelling) > 1]
        self._finder = SpecialTokens(dict.fromkeys(spellings, 0), (), space_prefix=False)
        self._initials = {spelling[:1] for spelling in spellings}

    def apply(self, value: Any) -> Any:
        """A JSON value with all of its strings shielded."""
        if isinstance(value, dict):
            return {self.apply(key): self.apply(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self.apply(item) for item in value]
        return self._text(to_utf8(value)) if isinstance(value, str) else value

    def _text(self, text: bytes) -> str:
        if any(initial in text for initial in self._initials):
            while len(starts := self._finder.starts(text)):  # breaking a spelling can uncover one within it
                text = np.insert(as_array(text), starts + 1, BREAK).tobytes()
        return text.decode(errors="surrogateescape")


def unshielded(text: str) -> str:
    return text.encode(errors="surrogateescape").replace(bytes([BREAK]), b"").decode(errors="replace")
