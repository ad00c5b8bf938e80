"""A turn with a slot, for work on its cache entry. It waits in the queue like a task."""

import asyncio
from collections.abc import Callable
from concurrent.futures import Executor
from typing import Any, TypeVar

from llamasrv.cache.sequence import Sequence
from llamasrv.errors import ApiError, UnavailableError

T = TypeVar("T")


class Claim:
    waits_for_slot = True

    def __init__(self, slot: int, reserved_pages: int, announce: Callable[[], None]) -> None:
        self.slot, self.reserved_pages = slot, reserved_pages
        self.id, self.queued_at = -1, 0.0
        self.sequence: Sequence | None = None
        """What the cache has lent it. The loop takes that back when the claim ends."""
        self.ended: ApiError | None = None
        self._announce, self._loop = announce, asyncio.get_running_loop()
        self._chore: Callable[[], Any] | None = None
        self._outcome: asyncio.Future[Any] | None = None

    @property
    def has_chore(self) -> bool:
        return self._chore is not None

    async def run(self, chore: Callable[[], T]) -> T:
        """Have the update loop call `chore` between two steps, once the slot is this claim's. One at a time."""
        if self.ended:
            raise self.ended
        outcome: asyncio.Future[T] = self._loop.create_future()
        self._chore, self._outcome = chore, outcome
        self._announce()
        return await outcome

    def run_from_thread(self, chore: Callable[[], T]) -> T:
        return asyncio.run_coroutine_threadsafe(self.run(chore), self._loop).result()

    async def do_chore(self, thread: Executor) -> None:
        """For the update loop."""
        chore, self._chore = self._chore, None
        if chore and (outcome := self._outcome):
            result = await self._loop.run_in_executor(thread, chore)
            if not outcome.done():
                outcome.set_result(result)

    def fail(self, error: ApiError) -> None:
        self.ended, self._chore = self.ended or error, None
        if self._outcome and not self._outcome.done():
            self._outcome.set_exception(error)

    def abandon(self) -> None:
        self.fail(UnavailableError("the request has ended"))
