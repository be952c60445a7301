"""`Backend` on the kernels of `pallas_kernels`, for any route."""

import abc
import functools
import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jgs._backends import library
from jgs._backends.base import Backend
from jgs._backends.gpu import arrays, atomic, propagate, schedule, sort, unsorted
from jgs._backends.gpu.operands import View, with_sorted_weights
from jgs._backends.launch import Target
from jgs._backends.requirements import folding_constants, gpus
from jgs._backends.xla import Xla
from jgs._compiler import build
from jgs._compiler.batch import Batch
from jgs._compiler.kernel import Kernel
from jgs._compiler.message import Message
from jgs._compiler.plan import Plan, Setting, make_plan
from jgs._structure import MAX_COUNT, Edges
from jgs._structure.dtypes import accumulator
from jgs._structure.reductions import Reduce, finish, identity
from pallas_kernels import bounds, sddmm, softmax, spmm, tiling
from pallas_kernels.csr import Csr
from pallas_kernels.routes.base import Route
from pallas_kernels.scatter import take
from pallas_kernels.softmax import Normalization

# A tile of the fused matrix product holds whole rows. Wider ones spill registers.
_WIDEST_FUSED = 256
# With fewer nodes, slabs of x stay in the L2 cache of an H100, which is worth more than fusing.
_FUSED_NODES = 1 << 19
# Tensor cores multiply at least this many features at a time.
_NARROWEST_SHARED = 16
# With fewer edges times features, the extra launch for shared sources takes longer than it saves.
_FEWEST_SHARED = 1 << 25


