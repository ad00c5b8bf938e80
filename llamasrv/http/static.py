"""The files of `--path`, for a web page that uses the server."""

import asyncio
import mimetypes
from pathlib import Path

from aiohttp import web

from llamasrv.http.service import SERVICE

routes = web.RouteTableDef()


def _read(root: Path, name: str) -> web.Response:
    file = (root / name).resolve()
    file = (file / "index.html").resolve() if file.is_dir() else file
    if not file.is_relative_to(root.resolve()) or not file.is_file():
        raise web.HTTPNotFound
    return web.Response(body=file.read_bytes(), content_type=mimetypes.guess_type(file)[0])


@routes.get("/{name:.*}")
async def static_file(request: web.Request) -> web.Response:
    if (root := request.app[SERVICE].config.path) is None:
        raise web.HTTPNotFound
    try:
        return await asyncio.to_thread(_read, root, request.match_info["name"])
    except (OSError, ValueError):  # a name that no file can have
        raise web.HTTPNotFound from None
