"""/completion and /infill."""

from typing import Any

import numpy as np
from aiohttp import web

from llamasrv.config import SystemPrompt
from llamasrv.http.answers import answer
from llamasrv.http.native import NativeAnswers
from llamasrv.http.prompts import Tokens, encode
from llamasrv.http.schemas import CompletionRequest, InfillRequest
from llamasrv.http.service import Service
from llamasrv.http.tasks import check_count, completion_tasks, token_limit, with_defaults
from llamasrv.text.infill import Infill, infill_tokens

routes = web.RouteTableDef()


@routes.post("/completion")
@routes.post("/completions")
async def completion(request: web.Request) -> web.StreamResponse:
    return await answer(request, _prepare_completion)


@routes.post("/infill")
async def infill(request: web.Request) -> web.StreamResponse:
    return await answer(request, _prepare_infill)


def _system_tokens(service: Service, given: SystemPrompt | None) -> Tokens:
    text = (given or service.system_prompt).prompt
    return encode([text] if text else [], service.loaded.tokenizer, "system_prompt", add_special=True)


def _prepare_completion(service: Service, body: dict[str, Any]) -> NativeAnswers:
    tokenizer = service.loaded.tokenizer
    fields = with_defaults(service, CompletionRequest, body)
    check_count(service, len(fields.prompt), "prompt")
    system = _system_tokens(service, fields.system_prompt)
    prompts = [encode(parts, tokenizer, "prompt", add_special=not len(system)) for parts in fields.prompt]
    tasks = completion_tasks(service, fields, system, prompts, slides=service.config.context_shift)
    return NativeAnswers(service, fields, tasks)


def _prepare_infill(service: Service, body: dict[str, Any]) -> NativeAnswers:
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
    tasks = completion_tasks(service, fields, system, [np.array(prompt, np.int32)], slides=False)
    return NativeAnswers(service, fields, tasks)
