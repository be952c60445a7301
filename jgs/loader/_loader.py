"""`DataLoader`: passes over a collection of graphs, in batches of few shapes that are made ahead."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from jgs._graph.indices import as_count
from jgs.loader._ahead import Ahead
from jgs.loader._batch import Batch
from jgs.loader._collate import collect
from jgs.loader._passes import Passes
from jgs.loader._reading import EDGES, GRAPHS, NODES, Fields
from jgs.loader._shapes import choose_shapes, first_fit

# The shapes are fitted to trial shuffles, since room for the worst possible batch would be mostly padding.
# With k trials, a later shuffle has a batch that fits no shape with a chance of 1/k to 2/k, and is redrawn.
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
    `graph_mask` marks those that it fills.

    A thread makes the next few batches and then ends, so an iterator can be dropped, interrupted or forked at
    any time. Errors are raised in the caller's loop.

    Args:
        graphs: a sequence of graphs, as for `collate`.
        batch_size: the number of graphs in a batch, or the most if the next two end it sooner.
        max_nodes: a batch ends before it would pass this many nodes. A graph that has more is refused.
        max_edges: likewise for edges.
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
        max_nodes: int | None = None,
        max_edges: int | None = None,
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
        self._drop_last = drop_last
        self._axes = [axis for axis in self._graphs.counts if axis != GRAPHS]
        self._budgets = [
            self._budget(axis, name, as_count(most, name))
            for axis, name, most in ((NODES, "max_nodes", max_nodes), (EDGES, "max_edges", max_edges))
            if most is not None
        ]
        random = np.random.default_rng(0)
        first = self._needs(*self._cut(random))
        trials = np.clip(_TRIAL_BATCHES // max(len(first), 1), *_TRIAL_SHUFFLES) if shuffle else 1
        needs = np.concatenate([first, *(self._needs(*self._cut(random)) for _ in range(trials - 1))])
        self._shapes = choose_shapes(needs, max_shapes) if len(needs) else needs
        as_count(self._shapes.max(initial=0), "The number of nodes or edges in a batch")

    def __len__(self) -> int:
        """The number of batches in the next pass. With `max_nodes` or `max_edges` it depends on the order."""
        if self._budgets:
            return len(self._plan(self._passes)[2])
        return self._count // self._batch_size if self._drop_last else -(-self._count // self._batch_size)

    def _pass(self, number: int, start: int) -> tuple[int, Iterator[Batch]]:
        order, bounds, shapes = self._plan(number)

        def batch(position: int) -> Batch:
            sizes = dict(zip(self._axes, shapes[position].tolist(), strict=True))
            chosen = order[bounds[position] : bounds[position + 1]]
            return self._graphs.batch(chosen, sizes | {GRAPHS: self._batch_size})

        return len(shapes), Ahead(batch, range(start, len(shapes)))

    def _budget(self, axis: str, name: str, most: int) -> tuple[np.ndarray, int]:
        """Each graph's nodes or edges, of all types together, and the most that a batch may have."""
        parts = (counts for key, counts in self._graphs.counts.items() if axis in (key, key[0]))
        sizes = sum(parts, np.zeros(self._count, np.int64))
        if len(large := np.flatnonzero(sizes > most)):
            raise ValueError(
                f"Graph {large[0]} fits no batch: {name} is {most}, but it has {sizes[large[0]]}."
            )
        return sizes, most

    def _plan(self, number: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """A pass's order of the graphs, the bounds of its batches, and the shape of each."""
        random = self._random(number)
        while True:
            order, bounds = self._cut(random)
            fits = first_fit(self._shapes, self._needs(order, bounds))
            if (fits < len(self._shapes)).all():
                return order, bounds, self._shapes[fits]

    def _cut(self, random: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """An order of the graphs, and the bounds of the batches in it."""
        order = random.permutation(self._count) if self._shuffle else np.arange(self._count)
        # Where a batch would end that starts at each graph.
        ends = np.minimum(np.arange(self._count) + self._batch_size, self._count)
        for sizes, most in self._budgets:
            total = sizes[order].cumsum()
            ends = np.minimum(ends, np.searchsorted(total, total - sizes[order] + most, "right"))
        bounds = [0]
        while bounds[-1] < self._count:
            bounds.append(ends.item(bounds[-1]))
        is_short = len(bounds) > 1 and bounds[-1] - bounds[-2] < self._batch_size
        return order, np.array(bounds[:-1] if self._drop_last and is_short else bounds)

    def _needs(self, order: np.ndarray, bounds: np.ndarray) -> np.ndarray:
        """Returns `[batches, axes]`, the number of rows that each batch needs on each axis."""
        taken, starts = order[: bounds.item(-1)], bounds[:-1]
        counts: list[np.ndarray] = [self._graphs.counts[axis][taken] for axis in self._axes]
        totals = [np.add.reduceat(count, starts) for count in counts]
        return np.stack(totals, 1)
