"""Saves, restores and erases slots. A thread works on the file, and has the loop move a few pages between steps."""

import asyncio
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from llamasrv.cache.sequence import Sequence
from llamasrv.cache.window import Window
from llamasrv.engine.claim import Claim
from llamasrv.engine.loop import Engine
from llamasrv.engine.saved.folder import Folder
from llamasrv.engine.saved.format import Reader, Writer
from llamasrv.errors import InvalidRequestError
from llamasrv_kernels.backend import PAGE_TOKENS

_Part = dict[int, NDArray[np.bool_]]  # some of `Sequence.held_by_page`
_PART_BYTES = 8 << 20  # bounds both the memory in transit and the pause in other streams


class Transferred(NamedTuple):
    tokens: int
    file_bytes: int


class SavedSlots:
    def __init__(self, engine: Engine, folder: Folder, identity: dict[str, str], record: np.dtype[np.void]) -> None:
        self._engine, self._folder, self._identity, self._record = engine, folder, identity, record
        self._window = engine.capacity.window

    async def save(self, slot: int, name: str) -> Transferred:
        return await self._transfer(self._save, slot, name)

    async def restore(self, slot: int, name: str) -> Transferred:
        return await self._transfer(self._restore, slot, name)

    async def erase(self, slot: int) -> int:
        """Gives the tokens that the slot had."""
        with self._claiming(slot, 0) as claim:
            return await claim.run(partial(self._erase, claim.slot))

    async def _transfer(self, work: Callable[[Claim, str], Transferred], slot: int, name: str) -> Transferred:
        with self._claiming(slot, Window(self._window, 0).most_pages(2**62, 1)) as claim:
            await claim.run(lambda: None)  # take no thread while the slot is busy
            return await asyncio.to_thread(work, claim, name)

    @contextmanager
    def _claiming(self, slot: int, pages: int) -> Iterator[Claim]:
        queue = self._engine.queue
        claim = Claim(slot % len(self._engine.slots), pages, queue.announce)
        queue.put([claim])
        try:
            yield claim
        finally:
            queue.abandon([claim])

    def _save(self, claim: Claim, name: str) -> Transferred:
        with self._folder.replacing(name) as file:
            sequence = claim.run_from_thread(partial(self._borrow, claim))
            writer = Writer(file, self._identity, sequence)
            for part in self._parts(sequence):
                writer.write(claim.run_from_thread(partial(self._read_pages, sequence, part)).view(np.uint8).data)
            return Transferred(sequence.visible(sequence.n_past), writer.finish())

    def _restore(self, claim: Claim, name: str) -> Transferred:
        with self._folder.reading(name) as file:
            reader = Reader(file, name, self._identity, self._record)
            sequence = reader.begin(self._window)
            if len(sequence.held_by_page()) > self._engine.cache.idle_pages:
                raise InvalidRequestError(f"{name} is larger than the cache may keep (--cache-ram)")
            claim.run_from_thread(partial(self._lend_empty, claim, sequence))
            for part in self._parts(sequence):
                claim.run_from_thread(partial(self._write_pages, sequence, part, reader.records(_count(part))))
            reader.finish()
        claim.run_from_thread(partial(self._adopt, claim, sequence))
        return Transferred(sequence.visible(sequence.n_past), reader.size)

    def _parts(self, sequence: Sequence) -> Iterator[_Part]:
        pages, step = list(sequence.held_by_page().items()), max(1, _PART_BYTES // PAGE_TOKENS // self._record.itemsize)
        return (dict(pages[start : start + step]) for start in range(0, len(pages), step))

    # The rest is run by the update loop.

    def _borrow(self, claim: Claim) -> Sequence:
        content = self._engine.contents[claim.slot] or Sequence(np.empty(0, np.int32), Window.keeping(self._window, 0))
        claim.sequence = self._engine.cache.lend(content)
        return claim.sequence

    def _read_pages(self, sequence: Sequence, part: _Part) -> NDArray[np.void]:
        """Only the places that hold its tokens: the others may hold another user's."""
        records = np.empty(_count(part), self._record)
        for index, held, own in _by_page(part, records):
            for field, array in self._engine.backend.read_page(sequence.pages[index]).items():
                own[field] = array.swapaxes(0, 1)[held]
        return records

    def _lend_empty(self, claim: Claim, sequence: Sequence) -> None:
        claim.sequence = sequence
        self._engine.cache.lent.append(sequence)

    def _write_pages(self, sequence: Sequence, part: _Part, records: NDArray[np.void]) -> None:
        for index, held, own in _by_page(part, records):
            page = np.zeros(PAGE_TOKENS, self._record)
            page[held] = own
            image = {field: page[field].swapaxes(0, 1) for field in self._record.names or ()}
            self._engine.backend.write_page(self._engine.cache.add_page(sequence, index), image)

    def _adopt(self, claim: Claim, sequence: Sequence) -> None:
        claim.sequence, self._engine.contents[claim.slot] = None, sequence if sequence.n_past else None
        self._engine.cache.take_back(sequence, keep=True)

    def _erase(self, slot: int) -> int:
        contents = self._engine.contents
        content, contents[slot] = contents[slot], None
        return self._engine.cache.erase(content, [other for other in contents if other]) if content else 0


def _count(part: _Part) -> int:
    return sum(int(held.sum()) for held in part.values())


def _by_page(part: _Part, records: NDArray[np.void]) -> Iterator[tuple[int, NDArray[np.bool_], NDArray[np.void]]]:
    start = 0
    for index, held in part.items():
        yield index, held, records[start : (start := start + int(held.sum()))]
