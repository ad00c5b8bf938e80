"""Holds log lines to the published schema."""

import json
from pathlib import Path

from jsonschema import Draft202012Validator, validators

FILE = Path(__file__).parents[2] / "docs" / "logs.schema.json"
SCHEMA = json.loads(FILE.read_bytes())
EVENTS = {event["properties"]["message"]["const"]: event for event in SCHEMA["oneOf"]}

# JSON Schema takes 1.0 for an integer, and a typed index does not.
_WHOLE = Draft202012Validator.TYPE_CHECKER.redefine("integer", lambda _, value: type(value) is int)
VALIDATOR = validators.extend(Draft202012Validator, type_checker=_WHOLE)(SCHEMA)
_valid_shapes = set()


def faults_in(line):
    """Validation takes a millisecond. The schema bounds no number, so one line answers for all that differ in those."""
    event = json.loads(line)
    shape = repr([(key, type(value) if isinstance(value, int | float) else value) for key, value in event.items()])
    if shape in _valid_shapes:
        return []
    if event.get("message") not in EVENTS:
        return [f"{FILE.name} has no such event: {line[:500]}"]
    errors = VALIDATOR.evolve(schema=EVENTS[event["message"]]).iter_errors(event)
    if not (faults := [f"{FILE.name}: {error.message}: {line[:500]}" for error in errors]):
        _valid_shapes.add(shape)
    return faults
