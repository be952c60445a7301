"""SpMM (`aggregate`) and SDDMM (`edge_dot`), which transpose into each other.

Both are derivatives of the form `sum(x[source] * weight[edge] * y[destination])`: SpMM in `y`, SpMM over the
reversed edges in `x`, and SDDMM in `weight`. So two forward kernels give every derivative of every order.
Leaving out `x` makes them a segment reduction and a gather. A max or a min is differentiated as the same
form limited to its `Winners`.
"""

import dataclasses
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
from jgs._primitives.base import Composite, Cotangents, Shapes, TreePrimitive, is_linear, map_members
from jgs._sharding import combine
from jgs._structure import Edges, nan_where
from jgs._structure.dtypes import accumulator
from jgs._structure.operands import Winners
from jgs._structure.reductions import Reduce, finish


@dataclasses.dataclass(frozen=True)
class Differentiable(Backend):
    """A back end whose two kernels are the primitives, which run on the back end called `name`.

    All that `Backend` composes from the two kernels thereby works under every transform.
    """

    name: str

    def aggregate(
        self,
        edges: Edges,
        x: Array | None,
        weight: Array | None,
        winners: Winners | None = None,
        **options: Any,
    ) -> list[Array]:
        options = {"reduce": "sum", "empty_value": 0, **options, "dtype": np.dtype(options["dtype"])}
        if edges.split_over:
            edges, x = tables.before_conversion(self, edges, x, accumulator(options["dtype"]))
            return [combine.aggregate(self.aggregate, edges, x, weight, **options)]
        operands = _Spmm(edges, x, weight, winners)
        return _aggregate.bind(operands, **{"count_ties": False} | options, backend=self.name)

    def edge_dot(
        self, edges: Edges, a: Array | None, b: Array, winners: Winners | None = None, *, dtype: np.dtype
    ) -> Array:
        def on_device(edges: Edges, a: Array | None, b: Array) -> Array:
            operands = _Sddmm(combine.local(edges), a, b, winners)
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
    winners: Winners | None


class _Sddmm(NamedTuple):
    edges: Edges
    a: Any
    b: Any
    winners: Winners | None


def _product_rule(
    product: Callable[..., Array], primals: tuple[Any, Any], tangents: tuple[Any, Any], dtype: np.dtype
) -> Array | None:
    """The tangent of a bilinear `product(left, right, dtype)`, rounded once."""
    terms = [(tangents[0], primals[1])] * (tangents[0] is not None)
    terms += [(primals[0], tangents[1])] * (tangents[1] is not None)
    if len(terms) < 2:
        return product(*terms[0], dtype) if terms else None
    return (product(*terms[0], accumulator(dtype)) + product(*terms[1], accumulator(dtype))).astype(dtype)


def _cotangent_of_sum(edges: Edges, cotangent: Array, reduce: Reduce) -> Array:
    """The cotangent of the sum behind a sum or a mean."""
    if reduce == "sum":
        return cotangent
    degree = edges.in_degree[:, None, None]
    share = finish(reduce, cotangent.astype(accumulator(cotangent.dtype)), degree, 0)
    return share * nan_where(degree < 0, share.dtype) if edges.promised else share


def _flip(winners: Winners | None) -> Winners | None:
    return None if winners is None else winners.T


def _as_problem(edges: Edges, a: Any, b: Any, weight: Any, winners: Winners | None) -> folding.Problem:
    """Sorts the operands of either product by where they live: `a` on sources, and `b` on destinations."""
    if winners is None:
        return folding.Problem(edges, (a, None), (b, None), (weight, None))
    at_source, at_destination = (winners.best, winners.x) if winners.flipped else (winners.x, winners.best)
    return folding.Problem(edges, (a, at_source), (b, at_destination), (weight, winners.weight))


