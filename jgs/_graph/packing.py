"""Stores the 26 or more arrays of a prepared graph in 8.

JAX spends time on every leaf of an argument, in each call and in each copy to the device. So each direction
of the edges keeps three arrays apart, which the kernels read directly, and joins all others in one buffer.

Unpacking gives slices of that buffer, which XLA drops if they are unused and fuses into its own operations.
It would copy a slice for a kernel, so what only kernels read becomes a `Window` instead.
"""

from __future__ import annotations

import dataclasses
import itertools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jgs._sharding import mesh
from jgs._sharding.explicit import SPLIT_AFTER_SORTING
from jgs._structure import (
    MAX_COUNT,
    Edges,
    Ordering,
    Schedule,
    SharedSources,
    Visit,
    Window,
    as_array,
    is_symbolic,
    serializable,
    static,
)

RunningCounts = tuple[Array | None, Array | None]
# The records in an `Ordering`, or in another of these, by the name of their field.
_RECORDS: dict[str, Any] = {"schedule": Schedule, "visit": Visit, "shared": SharedSources}


@serializable
@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _Direction:
    """One ordering of the edges, with the degree of each of its rows."""

    source: Array
    edge: Array | None
    degree: Array
    buffer: Array
    spans: tuple[tuple[str, int, int], ...] = static()  # The name, offset and length of each array in it.

    def window(self, name: str) -> Window | None:
        return next((Window(self.buffer, *span) for key, *span in self.spans if key == name), None)

    def array(self, name: str) -> Any:
        """A slice of the buffer. It is concrete if the buffer is, even in a `jit` that closes over it."""
        window = self.window(name)
        if isinstance(self.buffer, jax.core.Tracer):
            return as_array(window)
        with (
            jax.ensure_compile_time_eval(),
            jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())),
        ):
            return as_array(window)

    def record(self, path: str) -> Any:
        if not any(name.startswith(f"{path}.") for name, _, _ in self.spans):
            return None
        kind = _RECORDS[path.rpartition(".")[2]]
        names = [field.name for field in dataclasses.fields(kind)]
        return kind(*((self.record if name in _RECORDS else self.window)(f"{path}.{name}") for name in names))

    def check_whole(self) -> None:
        if sum(self.spans[-1][1:]) != self.buffer.shape[-1] or mesh.split_axes(self.buffer)[-1]:
            raise ValueError(SPLIT_AFTER_SORTING)

    def ordering(self) -> Ordering:
        start, stop, row = map(self.array, ("start", "stop", "row"))
        records = {name: self.record(name) for name in _RECORDS}
        windows: Any = tuple(map(self.window, ("start", "stop", "end")))
        return Ordering(start, stop, row, self.source, self.edge, windows=windows, **records)


@serializable
@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class PackedEdges:
    forward: _Direction
    reverse: _Direction
    num_sources: int = static()
    num_destinations: int = static()
    promised: bool = static()

    @property
    def T(self) -> PackedEdges:
        return PackedEdges(self.reverse, self.forward, self.num_destinations, self.num_sources, self.promised)

    def unpack(self) -> tuple[Edges, RunningCounts]:
        forward, reverse = self.forward, self.reverse
        forward.check_whole()
        reverse.check_whole()
        edges = Edges(
            sources=reverse.array("end"),
            destinations=forward.array("end"),
            in_degree=forward.degree,
            out_degree=reverse.degree,
            ordering=forward.ordering(),
            reverse_ordering=reverse.ordering(),
            num_sources=self.num_sources,
            num_destinations=self.num_destinations,
            prepared=True,
            promised=self.promised,
        )
        return edges, (forward.array("running_count"), reverse.array("running_count"))


def pack(edges: Edges, running_counts: RunningCounts) -> PackedEdges | None:
    """None for edges that are split between devices, or whose offsets would be unknown or too large."""
    sizes = edges.num_sources, edges.num_destinations, edges.num_edges
    if edges.split_over or edges.ordering is None or edges.reverse_ordering is None or is_symbolic(*sizes):
        return None
    forward, reverse = map(_pack_direction, (edges, edges.T), running_counts)
    return PackedEdges(forward, reverse, *sizes[:2], edges.promised) if forward and reverse else None


def _pack_direction(edges: Edges, running_count: Array | None) -> _Direction | None:
    ordering = edges.ordering
    assert ordering is not None and ordering.source is not None
    rest = ordering._replace(source=None, edge=None, windows=None)._asdict()
    rest |= {"end": edges.destinations, "running_count": running_count}
    named = jax.tree.leaves_with_path(rest, lambda node: isinstance(node, Window))
    arrays = [as_array(array) for _, array in named]
    offsets = [0, *itertools.accumulate(array.shape[-1] for array in arrays)]
    if offsets[-1] > MAX_COUNT:
        return None
    spans = tuple(
        (jax.tree_util.keystr(path, simple=True, separator="."), offset, array.shape[-1])
        for (path, _), offset, array in zip(named, offsets, arrays, strict=False)
    )
    xp = np if all(isinstance(array, np.ndarray) for array in arrays) else jnp
    return _Direction(ordering.source, ordering.edge, edges.in_degree, xp.concatenate(arrays, -1), spans)
