"""Random grammars against their definition: every short text that each derives, found by brute force."""

import random

import pytest

from llamasrv.grammar import lexemes
from tests.support.grammars import END, THINK, TOKENIZER, WORDS, compiled

LONGEST = 5
SYMBOLS = {**{letter: list(letter.encode()) for letter in "abcé"}, "T": [THINK]}
ATOMS = {
    **{'"a"': {"a"}, '"b"': {"b"}, '"c"': {"c"}, '"ab"': {"ab"}, r'"\x61\u00e9"': {"aé"}, '"bc"': {"bc"}, '""': {""}},
    **{"[ab]": set("ab"), "[a-c]": set("abc"), "[^a]": set("bcé"), "[^b-é]": {"a"}, ".": set("abcé"), "[é]": {"é"}},
    **{"<think>": {"T"}, f"<[{THINK}]>": {"T"}},
}
COUNTS = {"*": (0, 9), "+": (1, 9), "?": (0, 1), "{2}": (2, 2), "{0,2}": (0, 2), "{2,}": (2, 9), "{1,3}": (1, 3)}
COUNTS |= {"{0}": (0, 0), "{1}": (1, 1)}
NAMES = ("root", "x", "y-2")


def joined(heads, tails):
    fitting = [[tail for tail in tails if len(tail) <= room] for room in range(LONGEST + 1)]
    return {head + tail for head in heads for tail in fitting[LONGEST - len(head)]}


def expression(rng, depth, kind=None):
    """Its GBNF, and a function from the texts of the rules to its own."""
    kind = kind or rng.choice(["atom", "atom", "call"] + ["sequence", "sequence", "choice", "repeat"] * depth)
    if kind == "atom":
        atom = rng.choice(list(ATOMS))
        return atom, lambda rules: ATOMS[atom]
    if kind == "call":
        name = rng.choice(NAMES)
        return name, lambda rules: rules[name]
    (left, of_left), (right, of_right) = expression(rng, depth - 1), expression(rng, depth - 1)
    if kind == "sequence":
        return f"({left} # why\n {right})", lambda rules: joined(of_left(rules), of_right(rules))
    if kind == "choice":
        return f"({left} | {right})", lambda rules: of_left(rules) | of_right(rules)
    sign = rng.choice(list(COUNTS))

    def repeated(rules):
        once, powers = of_left(rules), [{""}]
        for _ in range(min(COUNTS[sign][1], LONGEST)):
            powers.append(joined(powers[-1], once))
        return set().union(*powers[COUNTS[sign][0] :])

    return left + sign, repeated


def random_grammar(seed):
    """Each rule has an atom as one option, so that none is a dead end."""
    rng = random.Random(seed)
    rules = {name: (*expression(rng, 3, "sequence"), rng.choice(list(ATOMS))) for name in NAMES}
    body, of_body, atom = rules["root"]
    if seed % 4:  # most grammars should be recursive, for the others are a single lexeme
        rules["root"] = (
            f'{body} | "c" root "c"',
            lambda texts: of_body(texts) | joined(joined("c", texts["root"]), "c"),
            atom,
        )
    texts, before = {name: set() for name in NAMES}, None
    while texts != before:
        before, texts = texts, {name: of(texts) | ATOMS[atom] for name, (_, of, atom) in rules.items()}
    return "\n".join(f"{name} ::= {body} | {atom}" for name, (body, _, atom) in rules.items()), texts["root"]


def accepted(grammar):
    """Every short text that the masks lead to. A token of several letters must be allowed just where they are."""
    matcher, found, reached, masks = grammar.matcher(), set(), set(), {}

    def visit(text, matcher):
        reached.add(text)
        mask = masks[text] = grammar.mask(matcher)
        found.update([text] if mask[END] else [])
        for symbol, tokens in SYMBOLS.items() if len(text) < LONGEST else ():
            if mask[tokens[0]] and (following := matcher.deep_copy()).consume_tokens(tokens):
                visit(text + symbol, following)

    visit("", matcher)
    for word in WORDS[:5]:
        [token] = TOKENIZER.encode(word)
        assert all(masks[text][token] == (text + word in reached) for text in reached if len(text + word) <= LONGEST)
    return found


@pytest.mark.parametrize("seed", range(80))
def test_the_language_is_the_grammars(seed, monkeypatch):
    if seed % 10 == 0:
        monkeypatch.setattr(lexemes, "_MOST_EFFORT", 0)
    gbnf, texts = random_grammar(seed)
    assert accepted(compiled(grammar=gbnf)) == texts, gbnf
