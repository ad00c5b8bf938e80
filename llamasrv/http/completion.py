"""/completion and /infill. An unstreamed answer is the stream's events, collected."""

import asyncio
from collections.abc import Callable
from typing import Any

import numpy as np
from aiohttp import web

from llamasrv.config import SystemPrompt
from llamasrv.engine.step import as_api_error
from llamasrv.engine.task import Event, Finished, Task
from llamasrv.http.bodies import process_body
from llamasrv.http.json_text import joined
from llamasrv.http.native import NativeAnswers
from llamasrv.http.prompts import Tokens, encode
from llamasrv.http.responses import error_object, json_response
from llamasrv.http.schemas import CompletionRequest, CompletionSettings, InfillRequest
from llamasrv.http.service import SERVICE, Service
from llamasrv.http.sse import EventStream
from llamasrv.http.tasks import check_count, completion_tasks, token_limit, with_defaults
from llamasrv.text.infill import Infill, infill_tokens

routes = web.RouteTableDef()
Prepared = tuple[CompletionSettings, list[Task]]


@routes.post("/completion")
@routes.post("/completions")
async def completion(request: web.Request) -> web.StreamResponse:
    return await _answer(request, _prepare_completion)


@routes.post("/infill")
async def infill(request: web.Request) -> web.StreamResponse:
    return await _answer(request, _prepare_infill)


def _system_tokens(service: Service, given: SystemPrompt | None) -> Tokens:
    text = (given or service.system_prompt).prompt
    return encode([text] if text else [], service.loaded.tokenizer, "system_prompt", add_special=True)


def _prepare_completion(service: Service, body: dict[str, Any]) -> Prepared:
    tokenizer = service.loaded.tokenizer
    fields = with_defaults(service, CompletionRequest, body)
    check_count(service, len(fields.prompt), "prompt")
    system = _system_tokens(service, fields.system_prompt)
    prompts = [encode(parts, tokenizer, "prompt", add_special=not len(system)) for parts in fields.prompt]
    return fields, completion_tasks(service, fields, system, prompts, slides=service.config.context_shift)


def _prepare_infill(service: Service, body: dict[str, Any]) -> Prepared:
    model, fields = service.loaded, with_defaults(service, InfillRequest, body)
    system = _system_tokens(service, fields.system_prompt)
    extra = [(chunk.filename, chunk.text) for chunk in fields.input_extra]
    prompt = infill_tokens(
        model.tokenizer,
        Infill(fields.input_prefix, fields.input_suffix, fields.prompt, extra),
        context=model.engine.capacity.window - len(system),
        batch_size=service.config.batch_size,
        n_predict=token_limit(service, fields),
        suffix_first=service.config.spm_infill,
    )
    return fields, completion_tasks(service, fields, system, [np.array(prompt, np.int32)], slides=False)


async def _answer(request: web.Request, prepare: Callable[[Service, dict[str, Any]], Prepared]) -> web.StreamResponse:
    service = request.app[SERVICE]
    answers = await process_body(request, lambda body: NativeAnswers(service, *prepare(service, body)))
    with service.running(request, answers.tasks) as events:
        if answers.settings.system_prompt and service.config.props:
            service.system_prompt = answers.settings.system_prompt
        if answers.settings.stream:
            return await _stream(await EventStream.open(request), answers, events)
        results = await _collect(answers, events)
    if len(results) == 1:
        return json_response(results[0])
    return json_response(await asyncio.to_thread(joined, ([result] for result in results)))


async def _collect(answers: NativeAnswers, events: "asyncio.Queue[Event]") -> list[Any]:
    results = {}
    while answers.unfinished:
        rendered = answers.render(event := await events.get())
        if isinstance(event, Finished):
            results[event.tally.task.index] = rendered
    return [results[index] for index in sorted(results)]


async def _stream(stream: EventStream, answers: NativeAnswers, events: "asyncio.Queue[Event]") -> web.StreamResponse:
    try:
        while answers.unfinished:
            if (rendered := answers.render(await stream.wait_for(events))) is not None:
                await stream.send(rendered)
    except ConnectionError:
        raise
    except Exception as error:  # the 200 has gone, so only an event can tell of it
        await stream.send(error_object(as_api_error(error)))
    return stream.end()
