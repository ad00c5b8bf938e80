"""Runs a list of stages on several threads, in one call that holds no GIL.

Threads claim items from each stage in turn, and wait for finished work, never for each other. So a thread that
wakes late, or loses its core between two items, delays nobody.
"""

import os
import threading
from collections.abc import Sequence
from typing import Any

import numpy as np
from numba.extending import register_jitable
from numpy.typing import NDArray

from llamasrv_kernels.cpu.memory import allocate, round_up
from llamasrv_kernels.cpu.native import atomic_add, atomic_load, call, pause, read, sched_yield, write
from llamasrv_kernels.cpu.stage import Stage
from llamasrv_kernels.jit import kernel

_FIELDS = ("function", "arguments", "parts", "tile_rows", "section", "waits", "rows", "items", "after")
_ENTRY = np.dtype([(name, np.int64) for name in _FIELDS])
_LINE = 128  # bytes between counters, so that no two share a cache line
_OPEN, _INSIDE, _DONE, _CLAIMED = range(0, 4 * _LINE, _LINE)  # _CLAIMED is the first of one for each stage
_SPINS_BEFORE_YIELDING = 200


@register_jitable
def _wait_until(counter: int, low: int, high: int) -> None:
    spins = 0
    while not low <= atomic_load(counter) <= high:
        spins += 1
        if spins < _SPINS_BEFORE_YIELDING:
            pause()
        else:
            sched_yield()


@register_jitable
def _work(table: Any, counters: int, scratch: int, threads: int) -> None:
    for index in range(len(table)):
        stage, claimed = table[index], counters + _CLAIMED + index * _LINE
        _wait_until(counters + _DONE, stage.after, 1 << 62)
        finished, left = 0, stage.items - atomic_load(claimed)
        while left > 0:
            # Long runs first, which stream well from memory; short ones last, which even out the finish.
            count = max(1, 2 * left // (3 * threads))
            first = atomic_add(claimed, count)
            last = min(first + count, stage.items)
            if first < last:
                call(stage.function, (stage.arguments, stage.rows, first, last, scratch))
                finished += last - first
            left = stage.items - last
        if finished:
            atomic_add(counters + _DONE, finished)


@kernel
def _lead(table: Any, counters: int, scratch: int, threads: int, doorbell: int, rows: tuple[int, ...]) -> None:
    total = after = 0
    for index in range(len(table)):
        stage, claimed = table[index], counters + _CLAIMED + index * _LINE
        stage.rows = rows[stage.section]
        stage.items = (stage.rows + stage.tile_rows - 1) // stage.tile_rows * stage.parts
        after = total if stage.waits else after
        stage.after = after
        total += stage.items
        atomic_add(claimed, -atomic_load(claimed))
    atomic_add(counters + _OPEN, 1)
    if threads > 1:
        write(doorbell, scratch, threads - 1)  # any bytes will do: each wakes one helper
    _work(table, counters, scratch, threads)
    _wait_until(counters + _DONE, total, total)
    atomic_add(counters + _OPEN, -1)
    _wait_until(counters + _INSIDE, 0, 0)
    atomic_add(counters + _DONE, -total)


@kernel
def _help(table: Any, counters: int, scratch: int, threads: int, doorbell: int) -> None:
    while read(doorbell, scratch, 1) != 0:
        atomic_add(counters + _INSIDE, 1)
        if atomic_load(counters + _OPEN):
            _work(table, counters, scratch, threads)
        atomic_add(counters + _INSIDE, -1)


def _must_wait(stages: Sequence[Stage]) -> list[bool]:
    """For each stage, whether it touches what may still be in use by those before it."""
    waits = []
    being_read: set[int] = set()
    being_written: set[int] = set()
    for stage in stages:
        reads, writes = ({array.ctypes.data for array in arrays} for arrays in (stage.reads, stage.writes))
        waits.append(bool(reads & being_written or writes & (being_read | being_written)))
        if waits[-1]:
            being_read, being_written = set(), set()
        being_read |= reads
        being_written |= writes
    return waits


class Workers:
    """The caller of `run` and `threads - 1` helpers, which sleep between calls."""

    def __init__(self, sections: Sequence[Sequence[Stage]], threads: int) -> None:
        self._stages = stages = [stage for section in sections for stage in section]
        self._packed = [stage.pack() for stage in stages]
        self._table = np.zeros(len(stages), _ENTRY)
        self._table["function"] = [function for function, _ in self._packed]
        self._table["arguments"] = [arguments.ctypes.data for _, arguments in self._packed]
        self._table["parts"] = [stage.parts for stage in stages]
        self._table["tile_rows"] = [stage.tile_rows for stage in stages]
        self._table["section"] = [index for index, section in enumerate(sections) for _ in section]
        self._table["waits"] = _must_wait(stages)
        self._counters = allocate((_CLAIMED + len(stages) * _LINE,))
        scratch_bytes = max(threads, *(stage.scratch_bytes for stage in stages))
        self._scratch: NDArray[np.uint8] = allocate((threads, round_up(scratch_bytes, _LINE)))
        self._bell, self._bell_push = os.pipe()
        self._helpers = [
            threading.Thread(target=self._help, args=(thread,), name="kernel", daemon=True)
            for thread in range(1, threads)
        ]
        with open(os.devnull, "rb") as ended:  # noqa: PTH123
            _help(*self._shared(0), ended.fileno())  # returns at once, compiled before any step needs it
        for helper in self._helpers:
            helper.start()
        self._leader = (*self._shared(0), self._bell_push)

    def run(self, *rows: int) -> None:
        """Run each section on its number of rows."""
        _lead(*self._leader, rows)

    def close(self) -> None:
        os.close(self._bell_push)
        for helper in self._helpers:
            helper.join()
        os.close(self._bell)

    def _shared(self, thread: int) -> tuple[NDArray[np.void], int, int, int]:
        return self._table, self._counters.ctypes.data, self._scratch[thread].ctypes.data, len(self._scratch)

    def _help(self, thread: int) -> None:
        _help(*self._shared(thread), self._bell)
