"""Tasks that wait for a slot: bounded, and first come, first served."""

import asyncio
import itertools
import time
from collections import OrderedDict
from collections.abc import Iterator, Sequence

from llamasrv.engine.claim import Claim
from llamasrv.engine.task import Task
from llamasrv.errors import UnavailableError

_ANY_SLOT = -1
Waiter = Task | Claim


class TaskQueue:
    """Tasks that insist on a slot stand in that slot's lane, so that no search has to pass over them."""

    def __init__(self, limit: int, slots: int) -> None:
        self.limit, self._slots = limit, slots
        self._lanes: dict[int, OrderedDict[Waiter, None]] = {i: OrderedDict() for i in (_ANY_SLOT, *range(slots))}
        self.has_news = False
        """Whether a task has come or been abandoned since the loop last looked."""
        self._ids = itertools.count()
        self._news = asyncio.Event()

    def __len__(self) -> int:
        return sum(map(len, self._lanes.values()))

    def __iter__(self) -> Iterator[Waiter]:
        return itertools.chain(*self._lanes.values())

    def put(self, tasks: Sequence[Waiter]) -> None:
        """Queue all of a request's tasks, or none."""
        if len(self) + len(tasks) > self.limit:
            raise UnavailableError(f"the queue is full: at most {self.limit} tasks may wait (--max-queue)")
        for task in tasks:
            task.id, task.queued_at = next(self._ids), time.monotonic()
            self._lane(task)[task] = None
        self.announce()

    def first_for(self, free_slots: Sequence[int]) -> Waiter | None:
        """The oldest task that one of `free_slots` would suit."""
        lanes = [self._lanes[lane] for lane in (_ANY_SLOT, *free_slots)] if free_slots else []
        return min((next(iter(lane)) for lane in lanes if lane), key=lambda task: task.id, default=None)

    def remove(self, task: Waiter) -> None:
        self._lane(task).pop(task, None)

    def abandon(self, tasks: Sequence[Waiter]) -> None:
        """Those that wait leave now. Those that run are released by the loop, after its current step."""
        for task in tasks:
            task.abandon()
            self.remove(task)
        self.announce()

    def announce(self) -> None:
        self.has_news = True
        self._news.set()

    async def arrival(self) -> None:
        self._news.clear()
        await self._news.wait()

    def _lane(self, task: Waiter) -> OrderedDict[Waiter, None]:
        return self._lanes[task.slot % self._slots if task.waits_for_slot and task.slot is not None else _ANY_SLOT]
