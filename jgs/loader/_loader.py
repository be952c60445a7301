"""`DataLoader`: passes over a collection of graphs, in batches of few shapes that are made ahead."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from jgs._graph.indices import as_count
from jgs.loader._ahead import Ahead
from jgs.loader._batch import Batch
from jgs.loader._collate import collect
from jgs.loader._passes import Passes
from jgs.loader._reading import GRAPHS, Fields
from jgs.loader._shapes import choose_shapes, first_fit

# The shapes are fitted to trial shuffles, since room for the worst possible batch would be mostly padding.
# After k trials, one or two later shuffles in k have a batch that no shape holds, and are drawn again.
_TRIAL_SHUFFLES = (8, 64)  # The fewest and the most.
_TRIAL_BATCHES = 1 << 16  # Within those bounds, the trials have about this many batches in all.


class DataLoader(Passes[Batch]):
    """Yields every graph once in each pass, as padded `Batch`es of NumPy arrays.

    The graphs are read, checked and copied once, here, into one array for each field. They must fit in
    memory, and a random transform that runs when a graph is read runs only once. For such data, use `collate`
    in another loader.

    The shapes are fitted to trial shuffles, for the least padding. A rare, huge graph gets a shape of its
    own, unless `max_shapes` is 1. A shuffle with a batch that no shape holds is drawn again, which excludes
    the few percent of orders with the most extreme batches. Every batch has `batch_size` rows for graphs, and
    `graph_mask` marks those that the last one fills.

    A thread makes the next few batches and then ends, so an iterator can be dropped, interrupted or forked at
    any time. Errors are raised in the caller's loop.

    Args:
        graphs: a sequence of graphs, as for `collate`.
        batch_size: the number of graphs in a batch.
        shuffle: whether each pass has a new order.
        seed: fixes the orders of all passes. The shapes do not depend on it.
        drop_last: leaves out a last batch of fewer than `batch_size` graphs.
        max_shapes: the most shapes over all passes, and so the most compilations of a jitted step.
        node_fields: as for `collate`, like the next three. The loader finds the lengths of index fields
            itself.

    >>> paths = [{"edge_index": [range(n), range(1, n + 1)], "num_nodes": n + 1} for n in (1, 2, 3)]
    >>> [batch.batch.tolist() for batch in DataLoader(paths, 2, max_shapes=1)]
    [[0, 0, 1, 1, 1], [0, 0, 0, 0, -1]]
    """

    def __init__(
        self,
        graphs: Sequence[Any],
        batch_size: int,
        *,
        shuffle: bool = False,
        seed: int = 0,
        drop_last: bool = False,
        max_shapes: int = 4,
        node_fields: Iterable[str] = (),
        edge_fields: Iterable[str] = (),
        graph_fields: Iterable[str] = (),
        index_fields: Iterable[str] = (),
    ) -> None:
        super().__init__(batch_size, shuffle, seed, max_shapes)
        self._graphs = collect(graphs, Fields.named(node_fields, edge_fields, graph_fields, index_fields))
        self._count = len(graphs)
        self._used = self._count - (self._count % self._batch_size if drop_last else 0)
        self._axes = [axis for axis in self._graphs.counts if axis != GRAPHS]
        if self._used:
            random = np.random.default_rng(0)
            trials = np.clip(_TRIAL_BATCHES // len(self), *_TRIAL_SHUFFLES) if shuffle else 1
            needs = np.concatenate([self._needs(self._order(random)) for _ in range(trials)])
            self._shapes = choose_shapes(needs, max_shapes)
            as_count(self._shapes.max(), "The number of nodes or edges in a batch")

    def __len__(self) -> int:
        """The number of batches in a pass."""
        return -(-self._used // self._batch_size)

    def _pass(self, number: int, start: int) -> tuple[int, Iterator[Batch]]:
        if not self._used:
            return 0, iter(())
        order, shapes = self._plan(number)

        def batch(position: int) -> Batch:
            sizes = dict(zip(self._axes, shapes[position].tolist(), strict=True))
            chosen = order[position * self._batch_size :][: self._batch_size]
            return self._graphs.batch(chosen, sizes | {GRAPHS: self._batch_size})

        return len(self), Ahead(batch, range(start, len(self)))

    def _plan(self, number: int) -> tuple[np.ndarray, np.ndarray]:
        """The order of the graphs in a pass, and the shape of each of its batches."""
        random = self._random(number)
        while True:
            order = self._order(random)
            fits = first_fit(self._shapes, self._needs(order))
            if fits.max() < len(self._shapes):
                return order, self._shapes[fits]

    def _order(self, random: np.random.Generator) -> np.ndarray:
        return (random.permutation(self._count) if self._shuffle else np.arange(self._count))[: self._used]

    def _needs(self, order: np.ndarray) -> np.ndarray:
        """Returns `[batches, axes]`, the number of rows that each batch of this order needs on each axis."""
        starts = np.arange(0, len(order), self._batch_size)
        return np.stack([np.add.reduceat(self._graphs.counts[axis][order], starts) for axis in self._axes], 1)
