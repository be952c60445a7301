"""The records in which primitives and back ends pass a graph to each other.

The package's modules hold the rest of what all layers share: `dtypes`, `reductions` and `tensors`.
"""

from __future__ import annotations

import dataclasses
import json
from typing import Any, ClassVar, NamedTuple, TypeVar

import jax
import numpy as np
from jax import Array

# Nodes and edges are numbered in int32.
MAX_COUNT = 2**31 - 1


Node = TypeVar("Node", bound=type)


def is_symbolic(*sizes: Any) -> bool:
    """Whether any size is left open by `jax.export`."""
    return any(map(jax.export.is_symbolic_dim, sizes))


def exceeds(size: Any, limit: Any) -> bool:
    """`size > limit`, or False if that depends on a symbolic size."""
    return not is_symbolic(size - limit) and size > limit


def is_tall(num_rows: Any, num_edges: Any) -> bool:
    """Whether a pass over a table costs more than gathering a row for each edge and reading that back."""
    return exceeds(num_rows, 2 * num_edges)


def nan_where(condition: Array, dtype: Any) -> Array:
    """A factor that is NaN where `condition` holds, and else 1. A NaN constant would trip `debug_nans`."""
    return jax.numpy.sqrt(jax.numpy.where(condition, -1, 1).astype(dtype))


def serializable(cls: Node) -> Node:
    """Lets `jax.export` save a pytree dataclass whose static fields are numbers, strings and tuples."""

    def refuse(value: Any) -> None:
        raise TypeError(
            f"An exported graph cannot be saved with {value!r} as a node count or a mesh axis. "
            "Pass edge_index to the exported function, and call jgs.prepare inside it."
        )

    def as_tuples(value: Any) -> Any:
        return tuple(map(as_tuples, value)) if isinstance(value, list) else value

    jax.export.register_pytree_node_serialization(
        cls,
        serialized_name=f"jgs.{cls.__name__}",
        serialize_auxdata=lambda fields: json.dumps(fields, default=refuse).encode(),
        deserialize_auxdata=lambda text: as_tuples(json.loads(text)),
    )
    return cls


def static(**options: Any) -> Any:
    """Marks a dataclass field as part of the pytree's structure rather than a leaf."""
    return dataclasses.field(metadata={"static": True}, **options)


@serializable
@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Window:
    """A part of a longer int32 array, which kernels read in place. In a GPU kernel it acts as a `Ref`."""

    buffer: Any
    offset: int = static()
    length: int = static()

    dtype: ClassVar[np.dtype] = np.dtype(np.int32)

    def __len__(self) -> int:
        return self.length

    @property
    def shape(self) -> tuple[int]:
        return (self.length,)

    def load(self, indices: tuple[Array], mask: Array, other: Array) -> Array:
        return self.buffer.load((indices[0] + self.offset,), mask, other)


# An int32 array, or a `Window` if it is part of a packed graph.
Int32s = Any


def as_array(part: Int32s) -> Any:
    """A `Window` as a slice of its buffer, and anything else as it is."""
    if not isinstance(part, Window):
        return part
    if isinstance(part.buffer, np.ndarray):
        return part.buffer[..., part.offset : part.offset + part.length]
    return jax.lax.slice_in_dim(part.buffer, part.offset, part.offset + part.length, axis=-1)


