"""The server, which also logs the share of each task's decoding that is spent outside the compiled step."""

import time
from collections import deque
from typing import Any
from unittest import mock

from llamasrv.cli import main
from llamasrv.engine.slot import Slot
from llamasrv.logs import log
from llamasrv_kernels.cpu.workers import Workers

_steps: deque[tuple[float, float]] = deque()
_run, _release = Workers.run, Slot.release


def _timed_run(workers: Workers, *rows: int) -> None:
    began = time.perf_counter()
    _run(workers, *rows)
    _steps.append((began, time.perf_counter()))


def _logged_release(slot: Slot, error: Any) -> None:
    if decoding := list(_steps)[2:]:  # the first may be the back end's own trial, and the next the prompt
        inside = sum(ended - began for began, ended in decoding)
        log.info("python share", share=1 - inside / (decoding[-1][1] - _steps[1][1]))
    _steps.clear()
    _release(slot, error)


if __name__ == "__main__":
    with mock.patch.object(Workers, "run", _timed_run), mock.patch.object(Slot, "release", _logged_release):
        main()
