from hypothesis import given, settings
from hypothesis import strategies as st

from llamasrv.engine.scheduler import STREAMING_ROWS, schedule


@settings(derandomize=True, database=None, deadline=None)
@given(st.lists(st.integers(1, 600), max_size=8), st.integers(8, 512), st.booleans())
def test_every_slot_moves_and_no_row_is_wasted(owed, most_rows, streaming):
    counts = schedule(owed, most_rows, streaming=streaming)
    assert all(1 <= count <= due for count, due in zip(counts, owed, strict=True))
    assert sum(counts) == min(sum(owed), most_rows, len(owed) + STREAMING_ROWS if streaming else most_rows)


def test_a_prompt_takes_small_chunks_only_beside_a_stream():
    assert schedule([4000], 512, streaming=False) == [512]
    assert schedule([1, 4000], 512, streaming=True) == [1, 1 + STREAMING_ROWS]


def test_a_short_prompt_is_not_stuck_behind_long_ones():
    assert schedule([4000, 12, 4000], 512, streaming=False) == [250, 12, 250]