def _from_problem(problem: folding.Problem, like: Winners | None) -> tuple[Edges, Any, Any, Any, Any]:
    """Undoes `_as_problem`."""
    edges, (a, at_source), (b, at_destination), (weight, rival) = problem
    if like is None:
        return edges, a, b, weight, None
    x, best = (at_destination, at_source) if like.flipped else (at_source, at_destination)
    return edges, a, b, weight, Winners(x, rival, best, like.flipped)


class _Aggregate(TreePrimitive[_Spmm]):
    def shapes(self, operands: _Spmm, **params: Any) -> Shapes:
        edges, x, weight, _ = operands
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
        edges, x, weight, winners = operands
        moving = tangents.x, tangents.weight
        if edges.reverse_ordering and not winners and all(t is not None for t in moving) and x.shape[2] > 1:
            options = {name: params[name] for name in ("reduce", "dtype", "backend")}
            return self.bind(operands, **params), _weighted_tangent.bind(
                _Weighted(edges, x, weight, moving), **options
            )

        def product(x: Any, weight: Any, dtype: np.dtype) -> Array:
            return self.bind(operands._replace(x=x, weight=weight), **params | {"dtype": dtype})[0]

        tangent = _product_rule(product, operands[1:3], tangents[1:3], params["dtype"])
        return self.bind(operands, **params), [tangent]

    def _extremum_jvp(self, operands: _Spmm, tangents: _Spmm, **params: Any) -> tuple[list[Array], list[Any]]:
        """A max equals the mean of the terms that attain it, so its tangent is the mean of their tangents."""
        if not _backends.has_kernels(params["backend"]):
            x, weight = jax.tree.map(computed_once, operands[1:3])
            operands = operands._replace(x=x, weight=weight)
        edges, x, weight, _ = operands
        dtype, wide = params["dtype"], accumulator(params["dtype"])
        # Winners are found by equality, so a product must not be rounded before that.
        exact = dtype if x is None or weight is None else wide
        best, ties = self.bind(operands, **params | {"count_ties": True, "dtype": exact})
        winners = lax.stop_gradient(Winners(x, weight, best))

        def product(x: Any, weight: Any, dtype: np.dtype) -> Array:
            return Differentiable(params["backend"]).aggregate(edges, x, weight, winners, dtype=dtype)[0]

        weight_tangent = tangents.weight
        if weight_tangent is not None and edges.promised:
            # After a false `sorted=True` nothing wins, and a gradient of 0 would look like a result.
            weight_tangent *= nan_where(jnp.any(edges.in_degree < 0), weight_tangent.dtype)
        total = _product_rule(product, (x, weight), (tangents.x, weight_tangent), wide)
        tangent = None if total is None else (total / jnp.where(ties > 1, ties, 1)).astype(dtype)
        count = 1 + params["count_ties"]
        return [best.astype(dtype), ties][:count], [tangent, None][:count]

    def transpose(self, cotangents: Sequence[Array], operands: _Spmm, **params: Any) -> Cotangents:
        edges, x, weight, winners = operands
        if params["reduce"] in ("max", "min") or (is_linear(x) and is_linear(weight)):
            raise ValueError(
                "Only a sum or a mean can be transposed, in x or in edge_weight but not in both."
            )
        cotangent, backend = (
            _cotangent_of_sum(edges, cotangents[0], params["reduce"]),
            Differentiable(params["backend"]),
        )
        if is_linear(x):
            [of_x] = backend.aggregate(edges.T, cotangent, weight, _flip(winners), dtype=x.aval.dtype)
            return [(x, of_x)]
        return [(weight, backend.edge_dot(edges, x, cotangent, winners, dtype=weight.aval.dtype))]

    def batch(self, operands: _Spmm, size: int, batched: _Spmm, **params: Any) -> Sequence[Array]:
        if operands.x is None and operands.winners is None and not batched.weight:
            # The members reduce the same data by different ids. As rows of sources, the data is shared.
            def on_shared_rows(member: _Spmm) -> list[Array]:
                rows = _Spmm(tables.with_own_sources(member.edges), member.weight[:, None], None, None)
                return [result.swapaxes(1, 2) for result in self.bind(rows, **params)]

            return map_members(on_shared_rows, operands, batched)
        problem, flags = (
            _as_problem(own.edges, own.x, None, own.weight, own.winners) for own in (operands, batched)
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
        edges, x, _, weight, winners = _from_problem(problem, operands.winners)
        row_shape = operands.weight.shape[-1:] if operands.x is None else operands.x.shape[-2:]
        lengths = (operands.edges.num_destinations, *row_shape)
        results = self.bind(_Spmm(edges, x, weight, winners), **params)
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
        edges, a, b, winners = operands
        if is_linear(a) and is_linear(b):
            raise ValueError("edge_dot can be transposed in a or in b, but not in both.")
        if is_linear(a):
            edges, a, b, winners = edges.T, b, a, _flip(winners)
        [of_b] = Differentiable(params["backend"]).aggregate(
            edges, a, cotangents[0], winners, dtype=b.aval.dtype
        )
        return [(b, of_b)]

    def batch(self, operands: _Sddmm, size: int, batched: _Sddmm, **params: Any) -> Sequence[Array]:
        problem, flags = (
            _as_problem(own.edges, own.a, own.b, None, own.winners) for own in (operands, batched)
        )
        problem, axis = folding.merge(
            Differentiable(params["backend"]), problem, flags, size, results=(False, False)
        )
        edges, a, b, _, winners = _from_problem(problem, operands.winners)
        [out] = self.bind(_Sddmm(edges, a, b, winners), **params)
        return [folding.unfold(out, size, axis, (operands.edges.num_edges, operands.b.shape[-2])[axis])]


class _Weighted(NamedTuple):
    edges: Edges
    x: Any
    weight: Any
    linear: Any  # The tangents of `x` and `weight`, or the cotangent of their sum.


class _WeightedTangent(Composite[_Weighted]):
    """Both terms of the product rule, bound together so that their transposes can share one pass."""

    def shapes(self, operands: _Weighted, **params: Any) -> Shapes:
        return [((operands.edges.num_destinations, *operands.x.shape[1:]), params["dtype"])]

    def compose(self, operands: _Weighted, **params: Any) -> list[Any]:
        edges, x, weight, tangents = operands
        backend = Differentiable(params["backend"])

        def product(x: Array, weight: Array, dtype: np.dtype) -> Array:
            return backend.aggregate(edges, x, weight, reduce=params["reduce"], dtype=dtype)[0]

        return [_product_rule(product, (x, weight), tangents, params["dtype"])]

    def transpose(self, cotangents: Sequence[Array], operands: _Weighted, **params: Any) -> Cotangents:
        if not all(map(is_linear, operands.linear)):
            return super().transpose(cotangents, operands, **params)
        cotangent = _cotangent_of_sum(operands.edges, cotangents[0], params["reduce"])
        gradients = _weighted_gradients.bind(operands._replace(linear=cotangent), backend=params["backend"])
        return list(zip(operands.linear, gradients, strict=True))


class _WeightedGradients(Composite[_Weighted]):
    def shapes(self, operands: _Weighted, **params: Any) -> Shapes:
        return [(array.shape, array.dtype) for array in (operands.x, operands.weight)]

    def compose(self, operands: _Weighted, **params: Any) -> list[Array]:
        return Differentiable(params["backend"]).weighted_gradients(*operands)

    def run(self, backend: Backend, operands: _Weighted, /, **params: Any) -> Sequence[Array]:
        return backend.weighted_gradients(*operands)


_weighted_tangent = _WeightedTangent("jgs_weighted_tangent")
_weighted_gradients = _WeightedGradients("jgs_weighted_gradients")
_aggregate = _Aggregate("jgs_aggregate")
_edge_dot = _EdgeDot("jgs_edge_dot")
