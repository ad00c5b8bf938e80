"""The sliding window: a sequence's first tokens, its head, and as many of its latest, its tail, as fit."""

from dataclasses import dataclass

from llamasrv_kernels.backend import PAGE_TOKENS

_LEAST_KEPT = 4  # models park their attention on the first tokens, and babble without them


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_TOKENS)


@dataclass(frozen=True)
class Window:
    size: int
    keep: int

    @classmethod
    def keeping(cls, size: int, n_keep: int) -> "Window":
        """Keep `n_keep` tokens, but leave a quarter of the window to slide."""
        return cls(size, min(max(n_keep, _LEAST_KEPT), size * 3 // 4))

    def tail_start(self, position: int) -> int:
        """The first position after the head that the token at `position` can see."""
        return max(self.keep, position + 1 - (self.size - self.keep))

    def most_pages(self, length: int, chunk: int) -> int:
        """The pages that a sequence can need at once, as it grows to `length` by up to `chunk` tokens a step."""
        # The head's end and the tail's start can each take a part of one more page.
        return min(pages_for(length), pages_for(self.size + chunk) + 2)
