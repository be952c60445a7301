"""The deterministic, load-balanced reduction of each row's edges, on which SpMM and attention run.

A program holds a tile of lanes in registers. Each lane walks one run of edges, all in step, and issues the
loads of several edges before it uses the first.

The *walk* launch has two kinds of lane. A row lane takes a row of at most `chunk` edges and stores its
result. A slot lane stands at a multiple of `chunk` in the edge list. If that position lies in a longer row,
the slots inside that row share its edges evenly, and each stores its partial state as a carry. So no lane
walks more than `2 * chunk` edges, and the split needs only row bounds and has static shapes.

The *merge* launch has a lane for each slot. The first slot of a cut row joins that row's carries. A hub, with
more carries than the tile has lanes, is joined by the whole tile; at most one can begin within a tile.

Every result is stored once, with no atomics and no zero fill, and the order of operations depends only on
the graph.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental import pallas as pl

from pallas_kernels.plan import RowPlan
from pallas_kernels.reductions import ACROSS_LANES, ELEMENTWISE, Reduction, State
from pallas_kernels.tile import Index, Ref, Tile, launch, per_lane


class Rows(NamedTuple):
    """Edges grouped by row: row `r` owns the positions from `start[r]` to before `stop[r]`."""

    start: Any
    stop: Any  # below `start` for a row whose result is to be NaN
    row: Any  # of each position
    column: Any  # of each position, out of range for padding; None if there are no columns
    edge: Any  # each position's index into per-edge arrays; None if it is the position


class EdgeTerm(NamedTuple):
    """What an edge adds to its row, in two steps so that several edges' loads can be in flight."""

    fetch: Callable[[Index, Index], Any]  # (column, edge) -> loaded values
    compute: Callable[[Any, Index], State]  # (loaded values, edge) -> state


@dataclasses.dataclass(frozen=True)
class RowKernel:
    """What to reduce. The callables get the tile, the refs of the inputs and of the outputs, and the rows."""

    name: str
    reduction: Reduction
    dtype: np.dtype  # of the state
    shapes: Sequence[tuple[int, int]]  # (H, D) of each array of the state
    begin: Callable[[Tile, Any, Any, Index], EdgeTerm]
    finish: Callable[[Tile, Any, Any, Index, State], None]


def reduce_rows(
    kernel: RowKernel,
    rows: Rows,
    num_columns: int,
    inputs: Any,
    outputs: Any,
    *,
    shape: tuple[int, int],
    plan: RowPlan,
    interpret: bool,
) -> Any:
    """Runs `kernel` over `shape`, `(H, D)`. `inputs` is a pytree of arrays and `outputs` one of shapes."""
    num_slots = pl.cdiv(len(rows.row), plan.chunk) if len(rows.row) > plan.chunk else 0
    slot_programs = pl.cdiv(num_slots, plan.walk.lanes)
    carries = tuple(jax.ShapeDtypeStruct((max(num_slots, 1), *part), kernel.dtype) for part in kernel.shapes)
    split = _Split(kernel, plan.chunk, num_slots, num_columns)
    outputs, carries = launch(
        kernel.name,
        lambda tile, refs, results: split.walk(tile, slot_programs, *refs, *results),
        (rows, inputs),
        (outputs, carries),
        programs=slot_programs + pl.cdiv(len(rows.start), plan.walk.lanes),
        shape=shape,
        tiling=plan.walk,
        interpret=interpret,
    )
    if not num_slots:
        return outputs
    return launch(
        f"{kernel.name}_merge",
        lambda tile, refs, results: split.merge(tile, *refs, results),
        (rows, inputs, carries),
        outputs,
        programs=pl.cdiv(num_slots, plan.merge.lanes),
        shape=shape,
        tiling=plan.merge,
        interpret=interpret,
    )


class _Span(NamedTuple):
    """A row's edges and slots, for each lane."""

    start: Array
    length: Array
    first_slot: Array
    slots: Array


