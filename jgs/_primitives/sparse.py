"""SpMM (`aggregate`) and SDDMM (`edge_dot`), which transpose into each other.

Both are derivatives of the form `sum(x[source] * weight[edge] * y[destination])`: SpMM in `y`, SpMM over the
reversed edges in `x`, and SDDMM in `weight`. So two forward kernels give every derivative of every order.
Leaving out `x` makes them a segment reduction and a gather. A max, a min, and a sum in both of its
factors at once are differentiated as `sparse_messages`.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jgs import _backends
from jgs._backends.base import Backend
from jgs._compiler.exactness import computed_once
from jgs._primitives import folding, tables
from jgs._primitives.base import Cotangents, Shapes, TreePrimitive, is_linear, map_members
from jgs._primitives.sparse_messages import sum_of_winners, tangent_of, weighted_sum
from jgs._sharding import combine
from jgs._structure import Edges, nan_where
from jgs._structure.dtypes import accumulator
from jgs._structure.reductions import Reduce, finish


@dataclasses.dataclass(frozen=True)
class Differentiable(Backend):
    """A back end whose two kernels are the primitives, which run on the back end called `name`.

    All that `Backend` composes from the two kernels thereby works under every transform.
    """

    name: str

    def aggregate(self, edges: Edges, x: Array | None, weight: Array | None, **options: Any) -> list[Array]:
        options = {"reduce": "sum", "empty_value": 0, **options, "dtype": np.dtype(options["dtype"])}
        if edges.split_over:
            edges, x = tables.before_conversion(self, edges, x, accumulator(options["dtype"]))
            winners = functools.partial(sum_of_winners, self, combine.local(edges))
            return [combine.aggregate(self.aggregate, winners, edges, x, weight, **options)]
        operands = _Spmm(edges, x, weight)
        return _aggregate.bind(operands, **{"count_ties": False} | options, backend=self.name)

    def edge_dot(self, edges: Edges, a: Array | None, b: Array, *, dtype: np.dtype) -> Array:
        def on_device(edges: Edges, a: Array | None, b: Array) -> Array:
            operands = _Sddmm(combine.local(edges), a, b)
            return _edge_dot.bind(operands, dtype=np.dtype(dtype), backend=self.name)[0]

        wide = accumulator(dtype)
        if not edges.split_over or (a is None and b.dtype == wide):
            return on_device(edges, a, b)
        # A gradient is all-reduced before it is rounded, so it must belong to a table of the wide type.
        if a is None:
            value = on_device(edges, None, lax.stop_gradient(b))
            return combine.with_derivatives_of(value, on_device(edges, None, combine.widen(b)))
        edges, a = tables.before_conversion(self, edges, a, wide)
        reverse, b = tables.before_conversion(self, edges.T, b, wide)
        return on_device(reverse.T, combine.widen(a), combine.widen(b))


class _Spmm(NamedTuple):
    edges: Edges
    x: Any
    weight: Any


class _Sddmm(NamedTuple):
    edges: Edges
    a: Any
    b: Any


def _product_rule(
    product: Callable[..., Array], primals: tuple[Any, Any], tangents: tuple[Any, Any], dtype: np.dtype
) -> Array | None:
    """The tangent of a bilinear `product(left, right, dtype)`, rounded once."""
    terms = [(tangents[0], primals[1])] * (tangents[0] is not None)
    terms += [(primals[0], tangents[1])] * (tangents[1] is not None)
    if len(terms) < 2:
        return product(*terms[0], dtype) if terms else None
    return (product(*terms[0], accumulator(dtype)) + product(*terms[1], accumulator(dtype))).astype(dtype)


def _as_mean(edges: Edges, rows: Any, reduce: Reduce) -> Array:
    """For a mean, divides a sum's tangent or the mean's cotangent by the degrees."""
    if reduce == "sum":
        return rows
    degree = edges.in_degree[:, None, None]
    share = finish(reduce, rows.astype(accumulator(rows.dtype)), degree, 0)
    return share * nan_where(degree < 0, share.dtype) if edges.promised else share


class _Aggregate(TreePrimitive[_Spmm]):
    def shapes(self, operands: _Spmm, **params: Any) -> Shapes:
        edges, x, weight = operands
        shape = (edges.num_destinations, *((weight.shape[1], 1) if x is None else x.shape[1:]))
        return [(shape, params["dtype"])] + [(shape, accumulator(params["dtype"]))] * params["count_ties"]

    def run(self, backend: Backend, operands: _Spmm, /, **params: Any) -> Sequence[Array]:
        del params["backend"]
        return backend.aggregate(*operands, **params)

    def run_empty(self, operands: _Spmm, **params: Any) -> Sequence[Array]:
        shapes = self.shapes(operands, **params)
        return [jnp.full(shape, np.asarray(params["empty_value"], dtype)) for shape, dtype in shapes]

    def jvp(self, operands: _Spmm, tangents: _Spmm, **params: Any) -> tuple[Sequence[Array], Sequence[Any]]:
        if params["reduce"] in ("max", "min"):
            return self._extremum_jvp(operands, tangents, **params)
        edges, x, weight = operands
        is_weighted = tangents.x is not None and tangents.weight is not None and x.shape[2] > 1
        if is_weighted and edges.reverse_ordering and _backends.has_kernels(params["backend"]):
            dtype, reduce = params["dtype"], params["reduce"]
            exact = dtype if reduce == "sum" and x.dtype == weight.dtype == dtype else accumulator(dtype)
            total = functools.partial(weighted_sum, Differentiable(params["backend"]), edges, exact)
            of_sum = _as_mean(edges, tangent_of(total, operands[1:], tangents[1:]), reduce)
            return self.bind(operands, **params), [of_sum.astype(dtype)]

        def product(x: Any, weight: Any, dtype: np.dtype) -> Array:
            return self.bind(operands._replace(x=x, weight=weight), **params | {"dtype": dtype})[0]

        tangent = _product_rule(product, operands[1:3], tangents[1:3], params["dtype"])
        return self.bind(operands, **params), [tangent]

    def _extremum_jvp(self, operands: _Spmm, tangents: _Spmm, **params: Any) -> tuple[list[Array], list[Any]]:
        """A max equals the mean of the terms that attain it, so its tangent is the mean of their tangents."""
        if not _backends.has_kernels(params["backend"]):
            edges, (x, of_x) = operands.edges, (operands.x, tangents.x)
            if x is not None:  # Storing it must not copy a tall table.
                kernels, wide = Differentiable(params["backend"]), accumulator(x.dtype)
                edges, (x, of_x) = tables.before_conversion(kernels, edges, (x, of_x), wide)
            operands = _Spmm(edges, *jax.tree.map(computed_once, (x, operands.weight)))
            tangents = tangents._replace(x=of_x)
        edges, x, weight = operands
        dtype, wide = params["dtype"], accumulator(params["dtype"])
        # Winners are found by equality, so a product must not be rounded before that.
        exact = dtype if x is None or weight is None else wide
        best, ties = self.bind(operands, **params | {"count_ties": True, "dtype": exact})
        weight_tangent = tangents.weight
        if weight_tangent is not None and edges.promised:
            # After a false `sorted=True` nothing wins, and a gradient of 0 would look like a result.
            weight_tangent *= nan_where(jnp.any(edges.in_degree < 0), weight_tangent.dtype)
        winners = functools.partial(sum_of_winners, Differentiable(params["backend"]), edges, wide, best)
        total = tangent_of(winners, (x, weight), (tangents.x, weight_tangent))
        tangent = None if total is None else (total / jnp.where(ties > 1, ties, 1)).astype(dtype)
        count = 1 + params["count_ties"]
        return [best.astype(dtype), ties][:count], [tangent, None][:count]

    def transpose(self, cotangents: Sequence[Array], operands: _Spmm, **params: Any) -> Cotangents:
        edges, x, weight = operands
        if params["reduce"] in ("max", "min") or (is_linear(x) and is_linear(weight)):
            raise ValueError(
                "Only a sum or a mean can be transposed, in x or in edge_weight but not in both."
            )
        cotangent = _as_mean(edges, cotangents[0], params["reduce"])
        backend = Differentiable(params["backend"])
        if is_linear(x):
            [of_x] = backend.aggregate(edges.T, cotangent, weight, dtype=x.aval.dtype)
            return [(x, of_x)]
        return [(weight, backend.edge_dot(edges, x, cotangent, dtype=weight.aval.dtype))]

    def batch(self, operands: _Spmm, size: int, batched: _Spmm, **params: Any) -> Sequence[Array]:
        if operands.x is None and not batched.weight:
            # The members reduce the same data by different ids. As rows of sources, the data is shared.
            def on_shared_rows(member: _Spmm) -> list[Array]:
                rows = _Spmm(tables.with_own_sources(member.edges), member.weight[:, None], None)
                return [result.swapaxes(1, 2) for result in self.bind(rows, **params)]

            return map_members(on_shared_rows, operands, batched)
        problem, flags = (
            folding.Problem(each.edges, each.x, None, each.weight) for each in (operands, batched)
        )
        as_features = operands.x is not None and not folding.any_batched(flags.on_edges)
        problem, axis = folding.merge(
            Differentiable(params["backend"]),
            problem,
            flags,
            size,
            results=(False, True),
            as_features=as_features,
        )
        edges, x, _, weight = problem
        row_shape = operands.weight.shape[-1:] if operands.x is None else operands.x.shape[-2:]
        lengths = (operands.edges.num_destinations, *row_shape)
        results = self.bind(_Spmm(edges, x, weight), **params)
        return [folding.unfold(result, size, axis, lengths[axis]) for result in results]


class _EdgeDot(TreePrimitive[_Sddmm]):
    def shapes(self, operands: _Sddmm, **params: Any) -> Shapes:
        return [((operands.edges.num_edges, operands.b.shape[1]), params["dtype"])]

    def run(self, backend: Backend, operands: _Sddmm, /, **params: Any) -> Sequence[Array]:
        return [backend.edge_dot(*operands, dtype=params["dtype"])]

    def jvp(self, operands: _Sddmm, tangents: _Sddmm, **params: Any) -> tuple[Sequence[Array], Sequence[Any]]:
        def product(a: Any, b: Any, dtype: np.dtype) -> Array:
            return self.bind(operands._replace(a=a, b=b), **params | {"dtype": dtype})[0]

        tangent = _product_rule(product, operands[1:3], tangents[1:3], params["dtype"])
        return self.bind(operands, **params), [tangent]

    def transpose(self, cotangents: Sequence[Array], operands: _Sddmm, **params: Any) -> Cotangents:
        edges, a, b = operands
        if is_linear(a) and is_linear(b):
            raise ValueError("edge_dot can be transposed in a or in b, but not in both.")
        if is_linear(a):
            edges, a, b = edges.T, b, a
        [of_b] = Differentiable(params["backend"]).aggregate(edges, a, cotangents[0], dtype=b.aval.dtype)
        return [(b, of_b)]

    def batch(self, operands: _Sddmm, size: int, batched: _Sddmm, **params: Any) -> Sequence[Array]:
        problem, flags = (folding.Problem(*each, None) for each in (operands, batched))
        problem, axis = folding.merge(
            Differentiable(params["backend"]), problem, flags, size, results=(False, False)
        )
        [out] = self.bind(_Sddmm(*problem[:3]), **params)
        return [folding.unfold(out, size, axis, (operands.edges.num_edges, operands.b.shape[-2])[axis])]


_aggregate = _Aggregate("jgs_aggregate")
_edge_dot = _EdgeDot("jgs_edge_dot")
