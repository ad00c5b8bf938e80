"""Structured logs in the format of llama.cpp's original server."""

import structlog

log: structlog.typing.FilteringBoundLogger = structlog.get_logger()
"""`debug` is the VERBOSE level: the only one at which prompts and answers may appear."""
