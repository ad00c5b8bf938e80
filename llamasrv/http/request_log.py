"""Exactly one `request` line for every request, written when its response ends."""

from contextlib import suppress
from typing import Any

from aiohttp import web
from aiohttp.abc import AbstractAccessLogger
from aiohttp.typedefs import Handler

from llamasrv.http.service import CLIENT, SERVICE
from llamasrv.logs import log

_ABANDONED = 499


def _client(request: web.BaseRequest) -> dict[str, Any]:
    address, port, *_ = request.get_extra_info("peername") or ("", 0)
    return {"remote_addr": address, "remote_port": port}


def log_server_request(client: dict[str, Any], status: int, method: str, path: str, params: dict[str, str]) -> None:
    log.info("request", **client, status=status, method=method, path=path, params=params)


@web.middleware
async def log_request(request: web.Request, handler: Handler) -> web.StreamResponse:
    """Sends the response itself, since aiohttp's own log hears nothing of a client that leaves."""
    service, status = request.app[SERVICE], _ABANDONED
    request[CLIENT] = _client(request)
    service.open_requests += 1

    def without_keys(text: str) -> str:
        return "[key]" if any(key in text for key in service.config.api_keys) else text

    response: web.StreamResponse = web.Response(status=_ABANDONED)
    try:
        with suppress(ConnectionError):
            response = await handler(request)
            await response.prepare(request)
            await response.write_eof()
            status = response.status
        return response
    finally:
        service.open_requests -= 1
        params = {without_keys(name): without_keys(value) for name, value in request.query.items()}
        path = request.path if status != 404 else without_keys(request.path)
        log_server_request(request[CLIENT], status, request.method, path, params)


class UnparsedRequestLogger(AbstractAccessLogger):
    """For what is not HTTP, and so reaches no middleware."""

    def log(self, request: web.BaseRequest, response: web.StreamResponse, time: float) -> None:
        if CLIENT not in request:
            log_server_request(_client(request), response.status, request.method, request.path, {})