@serializable
@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Schedule:
    """The rows of an ordering, cut into *runs* of bounded length for the GPU.

    Take rows of 2, 0, 9 and 1 edges, and runs of at most 4. Row 2 covers the positions 2 to 10, and is cut
    into three *pieces*. Each piece gets a *slot*, in which a kernel leaves its partial result. There is a
    slot at every second position, so row 2 uses the slots 1, 2 and 3. Apart from entries that stand for no
    run::

        first    [0, 2,  2,  5,  8, 11]
        count    [2, 0,  3,  3,  3,  1]
        target   [0, 1, -3, -4, -5,  3]
        slot_row [0, 2, 2, 2, 2, 2]
        cut_slot [1]
        pieces   [3]
    """

    # A cut row with more pieces than this is a *hub*. Each aligned group of this many cuts holds at most one.
    HUB_PIECES: ClassVar[int] = 32

    first: Int32s  # Each run's first position.
    count: Int32s  # How many positions it has. It is negative after a false `sorted=True`.
    target: Int32s  # Its row if it is the whole row, `-2 - slot` if it is a piece, and -1 if it is no run.
    slot_row: Int32s | None  # The row at each slot. This and the next two are None if no row can be cut.
    cut_slot: Int32s | None  # The first slot of each cut row.
    pieces: Int32s | None  # How many pieces each cut row has, or 0 for an entry that stands for no row.


@serializable
@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Visit:
    """An ordering once more, with its rows in an order in which neighbouring rows read the same sources."""

    start: Int32s  # This and the next three are as in `Ordering`, for the rows in their new order.
    stop: Int32s
    source: Int32s
    edge: Int32s
    row: Int32s  # Each row's number in the `Ordering`, which is where its result goes.


@serializable
@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class SharedSources:
    """The sources that several rows of a group have in common, which a GPU adds up on its tensor cores.

    A group has `GROUP` rows, and a *column* for each source that they share. Its columns are cut into runs.
    A run leaves a partial sum for each of its rows in a slot of `schedule`, which covers the other edges.
    """

    GROUP: ClassVar[int] = 32

    column: Int32s  # Each column's source.
    members: Int32s  # For each column, a bit for each row of the group that has this source.
    first: Int32s  # Each run's first column.
    count: Int32s  # How many columns it has.
    slot: Int32s  # `[runs * GROUP]`: the slot for each row of each run, or -1.
    source: Int32s  # The sources of the other edges, by row.
    schedule: Schedule


class Ordering(NamedTuple):
    """The edges grouped by destination in a stable order, as in CSR. All arrays are int32.

    The edges of destination `r` are its *row*, and have the positions `start[r] <= k < stop[r]`. `start`
    never decreases and rows do not overlap, but positions between rows may belong to none. `stop[r] <
    start[r]` marks a false `sorted=True`, and such a row's floating-point results are NaN.
    """

    start: Array  # `[destinations]`
    stop: Array  # `[destinations]`
    row: Array  # `[E]`: the destination at each position, or out of range where there is none.
    # `[E]`: the source at each position. One out of range marks padding, even inside a row.
    # It is None where edges have one end only, as segment ids do.
    source: Array | None
    edge: Array | None  # `[E]`: each position's *edge id*, its index in the caller's order. None if equal.
    schedule: Schedule | None = None  # Only `prepare` makes one ahead of the call.
    # In a packed graph, `start`, `stop` and the edges' destinations once more, for kernels to read in place.
    windows: tuple[Window, Window, Window] | None = None
    # Raw int32 segment ids. Reading these saves the pass that marks their padding.
    given: Array | None = None
    visit: Visit | None = None  # `optimize` may make this or the next.
    shared: SharedSources | None = None

    def with_sources(self, source: Array | None) -> Ordering:
        """Replaces the sources, and drops what was made from the old ones."""
        return self._replace(source=source, visit=None, shared=None)

    def marked(self, broken: Array) -> Ordering:
        """Marks every row as the result of a false `sorted=True`, if `broken` is."""
        return self._replace(
            start=jax.numpy.where(broken, 0, self.start),
            stop=jax.numpy.where(broken, -1, self.stop),
            windows=None,
        )


