"""A response of server-sent events, which never makes the engine wait for its reader."""

import asyncio
from typing import Any, TypeVar

from aiohttp import hdrs, web

from llamasrv.http.responses import to_json

T = TypeVar("T")
BACKLOG_BYTES = 4 << 20
SILENCE_SECONDS = 30  # proxies close a connection that stays silent for much longer


class EventStream:
    def __init__(self, transport: asyncio.Transport, response: web.StreamResponse) -> None:
        self._transport, self.response = transport, response

    @classmethod
    async def open(cls, request: web.Request) -> "EventStream":
        if (transport := request.transport) is None:
            raise ConnectionResetError
        transport.set_write_buffer_limits(BACKLOG_BYTES)
        headers = {hdrs.CONTENT_TYPE: "text/event-stream", hdrs.CACHE_CONTROL: "no-cache", "X-Accel-Buffering": "no"}
        response = web.StreamResponse(headers=headers)
        await response.prepare(request)
        return cls(transport, response)

    async def send(self, event: Any) -> None:
        data = b"data: %b\n\n" % to_json(event)
        behind = self._transport.get_write_buffer_size()
        if behind + len(data) > BACKLOG_BYTES > len(data):  # one event that is larger still is let through
            self._transport.abort()
            raise ConnectionResetError
        await self.response.write(data)

    async def wait_for(self, events: "asyncio.Queue[T]") -> T:
        while True:
            try:
                async with asyncio.timeout(SILENCE_SECONDS):
                    return await events.get()
            except TimeoutError:
                await self.response.write(b":\n\n")