class Gpu(Backend):
    target: Target = "cuda"

    @property
    @abc.abstractmethod
    def route(self) -> Route:
        """It is imported late, so that a machine that lacks what it needs gets a reason and a fallback."""

    def csr(self, edges: Edges, reads_edge: bool = True) -> Csr:
        """Edges that were not prepared get their schedule here.

        Without `reads_edge`, `Csr.edge` is left out. XLA computes whatever is passed to a kernel, and that
        array can take a sort, so a kernel without per-edge operands should go without it.
        """
        ordering = edges.ordering
        assert ordering is not None
        runs = ordering.schedule or schedule.for_one_call(ordering, self.order, self.route)
        sizes = edges.num_destinations, edges.num_sources, edges.num_edges
        return Csr(runs, ordering.source, ordering.edge if reads_edge else None, *sizes, edges.promised)

    def aggregate(self, edges: Edges, x: Array | None, weight: Array | None, **options: Any) -> list[Array]:
        if edges.ordering is None:
            return atomic.aggregate(self.route, edges, x, weight, **options)
        view, spec, dtype = View(x, weight), _spec(**options), options["dtype"]
        terms = x if weight is None else weight[..., None] if x is None else None
        is_sum = spec.reduce == "sum" and spec.empty_value == 0
        if is_sum and terms is not None and unsorted.pays(edges, terms, dtype) and not self.cannot_print():
            return [unsorted.add_up(self.target, edges, terms, on_sources=x is not None)]
        csr = self.csr(edges, view.is_weighted)
        is_plain = not view.is_weighted and spec.reduce in ("sum", "mean")
        shared = edges.ordering.shared if is_plain and _sharing_pays(edges, view, spec) else None
        if shared:
            sizes = csr.num_rows, csr.num_sources, len(shared.source)
            csr = Csr(shared.schedule, shared.source, None, *sizes, promised=False)
        tiles = tiling.for_spmm(csr, *view.shape, view.itemsize, gathers=x is not None, heavy=spec.count_ties)
        weight = view.edges(weight)
        if x is not None and view.shape[0] == 1 and view.shape[1] > tiles.walk.width:
            # Each slab would gather the same scattered weights again, a whole memory sector for each.
            csr, weight = with_sorted_weights(csr, weight)
        degree = None if spec.reduce == "sum" else edges.in_degree
        operands = spmm.Operands(view.nodes(x), weight, degree)
        results = spmm.spmm(csr, operands, spec, dtype, shared, tiling=tiles, route=self.route)
        return [view.restore(result) for result in results]

    def edge_dot(self, edges: Edges, a: Array | None, b: Array, *, dtype: np.dtype) -> Array:
        if a is None:  # XLA fuses a plain gather into its consumer, which no kernel can beat.
            return Xla().edge_dot(edges, a, b, dtype=dtype)
        sources, rows, edge = edges.walk()
        assert sources is not None
        tiles = tiling.for_edges(a.shape[1], a.shape[2], a.dtype.itemsize)
        types = {"accumulator": accumulator(dtype), "dtype": dtype}
        return sddmm.sddmm(sources, rows, edge, a, b, tiling=tiles, route=self.route, **types)

    def fusion_pays(self, edges: Edges, x: Array, matrix: Array, precision: lax.Precision) -> bool:
        on_tensor_cores = x.dtype.itemsize == 2 or precision == lax.Precision.DEFAULT
        in_range = all(32 <= size <= 128 for size in matrix.shape)
        return on_tensor_cores and in_range and min(edges.num_sources, edges.num_destinations) >= _FUSED_NODES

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
        if not 1 < len(matrix) <= _WIDEST_FUSED or x.dtype.itemsize > 4:
            return super().aggregate_matmul(edges, x, weight, matrix, reduce=reduce, precision=precision)
        operands = spmm.Operands(x, None if weight is None else weight[..., None], edges.in_degree, matrix)
        csr = self.csr(edges, weight is not None)
        spec, tiles = _spec(x.dtype, reduce), tiling.for_matmul(len(matrix))
        return spmm.spmm_matmul(csr, operands, spec, precision, tiling=tiles, route=self.route)

    def cannot_print(self) -> str | None:
        # The launcher is in the C++ library. Without a GPU, a program is only lowered for another machine.
        return library.problem() or (
            build.host_problem() if self.target == "host" else build.gpu_problem() if gpus() else None
        )

    def plan(self, message: Message, edges: Edges) -> Plan:
        return make_plan(message, Setting(True, edges.has_short_rows))

    def run_kernel(self, kernel: Kernel, batch: Batch, edges: Edges) -> None:
        runs = self.csr(edges.T if kernel.end == "source" else edges).schedule
        propagate.run_kernel(self.target, kernel, batch, edges, runs)

    def propagate(self, edges: Edges, message: Message, arrays: Sequence[Array]) -> list[Array]:
        # XLA would otherwise put off the products of stored values, and hold every layer's until the end.
        return lax.optimization_barrier(super().propagate(edges, message, arrays))

    def softmax(self, edges: Edges, scores: Array) -> Array:
        if edges.ordering is None:
            return super().softmax(edges, scores)
        return self._normalize(softmax.SOFTMAX, edges, scores)

    def softmax_derivative(self, edges: Edges, weights: Array, tangent: Array) -> Array:
        if edges.ordering is None:
            return super().softmax_derivative(edges, weights, tangent)
        return self._normalize(softmax.DERIVATIVE, edges, weights, tangent)

    def _normalize(self, how: Normalization, edges: Edges, *operands: Array) -> Array:
        assert edges.ordering is not None
        csr, windows = self.csr(edges), edges.ordering.windows
        destinations = windows[2] if windows else edges.destinations
        width, itemsize = operands[0].shape[1], operands[0].dtype.itemsize
        return softmax.normalize(
            how,
            csr,
            destinations,
            [operand[:, None] for operand in operands],
            tiling=tiling.for_softmax(csr, width, itemsize),
            by_edge=tiling.for_edges(1, width, itemsize, repeat=4),
            route=self.route,
        )[:, 0]

    def optimize(self, edges: Edges) -> Edges:
        from jgs._backends.gpu.optimize import optimize  # It imports SciPy's graph algorithms, which is slow.

        return optimize(edges)

    def sort_by_row(self, rows: Array, values: Array | None, num_rows: int) -> tuple[Array, Array]:
        if rows.ndim > 1 or rows.size > sort.MOST_EDGES or self.cannot_print():
            return super().sort_by_row(rows, values, num_rows)
        return sort.sort_by_row(self.target, rows, values, num_rows)

    def row_bounds(self, sorted_rows: Array, num_rows: int) -> tuple[Array, Array]:
        """XLA would make a launch of nearly every step of a binary search."""
        if sorted_rows.ndim == 1:
            return bounds.row_bounds(sorted_rows, num_rows, route=self.route)
        # A batch still ascends as one list, if each has its own numbers for its rows and its two paddings.
        *batch, num_edges = sorted_rows.shape
        lists, span = math.prod(batch), num_rows + 2
        if max(lists * span, sorted_rows.size) > MAX_COUNT:
            return super().row_bounds(sorted_rows, num_rows)
        number = lax.iota(jnp.int32, lists).reshape(*batch, 1)
        found = self.row_bounds((sorted_rows.astype(jnp.int32) + 1 + number * span).ravel(), lists * span)
        start, stop = (bound.reshape(*batch, span)[..., 1:-1] - number * num_edges for bound in found)
        return start, stop

    def take(self, x: Array, indices: Array, axis: int) -> Array:
        return arrays.take(self._take_along_middle, x, indices, axis)

    def _take_along_middle(self, x: Array, indices: Array) -> Array:
        return take.take(x, indices, route=self.route)

    def add(self, operand: Array, indices: Array, updates: Array, axis: int) -> Array:
        return arrays.add(self.route, operand, indices, updates, axis)

    def last_writer(self, indices: Array, shape: tuple[int, ...], axis: int) -> Array:
        return arrays.last_writer(self.order, indices, shape, axis)


class Interpreted(Gpu):
    """The kernels as XLA operations on any platform, and printed CUDA on a CPU, for tests."""

    target = "host"

    def unavailable(self, platform: str) -> str | None:
        return folding_constants()

    @property
    def route(self) -> Route:
        from pallas_kernels.routes.interpreter import Interpreter

        return Interpreter()


def _spec(
    dtype: np.dtype, reduce: Reduce = "sum", empty_value: float = 0, count_ties: bool = False
) -> spmm.Spec:
    start = identity(reduce, accumulator(dtype))
    return spmm.Spec(reduce, start, functools.partial(finish, reduce), empty_value, count_ties)


def _sharing_pays(edges: Edges, view: View, spec: spmm.Spec) -> bool:
    is_large = view.shape[1] >= _NARROWEST_SHARED and edges.num_edges * view.shape[1] >= _FEWEST_SHARED
    return is_large and spec.identity.dtype == np.float32
