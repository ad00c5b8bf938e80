import io
import os

from llamasrv.logs.writer import BACKLOG_BYTES, LineWriter
from tests.support.client import PATIENCE


def test_a_stalled_reader_loses_whole_lines_and_is_told_how_many():
    line, lost = b"x" * (2**20 - 1) + b"\n", 10
    kept = BACKLOG_BYTES // len(line) + 1
    reading, writing = os.pipe()
    with os.fdopen(reading, "rb") as reader, os.fdopen(writing, "wb") as pipe:
        writer = LineWriter([pipe], lambda count: writer.write(b"dropped %d\n" % count))
        for _ in range(kept + lost):
            writer.write(line)
        assert [reader.readline() for _ in range(kept + 1)] == [line] * kept + [b"dropped %d\n" % lost]
        writer.write(b"after\n")
        assert reader.readline() == b"after\n"
        writer.flush(PATIENCE)


def test_a_reader_that_has_gone_does_not_end_the_other_copy():
    reading, writing = os.pipe()
    os.close(reading)
    with os.fdopen(writing, "wb", buffering=0) as broken:
        writer = LineWriter([broken, file := io.BytesIO()], print)
        for line in (b"one\n", b"two\n"):
            writer.write(line)
            writer.flush(PATIENCE)
    assert file.getvalue() == b"one\ntwo\n"
