"""The sampler for code completion: it keeps the confident continuations, and ends early without one."""

from collections.abc import Sequence

import numpy as np

from llamasrv.sampling.candidates import Candidates, Floats, Tokens

_CONFIDENT = 0.2
_MOST_POOLED = 128  # pooling compares every pair


def infill(candidates: Candidates, pieces: Sequence[bytes], end_tokens: Tokens) -> Candidates:
    """`end_tokens` are those that may be drawn, in ascending order."""
    probabilities = candidates.probabilities()
    is_end = np.isin(candidates.ids, end_tokens)
    if 3 * len(candidates) * probabilities[is_end].sum() > probabilities[~is_end].sum():
        return candidates.where(is_end)

    likeliest = candidates.best(_MOST_POOLED)
    ranked = likeliest.ids[likeliest.ranking()]
    positions = candidates.ids.searchsorted(ranked)
    probabilities[positions] = _pool_prefixes([pieces[token] for token in ranked.tolist()], probabilities[positions])

    confident = ~is_end & (probabilities >= _CONFIDENT)
    if confident.any():
        fair_share = probabilities[confident | is_end].sum() / (np.count_nonzero(confident) + 1)
        return candidates.where(is_end | (confident & (probabilities >= fair_share)))
    if is_end.any():
        return candidates.where(is_end).best(1)
    return Candidates(end_tokens[:1], np.zeros(1)) if len(end_tokens) else candidates.best(1)


def _pool_prefixes(pieces: list[bytes], probabilities: Floats) -> list[float]:
    """Where one piece starts another they are the same guess, so the likelier takes the probability of both."""
    pooled: list[float] = probabilities.tolist()
    for short, prefix in enumerate(pieces):
        for long, piece in enumerate(pieces):
            if prefix and piece.startswith(prefix) and short != long and pooled[short] and pooled[long]:
                winner, loser = (long, short) if pooled[long] > pooled[short] else (short, long)
                pooled[winner] += pooled[loser]
                pooled[loser] = 0.0
    return pooled
