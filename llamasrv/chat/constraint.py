"""The grammar that holds a reply to the format that was asked for, and its calls to their tools' parameters."""

import json
from collections.abc import Collection
from typing import Any

from llamasrv.chat.forms import ANSWER_KEY, ARGS, CALL_ID, CALLS_KEY, FALLBACK, ID_LENGTH, Form
from llamasrv.chat.messages import END_THINK, Conversation, Schema, Tool
from llamasrv.errors import InvalidRequestError
from llamasrv.grammar.constraint import Grammar
from llamasrv.grammar.json_schema import schema_to_lark
from llamasrv.grammar.settings import vocabulary_of
from llamasrv.grammar.triggers import Trigger
from llamasrv.grammar.vocabulary import Tokenizer

_NO_PARAMETERS = {"type": "object", "properties": {}, "additionalProperties": False}
_TERMINALS = rf"""
SPACE: /[ \n]{{1,4}}/
ID: /[A-Za-z0-9]{{{ID_LENGTH}}}/
ANY: /(?s:.+)/
"""


def is_bound(form: Form, chat: Conversation) -> bool:
    """Whether the grammar covers the whole answer. Otherwise it starts only when a call does."""
    return chat.answer_schema is not None or chat.must_call or (form is FALLBACK and bool(chat.callable_tools))


class ReplyGrammar:
    """For a chat that is bound, or has tools to call."""

    def __init__(self, form: Form, chat: Conversation, *, is_thinking: bool) -> None:
        self._form, self._chat, self._tools, self._is_thinking = form, chat, chat.callable_tools, is_thinking
        self._is_single = not chat.parallel_calls or isinstance(chat.tool_choice, Tool)
        self._rules: list[str] = []
        self._definitions: Schema = {}

    def compiled(self, tokenizer: Tokenizer, preserved: Collection[int]) -> Grammar | None:
        triggers = [Trigger((END_THINK.encode(),), is_matched=False)] if self._is_thinking else []
        if not (is_whole := is_bound(self._form, self._chat)):
            triggers.append(Trigger(tuple(word.encode() for word in self._beginnings())))
        try:
            start = self._whole() if is_whole else self._calls() + " ANY?" * self._form.is_bare
            lark = "\n".join([f"start: {'SPACE? ' * self._is_thinking}({start})", *self._rules, _TERMINALS])
            return Grammar(
                "tools" if self._tools else "json_schema", lark, vocabulary_of(tokenizer), preserved, triggers
            )
        except RecursionError:
            raise InvalidRequestError("tools: a schema is nested too deeply") from None
        except InvalidRequestError:
            if is_whole or any(tool.is_strict for tool in self._tools):
                raise
            return None  # nothing was promised, and one odd schema should not cost an agent all of its tools

    def _beginnings(self) -> list[str]:
        form = self._form
        if form.is_bare:
            return [f'{{"name": {_quoted(tool.name)}, "{form.arguments_key}":' for tool in self._tools]
        return [f"{form.opener}\n", f"{form.opener}{{"] if form.closer else [form.opener]  # not a mention in a thought

    def _whole(self) -> str:
        form, chat = self._form, self._chat
        answer = None if chat.answer_schema is None else chat.answer_schema or {"type": "object"}
        if not self._tools:
            return self._json(answer or {})
        if form is not FALLBACK and not form.is_bare:
            return self._calls() + ("" if chat.must_call else f" | {self._json(answer or {})}")
        choices = [self._call_schema()] + ([] if chat.must_call else [self._nested(answer or {"type": "string"})])
        if form is FALLBACK:
            choices = [_object({key: choice}) for key, choice in zip((CALLS_KEY, ANSWER_KEY), choices, strict=False)]
        return self._json({"anyOf": choices, "$defs": self._definitions})

    def _calls(self) -> str:
        form, repeats = self._form, "" if self._is_single else "+"
        if form.is_named:
            middle = f"({_quoted(CALL_ID)} ID)? {_quoted(ARGS)}"
            named = (f"{_quoted(tool.name)} {middle} {self._json(_arguments(tool))}" for tool in self._tools)
            return f"({_quoted(form.opener)} ({' | '.join(named)})){repeats}"
        body = self._json(self._call_schema() | {"$defs": self._definitions})
        if form.closer:
            return f"({_quoted(form.opener)} SPACE? {body} SPACE? {_quoted(form.closer)} SPACE?){repeats}"
        return body if form.is_bare else f"{_quoted(form.opener)} SPACE? {body}"

    def _call_schema(self) -> Schema:
        key = self._form.arguments_key
        calls = [_object({"name": {"const": tool.name}, key: self._nested(_arguments(tool))}) for tool in self._tools]
        if not self._form.is_listed:
            return {"anyOf": calls}
        return {"type": "array", "items": {"anyOf": calls}, "minItems": 1} | (
            {"maxItems": 1} if self._is_single else {}
        )

    def _json(self, schema: Schema) -> str:
        """The name of a new rule for it."""
        name = f"json{len(self._rules)}"
        self._rules.append(name + schema_to_lark(schema).removeprefix("start"))
        return name

    def _nested(self, schema: Schema) -> Schema:
        name = str(len(self._definitions))
        self._definitions[name] = _moved(schema, f"#/$defs/{name}")
        return {"$ref": f"#/$defs/{name}"}


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _arguments(tool: Tool) -> Schema:
    return {"type": "object"} | tool.parameters if tool.parameters else _NO_PARAMETERS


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
