"""What sets one architecture apart from the others."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Sliding:
    """All but the last of every `period` layers attend to a window. A file's own settings replace these."""

    period: int
    window: int = 0
    rope_base: float = 0
    """If set, those layers have a plain rope of their own."""


@dataclass(frozen=True)
class Family:
    adjacent_rotary_pairs: bool = False
    fused: bool = False
    """Whether queries, keys and values share one matrix, and gate and up another."""
    head_norms: bool = False
    """Whether each query and key head is normed."""
    post_norms: bool = False
    """Whether what a layer adds to the hidden state is normed first."""
    centered_norms: bool = False
    scaled_embeddings: bool = False
    activation: Literal["silu", "gelu"] = "silu"
    gated: bool = True
    experts: bool = False
    """Whether a file may be a mixture of experts."""
    sliding: Sliding | None = None
    attention_cap: float = 0
    logit_cap: float = 0
    layers_scaled_by_width: int = 0
    """Gemma's 27B models scale scores by width over heads. Only their number of layers tells a file's reader so."""


FAMILIES = {
    "llama": Family(adjacent_rotary_pairs=True, experts=True),
    "qwen2": Family(),
    "qwen3": Family(head_norms=True),
    "qwen3moe": Family(head_norms=True, experts=True),
    "gemma2": Family(
        post_norms=True,
        scaled_embeddings=True,
        activation="gelu",
        sliding=Sliding(period=2, window=4096),
        attention_cap=50,
        logit_cap=30,
        layers_scaled_by_width=46,
    ),
    "gemma3": Family(
        head_norms=True,
        post_norms=True,
        scaled_embeddings=True,
        activation="gelu",
        sliding=Sliding(period=6, rope_base=10000),
        layers_scaled_by_width=62,
    ),
    "phi3": Family(fused=True),
    "starcoder2": Family(centered_norms=True, activation="gelu", gated=False),
}
