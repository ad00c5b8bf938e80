"""The ways in which models write tool calls."""

import hashlib
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

from llamasrv.chat.messages import Message

ID_LENGTH = 9  # Mistral's templates refuse any other


@dataclass(frozen=True)
class Form:
    probe: str = ""
    """Matches a call of the tool "probe", as a template of this form renders it."""
    opener: str = ""
    closer: str = ""
    arguments_key: str = "arguments"
    is_listed: bool = False
    """Its calls are the items of one JSON array."""
    is_bare: bool = False
    """A call may be the whole reply, with no opener."""
    is_named: bool = False
    """A call is its name and then its arguments, not one object."""

    @property
    def is_mistral(self) -> bool:
        return self.opener == MISTRAL.opener


CALL_ID, ARGS = "[CALL_ID]", "[ARGS]"
HERMES = Form(r'<tool_call>\s*\{[^<]*"probe"', "<tool_call>", "</tool_call>")
LLAMA = Form(r'\{"name": "probe", "parameters": \{"x"', "<|python_tag|>", arguments_key="parameters", is_bare=True)
MISTRAL = Form(r'\[TOOL_CALLS\]\s*\[\{"name": "probe', "[TOOL_CALLS]", is_listed=True)
LATER_MISTRAL = Form(r"\[TOOL_CALLS\]probe", MISTRAL.opener, is_named=True)
NATIVE_FORMS = (HERMES, LLAMA, MISTRAL, LATER_MISTRAL)
FALLBACK = Form(is_listed=True)
CALLS_KEY, ANSWER_KEY = "tool_calls", "response"


def history_for(form: Form, messages: Sequence[Message]) -> list[Message]:
    """Calls and results that another model or client made, within what this form's templates accept."""
    names = {call.id: call.name for message in messages for call in message.calls}
    result = []
    for message in messages:
        if message.role == "tool":
            message = replace(message, name=message.name or names.get(message.call_id, ""))
        if form.is_mistral:
            calls = [replace(call, id=_short(call.id)) for call in message.calls]
            message = replace(message, calls=calls, call_id=_short(message.call_id) if message.role == "tool" else "")
        is_split = form is LLAMA and message.calls
        result += [replace(message, calls=[call]) for call in message.calls] if is_split else [message]
    return result


def _short(call_id: str) -> str:
    fits = re.fullmatch(f"[A-Za-z0-9]{{{ID_LENGTH}}}", call_id)
    return call_id if fits else hashlib.sha256(call_id.encode()).hexdigest()[:ID_LENGTH]
