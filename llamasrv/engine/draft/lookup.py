"""Guesses that text which began to repeat will go on repeating."""

from array import array
from itertools import cycle, islice

_SEARCHED_TOKENS = 8192
# The tokens that must match, and how many are then guessed. With the token before them, they fill whole tiles.
_LADDER = ((3, 3), (6, 7), (24, 15))


class Lookup:
    cost = 0.0

    def guess(self, slot_id: int, history: "array[int]", fresh: list[int], most: int) -> list[int]:
        recent = history[-_SEARCHED_TOKENS:]
        recent.extend(fresh)
        haystack, size = recent.tobytes(), recent.itemsize
        following, count, end = 0, 0, len(haystack) - size
        for matched, guessed in _LADDER:
            found = haystack.rfind(haystack[-matched * size :], 0, end)
            if found < 0 or found % size:
                break
            end = found + matched * size
            following = end // size
            count = guessed if guessed <= most or not count else count
        return list(islice(cycle(recent[following : following + count]), min(count, most)))
