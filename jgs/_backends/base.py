"""What a back end is: forward kernels, as functions of JAX arrays.

A back end must write two kernels, `aggregate` and `edge_dot`. Every other method has a default that is
composed from those two or from plain JAX, and a back end overrides it where it has a faster kernel.

The methods are called while a primitive is lowered, so they never meet a transform, and no size is zero.
Operands are float16, bfloat16, float32, float64 or 32- or 64-bit integers. They may differ in type within a
call, but share one accumulator type (`jgs._structure.dtypes.accumulator`), in which all arithmetic is done.
Node operands are `[nodes, H, D]` and edge weights `[E, H]`, in the caller's order: one weight for each edge
has H = 1, and one for each feature has D = 1. `jgs._structure` gives the meaning of padding.
"""

import abc
import contextlib
import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jgs._backends import along_axis, products
from jgs._backends.launch import Target
from jgs._compiler import softmax, totals
from jgs._compiler.analysis import Analysis
from jgs._compiler.batch import Batch
from jgs._compiler.kernel import Kernel
from jgs._compiler.message import Message, Place
from jgs._compiler.plan import Plan
from jgs._compiler.program import Value
from jgs._sharding.mesh import reshape
from jgs._structure import Edges, Ordering, is_symbolic
from jgs._structure.dtypes import accumulator, is_float
from jgs._structure.reductions import Reduce


