"""What the chat routes of every protocol share: from a conversation to its tasks."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Annotated, Any, Literal

from pydantic import Field

from llamasrv.chat.messages import END_THINK, Conversation, Tool
from llamasrv.chat.prompt import ChatPrompt
from llamasrv.engine.task import Task
from llamasrv.errors import InvalidRequestError
from llamasrv.fields import Boolean, Text
from llamasrv.http.prompts import encode
from llamasrv.http.schemas import CompletionSettings
from llamasrv.http.service import Service
from llamasrv.http.tasks import completion_tasks

MOST_MESSAGES, MOST_TOOLS = 1 << 16, 1 << 10
ToolName = Annotated[Text, Field(min_length=1, max_length=256)]


class ChatSettings(CompletionSettings):
    chat_template_kwargs: dict[str, Any] = {}  # noqa: RUF012
    add_generation_prompt: Boolean = True
    reasoning_format: Literal["auto", "none", "deepseek", "deepseek-legacy"] | None = None

    def conversation(self) -> Conversation:
        raise NotImplementedError


def tool_named(tools: Sequence[Tool], name: str) -> Tool:
    for tool in tools:
        if tool.name == name:
            return tool
    raise InvalidRequestError("tool_choice: names a tool that is not in tools")


def chat_prompt(service: Service, fields: ChatSettings) -> ChatPrompt:
    chat = fields.conversation()
    if chat.must_call and not chat.tools:
        raise InvalidRequestError("tool_choice: asks for a call, but tools is empty")
    chat = replace(
        chat,
        variables=chat.variables | fields.chat_template_kwargs,
        opens_reply=fields.add_generation_prompt,
        separates_thoughts=(fields.reasoning_format or service.config.reasoning_format) != "none",
    )
    try:
        return ChatPrompt(service.chat_templates, chat)
    except RecursionError:
        raise InvalidRequestError("the body's JSON is nested too deeply") from None


def chat_tasks(service: Service, fields: ChatSettings, prompt: ChatPrompt) -> list[Task]:
    tokens, slides = prompt.tokens(), service.config.chat_context_shift
    changes: dict[str, Any] = {"preserved_tokens": [*fields.preserved_tokens, *prompt.markers]}
    if prompt.schema is not None:
        changes["json_schema"] = prompt.schema
    if prompt.is_thinking:
        changes["constrain_after"] = END_THINK
    if slides and fields.n_keep >= 0:
        changes["n_keep"] = max(fields.n_keep, prompt.system_length(tokens))
    array = encode([tokens], service.loaded.tokenizer, "messages", add_special=False)
    return completion_tasks(service, fields.model_copy(update=changes), array[:0], [array], slides=slides)
