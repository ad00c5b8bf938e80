"""The ways in which models write tool calls, and the schemas that hold them to one."""

import hashlib
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from llamasrv.chat.messages import Conversation, Message, Schema

ID_LENGTH = 9  # Mistral's templates refuse any other
_NO_PARAMETERS = {"type": "object", "properties": {}, "additionalProperties": False}


@dataclass(frozen=True)
class Form:
    probe: str = ""
    """Matches a call of the tool "probe", as a template of this form renders it."""
    opener: str = ""
    closer: str = ""
    lead: str = ""
    """What the model writes before a call's JSON."""
    arguments_key: str = "arguments"
    is_listed: bool = False
    """Its calls are the items of one JSON array."""
    is_bare: bool = False
    """A call may be the whole reply, with no opener."""


CALL_ID, ARGS = "[CALL_ID]", "[ARGS]"
HERMES = Form(r'<tool_call>\s*\{[^<]*"probe"', "<tool_call>", "</tool_call>", "<tool_call>\n")
LLAMA = Form(r'\{"name": "probe", "parameters": \{"x"', "<|python_tag|>", arguments_key="parameters", is_bare=True)
MISTRAL = Form(r'\[TOOL_CALLS\]\s*(\[\{"name": ")?probe', "[TOOL_CALLS]", lead="[TOOL_CALLS]", is_listed=True)
NATIVE_FORMS = (HERMES, LLAMA, MISTRAL)
FALLBACK = Form(is_listed=True)
CALLS_KEY, ANSWER_KEY = "tool_calls", "response"


def history_for(form: Form, messages: Sequence[Message]) -> list[Message]:
    """Calls and results that another model or client made, within what this form's templates accept."""
    names = {call.id: call.name for message in messages for call in message.calls}
    result = []
    for message in messages:
        if message.role == "tool":
            message = replace(message, name=message.name or names.get(message.call_id, ""))
        if form is MISTRAL:
            calls = [replace(call, id=_short(call.id)) for call in message.calls]
            message = replace(message, calls=calls, call_id=_short(message.call_id) if message.role == "tool" else "")
        is_split = form is LLAMA and message.calls
        result += [replace(message, calls=[call]) for call in message.calls] if is_split else [message]
    return result


def _short(call_id: str) -> str:
    fits = re.fullmatch(f"[A-Za-z0-9]{{{ID_LENGTH}}}", call_id)
    return call_id if fits else hashlib.sha256(call_id.encode()).hexdigest()[:ID_LENGTH]


def reply_schema(form: Form, chat: Conversation) -> Schema | None:
    """What the whole reply must match, if anything."""
    answer = chat.answer_schema
    if not chat.callable_tools or not (form is FALLBACK or chat.must_call or answer is not None):
        return answer
    definitions: Schema = {}

    def nested(schema: Schema) -> Schema:
        path = f"#/$defs/{(name := f's{len(definitions)}')}"
        definitions[name] = _moved({key: value for key, value in schema.items() if key not in ("$id", "$schema")}, path)
        return {"$ref": path}

    def call(name: str, parameters: Schema) -> Schema:
        arguments = {"type": "object"} | parameters if parameters else _NO_PARAMETERS
        return _object({"name": {"const": name}, form.arguments_key: nested(arguments)})

    calls: Schema = {"anyOf": [call(tool.name, tool.parameters) for tool in chat.callable_tools]}
    if form.is_listed:
        is_single = not chat.parallel_calls or chat.tool_choice not in ("auto", "required")
        calls = {"type": "array", "items": calls, "minItems": 1, **({"maxItems": 1} if is_single else {})}
    choices = [calls] if chat.must_call else [calls, {"type": "string"} if answer is None else nested(answer)]
    if form is FALLBACK:
        choices = [_object({key: choice}) for key, choice in zip((CALLS_KEY, ANSWER_KEY), choices, strict=False)]
    return {"anyOf": choices, "$defs": definitions}


def _object(properties: Schema) -> Schema:
    return {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}


def _moved(value: Any, path: str) -> Any:
    """A part of a schema whose root now lies at `path`."""
    if isinstance(value, list):
        return [_moved(item, path) for item in value]
    if not isinstance(value, dict):
        return value
    moved = {key: _moved(item, path) for key, item in value.items()}
    if isinstance(target := value.get("$ref"), str) and (target == "#" or target.startswith("#/")):
        moved["$ref"] = path + target[1:]
    return moved
