from hypothesis import given, settings
from hypothesis import strategies as st

from llamasrv.text.stream import TextStream

quick = settings(derandomize=True, deadline=None, max_examples=300)


def pushed(stream: TextStream, *pieces: bytes) -> list[str]:
    return [stream.push(piece) for piece in pieces]


def test_a_character_is_sent_only_when_complete() -> None:
    assert pushed(TextStream([]), b"a\xf0", b"\x9f", b"\xa6\x99b") == ["a", "", "🦙b"]


def test_stray_and_unfinished_bytes_become_replacement_characters() -> None:
    stream = TextStream([])
    assert pushed(stream, b"\x80a", b"\xe4\xb8") == ["\ufffda", ""]
    assert stream.flush() == "\ufffd"
    assert stream.flush() == ""


def test_a_stop_that_spans_tokens_is_never_sent() -> None:
    stream = TextStream(["User:"])
    assert pushed(stream, b"Hi U", b"se", b"r: more", b"and more") == ["Hi ", "", "", ""]
    assert stream.stopping_word == "User:"
    assert stream.flush() == ""


def test_held_text_is_released_when_no_stop_follows() -> None:
    stream = TextStream(["User:"])
    assert pushed(stream, b"Use", b"d by Us") == ["", "Used by "]
    assert stream.flush() == "Us"
    assert stream.stopping_word is None


def test_the_earliest_start_wins() -> None:
    stream = TextStream(["bc", "abcd"])
    assert stream.push(b"xabcde") == "x"
    assert stream.stopping_word == "abcd"


def test_a_stop_inside_an_unfinished_one_releases_the_text_before_it() -> None:
    stream = TextStream(["bc", "abcd"])
    assert pushed(stream, b"xab", b"c") == ["x", "a"]
    assert stream.stopping_word == "bc"


def test_empty_stops_are_ignored() -> None:
    stream = TextStream([""])
    assert stream.push(b"text") == "text"
    assert stream.stopping_word is None


def test_many_stops_and_a_long_one() -> None:
    long = "a" * 20_000 + "b"
    stream = TextStream([long, *(f"<{number}>" for number in range(10_000))])
    assert "".join(pushed(stream, b"<10000>", *[b"aaaa"] * 6_000, b"b")) == "<10000>" + "a" * 4_000
    assert stream.stopping_word == long


@quick
@given(st.lists(st.lists(st.sampled_from(b"ab\x80\x9f\xa6\xc3\xe4\xed\xf0\xff")).map(bytes)))
def test_chunking_does_not_change_the_text(pieces: list[bytes]) -> None:
    stream = TextStream(["abz", "\ufffdz"])
    assert "".join(pushed(stream, *pieces)) + stream.flush() == b"".join(pieces).decode(errors="replace")


@quick
@given(st.lists(st.text("abé", min_size=2, max_size=6), max_size=5), st.lists(st.text("abé", max_size=4), max_size=12))
def test_agrees_with_a_plain_search(stops: list[str], chunks: list[str]) -> None:
    stream, text, sent = TextStream(stops), "", ""
    for chunk in chunks:
        text += chunk
        sent += stream.push(chunk.encode())
        if found := [(text.index(stop), stop) for stop in stops if stop in text]:
            start, stop = min(found)
            assert (sent, stream.stopping_word) == (text[:start], stop)
            return
        open_starts = [start for start in range(len(text)) if any(stop.startswith(text[start:]) for stop in stops)]
        assert (sent, stream.stopping_word) == (text[: min(open_starts, default=None)], None)
    assert sent + stream.flush() == text