@dataclasses.dataclass(frozen=True)
class _Split:
    kernel: RowKernel
    chunk: int
    num_slots: int
    num_columns: int

    def walk(
        self, tile: Tile, slot_programs: int, rows: Rows, inputs: Any, outputs: Any, carries: Sequence[Ref]
    ) -> None:
        # Slots come first in the grid, so that the longest lanes start first.
        program = pl.program_id(0)
        is_slot = program < slot_programs
        item = (program - jnp.where(is_slot, 0, jnp.int32(slot_programs))) * tile.tiling.lanes + tile.lanes
        slot = Index(item, is_slot & (item < self.num_slots))
        at = jnp.where(is_slot, Index(item * self.chunk, slot.live).read(rows.row), item)
        row = Index(at, slot.live | ~is_slot).within(rows.start.shape[0])
        span = self._span(rows, row)
        row = row.where(is_slot ^ (span.length <= self.chunk))

        pieces = jnp.where(is_slot, jnp.maximum(span.slots, 1), 1)
        piece = jnp.clip(item - span.first_slot, 0, pieces - 1)
        share = lax.div(span.length, pieces)
        spare = span.length - share * pieces
        first = span.start + piece * share + jnp.minimum(piece, spare)
        count = jnp.where(row.live, share + (piece < spare).astype(jnp.int32), 0)

        term = self.kernel.begin(tile, inputs, outputs, row)

        def edges_at(offsets: Sequence[Array]) -> list[State]:
            ends = [self._ends(rows, Index(first + offset, offset < count)) for offset in offsets]
            fetched = [term.fetch(column, edge) for column, edge in ends]
            return [
                self._only(edge.live, term.compute(values, edge))
                for values, (_, edge) in zip(fetched, ends, strict=True)
            ]

        state = self._loop(tile, carries, count.max(), edges_at)
        if self.kernel.dtype.kind == "f":
            state = tuple(jnp.where(per_lane(span.length < 0), jnp.nan, part) for part in state)
        for carry, part in zip(carries, state, strict=True):
            tile.store(carry, Index(item, row.live & (pieces > 1)), part)
        self.kernel.finish(tile, inputs, outputs, row.where(pieces == 1), state)

    def merge(self, tile: Tile, rows: Rows, inputs: Any, carries: Sequence[Ref], outputs: Any) -> None:
        lanes = tile.tiling.lanes
        item = pl.program_id(0) * lanes + tile.lanes
        slot = Index(item * self.chunk, item < self.num_slots)
        row = Index(slot.read(rows.row), slot.live).within(rows.start.shape[0])
        span = self._span(rows, row)
        row = row.where((span.first_slot == item) & (span.length > self.chunk) & (span.slots > 1))
        count = jnp.where(row.live, span.slots, 0)
        is_hub = count > lanes

        def join(first: Array, stride: int, count: Array, steps: Array) -> State:
            def carries_at(offsets: Sequence[Array]) -> list[State]:
                slots = [Index(first + offset * stride, offset < count) for offset in offsets]
                loaded = [tuple(tile.load(carry, slot) for carry in carries) for slot in slots]
                return [self._only(slot.live, state) for slot, state in zip(slots, loaded, strict=True)]

            return self._loop(tile, carries, steps, carries_at)

        def with_hub(state: State) -> State:
            first = jnp.where(is_hub, item, 0).max() + tile.lanes
            own = lax.div(most - tile.lanes + (lanes - 1), jnp.int32(lanes))
            partial = join(first, lanes, own, lax.div(most + (lanes - 1), jnp.int32(lanes)))
            total = self.kernel.reduction.merge([partial], ACROSS_LANES)
            return tuple(
                jnp.where(per_lane(is_hub), hub, part) for hub, part in zip(total, state, strict=True)
            )

        most = count.max()

        @pl.when(most > 0)
        def _() -> None:
            own = jnp.where(is_hub, 0, count)
            state = lax.cond(most > lanes, with_hub, lambda state: state, join(item, 1, own, own.max()))
            self.kernel.finish(tile, inputs, outputs, row, state)

    def _span(self, rows: Rows, row: Index) -> _Span:
        """Clamped, so that no bounds can lead outside the edge list."""
        num_edges, shift = rows.row.shape[0], self.chunk.bit_length() - 1
        start = jnp.clip(row.read(rows.start), 0, num_edges)
        stop = jnp.clip(row.read(rows.stop), -1, num_edges)
        first_slot, end_slot = (((position - 1) >> shift) + 1 for position in (start, stop))
        return _Span(start, stop - start, first_slot, end_slot - first_slot)

    def _ends(self, rows: Rows, position: Index) -> tuple[Index, Index]:
        """The column and the edge at a position, neither of them live for padding."""
        column = edge = position
        if rows.column is not None:
            column = Index(position.read(rows.column), position.live).within(self.num_columns)
        if rows.edge is not None:
            edge = Index(jnp.clip(position.read(rows.edge), 0, rows.row.shape[0] - 1), position.live)
        return column, Index(edge.at, column.live)

    def _only(self, live: Array, state: State) -> State:
        """Selects, and does not multiply, so that NaN in a padding edge goes nowhere."""
        return tuple(
            jnp.where(per_lane(live), part, none) for part, none in zip(state, self._identity(), strict=True)
        )

    def _identity(self) -> list[np.ndarray]:
        return [
            np.asarray(value, self.kernel.dtype)
            for value in self.kernel.reduction.identity(self.kernel.dtype)
        ]

    def _loop(
        self,
        tile: Tile,
        carries: Sequence[Ref],
        length: Array,
        states_at: Callable[[Sequence[Array]], list[State]],
    ) -> State:
        """Merges the states at offsets 0 to `length`, `unroll` of them a step."""
        unroll = tile.tiling.unroll

        def step(number: Array, state: State) -> State:
            parts = states_at([number * unroll + offset for offset in range(unroll)])
            return self.kernel.reduction.merge([state, *parts], ELEMENTWISE)

        empty = tuple(
            jnp.full(tile.shape_of(ref), none) for ref, none in zip(carries, self._identity(), strict=True)
        )
        return lax.fori_loop(jnp.int32(0), lax.div(length + (unroll - 1), jnp.int32(unroll)), step, empty)
