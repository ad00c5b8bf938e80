"""What sets one architecture apart from the others."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Family:
    adjacent_rotary_pairs: bool


FAMILIES = {
    "llama": Family(adjacent_rotary_pairs=True),
    "qwen2": Family(adjacent_rotary_pairs=False),
}
