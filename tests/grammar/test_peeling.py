"""A wide class beside fixed texts that start as it can."""

import random
import re
from itertools import product

import pytest

from llamasrv.grammar.gbnf import Gbnf
from llamasrv.grammar.lark import to_lark
from llamasrv.grammar.settings import vocabulary_of
from tests.grammar.test_language import LONGEST, SYMBOLS, accepted
from tests.support.grammars import TOKENIZER, compiled

TEXTS = ["".join(symbols) for length in range(LONGEST + 1) for symbols in product(SYMBOLS, repeat=length)]
STEPS = ["[^c]", '([^bc] | "b" [ab])', '([^cé] | "é"+)', '([^c] | "ca")', '([^ac] | "a"?)']


@pytest.mark.parametrize("seed", range(40))
def test_the_language_is_kept(seed):
    rng = random.Random(seed)
    wide = STEPS[seed % len(STEPS)] + rng.choice(["*", "+", "{2,}", "{0,2}", "{1,3}"])
    rivals = [f'"{"".join(rng.choices("abé", k=rng.randint(1, 3)))}"{rng.choice(["", "", "+"])}' for _ in range(3)]
    options = [f'{wide} "c"', *rivals]
    patterns = (re.sub('"(.*?)"', r"(\1)", option).replace("[^", "[^T").replace(" ", "") for option in options)
    expected = set(filter(re.compile(f"({'|'.join(patterns)})T").fullmatch, TEXTS))
    gbnf = "root ::= " + " | ".join(f"{option} <think>" for option in options)
    assert accepted(compiled(grammar=gbnf)) == expected, gbnf


def test_a_string_stays_the_lexers_beside_fixed_keys():
    gbnf = r"""root ::= "{" pair ("," pair)* "}"
        pair ::= "\"name\":" string | "\"note\":" root | "\"age\":" [0-9]+ | string ":" (string | root)
        string ::= "\"" ([^"\\] | "\\" ["\\n])* "\""
    """
    lines = to_lark(Gbnf(gbnf, vocabulary_of(TOKENIZER)).rules).splitlines()
    assert {line[0] for line in lines if "10ffff" in line} == {"L"}
