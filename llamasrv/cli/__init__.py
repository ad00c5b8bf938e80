"""The `llamasrv` command."""

import os
import sys
from typing import NoReturn

from llamasrv.cli.arguments import parse_arguments

_FLUSH_SECONDS = 2


def main() -> NoReturn:
    config = parse_arguments(sys.argv[1:], os.environ)

    # Imported late, so that --help and a mistyped flag answer at once.
    from llamasrv.cli.serve import serve
    from llamasrv.logs.setup import start_logging

    logs = start_logging(text=config.log_format == "text", verbose=config.verbose, file=config.log_file)
    status = serve(config)
    logs.flush(_FLUSH_SECONDS)
    os._exit(status)  # a thread may be in the middle of a long step or download, and cannot be interrupted
