"""/lora-adapters: the scales of requests that give none of their own."""

import json
from typing import Any

from aiohttp import web
from pydantic import ValidationError

from llamasrv.errors import InvalidRequestError, TooLargeError
from llamasrv.fields import describe
from llamasrv.http.bodies import process_body
from llamasrv.http.responses import json_response
from llamasrv.http.schemas import CompletionSettings
from llamasrv.http.service import SERVICE
from llamasrv.http.tasks import adapter_scales

routes = web.RouteTableDef()
_LONGEST_LIST_BYTES = 1 << 18


@routes.get("/lora-adapters")
async def list_adapters(request: web.Request) -> web.Response:
    service = request.app[SERVICE]
    paths = [str(path).encode(errors="replace").decode() for path, _ in service.config.loras]
    return json_response(
        [
            {"id": index, "path": paths[index], "scale": scale, "task_name": "", "prompt_prefix": ""}
            for index, scale in enumerate(service.loaded.engine.adapter_scales)
        ]
    )


@routes.post("/lora-adapters")
async def set_adapters(request: web.Request) -> web.Response:
    service = request.app[SERVICE]
    try:
        listed = CompletionSettings.model_validate({"lora": await _read_list(request)}).lora
    except ValidationError as error:
        raise InvalidRequestError(describe(error)) from None
    service.loaded.engine.adapter_scales = adapter_scales(service, listed)
    return json_response({"success": True})


async def _read_list(request: web.Request) -> list[Any]:
    """Under the limits of any body, though it is the only one that is no object."""
    try:
        await process_body(request, bool)
    except InvalidRequestError as error:
        if error.message != "the body must be a JSON object":
            raise
        if len(body := await request.read()) > _LONGEST_LIST_BYTES:
            raise TooLargeError(f"the list is larger than {_LONGEST_LIST_BYTES >> 10} KiB") from None
        if isinstance(listed := json.loads(body), list):
            return listed
    raise InvalidRequestError("Request body must be an array")
