"""Jinja as chat templates are written for it, with no way out to the process."""

import json
from collections.abc import Mapping
from datetime import datetime
from typing import Any, NoReturn

from jinja2 import Template, TemplateError, TemplateSyntaxError, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from llamasrv.errors import InvalidRequestError, ModelError

_LONGEST_REASON = 300


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's text for training, and means nothing here."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def to_json(value: Any, ensure_ascii: bool = False, **layout: Any) -> str:
    """As models saw it in training. Jinja's own filter sorts keys and escapes HTML."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **layout)


def _raise_exception(message: str) -> NoReturn:
    raise TemplateError(message)


_JINJA = ImmutableSandboxedEnvironment(trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationTag])
_JINJA.filters["tojson"] = to_json
_JINJA.globals.update(raise_exception=_raise_exception, strftime_now=lambda form: datetime.now().strftime(form))


def _one_line(error: Exception) -> str:
    return " ".join(str(error)[:_LONGEST_REASON].encode(errors="ignore").decode().split()) or type(error).__name__


def compile_template(source: str) -> Template:
    try:
        return _JINJA.from_string(source)
    except TemplateSyntaxError as error:
        raise ModelError(f"the chat template is not valid Jinja: line {error.lineno}: {_one_line(error)}") from None
    except (SyntaxError, RecursionError) as error:
        raise ModelError(f"the chat template is not valid Jinja: {_one_line(error)}") from None


def render(template: Template, variables: Mapping[str, Any]) -> str:
    try:
        return template.render(variables)
    except Exception as error:  # a template is a program, and may raise anything
        raise InvalidRequestError(f"the chat template failed: {_one_line(error)}") from None
