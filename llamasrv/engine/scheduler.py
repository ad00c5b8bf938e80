"""Decides how many tokens of each slot go in the next batch. There are no phases: a slot is some tokens behind."""

from collections.abc import Sequence

STREAMING_ROWS = 32  # enough to keep the processor busy, and few enough that running streams keep flowing


def schedule(owed: Sequence[int], most_rows: int, *, streaming: bool) -> list[int]:
    """Every slot gets one token, and the rest of the batch is shared evenly among those that are owed more."""
    spare = max(0, min(most_rows, len(owed) + STREAMING_ROWS if streaming else most_rows) - len(owed))
    counts = [1] * len(owed)
    neediest_last = sorted(range(len(owed)), key=owed.__getitem__)
    for served, index in enumerate(neediest_last):
        extra = min(owed[index] - 1, spare // (len(owed) - served))
        counts[index] += extra
        spare -= extra
    return counts
