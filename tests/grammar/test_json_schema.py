import json
import random
import subprocess
import sys
from pathlib import Path

import jsonschema
import pytest

from llamasrv.errors import InvalidRequestError
from llamasrv.grammar.constraint import Constraint
from tests.support.grammars import END, SCHEMAS, accepts, compiled


@pytest.mark.parametrize("case", SCHEMAS, ids=lambda case: json.dumps(case.schema)[:60])
def test_what_a_schema_allows(case):
    grammar = compiled(json_schema=case.schema)
    assert [text for text in case.allowed + case.forbidden if accepts(grammar, text)] == case.allowed


@pytest.mark.parametrize("case", [case for case in SCHEMAS if case.is_standard], ids=lambda case: str(case.schema)[:60])
def test_any_way_through_the_masks_gives_a_valid_value(case):
    grammar, rng, ended = compiled(json_schema=case.schema), random.Random(0), 0
    for _ in range(8):
        constraint, text = Constraint(grammar), b""
        while len(text) < 300 and not (mask := constraint.mask.result())[END]:
            allowed = mask[:END].nonzero()[0].tolist()
            [token] = rng.choices(allowed, [30 if byte in b'"]},-1' else 1 for byte in allowed])
            constraint.accept(token)
            text += bytes([token])
        if mask[END]:
            ended += 1
            jsonschema.validate(json.loads(text), case.schema)
    assert ended


def chain(length):
    links = {str(n): {"properties": {"a": {"$ref": f"#/$defs/{n + 1}"}}} for n in range(length)}
    return {"$ref": "#/$defs/0", "$defs": links | {str(length): {"const": 1}}}


def test_a_long_chain_of_references_is_followed():
    assert accepts(compiled(json_schema=chain(370)), '{"a":' * 370 + "1" + "}" * 370)


def test_depth_is_safe_on_threads_whatever_their_default_stack():
    script = """
import threading
threading.stack_size(1 << 20)
from tests.grammar.test_json_schema import test_a_long_chain_of_references_is_followed as follow
(thread := threading.Thread(target=lambda: print(follow()))).start()
thread.join()
"""
    assert subprocess.check_output([sys.executable, "-c", script], cwd=Path(__file__).parents[2]) == b"None\n"


@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        ({"properties": {"a": {"type": "text"}}}, "#/properties/a/type: a type must be"),
        ({"anyOf": [{}, {"pattern": "^([A-Z]{2}$"}]}, "(?s)#/anyOf/1/pattern: .*unclosed group"),
        ({"pattern": "^(?=a)a$"}, "(?s)#/pattern: .*look-around"),
        ({"pattern": "a" * 400 + "("}, "#/pattern: unclosed group"),
        ({"items": {"$ref": "#/$defs/none"}}, r"#/items/\$ref: it refers to nothing"),
        ({"$ref": "other.json#/a"}, "only references within"),
        ({"properties": {"a": 3}}, "#/properties/a: a schema must be"),
        ({"properties": []}, "#/properties: the value has the wrong type"),
        ({"type": "integer", "minimum": 2, "maximum": 1}, "minimum"),
        ({"minimum": float("nan")}, "not finite"),
        ({"enum": []}, "Unsatisfiable"),
        ({"$ref": "#"}, "json_schema"),
        ({"allOf": [{"$ref": "#"}, {"type": "object"}]}, "combines with itself"),
        ({"allOf": [{"anyOf": [{"description": "a"}, {"const": "a" * 999}]}] * 40}, "too large"),
        ({"const": [0] * 5000}, "too large"),
        (chain(2000), "too deep"),
        ({"minLength": -1}, "^json_schema: Expected positive integer for 'minLength', got -1$"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_a_bad_schema_is_refused_with_its_place(schema, cause):
    with pytest.raises(InvalidRequestError, match=cause):
        compiled(json_schema=schema)


def test_an_object_can_have_about_a_thousand_optional_properties():
    def optional(count):
        return compiled(json_schema={"properties": {str(n): {"const": 1} for n in range(count)}})

    assert accepts(optional(990), '{"7":1}')
    with pytest.raises(InvalidRequestError, match="too many choices, or optional properties"):
        accepts(optional(1100), '{"7":1}')
