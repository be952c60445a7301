"""What the loaders have in common: their options, and passes that can be resumed."""

from collections.abc import Iterator
from typing import Generic, TypeVar

import numpy as np

from jgs._graph.indices import as_count

Item = TypeVar("Item")


class Passes(Generic[Item]):
    def __init__(self, batch_size: int, shuffle: bool, seed: int, max_shapes: int) -> None:
        for name, value in (("batch_size", batch_size), ("max_shapes", max_shapes)):
            if not as_count(value, name):
                raise ValueError(f"{name} must be at least 1, got 0.")
        if not isinstance(seed, (int, np.integer)) or seed < 0:
            raise ValueError(f"seed must be an integer of at least 0, got {seed!r}.")
        self._batch_size, self._shuffle, self._seed, self._passes = int(batch_size), shuffle, seed, 0

    def __iter__(self) -> Iterator[Item]:
        """Starts the pass after the one that was started last."""
        return self.epoch(self._passes)

    def epoch(self, number: int, start: int = 0) -> Iterator[Item]:
        """Starts pass `number`, counted from 0, at its batch `start`. This resumes an interrupted run.

        The batches depend only on the loader's arguments and on `number`. Plain iteration goes on from the
        next pass.
        """
        number, start = as_count(number, "number"), as_count(start, "start")
        length, batches = self._pass(number, start)
        if start > length:
            raise ValueError(f"start is {start}, but a pass has {length} batches.")
        self._passes = number + 1
        return batches

    def _pass(self, number: int, start: int) -> tuple[int, Iterator[Item]]:
        """The length of a pass, and its batches from `start` on."""
        raise NotImplementedError

    def _random(self, *key: int) -> np.random.Generator:
        return np.random.default_rng(np.random.SeedSequence(self._seed, spawn_key=key))
