"""`NeighborLoader`: sampled neighbourhoods of a graph that stays on the host."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import numpy as np

from jgs._graph import Graph
from jgs._graph.indices import as_count, as_ends
from jgs._sampling import Sample
from jgs._sampling.arguments import Types, as_ids
from jgs._sampling.host import HostSampler, shape_of
from jgs._structure.tensors import from_torch
from jgs.loader._ahead import Ahead
from jgs.loader._passes import Passes
from jgs.loader._rows import RowReader
from jgs.loader._shapes import first_fit, shapes_up_to

# The shapes are fitted to this many samples.
_TRIALS = 16
# Each thread holds a batch in memory, so the default does not grow with the cores beyond this.
_MOST_THREADS = 16


class NeighborLoader(Passes[tuple[Sample, Any]]):
    """Yields `(sample, fields)` for each batch of seeds, from a graph and features that stay on the host.

    `sample` is as from `jgs.sample_neighbors`, with NumPy arrays, and no edge is dropped. `fields` has the
    rows of `node_fields` at `sample.nodes`, with zeros for padding. The last batch's seeds are padded with
    -1.

    Edges and fields are read where they lie, so they may be memory maps larger than the memory, and must not
    change. The edges are checked and indexed once, here. The index has 4 bytes for each node, and 8 for each
    edge unless they are sorted by destination. A large one is a temporary file, in the folder `TMPDIR`.

    Half of the shapes are fitted to trial samples. The others lead up to one that holds any sample, and only
    an unusual batch takes one. With `max_shapes=1`, every batch has that largest shape.

    Args:
        edge_index: a `[2, E]` array or a pair `(senders, receivers)`, or a dictionary of those by relation.
        seeds: node ids, or a dictionary of them by type. Every type in it has `batch_size` rows of seeds in a
            batch, and those at the same position stay together, as the two ends of a link should.
        fanouts: as for `jgs.sample_neighbors`. A fanout of -1 takes all of a node's edges.
        batch_size: the number of seeds in a batch.
        num_nodes: a number, or a dictionary by type. By default it is the least that holds all ids and
            fields.
        node_fields: a dictionary, or another pytree, of arrays with a row for each node. With types, a key on
            the way to each array names its type, as in `{"x": {"paper": x}}` or `{"paper": {"x": x}}`.
        shuffle: whether each pass has a new order of seeds. Each pass draws new edges in any case.
        seed: fixes the batches of all passes. The shapes do not depend on it.
        max_shapes: the most shapes over all passes, and so the most compilations of a jitted step.
        threads: how many batches are made ahead, each by a thread. It changes no batch. By default there is
            one for each core, up to 16.
        device: a JAX device to which the threads also copy the batches, while the caller's steps run. For a
            GPU they read the fields into pinned memory.

    >>> x = {"x": jnp.array([10, 11, 12])}
    >>> [fields["x"].tolist() for _, fields in NeighborLoader([[1, 2], [0, 0]], [0], [-1], 1, node_fields=x)]
    [[10, 11, 12]]
    """

    def __init__(
        self,
        edge_index: Any,
        seeds: Any,
        fanouts: Any,
        batch_size: int,
        *,
        num_nodes: int | Mapping[str, int] | None = None,
        node_fields: Any = None,
        shuffle: bool = False,
        seed: int = 0,
        max_shapes: int = 4,
        threads: int | None = None,
        device: jax.Device | None = None,
    ) -> None:
        super().__init__(batch_size, shuffle, seed, max_shapes)
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        self._threads = min(cores, _MOST_THREADS) if threads is None else as_count(threads, "threads")
        if not isinstance(device, jax.Device | None):
            raise TypeError(f"device must be one of jax.devices(), got {device!r}.")
        self._device = device
        self._types = types = Types(edge_index, "edge_index")
        ends = types.read(edge_index, "edge_index", types.relations, _read_ends)
        if not (hops := types.hops(fanouts, takes_all=True)):
            raise ValueError("fanouts is empty, but needs an entry for at least one hop.")
        given = types.read(seeds, "seeds", types.nodes, lambda _, ids: np.asarray(as_ids(ids, None, "seeds")))
        named, self._structure = jax.tree.flatten_with_path({} if node_fields is None else node_fields)
        fields = [_read_field(types, path, leaf) for path, leaf in named]

        counts = {}
        if num_nodes is not None:
            counts = types.read(num_nodes, "num_nodes", types.nodes, lambda _, n: as_count(n, "num_nodes"))
        for kind in set(types.nodes) - set(counts):
            used = [pair[side] for key, pair in ends.items() for side in (0, 1) if key[2 * side] == kind]
            used += [given[kind]] if kind in given else []
            rows = [len(array) for field_kind, _, array in fields if field_kind == kind]
            most = max([int(ids.max()) + 1 for ids in used if len(ids)] + [0, *rows])
            counts[kind] = as_count(most, f"The number of {kind} nodes" if kind else "The number of nodes")
        for kind, name, array in fields:
            if len(array) != counts[kind]:
                raise ValueError(f"{name} has {len(array)} rows, but there are {counts[kind]} nodes.")
        self._fields = [(kind, RowReader(array, self._threads + 2, device)) for kind, _, array in fields]
        types.read(seeds, "seeds", types.nodes, lambda kind, ids: as_ids(ids, counts[kind], "seeds"))

        self._count = max(map(len, given.values()), default=0)
        self._seeds = {kind: np.full(self._count + 1, -1, np.int32) for kind in given}  # [-1] is for padding.
        repeats = 1  # How often the most frequent seed occurs.
        for kind, ids in given.items():
            self._seeds[kind][: len(ids)] = np.where((ids >= 0) & (ids < counts[kind]), ids, -1)
            repeats = int(np.unique_counts(ids[ids >= 0]).counts.max(initial=repeats))
        self._sampler = HostSampler(types, ends, counts, hops)
        self._shapes = self._choose_shapes(min(repeats, self._batch_size), max_shapes)

    def __len__(self) -> int:
        """The number of batches in a pass."""
        return -(-self._count // self._batch_size)

    def _choose_shapes(self, repeats: int, most: int) -> np.ndarray:
        random = np.random.default_rng(0)
        order = self._order(random)
        # The last batch may be short, and would say little about the others.
        positions = np.linspace(0, max(self._count // self._batch_size - 1, 0), _TRIALS).astype(int)
        trials = (self._seeds_at(order, position) for position in positions)
        needs = [shape_of(self._sampler.draw(random, seeds)) for seeds in trials]
        rows = {kind: len(ids) for kind, ids in self._seeds_at(order, 0).items()}
        return shapes_up_to(np.array(list(self._sampler.largest_shape(rows, repeats))), np.array(needs), most)

    def _order(self, random: np.random.Generator) -> Any:
        return random.permutation(self._count) if self._shuffle else range(self._count)

    def _seeds_at(self, order: Any, position: int) -> dict[str, np.ndarray]:
        chosen = np.asarray(order[position * self._batch_size :][: self._batch_size], np.int64)
        chosen = np.pad(chosen, (0, self._batch_size - len(chosen)), constant_values=self._count)
        none = dict.fromkeys(self._types.nodes, np.empty(0, np.int32))
        return none | {kind: ids[chosen] for kind, ids in self._seeds.items()}

    def _pass(self, number: int, start: int) -> tuple[int, Iterator[tuple[Sample, Any]]]:
        order = self._order(self._random(number))

        def batch(position: int) -> tuple[Sample, Any]:
            seeds = self._seeds_at(order, position)
            hops = self._sampler.draw(self._random(number, position), seeds)
            shape = self._shapes[first_fit(self._shapes, np.array([shape_of(hops)]))[0]]
            as_count(shape.max(), "The number of nodes or edges in a hop")
            sample = self._sampler.pad(seeds, hops, shape.tolist())
            nodes = sample.nodes if self._types.are_named else {"": sample.nodes}
            fields = (reader.at(nodes[kind]) for kind, reader in self._fields)
            made = sample, jax.tree.unflatten(self._structure, fields)
            return made if self._device is None else jax.block_until_ready(jax.device_put(made, self._device))

        return len(self), Ahead(batch, range(start, len(self)), threads=self._threads, stretch=1)


def _read_ends(_: Any, edge_index: Any) -> tuple[np.ndarray, np.ndarray]:
    if isinstance(edge_index, Graph):
        edge_index = edge_index.senders, edge_index.receivers
    ends = as_ends(edge_index)
    return np.asarray(ends[0]), np.asarray(ends[1])


def _read_field(types: Types, path: tuple[Any, ...], leaf: Any) -> tuple[str, str, np.ndarray]:
    """The node type, the name for messages, and the array."""
    name, array = f"node_fields{jax.tree_util.keystr(path)}", np.asarray(from_torch(leaf))
    if not array.ndim or array.dtype.hasobject:
        raise TypeError(f"{name} must be an array with a row for each node, got {type(leaf).__name__}.")
    keys = {getattr(step, "key", None) for step in path}
    kinds = [kind for kind in types.nodes if kind in keys or not types.are_named]
    if len(kinds) != 1:
        raise ValueError(f"{name} must have one of the node types {types.nodes} among its keys.")
    return kinds[0], name, array
