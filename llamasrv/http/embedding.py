"""/embedding, whose inputs are tasks in the same queue and batches as completions."""

import asyncio
from typing import Any

import numpy as np
from aiohttp import web
from gguf import PoolingType
from numpy.typing import NDArray
from orjson import Fragment
from pydantic import AliasChoices, Field

from llamasrv.engine.embedding import Embedding, Pooling
from llamasrv.engine.task import Failed, Finished, Task
from llamasrv.errors import NotSupportedError, TooLargeError
from llamasrv.fields import Fields, Integer
from llamasrv.http.bodies import process_body
from llamasrv.http.json_text import joined
from llamasrv.http.prompts import Prompts, encode
from llamasrv.http.responses import json_response
from llamasrv.http.service import SERVICE, Service
from llamasrv.http.tasks import check_count, check_length

routes = web.RouteTableDef()
_STORED_POOLING: dict[object, Pooling] = {PoolingType.MEAN: "mean", PoolingType.CLS: "cls", PoolingType.LAST: "last"}
_LARGEST_INT16 = 32760
_MOST_NUMBERS = 1 << 25


class EmbeddingRequest(Fields):
    content: Prompts = Field(validation_alias=AliasChoices("content", "input"))
    embd_normalize: Integer = Field(2, ge=-1, le=64)


def _stored(service: Service, name: str) -> Any:
    metadata = service.loaded.metadata
    return metadata.get(f"{metadata['general.architecture']}.{name}")


def _pooling(service: Service) -> Pooling:
    return service.config.pooling or _STORED_POOLING.get(_stored(service, "pooling_type"), "none")


def _normalized(vector: NDArray[np.float32], order: int) -> NDArray[np.float32]:
    """-1 leaves it, 0 scales it to the range of int16, and any other is the order of a norm."""
    peak = float(np.abs(vector).max())
    if order < 0 or not peak:
        return vector
    scaled = vector.astype(np.float64) / peak
    return (scaled / np.linalg.norm(scaled[0], order) if order else scaled * _LARGEST_INT16).astype(np.float32)


def _render(jobs: list[Embedding], order: int) -> bytes:
    def rows(job: Embedding) -> Fragment:
        return Fragment(joined([row] for row in _normalized(job.vectors(), order)))

    return joined([{"index": index, "embedding": rows(job)}] for index, job in enumerate(jobs))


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
            tasks.append(Task(tokens, job))
        rows = sum(len(task.prompt) for task in tasks) if pooling == "none" else len(tasks)
        if rows * _stored(service, "embedding_length") > _MOST_NUMBERS:
            raise TooLargeError(f"content: the answer would hold over {_MOST_NUMBERS} numbers; send less, or pool")
        return fields.embd_normalize if pooling != "none" else -1, jobs, tasks

    order, jobs, tasks = await process_body(request, prepare)
    with service.running(request, tasks) as events:
        unfinished = len(tasks)
        while unfinished:
            if isinstance(event := await events.get(), Failed):
                raise event.error
            unfinished -= isinstance(event, Finished)
    return json_response(await asyncio.to_thread(_render, jobs, order))
