"""Which pages of the back end's cache are in use, and by how many sequences."""

from collections import Counter


class PagePool:
    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.references: Counter[int] = Counter()
        self._freed: list[int] = []

    @property
    def used(self) -> int:
        return len(self.references)

    def allocate(self) -> int:
        """A freed page if there is one, so that fresh memory is touched only when all the rest is in use."""
        page = self._freed.pop() if self._freed else self.used
        if page >= self.capacity:
            raise MemoryError("the cache has no free page")
        self.references[page] = 1
        return page

    def share(self, page: int) -> int:
        self.references[page] += 1
        return page

    def release(self, page: int) -> None:
        self.references[page] -= 1
        if not self.references[page]:
            del self.references[page]
            self._freed.append(page)
