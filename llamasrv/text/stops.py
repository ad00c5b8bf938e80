"""Finds stop strings in text that arrives a little at a time."""

from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from dataclasses import dataclass, field
from operator import itemgetter


@dataclass(slots=True, eq=False)
class _Prefix:
    """The `length` characters that the sorted stops from `first` up to `last` begin with."""

    first: int
    last: int
    length: int
    fallback: "_Prefix | None" = None  # its longest proper suffix that also begins a stop
    stop: str | None = None  # the longest stop that it ends with
    longer: "dict[str, _Prefix]" = field(default_factory=dict)


class StopMatcher:
    """An Aho-Corasick automaton that builds only the states the text reaches, so construction is one sort."""

    def __init__(self, stops: Sequence[str]) -> None:
        self._stops = sorted(filter(None, stops))
        self._root = self._state = _Prefix(0, len(self._stops), 0)

    @property
    def pending(self) -> int:
        """How many of the latest characters may be the start of a stop."""
        return self._state.length

    def feed(self, text: str) -> tuple[int, str] | None:
        """The earliest stop that ends in `text`, and its offset there: negative if it began before."""
        if not self._stops:
            return None
        found = []
        for end, character in enumerate(text, start=1):
            self._state = self._advance(character)
            if stop := self._state.stop:
                found.append((end - len(stop), stop))
        return min(found, default=None)

    def _advance(self, character: str) -> _Prefix:
        unbuilt = []
        prefix: _Prefix | None = self._state
        while prefix and character not in prefix.longer:
            following = itemgetter(slice(prefix.length, prefix.length + 1))
            first = bisect_left(self._stops, character, prefix.first, prefix.last, key=following)
            last = bisect_right(self._stops, character, first, prefix.last, key=following)
            if first < last:
                unbuilt.append((prefix, first, last))
            prefix = prefix.fallback

        state = prefix.longer[character] if prefix else self._root
        for parent, first, last in reversed(unbuilt):
            length, shortest = parent.length + 1, self._stops[first]
            stop = shortest if len(shortest) == length else state.stop
            state = parent.longer[character] = _Prefix(first, last, length, state, stop)
        return state
