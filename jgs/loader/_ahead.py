"""Makes the items of a sequence in the background, shortly before they are asked for.

While the caller takes one stretch of items, threads make the next stretches, one each, and then end. No
thread ever waits for the caller, so an iterator that is dropped or collected has nothing to clean up.

The caller makes any item that it finds missing. That is how it gets a thread's error, and how a forked
process, which inherits no threads, carries on.
"""

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import TypeVar

Item = TypeVar("Item")

# The number of items that one thread makes. Longer stretches start fewer threads, but hold more memory.
_STRETCH = 4


class Ahead(Iterator[Item]):
    """Yields `make(position)` for each position. After an error or an interrupt, it tries that one again."""

    def __init__(
        self, make: Callable[[int], Item], positions: range, *, threads: int = 1, stretch: int = _STRETCH
    ) -> None:
        self._make, self._left, self._most_threads, self._stretch = make, positions, threads, stretch
        self._made: dict[int, Item] = {}
        self._threads: dict[int, threading.Thread] = {}  # By the start of their stretch.
        self._not_begun = positions[1:]  # No thread makes the first item.

    def __next__(self) -> Item:
        if not self._left:
            raise StopIteration
        position = self._left[0]
        if position in self._threads:
            self._threads[position].join()
        self._threads.pop(position, None)
        while len(self._threads) < self._most_threads and (following := self._not_begun[: self._stretch]):
            thread = threading.Thread(
                target=_fill, args=(self._make, following, self._made), name="jgs-loader"
            )
            thread.start()
            self._threads[following.start], self._not_begun = thread, self._not_begun[self._stretch :]
        item = self._made.pop(position) if position in self._made else self._make(position)
        self._left = self._left[1:]
        return item

    def close(self) -> None:
        """Ends the iteration without waiting, since the collector can call this through `yield from`."""
        self._left, self._made = range(0), {}


def _fill(make: Callable[[int], Item], positions: range, made: dict[int, Item]) -> None:
    with contextlib.suppress(Exception):  # The caller meets the same error when it makes that item.
        for position in positions:
            made[position] = make(position)
