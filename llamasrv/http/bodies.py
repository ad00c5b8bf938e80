"""Reads a request's body, and does the work that grows with it off the event loop."""

import asyncio
from collections.abc import Callable
from typing import Any, TypeVar

from aiohttp import web
from aiohttp.http_exceptions import HttpProcessingError
from pydantic import ValidationError

from llamasrv.errors import InvalidRequestError, TooLargeError, TooSlowError
from llamasrv.fields import describe
from llamasrv.http.json_text import parse_object
from llamasrv.http.service import SERVICE

T = TypeVar("T")
_LARGE_BYTES = 1 << 20


async def process_body(
    request: web.Request, process: Callable[[Any], T], parse: Callable[[bytes], Any] = parse_object
) -> T:
    """`process` gets the body's JSON, in a thread. A `ValidationError` from it is the client's."""
    service = request.app[SERVICE]
    too_large = TooLargeError(f"the body is larger than the limit of {service.config.max_body} MiB (--max-body)")
    if (request.content_length or 0) > request.client_max_size:
        raise too_large
    try:
        async with asyncio.timeout(service.config.timeout):
            body = await request.read()
    except web.HTTPRequestEntityTooLarge:
        raise too_large from None
    except TimeoutError:
        raise TooSlowError(f"the body did not arrive within {service.config.timeout} s (--timeout)") from None
    except (web.RequestPayloadError, HttpProcessingError):
        raise InvalidRequestError("the body does not match its Content-Encoding or Transfer-Encoding") from None
    threads = service.large_bodies if len(body) > _LARGE_BYTES else None
    try:
        return await asyncio.get_running_loop().run_in_executor(threads, lambda: process(parse(body)))
    except ValidationError as error:
        raise InvalidRequestError(describe(error)) from None
