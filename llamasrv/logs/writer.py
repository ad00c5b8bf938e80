"""Writes log lines from a thread, so that a reader that stalls cannot stall the server."""

import threading
from collections.abc import Callable
from contextlib import suppress
from typing import BinaryIO

BACKLOG_BYTES = 16 << 20


class LineWriter:
    def __init__(self, streams: list[BinaryIO], report_dropped: Callable[[int], None]) -> None:
        self._streams, self._report_dropped = streams, report_dropped
        self._lines: list[bytes] = []
        self._backlog = self._dropped = 0
        self._changed = threading.Condition(threading.RLock())
        threading.Thread(target=self._drain, name="logs", daemon=True).start()

    def write(self, line: bytes) -> None:
        with self._changed:
            if self._backlog > BACKLOG_BYTES:
                self._dropped += 1
                return
            self._lines.append(line)
            self._backlog += len(line)
            self._changed.notify_all()

    debug = info = warning = error = write  # the methods that structlog calls

    def flush(self, seconds: float) -> None:
        with self._changed:
            self._changed.wait_for(lambda: not self._backlog, seconds)

    def _drain(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._lines)
                text, self._lines = b"".join(self._lines), []
            for stream in self._streams:
                with suppress(OSError):  # a reader that has gone, or a full disk, is no reason to stop serving
                    stream.write(text)
                    stream.flush()
            with self._changed:
                self._backlog -= len(text)
                if self._dropped and self._backlog <= BACKLOG_BYTES:
                    dropped, self._dropped = self._dropped, 0
                    self._report_dropped(dropped)
                self._changed.notify_all()
