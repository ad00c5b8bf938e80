"""The threads on which llguidance runs."""

import os
import threading
from concurrent.futures import ThreadPoolExecutor

from llguidance import LLExecutor, LLMatcher, LLTokenizer

# It recurses, on any thread, and the limits on depth need 8 MiB. Rust, or `ulimit -s unlimited`, would give a thread 2.
_STACK_BYTES = 16 << 20
threading.stack_size(_STACK_BYTES)
os.environ.setdefault("RUST_MIN_STACK", str(_STACK_BYTES))

MASK_THREADS = ThreadPoolExecutor(1024, "mask")  # they start when needed: a quick mask never waits behind a slow one


def consume_without_gil(matcher: LLMatcher, tokens: list[int], trie: LLTokenizer) -> None:
    """It lets go of the GIL only for two matchers or more, so this one is given an idle partner."""
    executor, partner = LLExecutor(1), LLMatcher(trie, "", log_level=0)
    for token in tokens:
        executor.consume_token_par([(matcher, token), (partner, token)])
