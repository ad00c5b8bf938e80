"""Tasks that wait for a slot: bounded, and first come, first served."""

import asyncio
import itertools
import time
from collections.abc import Sequence

from llamasrv.engine.task import Task
from llamasrv.errors import UnavailableError


class TaskQueue:
    def __init__(self, limit: int) -> None:
        self.limit = limit
        self.waiting: list[Task] = []
        self._ids = itertools.count()
        self._arrival = asyncio.Event()

    def put(self, tasks: Sequence[Task]) -> None:
        """Queue all of a request's tasks, or none."""
        if len(self.waiting) + len(tasks) > self.limit:
            raise UnavailableError(f"the queue is full: at most {self.limit} tasks may wait (--max-queue)")
        for task in tasks:
            task.id, task.queued_at = next(self._ids), time.monotonic()
        self.waiting += tasks
        self._arrival.set()

    def abandon(self, tasks: Sequence[Task]) -> None:
        """Those that wait leave now. Those that run are released by the loop, after its current step."""
        for task in tasks:
            task.abandoned = True
        self.waiting = [task for task in self.waiting if not task.abandoned]
        self._arrival.set()

    async def arrival(self) -> None:
        self._arrival.clear()
        await self._arrival.wait()
