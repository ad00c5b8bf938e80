"""The default chain in one compiled call. After a step the processor's caches are cold, and NumPy's calls dear."""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from llamasrv.sampling.candidates import TINY, Mask, bounded
from llamasrv.sampling.settings import SamplingSettings
from llamasrv_kernels.jit import kernel

_MOST_CANDIDATES = 128
_RUN = 64
_PLAIN = SamplingSettings.model_validate({})
_OTHER_SAMPLERS = (
    *("samplers", "repeat_penalty", "presence_penalty", "frequency_penalty", "dry_multiplier", "top_n_sigma"),
    *("typical_p", "tfs_z", "min_keep", "xtc_probability", "dynatemp_range", "mirostat", "n_probs"),
)
NOT_FINITE = -1


class Usual(NamedTuple):
    top_k: int
    top_p: float
    least_gap: float
    temperature: float


def as_usual(settings: SamplingSettings) -> Usual | None:
    """None unless top-k, top-p, min-p, temperature and bans are all that `settings` use."""
    if any(getattr(settings, name) != getattr(_PLAIN, name) for name in _OTHER_SAMPLERS):
        return None
    if any(bias is not False for _, bias in settings.logit_bias):
        return None
    if settings.temperature <= 0:
        return Usual(1, 1.0, -math.inf, 1.0)
    least_gap = math.log(settings.min_p) if settings.min_p > 0 else -math.inf
    usual = Usual(settings.top_k, float(settings.top_p), least_gap, float(bounded(settings.temperature, TINY)))
    return usual if 0 < usual.top_k <= _MOST_CANDIDATES else None


@kernel
def rank_best(logits: NDArray[np.float32], allowed: Mask, ids: NDArray[np.int64], top_k: int) -> int:
    """Put the best tokens in `ids`, in order, and give their number."""
    count, floor = 0, np.float32(-np.inf)
    for start in range(0, len(logits), _RUN):
        size, finite, promising = min(_RUN, len(logits) - start), True, False
        for offset in range(size):  # no branches, so it compiles to vector code
            logit = logits[np.uintp(start + offset)]
            finite &= abs(logit) < np.float32(np.inf)
            promising |= logit > floor
        if not finite:
            return NOT_FINITE
        for token in range(start, start + size * promising):
            if logits[token] > floor and allowed[token]:
                count = min(count + 1, top_k)
                place = count - 1
                while place and logits[ids[place - 1]] < logits[token]:
                    ids[place] = ids[place - 1]
                    place -= 1
                ids[place] = token
                floor = logits[ids[count - 1]] if count == top_k else floor
    return count


@kernel
def draw_usual(
    logits: NDArray[np.float32],
    allowed: Mask,
    ids: NDArray[np.int64],
    chance: float,
    top_k: int,
    top_p: float,
    least_gap: float,
    temperature: float,
) -> int:
    """The token that the chain would draw, or `NOT_FINITE`. `ids` is scratch for `top_k` tokens."""
    count = rank_best(logits, allowed, ids, top_k)
    if count == NOT_FINITE:
        return NOT_FINITE
    best, total, mass, kept = np.float64(logits[ids[0]]), 0.0, 0.0, 0
    for place in range(count):
        total += math.exp(logits[ids[place]] - best)
    while kept < count and logits[ids[kept]] - best >= least_gap and (not kept or mass < top_p or top_p >= 1):
        mass += math.exp(logits[ids[kept]] - best) / total
        kept += 1
    total = 0.0
    for place in range(kept):  # the draw goes through the survivors in order of id
        total += math.exp((logits[ids[place]] - best) / temperature)
        while place and ids[place - 1] > ids[place]:
            ids[place - 1], ids[place] = ids[place], ids[place - 1]
            place -= 1
    left = chance * total
    for place in range(kept - 1):
        left -= math.exp((logits[ids[place]] - best) / temperature)
        if left < 0:
            return int(ids[place])
    return int(ids[kept - 1])
