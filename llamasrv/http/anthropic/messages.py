"""/v1/messages, and the count of its tokens."""

import orjson
from aiohttp import web

from llamasrv.chat.reply import Part, Reply, random_id
from llamasrv.engine.task import Tally, Token
from llamasrv.errors import ApiError, error_object
from llamasrv.http.answers import Answers, Json, answer, generation_of
from llamasrv.http.anthropic.request import MessagesRequest
from llamasrv.http.bodies import process_body
from llamasrv.http.chats import chat_prompt, chat_tasks
from llamasrv.http.responses import json_response
from llamasrv.http.service import SERVICE, Service
from llamasrv.http.sse import EventStream
from llamasrv.http.tasks import with_defaults

routes = web.RouteTableDef()
_DELTAS = {
    "text": ("text_delta", "text"),
    "thought": ("thinking_delta", "thinking"),
    "call": ("input_json_delta", "partial_json"),
}


@routes.post("/v1/messages")
async def messages(request: web.Request) -> web.StreamResponse:
    return await answer(request, MessageAnswer)


@routes.post("/v1/messages/count_tokens")
async def count_tokens(request: web.Request) -> web.Response:
    service = request.app[SERVICE]

    def count(body: Json) -> int:
        return len(chat_prompt(service, with_defaults(service, MessagesRequest, body)).tokens())

    return json_response({"input_tokens": await process_body(request, count)})


def _input(arguments: str) -> orjson.Fragment:
    """The protocol has no room for arguments that were cut short, or are no object."""
    try:
        return orjson.Fragment(arguments if isinstance(orjson.loads(arguments), dict) else "{}")
    except ValueError:
        return orjson.Fragment("{}")


def _block(part: Part, text: str) -> Json:
    if part.kind == "call":
        return {"type": "tool_use", "id": part.id, "name": part.name, "input": _input(text)}
    if part.kind == "thought":
        return {"type": "thinking", "thinking": text, "signature": ""}
    return {"type": "text", "text": text}


def _usage(tally: Tally, generated: int) -> Json:
    fresh = len(tally.task.prompt) - tally.reused
    return {"input_tokens": fresh, "cache_read_input_tokens": tally.reused, "output_tokens": generated}


class MessageAnswer(Answers):
    def __init__(self, service: Service, body: Json) -> None:
        fields = with_defaults(service, MessagesRequest, body)
        fields = fields.model_copy(update={"stop": fields.stop_sequences or fields.stop, "n_cmpl": 1, "n_probs": 0})
        prompt = chat_prompt(service, fields)
        super().__init__(service, fields, chat_tasks(service, fields, prompt))
        self._reply = Reply(prompt.expectation)
        self._envelope = {"id": f"msg_{random_id(24)}", "type": "message", "role": "assistant"}
        self._envelope["model"] = service.model_name
        self._has_started = False
        self._index = -1  # of the open block

    def _start(self, tally: Tally) -> list[Json]:
        """It waits for the first token, when the count of cached tokens is known."""
        if self._has_started:
            return []
        self._has_started = True
        empty: Json = {"content": [], "stop_reason": None, "stop_sequence": None, "usage": _usage(tally, 0)}
        return [{"type": "message_start", "message": self._envelope | empty}]

    def _block_event(self, step: str, **fields: Json) -> Json:
        return {"type": f"content_block_{step}", "index": self._index, **fields}

    def _close_block(self) -> list[Json]:
        if self._index < 0:
            return []
        is_thought = self._reply.parts[self._index].kind == "thought"
        signature = [self._block_event("delta", delta={"type": "signature_delta", "signature": ""})] * is_thought
        return [*signature, self._block_event("stop")]

    def _blocks(self, text: str, *, is_last: bool = False) -> list[Json]:
        events = []
        for delta in self._reply.feed(text, is_last=is_last):
            if delta.is_first:
                events += self._close_block()
                self._index += 1
                events.append(self._block_event("start", content_block=_block(delta.part, "")))
            kind, key = _DELTAS[delta.part.kind]
            events.append(self._block_event("delta", delta={"type": kind, key: delta.text}))
        return events

    def _token(self, event: Token) -> list[Json]:
        return self._start(event.tally) + self._blocks(event.piece.text)

    def _finish(self, tally: Tally) -> list[Json]:
        events = self._start(tally) + self._blocks("", is_last=True) + self._close_block()
        ending = {"type": "message_delta", "delta": self._stop(tally), "usage": _usage(tally, tally.predicted)}
        return [*events, ending, {"type": "message_stop"}]

    def _stop(self, tally: Tally) -> Json:
        generation, ended = generation_of(tally), "tool_use" if self._reply.calls else "end_turn"
        reason = {"limit": "max_tokens", "word": "stop_sequence"}.get(generation.stop_type or "", ended)
        return {"stop_reason": reason, "stop_sequence": generation.stopping_word or None}

    async def whole(self) -> Json:
        tally, content = self.tallies[0], [_block(part, part.text) for part in self._reply.parts]
        return {**self._envelope, "content": content, **self._stop(tally), "usage": _usage(tally, tally.predicted)}

    async def send(self, stream: EventStream, event: Json) -> None:
        await stream.send(event, name=event["type"])

    async def close(self, stream: EventStream, error: ApiError | None) -> None:
        if error:
            await self.send(stream, {"type": "error", **error_object(error)})
