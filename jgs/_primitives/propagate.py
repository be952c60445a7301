"""One primitive for every message. Its tangent and its transpose bind it again, with another `Message`.

So every order of derivative comes from these two rules. Each computes the message again, apart from the
large matrix products that `_compiler.saving` keeps.
"""

import dataclasses
import functools
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
from jax import Array, lax
from jax.interpreters import partial_eval

from jgs import _backends
from jgs._backends.base import Backend
from jgs._compiler import saving, softmax
from jgs._compiler.message import ENDS, Message, Place
from jgs._primitives import folding
from jgs._primitives.base import Cotangents, Shapes, TreePrimitive, is_linear, map_members
from jgs._structure import Edges, exceeds


def propagate(
    edges: Edges,
    message: Message,
    arrays: Sequence[Array],
    wanted: Sequence[bool] | None = None,
    *,
    backend: str,
) -> list[Any]:
    """See `Backend.propagate`. Only this device's edges count, and an output that is not `wanted` is None."""
    wanted = [True] * len(message.outputs) if wanted is None else wanted
    part, used = message.only(wanted)
    operands = _Operands(edges, list(itertools.compress(arrays, used)))
    results = iter(_propagate.bind(operands, message=part, backend=backend) if any(wanted) else ())
    return [next(results) if keep else None for keep in wanted]


def row_types(arrays: Sequence[Any], places: Any) -> list[Any]:
    """The type of what one edge gets of each array."""
    types = [array.aval if is_linear(array) else jax.typeof(array) for array in arrays]
    return list(map(row_type, types, places))


def row_type(array: Any, place: Place) -> Any:
    if place == "shared":
        return array
    return array.update(shape=array.shape[1:], sharding=array.sharding.update(spec=jax.P()))


class _Operands(NamedTuple):
    edges: Edges
    arrays: list[Any]


class _Propagate(TreePrimitive[_Operands]):
    skips_zero_cotangents = True

    def shapes(self, operands: _Operands, **params: Any) -> Shapes:
        return params["message"].result_shapes(operands.edges)

    def choose(self, platform: str, operands: _Operands, **params: Any) -> Backend:
        if operands.edges.ordering is None:  # The caller has asked for scatters.
            return _backends.load("xla")
        return _backends.select_for_messages(params["backend"], platform)

    def run(self, backend: Backend, operands: _Operands, /, **params: Any) -> Sequence[Array]:
        return backend.propagate(operands.edges, params["message"], operands.arrays)

    def jvp(
        self, operands: _Operands, tangents: _Operands, **params: Any
    ) -> tuple[Sequence[Array], Sequence[Any]]:
        (edges, arrays), message = operands, params["message"]
        if message.join == "softmax":
            return self._softmax_jvp(operands, tangents, **params)
        moving = [index for index, tangent in enumerate(tangents.arrays) if tangent is not None]
        count, rows = len(message.outputs), row_types(arrays, message.inputs.values())
        saved = saving.values_of(products := saving.large_products(message))
        primal = saving.giving(message, rows, saved) if saved else message
        results = propagate(edges, primal.primal(rows, moving), arrays, backend=params["backend"])
        if saved:
            arrays = [*arrays, *results[count:]]
            rows = rows + row_types(results[count:], ["edge"] * len(saved))
            message = saving.taking(message, rows, products)
        tangent = message.tangent(rows, moving)
        # An output whose tangent reads no input's tangent is constant.
        moves = tangent.depends_on(range(len(arrays), len(arrays) + len(moving)))
        both = [*arrays, *(tangents.arrays[index] for index in moving)]
        return results[:count], propagate(edges, tangent, both, moves, backend=params["backend"])

    def _softmax_jvp(
        self, operands: _Operands, tangents: _Operands, *, message: Message, backend: str
    ) -> tuple[Sequence[Array], Sequence[Any]]:
        """See `softmax.weighted`."""
        indices = [index for index, tangent in enumerate(tangents.arrays) if tangent is not None]
        primal = message.primal(row_types(operands.arrays, message.inputs.values()), indices)
        top, total, *means = results = self.bind(operands, message=primal, backend=backend)
        arrays = [*operands.arrays, top, total]
        sums = softmax.weighted(message, row_types(arrays, [*message.inputs.values(), *["destination"] * 2]))
        moving = tangents._replace(arrays=[*tangents.arrays, None, None])
        shift, *found = self.jvp(_Operands(operands.edges, arrays), moving, message=sums, backend=backend)[1]
        if shift is None:
            return results, [None, None, *found]
        found = [each - softmax.per_node(shift, mean) * mean for each, mean in zip(found, means, strict=True)]
        return results, [None, shift * total, *found]

    def transpose(self, cotangents: Sequence[Array], operands: _Operands, **params: Any) -> Cotangents:
        message, used = params["message"].only([cotangent is not None for cotangent in cotangents])
        arrays = list(itertools.compress(operands.arrays, used))
        given = [each for each in cotangents if each is not None]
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
        triples = list(zip(operands.arrays, batched.arrays, inputs, strict=True))
        if not folding.any_batched(batched.edges) and not any(
            has and place in ENDS and exceeds(array.shape[1], operands.edges.num_edges)
            for array, has, place in triples
        ):
            # On one graph, the batch is one more axis of the message. Moving it there copies the arrays,
            # which tall tables are spared.
            arrays = [
                array.swapaxes(0, 1) if has and place != "shared" else array for array, has, place in triples
            ]
            mapped = jax.vmap(message, [0 if has else None for has in batched.arrays], axis_size=size)
            wider = Message.trace(mapped, row_types(arrays, inputs), inputs, outputs)
            wider = dataclasses.replace(wider, join=message.join)
            results = propagate(operands.edges, wider, arrays, backend=params["backend"])
            return [
                each if place == "shared" else each.swapaxes(0, 1)
                for each, place in zip(results, outputs, strict=True)
            ]
        problem, has_batch = (_by_place(each, inputs) for each in (operands, batched))
        is_mixed = any(folding.any_batched(side) and not folding.all_batched(side) for side in has_batch[1:3])
        if "shared" in outputs or is_mixed or any(has and place == "shared" for _, has, place in triples):
            # The union of the graphs has one set of shared arrays, and would copy a table.
            return map_members(functools.partial(self.bind, **params), operands, batched, lax.map)
        on_ends = "source" in outputs, "destination" in outputs
        merged, _ = folding.merge(None, problem, has_batch, size, results=on_ends)
        arrays = (
            dict(enumerate(operands.arrays)) | merged.on_sources | merged.on_destinations | merged.on_edges
        )
        results = self.bind(_Operands(merged.edges, list(arrays.values())), **params)
        shapes = self.shapes(operands, **params)
        return [each.reshape(size, *shape) for each, (shape, _) in zip(results, shapes, strict=True)]


def _by_place(operands: _Operands, places: Sequence[Place]) -> folding.Problem:
    """Each place gets a dictionary of its operands, by their indices."""
    pairs = list(enumerate(zip(operands.arrays, places, strict=True)))
    groups = (
        {index: array for index, (array, read_at) in pairs if read_at == place} for place in (*ENDS, "edge")
    )
    return folding.Problem(operands.edges, *groups)


def _drop_unused(used_outputs: list[bool], *rest: Any) -> tuple[list[bool], Any]:
    """JAX calls this when some results are not needed, as the values are not for a gradient."""
    equation = rest[-1]  # JAX 0.12 passes one more argument before it.
    if not any(used_outputs):
        return [False] * len(equation.invars), None
    if equation.params["message"].join == "softmax":  # Its means need the top and the total.
        used_outputs = [True, True, *used_outputs[2:]]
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
