"""Prompts as requests give them: text, token ids, a mix of the two, or a list of such prompts."""

from itertools import groupby
from typing import Annotated, Any

from pydantic import PlainValidator, TypeAdapter

from llamasrv.errors import InvalidRequestError
from llamasrv.fields import Text
from llamasrv.text.tokenizer import Tokenizer

Parts = list[str | list[int]]
_text = TypeAdapter(Text).validate_python


def _ids(values: Any) -> list[int]:
    if not isinstance(values, list) or not all(type(v) is int or (type(v) is float and v.is_integer()) for v in values):
        raise ValueError("token ids must be a list of whole numbers")
    return list(map(int, values))


def _parts(prompt: Any) -> Parts:
    if isinstance(prompt, str):
        return [_text(prompt)]
    if not isinstance(prompt, list):
        raise ValueError("must be a string, or a list of strings and token ids")
    parts: Parts = []
    for kind, group in groupby(prompt, type):
        run = list(group)
        parts += map(_text, run) if kind is str else [_ids(run)]
    return parts


def _several(prompts: Any) -> list[Parts]:
    """A list with no token id of its own is a list of prompts."""
    is_several = isinstance(prompts, list) and prompts and all(isinstance(each, str | list) for each in prompts)
    return [_parts(prompt) for prompt in (prompts if is_several else [prompts])]


TokenIds = Annotated[list[int], PlainValidator(_ids)]
Prompt = Annotated[Parts, PlainValidator(_parts)]
Prompts = Annotated[list[Parts], PlainValidator(_several)]


def check_ids(tokens: list[int], tokenizer: Tokenizer, field: str) -> list[int]:
    if tokens and not 0 <= min(tokens) <= max(tokens) < len(tokenizer):
        raise InvalidRequestError(f"{field}: a token id is outside the vocabulary of {len(tokenizer)}")
    return tokens


def encode(
    parts: Parts, tokenizer: Tokenizer, field: str, *, add_special: bool, parse_special: bool = True
) -> list[int]:
    tokens: list[int] = []
    for index, part in enumerate(parts):
        if isinstance(part, str):
            tokens += tokenizer.encode(part, add_special=add_special and index == 0, parse_special=parse_special)
        else:
            tokens += check_ids(part, tokenizer, field)
    return tokens
