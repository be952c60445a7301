"""Reading and adding along one axis, which transpose into each other, and finding who writes last.

All operands have the same rank and broadcast on the other axes, so a batch is just one more axis. Indices
are int32 and wrap as NumPy's do.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jgs import _backends
from jgs._backends import along_axis
from jgs._backends.base import Backend
from jgs._primitives.base import Cotangents, Shapes, TreePrimitive, is_linear
from jgs._structure import MAX_COUNT
from jgs._structure.dtypes import accumulator


def take(x: Array, indices: Array, *, axis: int, backend: str) -> Array:
    """0 where an index is out of range."""
    return _take.bind(_Operands(x, indices), axis=axis, backend=backend)[0]


def add(operand: Array, indices: Array, updates: Array, *, axis: int, backend: str) -> Array:
    """`updates` has the shape of `take(operand, indices)`. Both are of one type, of at least 32 bits."""
    return _add.bind(_Operands(operand, indices, updates), axis=axis, backend=backend)[0]


def last_writer(indices: Array, length: int, *, axis: int, backend: str) -> Array:
    """For each of `length` indices, the last position along `axis` that holds it; -1 if none does."""
    return _last_writer.bind(_Operands(None, indices), length=length, axis=axis, backend=backend)[0]


class _Operands(NamedTuple):
    array: Any
    indices: Any
    updates: Any = None


class _AlongAxis(TreePrimitive[_Operands]):
    operation: str  # the public function, by which `auto` chooses

    def choose(self, platform: str, operands: _Operands, **params: Any) -> Backend:
        name = params["backend"]
        shapes = [leaf.shape for leaf in jax.tree.leaves(operands)] + [self.shapes(operands, **params)[0][0]]
        if name == "auto" and max(map(np.prod, shapes)) > MAX_COUNT:  # the kernels may refuse these
            name = "xla"
        return _backends.select(name, platform, atomic=True, operation=self.operation)

    def batch(self, operands: _Operands, size: int, batched: _Operands, **params: Any) -> Sequence[Array]:
        lifted = jax.tree.map(lambda leaf, has: leaf if has else leaf[None], operands, batched)
        if lifted.updates is not None:
            array, updates = (jnp.broadcast_to(leaf, (size, *leaf.shape[1:])) for leaf in lifted[::2])
            lifted = _Operands(array, lifted.indices, updates)
        return self.bind(lifted, **params | {"axis": params["axis"] + 1})


class _Take(_AlongAxis):
    operation = "take_along_axis"

    def choose(self, platform: str, operands: _Operands, **params: Any) -> Backend:
        x, indices, _ = operands
        if params["backend"] == "auto" and not along_axis.take_pays(x.shape, indices.shape, params["axis"]):
            return _backends.load("xla")
        return super().choose(platform, operands, **params)

    def shapes(self, operands: _Operands, **params: Any) -> Shapes:
        x, indices, _ = operands
        return [(along_axis.taken_shape(x.shape, indices.shape, params["axis"]), x.dtype)]

    def run(self, backend: Backend, operands: _Operands, /, **params: Any) -> Sequence[Array]:
        return [backend.take(operands.array, operands.indices, params["axis"])]

    def jvp(
        self, operands: _Operands, tangents: _Operands, **params: Any
    ) -> tuple[Sequence[Array], Sequence[Any]]:
        return self.bind(operands, **params), self.bind(operands._replace(array=tangents.array), **params)

    def transpose(self, cotangents: Sequence[Array], operands: _Operands, **params: Any) -> Cotangents:
        x, indices, _ = operands
        wide = accumulator(x.aval.dtype)
        total = add(jnp.zeros(x.aval.shape, wide), indices, cotangents[0].astype(wide), **params)
        return [(x, total.astype(x.aval.dtype))]


class _Add(_AlongAxis):
    operation = "scatter_add"

    def shapes(self, operands: _Operands, **params: Any) -> Shapes:
        return [(operands.array.shape, operands.array.dtype)]

    def run(self, backend: Backend, operands: _Operands, /, **params: Any) -> Sequence[Array]:
        return [backend.add(*operands, params["axis"])]

    def run_empty(self, operands: _Operands, **params: Any) -> Sequence[Array]:
        return [operands.array]

    def jvp(
        self, operands: _Operands, tangents: _Operands, **params: Any
    ) -> tuple[Sequence[Array], Sequence[Any]]:
        tangent = tangents.array
        if tangents.updates is not None:
            start = jnp.zeros_like(operands.array) if tangent is None else tangent
            tangent = add(start, operands.indices, tangents.updates, **params)
        return self.bind(operands, **params), [tangent]

    def transpose(self, cotangents: Sequence[Array], operands: _Operands, **params: Any) -> Cotangents:
        (array, indices, updates), [cotangent] = operands, cotangents
        found = [(array, cotangent)] if is_linear(array) else []
        return found + ([(updates, take(cotangent, indices, **params))] if is_linear(updates) else [])


class _LastWriter(_AlongAxis):
    operation = "scatter"

    def shapes(self, operands: _Operands, **params: Any) -> Shapes:
        shape = list(operands.indices.shape)
        shape[params["axis"]] = params["length"]
        return [(tuple(shape), np.dtype(np.int32))]

    def run(self, backend: Backend, operands: _Operands, /, **params: Any) -> Sequence[Array]:
        return [backend.last_writer(operands.indices, self.shapes(operands, **params)[0][0], params["axis"])]

    def run_empty(self, operands: _Operands, **params: Any) -> Sequence[Array]:
        return [jnp.full(shape, -1, dtype) for shape, dtype in self.shapes(operands, **params)]


_take = _Take("jgs_take")
_add = _Add("jgs_scatter_add")
_last_writer = _LastWriter("jgs_last_writer")
