import pytest

from llamasrv.errors import InvalidRequestError, NotSupportedError
from tests.support.grammars import END, THINK, TOKENIZER, allowed_after, compiled

EVERY = set(range(len(TOKENIZER.pieces)))


def tokens(*pieces):
    return [token for piece in pieces for token in TOKENIZER.encode(piece)]


def lazy(gbnf, *words, **fields):
    triggers = [{"type": 1, "value": word} if isinstance(word, str) else {"type": 0, "token": word} for word in words]
    return compiled(grammar=gbnf, grammar_lazy=True, grammar_triggers=triggers, **fields)


@pytest.mark.parametrize(
    ("fields", "start"),
    [({"constrain_after": "<go>"}, ""), ({"grammar_triggers": [{"type": 1, "value": "<go>"}]}, "<go>")],
)
def test_anything_goes_until_a_word_however_it_is_split(fields, start):
    grammar = compiled(grammar=f'root ::= "{start}az"', grammar_lazy=bool(start), **fields)
    assert allowed_after(grammar, []) == allowed_after(grammar, b"<go <\xffx") == EVERY - {*tokens("x<go>b")}
    assert allowed_after(grammar, b"<<go") == EVERY - {*tokens("x<go>b", ">b")}
    assert allowed_after(grammar, b"<<go>") == set(b"a")
    assert allowed_after(grammar, tokens("<go", ">a")) == allowed_after(grammar, tokens("x<go>a")) == set(b"z")
    assert allowed_after(grammar, tokens("x<go>a", "z")) == {END}


@pytest.mark.parametrize("trigger", [THINK, "<think>"])
@pytest.mark.parametrize("gbnf", ['root ::= <think> "z"', 'root ::= "<think>z"'])
def test_a_control_token_can_be_the_trigger(gbnf, trigger):
    assert allowed_after(lazy(gbnf, trigger), [*b"no", THINK]) == set(b"z")


def test_the_constraint_can_start_after_a_control_token():
    assert allowed_after(compiled(grammar='root ::= "z"', constrain_after="<think>"), [*b"a", THINK]) == set(b"z")


def test_a_trigger_counts_only_after_the_text_that_must_come_first():
    grammar = lazy('root ::= "az"', "a", constrain_after="<go>")
    assert END in allowed_after(grammar, b"a<go>b")
    assert allowed_after(grammar, b"a<go>ba") == allowed_after(grammar, tokens("x<go>a")) == set(b"z")


def test_triggers_count_only_for_a_lazy_grammar():
    assert allowed_after(compiled(grammar='root ::= "z"', grammar_triggers=[{"type": 1, "value": "q"}]), []) == set(
        b"z"
    )


@pytest.mark.parametrize("triggers", [(), ("",), (9999,), ("q",), (THINK,)])
def test_a_lazy_grammar_needs_triggers_with_which_it_can_start(triggers):
    with pytest.raises(InvalidRequestError, match="grammar_triggers"):
        lazy('root ::= "a"', *triggers)


def test_patterns_are_refused_by_name():
    with pytest.raises(NotSupportedError, match="patterns"):
        compiled(grammar='root ::= "a"', grammar_lazy=True, grammar_triggers=[{"type": 2, "value": "a"}])
