"""The fields of Anthropic's requests for a message."""

from collections.abc import Iterator
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, model_validator

from llamasrv.chat.messages import Call, Conversation, Message, Schema, Tool
from llamasrv.errors import NotSupportedError
from llamasrv.fields import Boolean, Fields, Text
from llamasrv.http.chats import MOST_MESSAGES, MOST_TOOLS, ChatSettings, ToolName, tool_named
from llamasrv.http.schemas import MOST_STOPS

_MEDIA = ("image", "document")


def _as_blocks(content: Any) -> Any:
    if isinstance(content, str):
        return [{"type": "text", "text": content}]
    for block in content if isinstance(content, list) else ():
        if isinstance(block, dict) and block.get("type") in _MEDIA:
            raise NotSupportedError(f"messages: {block['type']} blocks are not supported, only text")
    return content


class _Text(Fields):
    type: Literal["text"]
    text: Text


_Texts = Annotated[list[_Text], Field(fail_fast=True), BeforeValidator(_as_blocks)]


def _text_of(blocks: list[Any]) -> str:
    return "\n".join(block.text for block in blocks if isinstance(block, _Text))


class _Thinking(Fields):
    type: Literal["thinking", "redacted_thinking"]
    thinking: Text = ""


class _ToolUse(Fields):
    type: Literal["tool_use"]
    id: Text
    name: ToolName
    input: dict[str, Any] = {}  # noqa: RUF012


class _ToolResult(Fields):
    type: Literal["tool_result"]
    tool_use_id: Text
    content: _Texts = []  # noqa: RUF012


def _known_kind(block: Any) -> Any:
    """Pydantic's own message would repeat the client's value, whatever its size."""
    if isinstance(block, dict) and block.get("type") not in _KINDS:
        raise ValueError(f"type must be one of {', '.join(_KINDS)}")
    return block


_KINDS = ("text", "thinking", "redacted_thinking", "tool_use", "tool_result")
_Block = Annotated[
    _Text | _Thinking | _ToolUse | _ToolResult, Field(discriminator="type"), BeforeValidator(_known_kind)
]


class _Turn(Fields):
    role: Literal["system", "user", "assistant"]
    content: Annotated[list[_Block], Field(fail_fast=True), BeforeValidator(_as_blocks)]

    def messages(self) -> Iterator[Message]:
        blocks = self.content
        results = [block for block in blocks if isinstance(block, _ToolResult)]
        yield from (Message("tool", _text_of(result.content), call_id=result.tool_use_id) for result in results)
        if len(results) < len(blocks) or not results:
            thoughts = "".join(block.thinking for block in blocks if isinstance(block, _Thinking))
            calls = [Call(block.id, block.name, block.input) for block in blocks if isinstance(block, _ToolUse)]
            yield Message(self.role, _text_of(blocks), thoughts, calls)


class _Tool(Fields):
    type: Text = "custom"
    name: ToolName
    description: Text = ""
    input_schema: Schema = {}  # noqa: RUF012
    strict: Boolean = False

    @model_validator(mode="after")
    def _refuse_built_in(self) -> "_Tool":
        if self.type != "custom" and not self.input_schema:
            raise NotSupportedError(f"tools: {self.type[:64]} is not supported, only tools with an input_schema")
        return self


class _ToolChoice(Fields):
    type: Literal["auto", "none", "any", "tool"] = "auto"
    name: Text = ""
    disable_parallel_tool_use: Boolean = False


class _ThinkingSwitch(Fields):
    type: Text


class _Format(Fields):
    given: Schema = Field(alias="schema")


class _OutputConfig(Fields):
    format: _Format | None = None


class MessagesRequest(ChatSettings):
    messages: list[_Turn] = Field(min_length=1, max_length=MOST_MESSAGES, fail_fast=True)
    system: _Texts = []  # noqa: RUF012
    stop_sequences: list[Text] = Field([], max_length=MOST_STOPS, fail_fast=True)
    tools: list[_Tool] = Field([], max_length=MOST_TOOLS, fail_fast=True)
    tool_choice: _ToolChoice = _ToolChoice()
    thinking: _ThinkingSwitch | None = None
    output_config: _OutputConfig = _OutputConfig()
    output_format: _Format | None = None

    def conversation(self) -> Conversation:
        system = [Message("system", text)] if (text := _text_of(self.system)) else []
        tools = [Tool(tool.name, tool.description, tool.input_schema, tool.strict) for tool in self.tools]
        kind, output = self.tool_choice.type, self.output_config.format or self.output_format
        return Conversation(
            system + [message for turn in self.messages for message in turn.messages()],
            tools,
            tool_named(tools, self.tool_choice.name) if kind == "tool" else "required" if kind == "any" else kind,
            not self.tool_choice.disable_parallel_tool_use,
            output.given if output else None,
            {"enable_thinking": self.thinking.type != "disabled"} if self.thinking else {},
        )
