"""A product with a matrix for each kind of edge, as a primitive.

It is a derivative of `sum(x[e] * matrices[kinds[e]] * y[e] * scale[e])`, which is linear in each factor. So
its tangent is the product rule, and its transpose in a factor is the derivative in that factor, with the
cotangent as the factor that the result was.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
from jax import Array, lax

from jgs import _backends
from jgs._backends import grouped
from jgs._backends.base import Backend
from jgs._backends.grouped import Factors, Form
from jgs._primitives.base import Cotangents, Shapes, TreePrimitive, broadcast, is_linear, map_members
from jgs._primitives.folding import any_batched
from jgs._structure import Edges
from jgs._structure.dtypes import accumulator


class Operands(NamedTuple):
    """See `grouped.multiply`. Without `edges`, every factor has a row for each edge."""

    edges: Edges | None
    kinds: Any
    inside: Any
    factors: Factors


class _Product(TreePrimitive[Operands]):
    def shapes(self, operands: Operands, **params: Any) -> Shapes:
        return [(params["form"].shape, params["form"].dtype)]

    def choose(self, platform: str, operands: Operands, **params: Any) -> Backend:
        if operands.edges and operands.edges.ordering is None:  # The caller has asked for scatters.
            return _backends.load("xla")
        return _backends.select(params["backend"], platform)

    def run(self, backend: Backend, operands: Operands, /, **params: Any) -> Sequence[Array]:
        return [grouped.multiply(backend, *operands, params["form"])]

    def jvp(self, operands: Operands, tangents: Operands, **params: Any) -> tuple[list[Array], list[Any]]:
        form = params["form"]
        moving = [{name: each} for name, each in tangents.factors._asdict().items() if each is not None]
        wide = form._replace(dtype=accumulator(form.dtype)) if len(moving) > 1 else form
        terms = [self._with(operands, each, wide, params["backend"]) for each in moving]
        return self.bind(operands, **params), [sum(terms[1:], terms[0]).astype(form.dtype) if terms else None]

    def transpose(self, cotangents: Sequence[Array], operands: Operands, **params: Any) -> Cotangents:
        [(name, linear)] = (pair for pair in operands.factors._asdict().items() if is_linear(pair[1]))
        form = params["form"]._replace(result=name, shape=linear.aval.shape, dtype=linear.aval.dtype)
        changes = {name: None, params["form"].result: cotangents[0]}
        return [(linear, self._with(operands, changes, form, params["backend"]))]

    def _with(self, operands: Operands, changes: dict[str, Any], form: Form, backend: str) -> Array:
        factors = operands.factors._replace(**changes)
        return self.bind(operands._replace(factors=factors), form=form, backend=backend)[0]

    def batch(self, operands: Operands, size: int, batched: Operands, **params: Any) -> Sequence[Array]:
        form, backend, has = params["form"], params["backend"], batched.factors
        if not any_batched(batched[:3]) and not has.scale and form.result != "scale":
            # The batch is one more axis of the rows or of the matrices.
            moved = {
                name: getattr(operands.factors, name).swapaxes(0, 1)
                for name in has._fields
                if getattr(has, name)
            }
            new = 1 + max(label for axes in form.labels for label in axes)
            labels = {name: (new, *getattr(form.labels, name)) for name in (*moved, form.result)}
            shape = (form.shape[0], size, *form.shape[1:])
            wider = form._replace(shape=shape, labels=form.labels._replace(**labels))
            return [self._with(operands, moved, wider, backend).swapaxes(0, 1)]
        if operands.edges or has.matrices or form.result == "matrices":
            return map_members(functools.partial(self.bind, **params), operands, batched, lax.map)
        # The batch is more rows.
        rows, flags = (
            each._replace(factors=each.factors._replace(matrices=None)) for each in (operands, batched)
        )
        rows = jax.tree.map(lambda each: lax.collapse(each, 0, 2), broadcast(rows, flags, size))
        longer = form._replace(shape=(size * form.shape[0], *form.shape[1:]))
        found = self._with(rows, {"matrices": operands.factors.matrices}, longer, backend)
        return [found.reshape(size, *form.shape)]


product = _Product("jgs_grouped_product")
