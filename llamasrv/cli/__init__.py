"""The `llamasrv` command."""

import os
import signal
import sys
from typing import NoReturn

from llamasrv.cli.arguments import parse_arguments
from llamasrv.cli.listener import open_listener
from llamasrv.config import Config

_FLUSH_SECONDS = 2


def main() -> NoReturn:
    if sys.argv[1:2] == ["bench"]:
        from llamasrv.cli.bench import bench

        signal.signal(signal.SIGINT, signal.SIG_DFL)
        sys.exit(bench(sys.argv[2:]))
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: os._exit(0))  # until there is something to drain
    config = parse_arguments(sys.argv[1:], os.environ)

    from llamasrv.logs.setup import log_uncaught, start_logging  # late, so that --help and a bad flag answer at once

    logs = start_logging(text=config.log_format == "text", verbose=config.verbose, file=config.log_file)
    try:
        status = _run(config)
    except BaseException as error:
        log_uncaught(error)
        status = 1
    logs.flush(_FLUSH_SECONDS)
    os._exit(status)  # a thread may be in the middle of a long step or download, and cannot be interrupted


def _run(config: Config) -> int:
    from llamasrv.logs import log

    try:
        listener = open_listener(config)
    except (OSError, UnicodeError) as error:
        log.error("unable to listen", hostname=config.host, port=config.port, error=str(error))
        return 1

    from llamasrv.cli.serve import serve  # takes a second, during which clients now wait and are not refused

    return serve(config, listener)
