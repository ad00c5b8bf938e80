"""JSON responses, and every failure as one."""

from typing import Any

import orjson
from aiohttp import hdrs, web
from aiohttp.typedefs import Handler

from llamasrv.engine.step import as_api_error
from llamasrv.errors import ApiError, NotFoundError, UnavailableError


def to_json(value: Any) -> bytes:
    return orjson.dumps(value, option=orjson.OPT_SERIALIZE_NUMPY)


def json_response(value: Any, status: int = 200) -> web.Response:
    return web.Response(body=to_json(value), status=status, content_type="application/json", charset="utf-8")


def error_object(error: ApiError) -> dict[str, Any]:
    return {"error": {"code": error.status, "message": error.message, "type": error.type, **error.details}}


@web.middleware
async def answer_errors(request: web.Request, handler: Handler) -> web.StreamResponse:
    try:
        return await handler(request)
    except ConnectionError:
        raise
    except (web.HTTPNotFound, web.HTTPMethodNotAllowed):
        failure: ApiError = NotFoundError("File Not Found")
    except Exception as error:
        failure = as_api_error(error)
    response = json_response(error_object(failure), failure.status)
    if isinstance(failure, UnavailableError):
        response.headers[hdrs.RETRY_AFTER] = "1"
    return response
