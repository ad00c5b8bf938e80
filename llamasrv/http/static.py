"""The files of `--path`, for a web page that uses the server."""

import asyncio
import mimetypes
from pathlib import Path

from aiohttp import web

from llamasrv.errors import NotSupportedError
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
    config, name = request.app[SERVICE].config, request.match_info["name"]
    if config.webui and not config.path and not name:
        raise NotSupportedError("the built-in web page is not supported: serve a page of your own with --path")
    if not config.webui or not config.path:
        raise web.HTTPNotFound
    try:
        return await asyncio.to_thread(_read, config.path, name)
    except (OSError, ValueError):  # a name that no file can have
        raise web.HTTPNotFound from None
