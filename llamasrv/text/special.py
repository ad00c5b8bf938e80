"""Takes special tokens out of text before it is split into words."""

from collections.abc import Collection, Mapping

import numpy as np
from numpy.typing import NDArray

from llamasrv.text.merging import BREAK, SPECIAL
from llamasrv.text.table import ABSENT, UNSPLIT, Bytes, Integers, Table, as_array, build_table, look_up
from llamasrv_kernels.jit import kernel

_SPACE, _TAB, _CARRIAGE_RETURN = b" \t\r"


class SpecialTokens:
    """Tokens found by their spelling, the longest spellings first. `stripping` ones swallow whitespace after them."""

    def __init__(self, tokens: Mapping[bytes, int], stripping: Collection[int], *, space_prefix: bool) -> None:
        # No text holds the marks, so a spelling that does could only match where one has been written.
        tokens = {spelling: token for spelling, token in tokens.items() if spelling and max(spelling) < SPECIAL}
        self._table = build_table(list(tokens), list(tokens.values()))
        self._space_prefix = space_prefix
        self._strips = np.isin(np.arange(max(tokens.values(), default=0) + 1), list(stripping))
        lengths = sorted(set(map(len, tokens)), reverse=True)
        self._lengths = np.array(lengths, np.int32)
        # The bytes that spellings of each length start and end with, which rule out most positions unhashed.
        self._edges = np.zeros((len(lengths), 2, 256), np.bool_)
        for spelling in tokens:
            edges = self._edges[lengths.index(len(spelling))]
            edges[0, spelling[0]] = edges[1, spelling[-1]] = True

    def extract(self, text: bytes) -> tuple[bytes, Integers]:
        """The text with SPECIAL for each token, and the tokens. `space_prefix` opens each run of text with a space."""
        marked = as_array(text)
        token_at = _mark(marked, self._table, self._lengths, self._edges, self._strips)
        rest, tokens = _compact(marked, token_at, self._space_prefix)
        return rest.tobytes(), tokens

    def starts(self, text: bytes) -> NDArray[np.intp]:
        """Where the tokens begin."""
        marked = as_array(text)
        _mark(marked, self._table, self._lengths, self._edges, self._strips)
        return np.flatnonzero(marked == SPECIAL)


@kernel
def _mark(
    text: Bytes, table: Table, lengths: Integers, edges: NDArray[np.bool_], strips: NDArray[np.bool_]
) -> Integers:
    """Overwrite each spelling with SPECIAL and then BREAKs, so that no shorter one matches inside it."""
    token_at = np.empty(len(text), np.int32)
    for row, length in enumerate(lengths):
        for start in range(len(text) - length + 1):
            end = start + length
            if not (edges[row, 0, text[start]] and edges[row, 1, text[end - 1]]):
                continue
            token = look_up(table, text, start, end, UNSPLIT)
            if token == ABSENT:
                continue
            while strips[token] and end < len(text) and (text[end] == _SPACE or _TAB <= text[end] <= _CARRIAGE_RETURN):
                end += 1
            text[start:end] = BREAK
            text[start], token_at[start] = SPECIAL, token
    return token_at


@kernel
def _compact(text: Bytes, token_at: Integers, space_prefix: bool) -> tuple[Bytes, Integers]:
    rest = np.empty(2 * len(text), np.uint8)
    size = count = 0
    for position, byte in enumerate(text):
        if byte == BREAK:
            continue
        if byte == SPECIAL:
            token_at[count] = token_at[position]
            count += 1
        elif space_prefix and (size == 0 or rest[size - 1] == SPECIAL):
            rest[size] = _SPACE
            size += 1
        rest[size] = byte
        size += 1
    return rest[:size], token_at[:count]
