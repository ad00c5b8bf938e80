"""Fits the context and the cache to the settings and to the memory that is free."""

from llamasrv.cache.window import Window, pages_for
from llamasrv.config import Config
from llamasrv.engine.draft.policy import MOST_STREAMS
from llamasrv.engine.loop import EngineLimits
from llamasrv.errors import ModelError
from llamasrv.logs import log
from llamasrv_kernels.backend import PAGE_TOKENS, Capacity
from llamasrv_kernels.cache_types import CacheTypes

_DEFAULT_SLOTS = 4
_MIB = 1 << 20
_HEADROOM = 256 * _MIB  # for buffers, requests and the compiler


def cache_types(config: Config) -> CacheTypes:
    return CacheTypes(config.cache_type_k, config.cache_type_v)


def size_engine(config: Config, trained_context: int, page_bytes: int, weight_bytes: int, free: int) -> EngineLimits:
    slots = config.parallel or _DEFAULT_SLOTS
    window = max(1, (config.ctx_size or trained_context) // (config.parallel or 1))
    rows = max(slots, min(config.batch_size, config.ubatch_size, slots * window))
    fitting = max(0, free - weight_bytes - _HEADROOM) * 9 // 10 // page_bytes

    def pages_per_slot() -> int:
        return Window.keeping(window, 0).most_pages(2**62, rows)

    if pages_per_slot() > fitting:
        largest = (fitting - (pages_per_slot() - pages_for(window))) * PAGE_TOKENS - PAGE_TOKENS
        if config.ctx_size or largest < PAGE_TOKENS:
            advice = f"use -c {largest * (config.parallel or 1)} or less" if largest > 0 else "use a smaller model"
            raise ModelError(
                f"the weights ({weight_bytes // _MIB} MiB) and a context of {window} tokens "
                f"({pages_per_slot() * page_bytes // _MIB} MiB) do not fit in {free // _MIB} MiB "
                f"of free memory: {advice}"
            )
        window = largest
        log.warning("context lowered to fit memory", n_ctx=window, n_ctx_train=trained_context)
    pages = min(slots * pages_per_slot(), fitting)
    if pages < slots * pages_per_slot():
        log.warning("cache holds fewer windows than slots", n_windows=pages // pages_per_slot(), n_slots=slots)
    outputs = min(rows, slots + MOST_STREAMS * config.draft_max)
    idle_pages = pages if config.cache_ram < 0 else config.cache_ram * _MIB // page_bytes
    return EngineLimits(
        Capacity(rows, outputs, window, pages, cache_types(config)), slots, idle_pages, config.max_queue
    )
