"""From a conversation to its prompt, and to the rules for the reply."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import takewhile

from llamasrv.chat.constraint import ReplyGrammar, is_bound
from llamasrv.chat.fallback import in_prose
from llamasrv.chat.forms import ARGS, CALL_ID, FALLBACK, history_for
from llamasrv.chat.messages import END_THINK, THINK, Conversation, Message
from llamasrv.chat.reply import Expectation
from llamasrv.chat.template import ChatTemplates
from llamasrv.errors import InvalidRequestError
from llamasrv.text.shield import unshielded


class ChatPrompt:
    def __init__(self, templates: ChatTemplates, chat: Conversation) -> None:
        self._template = template = templates.with_tools if chat.tools else templates.plain
        self._tokenizer, form, self._chat = template.tokenizer, template.form, chat
        messages, prefill = _split_prefill(chat)
        if prefill.content and (chat.must_call or chat.answer_schema is not None):
            raise InvalidRequestError("messages: a last assistant message cannot be continued as a call or in a format")
        if prefill.content and form is FALLBACK:
            chat = replace(chat, tool_choice="none")  # the answer has begun, and not as JSON
        messages = history_for(form, messages)
        self._messages, self._tools = (in_prose(messages, chat), ()) if form is FALLBACK else (messages, chat.tools)

        text = self._render(self._messages, opens_reply=chat.opens_reply)
        is_open, is_closed = (text.rstrip().endswith(tag) for tag in (THINK, END_THINK))
        start = _start_of_reply(prefill, is_open, is_due=is_open or (template.switches_thinking and not is_closed))
        may_think = template.switches_thinking and chat.separates_thoughts and not (start or is_open or is_closed)
        self._lead = THINK if may_think and is_bound(form, chat) else ""  # or the grammar would leave no room for it
        is_begun = is_open or (start + self._lead).lstrip().startswith(THINK)
        self.is_thinking = is_begun and END_THINK not in start
        self._text = text + template.shield(start, is_assistant=True)
        is_free = not chat.callable_tools and chat.answer_schema is None
        self.grammar = None if is_free else ReplyGrammar(form, chat, is_thinking=self.is_thinking)
        self.prefill = prefill.content

        tools = frozenset(tool.name for tool in chat.callable_tools)
        self.markers = [THINK, END_THINK]
        """The tokens that must show in the reply's text, even if they are control tokens."""
        if tools:
            self.markers += filter(None, (form.opener, form.closer, *((CALL_ID, ARGS) if form.is_named else ())))
        self.expectation = Expectation(
            form,
            tools,
            has_format=chat.answer_schema is not None,
            is_single=not chat.parallel_calls,
            is_thinking=self.is_thinking,
            is_continued=bool(prefill.content or prefill.reasoning),
            separates_thoughts=chat.separates_thoughts,
        )

    @property
    def text(self) -> str:
        """As the template makes it."""
        return unshielded(self._text)

    def tokens(self) -> list[int]:
        return self._tokenizer.encode_shielded(self._text + self._lead)

    def system_length(self, tokens: Sequence[int]) -> int:
        """How many of `tokens` come before anything that the user says: the system message and the tools."""
        system = list(takewhile(lambda message: message.role == "system", self._messages))
        text = self._render([*system, Message("user", "\N{REPLACEMENT CHARACTER}")], opens_reply=True)
        other = self._tokenizer.encode_shielded(text)
        return sum(1 for _ in takewhile(lambda pair: pair[0] == pair[1], zip(tokens, other, strict=False)))

    def _render(self, messages: Sequence[Message], *, opens_reply: bool) -> str:
        """Without a BOS that tokenizing adds, so that the text suits /completion too."""
        text = self._template.render(messages, self._tools, self._chat.variables, opens_reply=opens_reply)
        return text.removeprefix(self._tokenizer.decode(self._tokenizer.opening))


def _split_prefill(chat: Conversation) -> tuple[Sequence[Message], Message]:
    *earlier, last = chat.messages
    if chat.opens_reply and last.role == "assistant" and not last.calls:
        return earlier, last
    return chat.messages, Message("assistant")


def _start_of_reply(prefill: Message, is_open: bool, *, is_due: bool) -> str:
    """`is_open` tells that the template has begun a thought, and `is_due` that the model expects one, even empty."""
    content, opening = prefill.content, "" if is_open else f"{THINK}\n"
    if content.lstrip().startswith(THINK):
        return content.lstrip().removeprefix(THINK).lstrip() if is_open else content
    if not content:
        return prefill.reasoning and opening + prefill.reasoning
    if prefill.reasoning or (is_due and END_THINK not in content):
        return f"{opening}{prefill.reasoning}\n{END_THINK}\n\n{content}"
    return content
