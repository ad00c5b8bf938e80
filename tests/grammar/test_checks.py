"""Checks of single tokens, against masks."""

import itertools
import random
from types import SimpleNamespace
from unittest.mock import Mock

import pytest

from llamasrv.grammar import constraint as module
from llamasrv.grammar.constraint import Constraint
from tests.grammar.test_language import random_grammar
from tests.support.grammars import CONTROL, END, SCHEMAS, THINK, TOKENIZER, compiled

CASES = [
    *({"grammar": random_grammar(seed)[0]} for seed in range(40)),
    *({"json_schema": case.schema} for case in SCHEMAS),
    {"grammar": f'root ::= "a" !<think> (<[{END}]> | <[97,{CONTROL}]> "b" | "ab")'},
    {"grammar": 'root ::= "<ctl>" <think> "<think>"? "a"', "preserved": [CONTROL, THINK]},
    {"grammar": 'root ::= "<ctl>" <think> "<think>"? "a"'},
    {"grammar": 'root ::= "ab"*', "constrain_after": ">"},
]


def tick(monkeypatch, seconds):
    clocks = SimpleNamespace(perf_counter=itertools.count(0, seconds).__next__, thread_time=lambda: 0)
    monkeypatch.setattr(module, "time", clocks)


@pytest.mark.parametrize("case", range(len(CASES)))
def test_checks_agree_with_masks(case, monkeypatch):
    tick(monkeypatch, 0)
    grammar, rng, everything = compiled(**CASES[case]), random.Random(case), range(len(TOKENIZER.pieces))
    for _ in range(4):
        checked, masked = Constraint(grammar), Constraint(grammar)
        for _ in range(12):
            mask = masked.mask.result()
            allowed = list(everything) if mask is None else mask.nonzero()[0].tolist()
            assert not checked.is_deferred or list(filter(checked.check, everything)) == allowed
            if (token := rng.choices(allowed, [1 if each < END else 30 for each in allowed])[0]) == END:
                break
            checked.mask.result()
            checked.accept(token, may_defer=True)
            masked.accept(token)
            assert checked.is_deferred or "constrain_after" in CASES[case]


@pytest.mark.parametrize("case", range(0, len(CASES), 5))
def test_parsing_without_the_gil_gives_the_same_masks(case):
    grammar, rng = compiled(**CASES[case]), random.Random(case)
    plain, freed = grammar.matcher(), grammar.matcher()
    for _ in range(12):
        mask = grammar.mask(plain)
        assert (grammar.mask(freed) == mask).all()
        if (token := rng.choice(mask.nonzero()[0].tolist())) == END:
            break
        plain.consume_tokens([token])
        module.consume_without_gil(freed, [token], grammar.vocabulary.trie)


def deferrals(constraint, count):
    for _ in range(count):
        constraint.accept(ord("a"), may_defer=True)
        yield constraint.is_deferred
        constraint.mask.result()


def test_slow_checks_give_way_to_masks_for_a_while(monkeypatch):
    tick(monkeypatch, 0.0004)
    constraint = Constraint(compiled(grammar='root ::= "a"+'))
    assert all(deferrals(constraint, 1))
    assert [constraint.check(ord("a")) for _ in range(2)] == [True, None]
    constraint.start_mask()
    assert constraint.mask.result().nonzero()[0].tolist() == [ord("a"), END, *TOKENIZER.encode("aa")]
    assert list(deferrals(constraint, 16)) == [False] * 15 + [True]


def test_a_mask_now_and_then_refuels_the_lexer(monkeypatch):
    tick(monkeypatch, 0.0009)
    assert list(deferrals(Constraint(compiled(grammar='root ::= "a"+')), 50)).count(False) == 2


def test_a_grammar_that_is_slow_to_parse_stays_off_the_callers_thread(monkeypatch):
    tick(monkeypatch, 1)
    constraint, consume = Constraint(compiled(grammar='root ::= "a"{40} "c"')), Mock(wraps=module.consume_without_gil)
    monkeypatch.setattr(module, "consume_without_gil", consume)
    assert not any(deferrals(constraint, 40))
    assert consume.call_count == 39
    assert constraint.mask.result().nonzero()[0].tolist() == [ord("c")]
