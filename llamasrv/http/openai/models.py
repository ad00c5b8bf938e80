"""/v1/models, in OpenAI's shape and, under `models`, in Ollama's."""

from aiohttp import web

from llamasrv.errors import NotFoundError
from llamasrv.http.answers import Json
from llamasrv.http.responses import json_response
from llamasrv.http.service import SERVICE, Service

routes = web.RouteTableDef()


def _model(service: Service) -> Json:
    model = service.loaded
    meta = {
        "n_vocab": len(model.tokenizer),
        "n_ctx": model.engine.capacity.window,
        "n_ctx_train": model.trained_context,
        "n_embd": service.stored("embedding_length"),
    }
    names = {"id": service.model_name, "aliases": [], "tags": []}
    return {**names, "object": "model", "created": service.started, "owned_by": "llamacpp", "meta": meta}


@routes.get("/v1/models")
@routes.get("/models")
async def models(request: web.Request) -> web.Response:
    service = request.app[SERVICE]
    name = service.model_name
    summary = {"name": name, "model": name, "type": "model", "capabilities": ["completion"]}
    listed = [summary | {"details": {"format": "gguf"}}]
    return json_response({"object": "list", "data": [_model(service)], "models": listed})


@routes.get("/v1/models/{name:.+}")
async def one_model(request: web.Request) -> web.Response:
    service = request.app[SERVICE]
    if request.match_info["name"] != service.model_name:
        raise NotFoundError(f"the only model here is {service.model_name}")
    return json_response(_model(service))
