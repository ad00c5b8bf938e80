"""Which llamasrv this is, in the terms of llama.cpp's build info."""

import json
from functools import cache
from importlib import metadata

from llamasrv import __version__

BUILD = int("".join(f"{int(part):02}" for part in __version__.split(".")))


@cache
def commit() -> str:
    """Installers record the commit only for an install from a git URL."""
    installed = next(iter(metadata.distributions(name="llamasrv")), None)
    origin = json.loads((installed and installed.read_text("direct_url.json")) or "{}")
    return str(origin.get("vcs_info", {}).get("commit_id", "unknown"))[:7]


def build_info() -> str:
    return f"b{BUILD}-{commit()}"
