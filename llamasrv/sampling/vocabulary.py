"""What sampling needs of a tokenizer."""

from collections.abc import Sequence
from typing import Protocol


class Vocabulary(Protocol):
    @property
    def pieces(self) -> Sequence[bytes]: ...

    @property
    def end_tokens(self) -> frozenset[int]: ...

    def __len__(self) -> int: ...

    def encode(self, text: str, *, add_special: bool = False, parse_special: bool = True) -> list[int]: ...
