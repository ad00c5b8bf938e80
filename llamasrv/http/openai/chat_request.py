"""The fields of OpenAI's chat requests."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, model_validator

from llamasrv.chat.messages import Call, Conversation, Message, Role, Schema, Tool
from llamasrv.errors import InvalidRequestError, NotSupportedError
from llamasrv.fields import Boolean, Fields, Integer, Text
from llamasrv.http.chats import MOST_MESSAGES, MOST_TOOLS, ChatSettings, ToolName, tool_named
from llamasrv.http.json_text import parse_object
from llamasrv.http.openai.answers import OpenAiSettings
from llamasrv.text.tokenizer import to_utf8

_ROLES: dict[str, Role] = {"developer": "system", "function": "tool", "ipython": "tool"}
_MEDIA = ("image_url", "input_audio", "input_video", "video_url", "file")
_DEFAULT_RIVALS = 20


def _text_of_parts(content: Any) -> Any:
    if not isinstance(content, list):
        return content
    texts = []
    for part in content:
        kind = part.get("type") if isinstance(part, dict) else None
        if kind in _MEDIA:
            raise NotSupportedError(f"messages: {kind} is not supported, only text")
        if kind not in ("text", "refusal") or not isinstance(part.get(kind), str):
            raise ValueError('each part must be {"type": "text", "text": a string}')
        texts.append(part[kind])
    return "\n".join(texts)


def _parsed(arguments: Any) -> Any:
    """Templates expect an object. A call that was cut short comes back as it was written."""
    if not isinstance(arguments, str):
        return arguments
    try:
        return parse_object(to_utf8(arguments or "{}"))
    except InvalidRequestError:
        return arguments


class _CalledFunction(Fields):
    name: ToolName
    arguments: Annotated[Any, BeforeValidator(_parsed)] = {}  # noqa: RUF012


class _ToolCall(Fields):
    id: Text = ""
    function: _CalledFunction


class _Message(Fields):
    role: Annotated[Role, BeforeValidator(lambda role: _ROLES.get(role, role) if isinstance(role, str) else role)]
    content: Annotated[Text, BeforeValidator(_text_of_parts)] = ""
    reasoning_content: Text = ""
    tool_calls: list[_ToolCall] = Field([], fail_fast=True)
    tool_call_id: Text = ""
    name: Text = ""

    @model_validator(mode="after")
    def _require_content(self) -> "_Message":
        if self.role != "assistant" and "content" not in self.model_fields_set:
            raise ValueError("content is required, except from the assistant")
        return self

    def message(self) -> Message:
        calls = [Call(call.id, call.function.name, call.function.arguments) for call in self.tool_calls]
        return Message(self.role, self.content, self.reasoning_content, calls, self.tool_call_id, self.name)


class _Function(Fields):
    name: ToolName
    description: Text = ""
    parameters: Schema = {}  # noqa: RUF012
    strict: Boolean = False

    def tool(self) -> Tool:
        return Tool(self.name, self.description, self.parameters, self.strict)


class _Tool(Fields):
    type: Literal["function"] = "function"
    function: _Function


class _ToolChoice(Fields):
    type: Literal["auto", "none", "required", "function"] = "function"
    function: _Function | None = None


class _NamedSchema(Fields):
    given: Schema | None = Field(default=None, alias="schema")


class _ResponseFormat(_NamedSchema):
    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: _NamedSchema = _NamedSchema()

    def answer_schema(self) -> Schema | None:
        given = self.given if self.json_schema.given is None else self.json_schema.given
        if self.type == "json_schema" and given is None:
            raise InvalidRequestError("response_format.json_schema.schema: Field required")
        return None if self.type == "text" else given or {}


class ChatRequest(ChatSettings, OpenAiSettings):
    messages: list[_Message] = Field(min_length=1, max_length=MOST_MESSAGES, fail_fast=True)
    tools: list[_Tool] = Field([], max_length=MOST_TOOLS, fail_fast=True)
    tool_choice: Annotated[
        _ToolChoice, BeforeValidator(lambda choice: {"type": choice} if isinstance(choice, str) else choice)
    ] = _ToolChoice(type="auto")
    parallel_tool_calls: Boolean = True
    response_format: _ResponseFormat = _ResponseFormat()
    reasoning_effort: Text = ""
    logprobs: Boolean = False
    top_logprobs: Integer = Field(_DEFAULT_RIVALS, ge=0)
    echo: Boolean = False

    @model_validator(mode="before")
    @classmethod
    def _refuse_functions(cls, data: dict[str, Any]) -> dict[str, Any]:
        if data.get("functions"):
            raise NotSupportedError("functions: not supported; send them as tools")
        return data

    def conversation(self) -> Conversation:
        tools = [tool.function.tool() for tool in self.tools]
        choice, effort = self.tool_choice, self.reasoning_effort
        return Conversation(
            [message.message() for message in self.messages],
            tools,
            tool_named(tools, choice.function.name if choice.function else "")
            if choice.type == "function"
            else choice.type,
            self.parallel_tool_calls,
            self.response_format.answer_schema(),
            {"enable_thinking": False} if effort == "none" else {"reasoning_effort": effort} if effort else {},
        )
