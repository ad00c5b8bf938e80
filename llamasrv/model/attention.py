"""A model's heads, and how far each of its layers sees."""

from dataclasses import dataclass, replace

from llamasrv.errors import ModelError
from llamasrv.model.parts import Parts
from llamasrv.model.rope import RopeOverrides, read_rope
from llamasrv_kernels.plan import Heads

_LARGEST_HEAD = 4096


@dataclass(frozen=True)
class AttentionSettings:
    heads: Heads
    sliding_heads: Heads
    context: int
    scale: float | None
    cap: float
    window: int = 0
    period: int = 1

    def window_of(self, layer: int) -> int:
        return 0 if self.period and (layer + 1) % self.period == 0 else self.window


def read_attention(parts: Parts, overrides: RopeOverrides) -> AttentionSettings:
    family, width, queries = parts.family, parts.count("embedding_length"), parts.count("attention.head_count")
    keys = parts.count("attention.head_count_kv", queries)
    size = parts.count("attention.key_length", width // queries)
    if queries % keys:
        raise ModelError(f"{queries} query heads cannot share {keys} key heads evenly")
    if size > _LARGEST_HEAD or parts.count("attention.value_length", size) != size:
        raise ModelError(f"key and value heads must have one size, of at most {_LARGEST_HEAD}")
    rope = read_rope(parts, size, overrides)
    heads = Heads(queries, keys, size, rope.frequencies, family.adjacent_rotary_pairs, rope.magnitude)
    scale = (queries / width) ** 0.5 if parts.count("block_count") == family.layers_scaled_by_width else None
    cap = parts.number("attn_logit_softcapping", family.attention_cap) if family.attention_cap else 0
    settings = AttentionSettings(heads, heads, rope.context, scale, cap)
    if not (sliding := family.sliding):
        return settings
    if sliding.rope_base:
        plain = RopeOverrides(parts.number("rope.freq_base_swa", sliding.rope_base), scaling="none")
        own = read_rope(parts, size, plain)
        heads = replace(heads, frequencies=own.frequencies, magnitude=own.magnitude)
    window = parts.count("attention.sliding_window", sliding.window, least=0)
    period = parts.count("attention.sliding_window_pattern", sliding.period, least=0)
    return replace(settings, sliding_heads=heads, window=window, period=period)
