"""The `llamasrv` command, which ends with its standard input: a replica that is killed leaves no model in memory."""

import os
import threading

from llamasrv.cli import main


def _exit_with_parent() -> None:
    os.read(0, 1)
    os._exit(1)


if __name__ == "__main__":
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    main()
