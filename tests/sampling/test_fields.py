import json

import pytest
from pydantic import ValidationError

from llamasrv.fields import Boolean, Fields, Integer, Number, Text


class Body(Fields):
    count: Integer = 7
    ratio: Number = 0.5
    flag: Boolean = True
    text: Text = ""


@pytest.mark.parametrize(
    ("name", "sent", "expected"),
    [
        ("count", "40.0", 40),
        ("count", "-1", -1),
        ("count", "1" + "0" * 40, 10**40),
        ("count", "null", 7),
        ("ratio", "2", 2.0),
        ("ratio", "1e308", 1e308),
        ("flag", "0", False),
        ("flag", "1", True),
        ("flag", "false", False),
        ("text", r'"a\ud83d"', "a\ufffd"),
        ("text", r'"\ude00\ud83d\ude00"', "\ufffd😀"),
    ],
)
def test_accepted(name, sent, expected):
    value = getattr(Body.model_validate({name: json.loads(sent), "unknown\ud83d": 1}), name)
    assert (value, type(value)) == (expected, type(expected))


@pytest.mark.parametrize(
    ("name", "sent"),
    [("count", sent) for sent in ("40.5", '"40"', "true", "NaN", "Infinity", "[]")]
    + [("ratio", sent) for sent in ('"0.5"', "true", "NaN", "-Infinity", "1e999", "1" + "0" * 400)]
    + [("flag", sent) for sent in ("2", '"true"', "0.5", "[]")]
    + [("text", sent) for sent in ("12345", '["secret"]')],
    ids=lambda value: value[:12],
)
def test_refused_once_at_the_field(name, sent):
    with pytest.raises(ValidationError) as caught:
        Body.model_validate({name: json.loads(sent)})
    assert [error["loc"] for error in caught.value.errors()] == [(name,)]
    assert "input_value" not in str(caught.value)


def test_frozen():
    with pytest.raises(ValidationError, match="frozen"):
        Body().count = 1
