"""`Backend` on the C++ kernels.

Only the operand that an aggregation gathers is read in a half type; the others are converted here.
"""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, ShapeDtypeStruct, lax

from jgs._backends import library
from jgs._backends.base import Backend
from jgs._backends.cpu import order, propagate, unsorted, visit
from jgs._backends.cpu.calls import call, row_operands
from jgs._compiler import build
from jgs._compiler.message import Message
from jgs._compiler.plan import Plan, Setting, make_plan
from jgs._structure import Edges, is_tall
from jgs._structure.dtypes import accumulator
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
        *,
        dtype: np.dtype,
        reduce: Reduce = "sum",
        empty_value: float = 0,
        count_ties: bool = False,
    ) -> list[Array]:
        if reduce == "sum" and empty_value == 0 and unsorted.pays(edges, x, weight, dtype):
            return [unsorted.add_up(edges, x, weight).astype(dtype)]
        shape = (edges.num_destinations, *_heads_and_width(x, weight))
        ties = ShapeDtypeStruct(shape, accumulator(dtype)) if count_ties else None
        results = _aggregate(
            edges, x, weight, None, [ShapeDtypeStruct(shape, dtype), ties], reduce, empty_value
        )
        return results[: 1 + count_ties]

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
        padded = jnp.pad(matrix.astype(wide), [(0, 0), (0, -out_width % PANEL_WIDTH)])
        panels = padded.reshape(width, -1, PANEL_WIDTH).swapaxes(0, 1)
        result = ShapeDtypeStruct((edges.num_destinations, out_width), wide)
        out, _ = _aggregate(edges, x, weight, panels, [result, None], reduce, 0)
        return out.astype(x.dtype)

    def edge_dot(self, edges: Edges, a: Array | None, b: Array, *, dtype: np.dtype) -> Array:
        sources, destinations, edge = (None, edges.destinations, None) if a is None else edges.walk()
        # A plain gather only copies, so it can do that in the result's type.
        computed = np.dtype(dtype) if a is None else accumulator(dtype)

        def convert(ids: Array | None, count: int, table: Array | None) -> tuple[Any, int, Any]:
            if table is None or table.dtype == computed:
                return ids, count, table
            assert ids is not None
            if is_tall(count, len(ids)):  # Only the rows that the edges read are converted.
                rows = _edge_dot((None, ids, None), (0, count), None, table.reshape(count, -1, 1))
                renumbered = jnp.where((ids >= 0) & (ids < count), jnp.arange(len(ids), dtype=ids.dtype), -1)
                ids, count, table = renumbered, len(ids), rows.reshape(len(ids), *table.shape[1:])
            return ids, count, table.astype(computed)

        sources, num_sources, a = convert(sources, edges.num_sources, a)
        rows, num_rows, b = convert(destinations, edges.num_destinations, b)
        return _edge_dot((sources, rows, edge), (num_sources, num_rows), a, b).astype(dtype)

    def softmax(self, edges: Edges, scores: Array) -> Array:
        return _softmax(edges, scores, None)

    def softmax_derivative(self, edges: Edges, weights: Array, tangent: Array) -> Array:
        return _softmax(edges, weights, tangent)

    def cannot_print(self) -> str | None:
        return build.host_problem()

    def plan(self, message: Message, edges: Edges) -> Plan:
        return make_plan(message, Setting(False, edges.has_short_rows))

    run_kernel = staticmethod(propagate.run_kernel)

    def propagate(self, edges: Edges, message: Message, arrays: Sequence[Array]) -> list[Array]:
        if (tiles := propagate.count_tiles(message, self.plan(message, edges), edges.num_edges)) == 1:
            return super().propagate(edges, message, arrays)
        return propagate.in_tiles(
            edges, message, make_plan(message, Setting(False, in_tiles=True)), arrays, tiles
        )

    optimize = staticmethod(visit.optimize)
    row_bounds = staticmethod(order.row_bounds)
    order = staticmethod(order.order)


def _aggregate(
    edges: Edges,
    x: Array | None,
    weight: Array | None,
    panels: Array | None,
    results: Sequence[Any],
    reduce: Reduce,
    empty_value: float,
) -> list[Any]:
    """`results` has the shapes of the rows and of the ties. `panels` is a matrix to multiply the rows by."""
    wide = accumulator(results[0].dtype)
    heads, width = _heads_and_width(x, weight)
    if x is not None and weight is not None:
        weight = weight.astype(wide)
    rows = row_operands(edges.ordering, weight is not None, visits=panels is None and not results[1])
    return call(
        "aggregate",
        results,
        [*rows, x, weight, np.array([empty_value], wide), panels],
        num_sources=edges.num_sources,
        num_edges=edges.num_edges,
        heads=heads,
        width=width,
        reduce=REDUCTIONS.index(reduce),
    )


def _heads_and_width(x: Array | None, weight: Array | None) -> tuple[int, int]:
    if x is not None:
        return x.shape[1], x.shape[2]
    assert weight is not None
    return weight.shape[1], 1


def _edge_dot(ends: Sequence[Any], counts: tuple[int, int], a: Array | None, b: Array) -> Array:
    """On operands of one type. `ends` are as from `Edges.walk`."""
    _, heads, width = b.shape
    result = ShapeDtypeStruct((len(ends[1]), heads), b.dtype)
    sizes: dict[str, Any] = {"num_sources": counts[0], "num_destinations": counts[1]}
    return call("edge_dot", [result], [*ends, a, b], heads=heads, width=width, **sizes)[0]


def _softmax(edges: Edges, values: Array, tangent: Array | None) -> Array:
    """With `tangent`, this is the derivative of the softmax that gave `values`."""
    operands = [*row_operands(edges.ordering, reads_edge=True), edges.destinations, values, tangent]
    result = ShapeDtypeStruct(values.shape, values.dtype)
    return call("softmax", [result], operands, num_sources=edges.num_sources)[0]
