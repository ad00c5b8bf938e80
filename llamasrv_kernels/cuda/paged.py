"""How the cache lies on a card: [layer][page][key head], each a *slab* of keys and then values.

Both go by blocks of 32 dimensions. A block of keys is [token][dimension] and one of values [dimension][token],
which is how tensor cores take each. In q8_0 a block ends with a step for each token.

Values are always finite, since attention multiplies those that it hides by zero. A token whose values are not
finite has keys of NaN instead.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from llamasrv_kernels.backend import PAGE_TOKENS, PageImage
from llamasrv_kernels.cache_types import BLOCK, CacheType, CacheTypes
from llamasrv_kernels.plan import Heads

STEPS = BLOCK * PAGE_TOKENS
"""Their offset in a q8_0 block."""


def _block(kind: CacheType) -> np.dtype[np.void]:
    if kind == "f16":
        return np.dtype([("cells", np.float16, (BLOCK, PAGE_TOKENS))])
    return np.dtype([("cells", np.int8, (BLOCK, PAGE_TOKENS)), ("steps", np.float32, PAGE_TOKENS)])


def block_bytes(kind: CacheType) -> int:
    return _block(kind).itemsize


class Layer(NamedTuple):
    """One layer's cache and heads, as kernels take them."""

    slabs: int
    key_heads: int
    query_heads: int
    size: int


@dataclass(frozen=True)
class Slab:
    blocks: int
    types: CacheTypes

    @classmethod
    def of(cls, heads: Heads, types: CacheTypes) -> "Slab":
        return cls(-(-heads.size // BLOCK), types)

    def __str__(self) -> str:
        return f"{self.blocks}_{self.types.keys}_{self.types.values}"

    @property
    def dtype(self) -> np.dtype[np.void]:
        return np.dtype([(name, _block(kind), (self.blocks,)) for name, kind in self.types._asdict().items()])

    @property
    def values_start(self) -> int:
        return self.blocks * block_bytes(self.types.keys)

    @property
    def size(self) -> int:
        return self.dtype.itemsize


def image_views(slabs: NDArray[np.void]) -> PageImage:
    """A page's slabs, [layer, head], seen in the order of a page image."""
    views = {}
    for side, order in (("keys", (0, 3, 1, 2, 4)), ("values", (0, 4, 1, 2, 3))):
        views[f"{side}.cells"] = slabs[side]["cells"].transpose(order)
        if "steps" in (slabs[side].dtype.names or ()):
            views[f"{side}.steps"] = slabs[side]["steps"].transpose(0, 3, 1, 2)
    return views


def fill_slabs(slabs: NDArray[np.void], image: PageImage) -> None:
    views = image_views(slabs)
    for name, view in views.items():
        view[:] = image[name]
    keys, values = (views.get(f"{side}.steps", views[f"{side}.cells"]) for side in ("keys", "values"))
    is_spoilt = ~np.isfinite(values).reshape(*values.shape[:3], -1).all(axis=-1)
    keys[is_spoilt], values[is_spoilt] = np.nan, 0
