import numpy as np
import pytest

from llamasrv.sampling.sampler import Sampler
from llamasrv.sampling.settings import SamplingSettings


class Words:
    """A vocabulary that encodes by longest match."""

    def __init__(self, pieces, end_tokens):
        self.pieces = pieces
        self.end_tokens = frozenset(end_tokens)

    def __len__(self):
        return len(self.pieces)

    def encode(self, text, *, add_special=False, parse_special=True):
        rest, tokens = text.encode(), []
        while rest:
            piece = max(filter(rest.startswith, self.pieces), key=len)
            tokens.append(self.pieces.index(piece))
            rest = rest[len(piece) :]
        return tokens


@pytest.fixture
def make_sampler():
    """`vocabulary` is a list of pieces or a size."""

    def make(vocabulary, prompt=(), n_ctx=512, end_tokens=(), **fields):
        pieces = [b"<%d>" % token for token in range(vocabulary)] if isinstance(vocabulary, int) else vocabulary
        return Sampler(SamplingSettings(**{"seed": 1} | fields), Words(pieces, end_tokens), prompt, n_ctx)

    return make


@pytest.fixture
def after(make_sampler):
    """The probability of each token after the samplers that `fields` turn on, with all others off."""

    def probabilities(logits, pieces=None, **fields):
        off = {"temperature": 1, "top_k": 0, "top_p": 1, "min_p": 0, "n_probs": len(logits)}
        draw = make_sampler(pieces or len(logits), **off | fields).sample(np.array(logits, np.float32))
        survivors = dict(draw.top_probs)
        return np.array([survivors.get(token, 0.0) for token in range(len(logits))])

    return probabilities
