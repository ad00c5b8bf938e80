"""A vocabulary for tests of grammars, and ways to ask what a grammar allows."""

from typing import NamedTuple

from llamasrv.grammar.constraint import Constraint
from llamasrv.grammar.settings import GrammarSettings

END, THINK, CONTROL = 256, 257, 258
WORDS = ("ab", "ba", "abc", "aa", "bé", '":', '{"', "ing", ">a", ">b", "x<go>a", "x<go>b")


class Pieces:
    """A token for each byte, then an end token, two control tokens and some words."""

    pieces = (*(bytes([byte]) for byte in range(256)), b"</s>", b"<think>", b"<ctl>", *map(str.encode, WORDS))
    end_tokens = frozenset([END])

    def piece(self, token, *, special):
        return self.pieces[token] if special or token not in (END, THINK, CONTROL) else b""

    def encode(self, text):
        return [self.pieces.index(text.encode())] if text.encode() in self.pieces else list(text.encode())


TOKENIZER = Pieces()


def compiled(preserved=(), **fields):
    return GrammarSettings(**fields).compiled(TOKENIZER, preserved)


def allowed_after(grammar, tokens):
    """The tokens that may follow `tokens`, or None if the masks forbid one of those."""
    constraint = Constraint(grammar)
    for token in [*tokens, None]:
        mask = constraint.mask.result()
        if token is None:
            return set(range(len(TOKENIZER.pieces)) if mask is None else mask.nonzero()[0].tolist())
        if mask is not None and not mask[token]:
            break
        constraint.accept(token)
    return None


def accepts(grammar, text):
    return END in (allowed_after(grammar, text.encode() if isinstance(text, str) else text) or ())


class Case(NamedTuple):
    schema: dict
    allowed: list
    forbidden: list
    as_llamacpp: bool = True
    is_standard: bool = True
    """Whether all that it allows is valid."""


_A, _B = {"a": {"type": "integer"}}, {"b": {"type": "null"}}
_TREE = {"properties": {"k": {"items": {"$ref": "#/$defs/a~1b"}}}}
_ADDRESS = r"^(?!\.)(?!.*\.\.)[a-z.]+@[a-z]+\.[a-z]{2}$"
SCHEMAS = [
    Case({}, ["{}", '{"a": [1.5e3, "é\\n", null]}'], ["1", "[]", " {}", '{"a": "\n"}']),
    Case({"description": "any"}, ["1", "[]", '"a"'], ["", "a"]),
    Case({"properties": _A}, ["{}", '{"a":1}'], ['{"a":1,"c":1}', '{"a":1.5}', "1"]),
    Case({"type": "object", "properties": {}}, ["{}"], ['{"a":1}']),
    Case({"properties": _A, "additionalProperties": True}, ['{"a":1,"c":[]}'], ['{"c":1,"a":1}', '{"a":null}']),
    Case({"additionalProperties": {"type": "null"}}, ['{"c":null,"d":null}'], ['{"c":1}']),
    Case({"properties": _A | _B, "required": ["b"]}, ['{"b":null}', '{"b":null,"a":1}'], ['{"a":1,"b":null}', "{}"]),
    Case({"properties": _B | _A, "required": ["a", "b"]}, ['{"b":null,"a":1}'], ['{"a":1,"b":null}']),
    Case({"items": {"type": "null"}}, ["[ null ]", "[\n\n" + " " * 20 + "]"], ["[  ]", "[\n\n\n]", f"[\n{' ' * 21}]"]),
    Case({"items": {"type": "null"}, "minItems": 1, "maxItems": 2}, ["[null]"], ["[]", "[null,null,null]"]),
    Case({"prefixItems": [{"const": 1}, {"const": None}]}, ["[1, null]"], ["[1]", "[1,null,2]"]),
    Case({"items": [{"const": 1}]}, ["[1]"], ["[]", "[1,1]"], is_standard=False),
    Case({"type": ["string", "null"], "minLength": 1, "maxLength": 2}, ['"éé"', "null"], ['""', '"abc"']),
    Case({"type": "integer", "exclusiveMinimum": -2, "maximum": 12}, ["-1", "12"], ["-2", "13", "01"]),
    Case({"type": "integer"}, ["-" + "9" * 15], ["1" * 17]),
    Case({"enum": ["a", 1, None]}, ['"a"', "1", "null"], ['"b"']),
    Case({"oneOf": [{"type": "integer"}, {"type": "number"}]}, ["1", "1.5"], ["null"], is_standard=False),
    Case({"pattern": "^[A-Z]{2}-[0-9]+$"}, ['"AB-1"'], ['"AB-"', "1"]),
    Case({"format": "date"}, ['"2024-02-28"'], ['"2024-13-01"', "1"]),
    Case({"format": "uuid4"}, ['"123e4567-e89b-42d3-a456-426614174000"'], ['"123e4567"']),
    Case({"type": "string", "format": "colour", "x-note": 1, "nullable": True}, ['"a"'], ["null"]),
    Case({"items": {"const": 1}, "uniqueItems": True}, ["[1,1]"], ["[2]"], is_standard=False),
    Case({"allOf": [{"properties": _A, "required": ["a"]}, {"properties": _B}]}, ['{"a":1,"b":null}'], ['{"c":1}']),
    Case({"$ref": "#/definitions/n", "definitions": {"n": {"type": "null"}}}, ["null"], ["1"]),
    Case({"$ref": "#/$defs/a~1b", "$defs": {"a/b": _TREE}}, ['{"k":[{"k":[{}]}]}'], ['{"k":[1]}'], False),
    Case({"properties": {"a": {}}}, ['{"a":1}'], ['{"b":1}'], False),
    Case({"type": "object", "required": ["a"]}, ['{"a":1,"c":2}'], ["{}"], False),
    Case({"properties": _A, "oneOf": [{"properties": _B}]}, ['{"a":1,"b":null}'], ['{"c":1}'], False),
    Case({"type": "string", "maxLength": 1.0}, ['"a"'], ['"ab"'], False),
    Case({"type": "number", "minimum": 0.5, "maximum": 1}, ["0.75"], ["0.25"], False),
    Case({"pattern": r"\-\d"}, ['"a-1b"'], ['"-a"', '"-٣"'], False),
    Case({"format": "email", "pattern": _ADDRESS}, ['"a.b@c.de"'], ['".a@c.de"', '"a..b@c.de"', '"A@c.de"'], False),
    Case({"anyOf": [{"not": {}}, {"type": "null"}]}, ["null"], ["1", "{}"], False),
    Case({"properties": _A | {"b": {"not": {}}}}, ['{"a":1}'], ['{"b":1}'], False),
    Case({"type": "integer", "minimum": -(2**63), "maximum": 2**63 - 1}, [str(-(2**62))], [str(2**63)], False),
    Case({"type": "number", "exclusiveMinimum": -1.7e308, "exclusiveMaximum": 3.4e38}, ["-1.5"], ["4e38"], False),
    Case({"patternProperties": {"^x": {"const": 1}}, "additionalProperties": False}, ['{"xa":1}'], ['{"a":1}'], False),
]
