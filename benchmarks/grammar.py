"""What a constraint adds to a decode step, in CPU time of all threads. It replays a valid text through each."""

import argparse
import json
import time
from pathlib import Path
from typing import Any

import numpy as np

from llamasrv.cache.sequence import Sequence
from llamasrv.cache.window import Window, pages_for
from llamasrv.config import Config
from llamasrv.engine.loading import LoadedModel, load_model
from llamasrv.grammar.constraint import Constraint
from llamasrv.grammar.settings import GrammarSettings, vocabulary_of
from llamasrv.sampling.sampler import Sampler
from llamasrv.sampling.settings import SamplingSettings
from llamasrv_kernels.backend import Batch

_WINDOW = 512
PROSE = "the tide turned and by night they had hauled in a poor catch of fish while wind rose over cold water"
DOCUMENT = json.dumps({"boats": [{"name": f"Gull {n}", "crew": 3 * n, "log": PROSE} for n in range(4)]})
BOAT = {"name": {"type": "string", "maxLength": 40}, "crew": {"type": "integer"}, "log": {"type": "string"}}
VALUE = r"""
value  ::= object | "[" blank (value ("," blank value)*)? "]" blank | (string | "-"? [0-9]+ | "true" | "null") blank
object ::= "{" blank (pair ("," blank pair)*)? "}" blank
pair   ::= string blank ":" blank value
string ::= "\"" ([^"\\\x00-\x1F] | "\\" (["\\/bfnrt] | "u" [0-9a-f]{4}))* "\""
blank  ::= [ \n]{0,20}
"""
CASES: dict[str, tuple[dict[str, Any], str]] = {
    "a schema": ({"json_schema": {"properties": {"boats": {"items": {"properties": BOAT}}}}}, DOCUMENT),
    "any JSON": ({"json_schema": {}}, DOCUMENT),
    "GBNF, JSON": ({"grammar": "root ::= object" + VALUE}, DOCUMENT),
    "GBNF, lines": ({"grammar": r'root ::= ("- " [^\n]+ "\n")+'}, f"- {PROSE}\n" * 6),
    "GBNF, words": ({"grammar": 'root ::= [a-z]+ (" " [a-z]+)*'}, " ".join([PROSE] * 6)),
    "before </think>": ({"json_schema": {}, "constrain_after": "</think>"}, PROSE * 6),
    "GBNF, by character": ({"grammar": 'root ::= "(" root ")" | [a-z ]+ "er"'}, PROSE),
    "GBNF, rival strings": ({"grammar": r'root ::= "{\"boats\": " value (",\"more\":" value)? "}"' + VALUE}, DOCUMENT),
}


def replay(model: LoadedModel, tokens: list[int], constraint: Constraint | None) -> tuple[float, float]:
    """Mean milliseconds in the back end, and in choosing a token."""
    sampler = Sampler(SamplingSettings.model_validate({}), model.tokenizer, [], _WINDOW)
    sequence, spent = Sequence(np.array(tokens, np.int32), Window(_WINDOW, 4)), np.zeros(2)
    sequence.pages = {page: page for page in range(pages_for(_WINDOW))}
    for token in tokens:
        sequence.add_rows(batch := Batch(outputs=[0]), [token])
        sequence.advance(1)
        started = time.process_time()
        logits = model.engine.backend.run(batch).logits[0]
        evaluated = time.process_time()
        sampler.sample(logits, constraint.mask.result() if constraint else None)
        if constraint:
            constraint.accept(token)
            constraint.mask.result()
        spent += np.diff([started, evaluated, time.process_time()])
    evaluating, choosing = 1000 * spent / len(tokens)
    return evaluating, choosing


def measure(model: LoadedModel, fields: dict[str, Any], text: str) -> tuple[float, float, float]:
    """Milliseconds to compile, for a step without the constraint, and that the constraint adds to one."""
    tokens, started = model.tokenizer.encode(text), time.process_time()
    grammar = GrammarSettings.model_validate(fields).compiled(model.tokenizer)
    compiling = 1000 * (time.process_time() - started)
    assert grammar
    evaluating, choosing = replay(model, tokens, None)
    return compiling, evaluating + choosing, replay(model, tokens, Constraint(grammar))[1] - choosing


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    model = load_model(parser.parse_args().model, Config(threads=1, ctx_size=_WINDOW))
    vocabulary_of(model.tokenizer)
    print(f"{'constraint':20} {'compile ms':>10} {'step ms':>8} {'added ms':>9} {'share':>7}")
    for name, (fields, text) in CASES.items():
        compiling, step, added = measure(model, fields, text)
        print(f"{name:20} {compiling:10.1f} {step:8.2f} {added:9.2f} {added / step:7.1%}")


if __name__ == "__main__":
    main()
