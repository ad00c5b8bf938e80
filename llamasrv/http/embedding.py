"""/embedding, whose inputs are tasks in the same queue and batches as completions."""

from typing import Any

import numpy as np
from aiohttp import web
from gguf import PoolingType
from numpy.typing import NDArray
from pydantic import AliasChoices, Field

from llamasrv.engine.embedding import Embedding, Pooling
from llamasrv.engine.task import Failed, Finished, Task
from llamasrv.errors import NotSupportedError
from llamasrv.fields import Fields, Integer
from llamasrv.http.bodies import process_body
from llamasrv.http.prompts import Prompts, encode
from llamasrv.http.responses import json_response
from llamasrv.http.service import SERVICE, Service
from llamasrv.http.tasks import check_count, check_length

routes = web.RouteTableDef()
_STORED_POOLING: dict[object, Pooling] = {PoolingType.MEAN: "mean", PoolingType.CLS: "cls", PoolingType.LAST: "last"}
_LARGEST_INT16 = 32760


class EmbeddingRequest(Fields):
    content: Prompts = Field(validation_alias=AliasChoices("content", "input"))
    embd_normalize: Integer = Field(2, ge=-1, le=64)


def _pooling(service: Service) -> Pooling:
    metadata = service.loaded.metadata
    stored = metadata.get(f"{metadata['general.architecture']}.pooling_type")
    return service.config.pooling or _STORED_POOLING.get(stored, "none")


def _normalized(vector: NDArray[np.float32], order: int) -> NDArray[np.float32]:
    """-1 leaves it, 0 scales it to the range of int16, and any other is the order of a norm."""
    peak = float(np.abs(vector).max())
    if order < 0 or not peak:
        return vector
    scaled = vector.astype(np.float64) / peak
    return (scaled / np.linalg.norm(scaled[0], order) if order else scaled * _LARGEST_INT16).astype(np.float32)


@routes.post("/embedding")
@routes.post("/embeddings")
async def embedding(request: web.Request) -> web.Response:
    service = request.app[SERVICE]
    model, pooling = service.loaded, _pooling(service)
    if not service.config.embedding:
        raise NotSupportedError("This server does not support embeddings. Start it with `--embeddings`")

    def prepare(body: dict[str, Any]) -> tuple[int, list[Embedding], list[Task]]:
        fields = EmbeddingRequest.model_validate(body)
        check_count(service, len(fields.content), "content")
        jobs, tasks = [Embedding(pooling) for _ in fields.content], []
        for job, parts in zip(jobs, fields.content, strict=True):
            tokens = encode(parts, model.tokenizer, "content", add_special=True)
            check_length(tokens, "content", model.engine.capacity.window)
            # The cache holds no states, so it can stand in only for tokens that the pooling leaves out.
            tasks.append(Task(np.array(tokens, np.int32), job, cache_prompt=pooling == "last"))
        return fields.embd_normalize if pooling != "none" else -1, jobs, tasks

    order, jobs, tasks = await process_body(request, prepare)
    with service.running(request, tasks) as events:
        unfinished = len(tasks)
        while unfinished:
            if isinstance(event := await events.get(), Failed):
                raise event.error
            unfinished -= isinstance(event, Finished)
    return json_response([{"index": i, "embedding": _normalized(job.vectors(), order)} for i, job in enumerate(jobs)])
