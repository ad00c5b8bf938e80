"""The frequencies of rotary position embeddings."""

from dataclasses import dataclass

import numpy as np

from llamasrv.errors import ModelError
from llamasrv.model.parts import Parts
from llamasrv_kernels.plan import read_floats


@dataclass(frozen=True)
class RopeOverrides:
    """Zero takes the value from the file."""

    base: float = 0
    scale: float = 0


def rope_frequencies(parts: Parts, head_size: int, overrides: RopeOverrides) -> tuple[float, ...]:
    rotated = parts.count("rope.dimension_count", head_size)
    if rotated % 2 or rotated > head_size:
        raise ModelError(f"{rotated} rotary dimensions do not fit, in pairs, a head of size {head_size}")
    scaling = parts.text("rope.scaling.type", "linear")
    if scaling not in ("none", "linear"):
        raise ModelError(f"rope scaling {scaling!r:.40} is not supported, only linear")
    factor = parts.number("rope.scaling.factor", 0) or parts.number("rope.scale_linear", 0) or 1
    scale = overrides.scale or (1 if scaling == "none" else 1 / factor)
    base = overrides.base or parts.number("rope.freq_base", 10000)
    divisors = parts.optional_tensor("rope_freqs.weight", rotated // 2)
    with np.errstate(all="ignore"):
        frequencies = scale * base ** (-np.arange(0, rotated, 2) / rotated) / (read_floats(divisors) if divisors else 1)
    if not np.isfinite(frequencies).all():
        raise ModelError("the rope base, scale and rope_freqs give frequencies that are not finite")
    return tuple(frequencies.tolist())