jax.export.register_namedtuple_serialization(Ordering, serialized_name="jgs.Ordering")


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class RawEdges:
    """Checked index arrays that have not been sorted yet."""

    ends: Array | tuple[Array | None, Array]  # `[2, E]`, or a pair. Segment ids have no sources.
    num_sources: int = static()
    num_destinations: int = static()
    sorted: bool = static()  # Whether the caller has promised that destinations never decrease.
    ordered: bool = static()  # Whether to sort at all.
    prepared: bool = static(default=False)  # Whether the result is meant for many calls.
    reads_edge: bool = static(default=True)  # Whether anything reads `Ordering.edge`.
    split_over: tuple[Any, ...] = static(default=())  # As in `Edges`.

    @property
    def num_edges(self) -> int:
        return (self.ends[1] if isinstance(self.ends, tuple) else self.ends).shape[-1]


@serializable
@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Edges:
    """An edge list with its orderings, if it has any. Without them, back ends scatter atomically."""

    sources: Array | None  # `[E]` int32, with -1 for padding. None for segment ids.
    destinations: Array  # `[E]` int32, with -1 for padding.
    in_degree: Array  # `[destinations]` int32. It is -1 after a false `sorted=True`.
    out_degree: Array | None
    ordering: Ordering | None
    reverse_ordering: Ordering | None  # That of the reversed edges, `T`.
    num_sources: int = static()
    num_destinations: int = static()
    # Whether the orderings are already paid for. If not, they are computed only when a kernel reads them,
    # so a kernel that can do without should.
    prepared: bool = static()
    promised: bool = static(default=False)  # Whether an ordering rests on `sorted=True`.
    # `x[i]` clips a bad index, but its gradient drops it. Where `fuse` has recorded that in the orderings
    # alone, every sum must read them.
    must_read_orderings: bool = static(default=False)
    # The mesh axes over which other devices hold more edges of this graph. The arrays above ignore those.
    split_over: tuple[Any, ...] = static(default=())

    @property
    def num_edges(self) -> int:
        return self.destinations.shape[-1]

    @property
    def exists(self) -> Array:
        """`[E]`, False for padding."""
        return self.destinations >= 0

    def without_padding(self, per_edge: Array) -> Array:
        """Sets the padding's rows of `[E, ...]` to 0."""
        return jax.numpy.where(
            jax.lax.expand_dims(self.exists, range(1, per_edge.ndim)),
            per_edge,
            jax.numpy.zeros((), per_edge.dtype),
        )

    def voided(self, array: Array) -> Array:
        """`array`, or NaN for floats after a false `sorted=True` or the overflow of a neighbour list."""
        if not (self.promised and self.prepared and jax.numpy.issubdtype(array.dtype, jax.numpy.floating)):
            return array
        return array * nan_where((self.in_degree[:1] < 0).any(), array.dtype)

    @property
    def T(self) -> Edges:
        assert self.sources is not None and self.out_degree is not None
        return dataclasses.replace(
            self,
            sources=self.destinations,
            destinations=self.sources,
            in_degree=self.out_degree,
            out_degree=self.in_degree,
            ordering=self.reverse_ordering,
            reverse_ordering=self.ordering,
            num_sources=self.num_destinations,
            num_destinations=self.num_sources,
        )

    @property
    def ascends(self) -> bool:
        """Whether `walk` goes by ascending destination, which it does if that costs no sort."""
        return self.ordering is not None and (self.prepared or self.ordering.edge is None)

    @property
    def has_short_rows(self) -> bool:
        """Whether a node has under 8 edges on average. At 6, fusing SchNet's product gained a GPU nothing."""
        return any(exceeds(8 * rows, self.num_edges) for rows in (self.num_sources, self.num_destinations))

    @property
    def can_skip_sort(self) -> bool:
        """Whether a sum that reads no ordering is right, and spares a sort."""
        return not (self.ascends or self.promised or self.must_read_orderings)

    def walk(self) -> tuple[Array | None, Array, Array | None]:
        """Sources, destinations and edge ids, in the cheapest order for a kernel that needs no rows.

        An edge is padding if either end is out of range. The ids are None where nothing is reordered.
        """
        if self.ordering is not None and self.ascends:
            return self.ordering.source, self.ordering.row, self.ordering.edge
        return self.sources, self.destinations, None