class Backend(abc.ABC):
    target: Target | None = None  # Where its printed kernels run, if it has any.

    def unavailable(self, platform: str) -> str | None:
        """Why this cannot run on `platform` ("cpu", "cuda", ...), with the remedy; None if it can."""
        return None

    def while_lowering(self) -> contextlib.AbstractContextManager[Any]:
        """A context that is held while the kernels are lowered."""
        return contextlib.nullcontext()

    # The two sparse products.

    @abc.abstractmethod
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
        """SpMM: reduces `x[source, h, d] * weight[edge, h]` to `[destinations, H, D]` of `dtype`.

        A factor that is None is 1; without `x`, D is 1. A row without edges is `empty_value`. A mean is
        always of floats. With `count_ties`, for a floating-point max or min, a second result counts the terms
        that equal the first, in the accumulator's type. That count is unspecified for empty and NaN rows.
        """

    @abc.abstractmethod
    def edge_dot(self, edges: Edges, a: Array | None, b: Array, *, dtype: np.dtype) -> Array:
        """SDDMM: sums `a[source, h, d] * b[destination, h, d]` over d, to `[E, H]`; 0 for padding.

        Without `a`, D is 1 and this gathers `b`.
        """

    def reduce_edges(self, edges: Edges, data: Array, reduce: Reduce = "sum") -> Array:
        """Reduces `[E, ...]` to `[destinations, ...]`."""
        flat = reshape(data, data.shape[0], math.prod(data.shape[1:]))
        [rows] = self.aggregate(edges, None, flat, reduce=reduce, dtype=data.dtype)
        return reshape(rows, rows.shape[0], *data.shape[1:])

    def gather(self, edges: Edges, rows: Array, dtype: np.dtype | None = None) -> Array:
        """Spreads `[destinations, ...]` to `[E, ...]`, with zeros for padding."""
        flat = reshape(rows, rows.shape[0], math.prod(rows.shape[1:]), 1)
        spread = self.edge_dot(edges, None, flat, dtype=rows.dtype if dtype is None else dtype)
        return reshape(spread, edges.num_edges, *rows.shape[1:])

    def fusion_pays(self, edges: Edges, x: Array, matrix: Array, precision: lax.Precision) -> bool:
        """Whether this back end's `aggregate_matmul` beats the default, judged by shapes and types."""
        return False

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
        """Aggregates floating-point `x` `[sources, 1, D]` and multiplies by `matrix` `[D, K]`.

        `weight` is `[E, 1]` and empty rows are 0. The result is `[destinations, K]`, of `x`'s type.
        """
        [rows] = self.aggregate(edges, x, weight, reduce=reduce, dtype=x.dtype)
        return jnp.matmul(rows[:, 0], matrix, precision=precision)

    # Messages that users write.

    def cannot_print(self) -> str | None:
        """Why this machine cannot build the kernels of `plan`, with the remedy; None if it can."""
        return None

    def plan(self, message: Message, edges: Edges) -> Plan | None:
        """How a message is divided between printed kernels and XLA. None if there are no such kernels."""
        return None

    def run_kernel(self, kernel: Kernel, batch: Batch, edges: Edges) -> None:
        """Runs one of the plan's kernels, and hands its results to `batch`."""
        raise NotImplementedError

    def propagate(self, edges: Edges, message: Message, arrays: Sequence[Array]) -> list[Array]:
        """Applies `message` to every edge, and gives each output summed or kept as its place says.

        `arrays` has an operand for each input. Padding adds nothing to a sum, and is 0 in what is kept.
        """
        assert edges.sources is not None
        plan = self.plan(message, edges) if edges.ordering and edges.reverse_ordering else None
        summing, clear = totals.Summing(self.sum_by_ids), None
        if plan and self.target:
            summing = totals.Summing(self.sum_by_ids, functools.partial(products.add_outer, self.target))
            clear = functools.partial(products.clear_padding, self.target)
        analysis = plan.analysis if plan else Analysis(message)
        batch = Batch(analysis, arrays, edges.sources, edges.destinations, clear)
        for kernel in plan.kernels if plan else ():
            self.run_kernel(kernel, batch, edges)

        if message.join == "softmax" and not batch.sums:
            return self._softmax_of_stored(edges, *map(batch.unmasked, analysis.program.outputs))

        def output(value: Value, place: Place) -> Array:
            if (value, place) in batch.sums:
                return batch.sums[value, place]
            if place == "shared":
                return totals.total(batch, value, summing)
            if place == "edge":
                return batch.per_edge(value) if plan else edges.voided(batch.per_edge(value))
            terms, oriented = batch.unmasked(value), edges.T if place == "source" else edges
            if message.join == "max":
                return self.reduce_edges(oriented, terms, "max")
            if jnp.iscomplexobj(terms):
                return lax.complex(*(self.reduce_edges(oriented, part) for part in (terms.real, terms.imag)))
            dtype = terms.dtype if is_float(terms.dtype) else accumulator(terms.dtype)
            return self.reduce_edges(oriented, terms.astype(dtype))

        pairs = zip(batch.analysis.outputs, message.result_shapes(edges), strict=True)
        return [output(*key).astype(dtype) for key, (_, dtype) in pairs]

    def _softmax_of_stored(self, edges: Edges, scores: Array, _: Array, *values: Array) -> list[Array]:
        """A softmax message's results, from scores and values that XLA has computed for every edge."""
        top = jnp.maximum(self.reduce_edges(edges, scores, "max"), softmax.first_top(scores.dtype))
        tops = self.gather(edges, top)
        weights = softmax.weight_of(scores, tops, jnp.ones_like(tops))
        total = self.reduce_edges(edges, weights)
        # With a power of two above the total, no sum overflows where its mean fits, and no weight is rounded.
        scale = jnp.ldexp(jnp.ones_like(total), -jnp.frexp(total)[1])
        weights, divisor = weights * self.gather(edges, scale), jnp.where(total == 0, 1, total * scale)
        sums = (self.reduce_edges(edges, softmax.per_node(weights, each) * each) for each in values)
        return [top, total, *(each / softmax.per_node(divisor, each) for each in sums)]

    def sum_by_ids(self, terms: Array, rows: Array, num_rows: int) -> Array:
        """A segment sum by ids that a message has computed."""
        if jnp.iscomplexobj(terms):
            return jax.ops.segment_sum(terms, rows, num_rows)
        ordering = self.order(rows, None, num_rows)
        degree = ordering.stop - ordering.start
        edges = Edges(None, rows, degree, None, ordering, None, 0, num_rows, prepared=False)
        return self.reduce_edges(edges, terms)

    # The softmax over each destination's edges, of `[E, H]` scores in an accumulator's type.

    def softmax(self, edges: Edges, scores: Array) -> Array:
        """Padding gets 0. So does a row of only -inf, and one with NaN or +inf gets NaN."""
        top = self.reduce_edges(edges, scores, "max")
        shift = self.gather(edges, jnp.where(top == -jnp.inf, 0, top))
        powers = jnp.where(edges.exists[:, None], jnp.exp(scores - shift), 0)
        total = self.reduce_edges(edges, powers)
        return powers * self.gather(edges, 1 / jnp.where(total == 0, 1, total))

    def softmax_derivative(self, edges: Edges, weights: Array, tangent: Array) -> Array:
        """How the result of a softmax, `weights`, moves when its scores move by `tangent`."""
        tangent = jnp.where(edges.exists[:, None], tangent, 0)
        return weights * (tangent - self.gather(edges, self.reduce_edges(edges, weights * tangent)))

    def optimize(self, edges: Edges) -> Edges:
        """Prepared edges in NumPy, with whatever makes this back end's kernels faster on them."""
        return edges

    # Sorting. The leading axes of `[..., E]` hold a batch of edge lists.

    def order(self, rows: Array, sources: Array | None, num_rows: int, reads_edge: bool = True) -> Ordering:
        """Stably sorts int32 edges by their row. Padding is -1 in both arrays, and goes last.

        `reads_edge` says whether the result's `edge` will be read. It changes only the cost.
        """
        keys, edge = self.sort_by_row(rows, None, num_rows)
        if sources is not None and not reads_edge:
            keys, sources = self.sort_by_row(rows, sources, num_rows)
        elif sources is not None and sources.size:
            sources = jnp.take_along_axis(sources, edge.astype(jnp.uint32), -1, mode="promise_in_bounds")
        return Ordering(*self.row_bounds(keys, num_rows), keys.astype(jnp.int32), sources, edge)

    def sort_by_row(self, rows: Array, values: Array | None, num_rows: int) -> tuple[Array, Array]:
        """The rows in order, with `num_rows` for padding, and their `values` or else their old positions."""
        # A radix sort makes a pass for each byte of the keys.
        narrow = () if is_symbolic(num_rows) else (np.uint8, np.uint16)
        key_type = next((kind for kind in narrow if num_rows <= np.iinfo(kind).max), np.int32)
        unsorted = jnp.where(rows < 0, num_rows, rows).astype(key_type)
        values = lax.broadcasted_iota(jnp.int32, rows.shape, rows.ndim - 1) if values is None else values
        keys, values = lax.sort((unsorted, values), num_keys=1, is_stable=True)
        return keys, values

    def row_bounds(self, sorted_rows: Array, num_rows: int) -> tuple[Array, Array]:
        """Where each row starts and stops among ascending rows, which may have padding on either side."""
        if sorted_rows.ndim > 1:
            return jax.vmap(lambda rows: Backend.row_bounds(self, rows, num_rows))(sorted_rows)
        if is_symbolic(*sorted_rows.shape):  # a binary search needs a known number of steps
            bins = jnp.clip(sorted_rows.astype(jnp.int32), -1, num_rows) + 1
            bounds = jnp.cumsum(jnp.zeros(num_rows + 2, jnp.int32).at[bins].add(1), dtype=jnp.int32)
            return bounds[:-2], bounds[1:-1]
        rows = jnp.arange(num_rows + 1, dtype=sorted_rows.dtype)
        bounds = jnp.searchsorted(sorted_rows, rows, method="scan_unrolled").astype(jnp.int32)
        return bounds[:-1], bounds[1:]

    # The array functions. Operands have one rank and broadcast on the other axes, and negative indices wrap.

    def take(self, x: Array, indices: Array, axis: int) -> Array:
        """`take_along_axis` for any type, with 0 where an index is out of range."""
        return jnp.take_along_axis(x, indices, axis, mode="fill", fill_value=0)

    def add(self, operand: Array, indices: Array, updates: Array, axis: int) -> Array:
        """The transpose of `take`, added to `operand`."""
        return along_axis.scatter(lax.scatter_add, operand, indices, updates, axis)

    def last_writer(self, indices: Array, shape: tuple[int, ...], axis: int) -> Array:
        """For each element of an array of `shape`, the last position along `axis` that names it, or -1."""
        # Unlike an overwrite, an integer max has one result in any order.
        positions = lax.broadcasted_iota(jnp.int32, indices.shape, axis)
        return along_axis.scatter(lax.scatter_max, jnp.full(shape, -1, jnp.int32), indices, positions, axis)
