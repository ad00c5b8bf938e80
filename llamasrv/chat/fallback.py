"""Tools for a model whose template has no form that is known here: told in prose, and called in plain JSON."""

from collections.abc import Sequence
from dataclasses import replace

from llamasrv.chat.forms import ANSWER_KEY, CALLS_KEY
from llamasrv.chat.messages import Conversation, Message
from llamasrv.chat.sandbox import to_json
from llamasrv.chat.template import joined

_INSTRUCTIONS = f"""You can use these tools:
%s

Reply with one JSON object. To use tools, write
{{"{CALLS_KEY}": [{{"name": "<tool>", "arguments": {{<its arguments>}}}}]}}
and you will be sent the results. To answer the user, write
{{"{ANSWER_KEY}": "<your answer>"}}"""


def in_prose(messages: Sequence[Message], chat: Conversation) -> list[Message]:
    """The same chat with no tool's role and no calls, which any template can render."""
    has_tools = bool(chat.callable_tools)
    if not has_tools and not any(message.calls or message.role == "tool" for message in messages):
        return list(messages)
    plain = joined([_plain(message, wraps_answers=has_tools) for message in messages])
    if not has_tools:
        return plain
    instructions = _INSTRUCTIONS % "\n".join(to_json(tool.as_json()["function"]) for tool in chat.tools)
    if plain and plain[0].role == "system":
        return [replace(plain[0], content=f"{plain[0].content}\n\n{instructions}"), *plain[1:]]
    return [Message("system", instructions), *plain]


def _plain(message: Message, *, wraps_answers: bool) -> Message:
    if message.role == "tool":
        return Message("user", f"Result of {message.name or 'the tool'}:\n{message.content}")
    if message.calls:
        calls = to_json({CALLS_KEY: [{"name": call.name, "arguments": call.arguments} for call in message.calls]})
        return replace(message, content=f"{message.content}\n{calls}".lstrip(), calls=())
    if message.role == "assistant" and wraps_answers:
        return replace(message, content=to_json({ANSWER_KEY: message.content}))
    return message
