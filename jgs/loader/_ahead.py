"""Makes the items of a sequence in the background, shortly before they are asked for.

While the caller takes one stretch of items, a thread makes the next stretch and then ends. No thread ever
waits for the caller, so an iterator that is dropped or collected has nothing to clean up.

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

    def __init__(self, make: Callable[[int], Item], positions: range) -> None:
        self._make, self._left = make, positions
        self._made: dict[int, Item] = {}
        self._thread: threading.Thread | None = None
        self._stretch = positions[:1]  # The one that was begun last. No thread makes the first item.

    def __next__(self) -> Item:
        if not self._left:
            raise StopIteration
        position = self._left[0]
        starts_stretch = position == self._stretch.start
        if starts_stretch and self._thread:
            self._thread.join()
        item = self._made.pop(position) if position in self._made else self._make(position)
        if starts_stretch and (following := self._left[len(self._stretch) :][:_STRETCH]):
            arguments = self._make, following, self._made
            thread = threading.Thread(target=_fill, args=arguments, name="jgs-loader")
            thread.start()
            self._thread, self._stretch = thread, following
        self._left = self._left[1:]
        return item

    def close(self) -> None:
        """Ends the iteration without waiting, since the collector can call this through `yield from`."""
        self._left, self._made = range(0), {}


def _fill(make: Callable[[int], Item], positions: range, made: dict[int, Item]) -> None:
    with contextlib.suppress(Exception):  # The caller meets the same error when it makes that item.
        for position in positions:
            made[position] = make(position)
