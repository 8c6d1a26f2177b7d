"""Reference-counted indices: one pool each for pages, window pages and state slots."""

from collections import OrderedDict
from collections.abc import Callable
from typing import Generic, TypeVar

Owner = TypeVar("Owner")


class Pool(Generic[Owner]):
    """An index is in use (a request holds it), evictable (only the tree keeps it) or free."""

    def __init__(self, size: int, evict: Callable[[Owner], None]) -> None:
        """`evict` takes an owner out of the tree, and must `forget` its index."""
        self.size = size
        self.owners: dict[int, Owner] = {}
        # A stack: memory is resident once touched, so the last index freed is the first reused.
        self.free = list(range(size, 0, -1))
        self.evictable: OrderedDict[int, None] = OrderedDict()  # the next to go comes first
        self._holders = [0] * (size + 1)
        self._evict = evict

    @property
    def available(self) -> int:
        return len(self.free) + len(self.evictable)

    def take(self) -> int:
        """Hold an index to write to. One must be available."""
        if not self.free:
            self._evict_oldest()
        index = self.free.pop()
        self._holders[index] = 1
        return index

    def hold(self, index: int) -> None:
        self._holders[index] += 1
        self.evictable.pop(index, None)

    def release(self, index: int) -> None:
        self._holders[index] -= 1
        if self._holders[index] == 0:
            if index in self.owners:
                self.evictable[index] = None
            else:
                self.free.append(index)

    def forget(self, index: int) -> None:
        """The tree no longer keeps this index."""
        del self.owners[index]
        if self._holders[index] == 0:
            del self.evictable[index]
            self.free.append(index)

    def evict_last(self, index: int) -> None:
        if index in self.evictable:
            self.evictable.move_to_end(index)

    def evict_first(self, index: int) -> None:
        if index in self.evictable:
            self.evictable.move_to_end(index, last=False)

    def flush(self) -> None:
        while self.evictable:
            self._evict_oldest()

    def _evict_oldest(self) -> None:
        self._evict(self.owners[next(iter(self.evictable))])
