"""`Backend` on the C++ kernels.

Only the operand that an aggregation gathers is read in a half type; the others are converted here.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from jax import Array, ShapeDtypeStruct, lax

from jgs._backends import library
from jgs._backends.base import Backend
from jgs._backends.cpu import attention, order, propagate, unsorted, visit
from jgs._backends.cpu.calls import call, cast, edge_dot, pad_last, row_operands
from jgs._backends.cpu.tables import Tables, touched_rows, touched_sources
from jgs._compiler import build
from jgs._compiler.message import Message
from jgs._compiler.plan import Plan, make_plan
from jgs._structure import Edges
from jgs._structure.dtypes import accumulator
from jgs._structure.operands import Winners
from jgs._structure.reductions import Reduce

# These two mirror csrc/problems.h.
REDUCTIONS = ("sum", "mean", "max", "min")
PANEL_WIDTH = 32

# Fusing saves writing the aggregated rows and reading them back, which is slow once they outgrow the caches,
_FUSED_MATMUL_LEAST_BYTES = 4 << 20
# but reads the whole matrix for each tile of rows, which is fast only from the second-level cache.
_FUSED_MATRIX_MOST_BYTES = 256 << 10


class Cpu(Backend):
    target = "cpu"

    def unavailable(self, platform: str) -> str | None:
        if platform != "cpu":
            return f"The C++ kernels run on CPU only, not on {platform}. Use backend='auto'."
        return library.problem()

    def aggregate(
        self,
        edges: Edges,
        x: Array | None,
        weight: Array | None,
        winners: Winners | None = None,
        *,
        dtype: np.dtype,
        reduce: Reduce = "sum",
        empty_value: float = 0,
        count_ties: bool = False,
    ) -> list[Array]:
        heads, width = _heads_and_width(x, weight)
        shape = (edges.num_destinations, heads, width)
        wide = accumulator(dtype)
        if (
            reduce == "sum"
            and empty_value == 0
            and winners is None
            and unsorted.pays(edges, x, weight, dtype)
        ):
            return [unsorted.add_up(edges, x, weight).astype(dtype)]
        out, ties = _aggregate(
            edges,
            x,
            weight,
            winners,
            None,
            [ShapeDtypeStruct(shape, dtype), ShapeDtypeStruct(shape, wide) if count_ties else None],
            reduce,
            empty_value,
        )
        return [out, ties] if count_ties else [out]

    def fusion_pays(self, edges: Edges, x: Array, matrix: Array, precision: lax.Precision) -> bool:
        wide = accumulator(x.dtype)
        aggregated_bytes = edges.num_destinations * matrix.shape[0] * wide.itemsize
        return (
            aggregated_bytes >= _FUSED_MATMUL_LEAST_BYTES
            and matrix.size * wide.itemsize <= _FUSED_MATRIX_MOST_BYTES
        )

    def aggregate_matmul(
        self,
        edges: Edges,
        x: Array,
        weight: Array | None,
        matrix: Array,
        *,
        reduce: Reduce,
        precision: lax.Precision,
    ) -> Array:
        """Every `precision` is the full one on CPU."""
        wide = accumulator(x.dtype)
        width, out_width = matrix.shape
        panels = pad_last(matrix.astype(wide), PANEL_WIDTH).reshape(width, -1, PANEL_WIDTH).swapaxes(0, 1)
        result = ShapeDtypeStruct((edges.num_destinations, out_width), wide)
        out, _ = _aggregate(edges, x, weight, None, panels, [result, None], reduce, 0)
        return out.astype(x.dtype)

    def edge_dot(
        self, edges: Edges, a: Array | None, b: Array, winners: Winners | None = None, *, dtype: np.dtype
    ) -> Array:
        flipped = winners is not None and winners.flipped
        rival, weight, best = _winner_operands(winners)
        at_source, at_destination = (best, rival) if flipped else (rival, best)
        if a is not None:
            sources, destinations, places = edges.walk()
        else:
            sources, destinations, places = (
                None if at_source is None else edges.sources,
                edges.destinations,
                None,
            )
        # A plain gather only copies, so it can do that in the result's type.
        computed = np.dtype(dtype) if a is None and winners is None else accumulator(dtype)

        def convert(ids: Array | None, count: int, tables: Tables) -> tuple[Array | None, int, list[Any]]:
            if any(table is not None and table.dtype != computed for table in tables):
                ids, count, tables = touched_rows(ids, count, tables)
            return ids, count, cast(computed, *tables)

        sources, num_sources, (a, at_source) = convert(sources, edges.num_sources, (a, at_source))
        rows, num_rows, (b, at_destination) = convert(
            destinations, edges.num_destinations, (b, at_destination)
        )
        rival, best = (at_destination, at_source) if flipped else (at_source, at_destination)
        contest = cast(computed, rival, weight, best)
        return edge_dot((sources, rows, places), (num_sources, num_rows), a, b, contest, flipped).astype(
            dtype
        )

    def softmax(self, edges: Edges, scores: Array) -> Array:
        return attention.softmax(edges, scores, None)

    def softmax_derivative(self, edges: Edges, weights: Array, tangent: Array) -> Array:
        return attention.softmax(edges, weights, tangent)

    def cannot_print(self) -> str | None:
        return build.host_problem()

    def plan(self, message: Message) -> Plan:
        return make_plan(message, for_gpu=False)

    run_kernel = staticmethod(propagate.run_kernel)

    def propagate(self, edges: Edges, message: Message, arrays: Sequence[Array]) -> list[Array]:
        if (tiles := propagate.count_tiles(message, self.plan(message), edges.num_edges)) == 1:
            return super().propagate(edges, message, arrays)
        return propagate.in_tiles(
            edges, message, make_plan(message, for_gpu=False, in_tiles=True), arrays, tiles
        )

    optimize = staticmethod(visit.optimize)
    attend = staticmethod(attention.attend)
    attend_backward = staticmethod(attention.attend_backward)
    row_bounds = staticmethod(order.row_bounds)
    order = staticmethod(order.order)


def _aggregate(
    edges: Edges,
    x: Array | None,
    weight: Array | None,
    winners: Winners | None,
    panels: Array | None,
    results: Sequence[Any],
    reduce: Reduce,
    empty_value: float,
) -> list[Any]:
    wide = accumulator(results[0].dtype)
    heads, width = _heads_and_width(x, weight)
    reads_edges = weight is not None or (winners is not None and winners.weight is not None)
    flipped = winners is not None and winners.flipped
    contest, at_source = _winner_operands(winners), 2 if flipped else 0
    if (table := contest[at_source]) is not None and table.dtype != wide:
        edges, (x, contest[at_source]) = touched_sources(edges, (x, table))
    if x is not None:
        (weight,) = cast(wide, weight)
    return call(
        "aggregate",
        results,
        [
            *row_operands(
                edges.ordering, reads_edges, visits=winners is None and panels is None and not results[1]
            ),
            x,
            weight,
            *cast(wide, *contest),
            np.array([empty_value], wide),
            panels,
        ],
        num_sources=edges.num_sources,
        num_edges=edges.num_edges,
        heads=heads,
        width=width,
        reduce=REDUCTIONS.index(reduce),
        flipped=flipped,
    )


def _heads_and_width(x: Array | None, weight: Array | None) -> tuple[int, int]:
    if x is not None:
        return x.shape[1], x.shape[2]
    assert weight is not None
    return weight.shape[1], 1


def _winner_operands(winners: Winners | None) -> list[Array | None]:
    return [None] * 3 if winners is None else [winners.x, winners.weight, winners.best]
