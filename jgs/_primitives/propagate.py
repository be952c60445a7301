"""One primitive for every message. Its tangent and its transpose are itself, with another `Message`.

So every order of derivative comes from these two rules. Each computes the message again, and nothing is saved
for each edge.
"""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
from jax import Array, lax
from jax.interpreters import partial_eval

from jgs._backends.base import Backend
from jgs._message.message import Message
from jgs._primitives import folding
from jgs._primitives.base import Cotangents, Shapes, TreePrimitive, is_linear
from jgs._structure import Edges


def propagate(edges: Edges, message: Message, arrays: Sequence[Array], *, backend: str) -> list[Array]:
    """See `Backend.propagate`. Only this device's edges count."""
    return _some(edges, message, arrays, [True] * len(message.outputs), backend)


def _some(
    edges: Edges, message: Message, arrays: Sequence[Array], wanted: Sequence[bool], backend: str
) -> list[Any]:
    """The `wanted` results, with None for the others."""
    part, used = message.only(wanted)
    operands = _Operands(edges, list(itertools.compress(arrays, used)))
    results = iter(_propagate.bind(operands, message=part, backend=backend) if any(wanted) else ())
    return [next(results) if keep else None for keep in wanted]


def row_types(arrays: Sequence[Any], places: Any) -> list[Any]:
    """The type of what one edge gets of each array."""
    types = [array.aval if is_linear(array) else jax.typeof(array) for array in arrays]
    return [
        own
        if place == "shared"
        else own.update(shape=own.shape[1:], sharding=own.sharding.update(spec=jax.P()))
        for own, place in zip(types, places, strict=True)
    ]


class _Operands(NamedTuple):
    edges: Edges
    arrays: list[Any]


class _Propagate(TreePrimitive[_Operands]):
    skips_zero_cotangents = True

    def shapes(self, operands: _Operands, **params: Any) -> Shapes:
        return params["message"].result_shapes(operands.edges)

    def run(self, backend: Backend, operands: _Operands, /, **params: Any) -> Sequence[Array]:
        return backend.propagate(operands.edges, params["message"], operands.arrays)

    def jvp(
        self, operands: _Operands, tangents: _Operands, **params: Any
    ) -> tuple[Sequence[Array], Sequence[Any]]:
        (edges, arrays), message = operands, params["message"]
        moving = [index for index, tangent in enumerate(tangents.arrays) if tangent is not None]
        tangent = message.tangent(row_types(arrays, message.inputs.values()), moving)
        # An output whose tangent reads no input's tangent is constant.
        moves = tangent.depends_on(range(len(arrays), len(arrays) + len(moving)))
        both = [*arrays, *(tangents.arrays[index] for index in moving)]
        return self.bind(operands, **params), _some(edges, tangent, both, moves, params["backend"])

    def transpose(self, cotangents: Sequence[Array], operands: _Operands, **params: Any) -> Cotangents:
        message, used = params["message"].only([cotangent is not None for cotangent in cotangents])
        arrays, given = (
            list(itertools.compress(operands.arrays, used)),
            [each for each in cotangents if each is not None],
        )
        linear = [index for index, array in enumerate(arrays) if is_linear(array)]
        if not linear:
            return []
        rows = row_types(arrays, message.inputs.values())
        transposed = message.transpose(rows, linear, row_types(given, message.outputs.values()))
        known = [*itertools.filterfalse(is_linear, arrays), *given]
        found = propagate(operands.edges, transposed, known, backend=params["backend"])
        return list(zip(filter(is_linear, arrays), found, strict=True))

    def batch(self, operands: _Operands, size: int, batched: _Operands, **params: Any) -> Sequence[Array]:
        message = params["message"]
        inputs, outputs = list(message.inputs.values()), list(message.outputs.values())
        if not folding.any_batched(batched.edges):
            # On one graph, the batch is one more axis of the message.
            triples = zip(operands.arrays, batched.arrays, inputs, strict=True)
            arrays = [
                array.swapaxes(0, 1) if has and place != "shared" else array for array, has, place in triples
            ]
            mapped = jax.vmap(message, [0 if has else None for has in batched.arrays], axis_size=size)
            wider = Message.trace(mapped, row_types(arrays, inputs), inputs, outputs)
            results = propagate(operands.edges, wider, arrays, backend=params["backend"])
            return [
                each if place == "shared" else each.swapaxes(0, 1)
                for each, place in zip(results, outputs, strict=True)
            ]
        if "shared" not in outputs and batched.arrays == [place != "shared" for place in inputs]:
            union, _ = folding.fold_edges(operands.edges, batched.edges, size)
            arrays = [
                folding.fold(array, True, size, 0) if has else array
                for array, has in zip(operands.arrays, batched.arrays, strict=True)
            ]
            results = self.bind(_Operands(union, arrays), **params)
            return [
                each.reshape(size, *shape)
                for each, (shape, _) in zip(results, self.shapes(operands, **params), strict=True)
            ]
        # The union of the graphs would need a copy of some operand for each, so they take turns.
        leaves, tree = jax.tree.flatten(operands)
        own = {index: leaves[index] for index, has in enumerate(jax.tree.leaves(batched)) if has}
        return lax.map(
            lambda one: self.bind(
                tree.unflatten([one.get(index, leaf) for index, leaf in enumerate(leaves)]), **params
            ),
            own,
        )


def _drop_unused(used_outputs: list[bool], equation: Any) -> tuple[list[bool], Any]:
    """JAX calls this when some results are not needed, as the values are not for a gradient."""
    if not any(used_outputs):
        return [False] * len(equation.invars), None
    message, used = equation.params["message"].only(used_outputs)
    edges, arrays = equation.params["tree"].unflatten(equation.invars)
    invars, tree = jax.tree.flatten(_Operands(edges, list(itertools.compress(arrays, used))))
    outvars = list(itertools.compress(equation.outvars, used_outputs))
    smaller = equation.replace(
        invars=invars, outvars=outvars, params=equation.params | {"message": message, "tree": tree}
    )
    return [True] * (len(equation.invars) - len(used)) + used, smaller


_propagate = _Propagate("jgs_propagate")
partial_eval.dce_rules[_propagate.primitive] = _drop_unused
