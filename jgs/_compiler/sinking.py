"""Moves matrix products behind a message's sums, so that they run for each node. It mirrors `hoisting`.

    before:  for each edge:  out[destination] += h @ W;   dW += outer(x[source], g)
    after:   for each edge:  a[destination] += h;   b[source] += g
             then:           out = a @ W;   dW = x.T @ b

The second form is the gradient of a product that `hoisting` would have moved.
"""

import collections
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jgs._compiler.analysis import LARGEST_VALUE
from jgs._compiler.message import Message, Place
from jgs._compiler.packing import Run
from jgs._compiler.parameters import unknown_parameters
from jgs._compiler.program import Step, Value, bind, evaluate
from jgs._sharding.combine import widen
from jgs._structure.dtypes import is_float

_MOVES = "reshape", "squeeze", "transpose", "copy", "broadcast_in_dim"
# A smaller matrix is cheap to multiply by in a kernel.
_SMALLEST_MATRIX = 256


class _Sunk(NamedTuple):
    """A product that runs after the sum at `end`."""

    product: Step
    side: int  # The operand that is summed.
    end: Place


def sink(run: Run, message: Message, arrays: Sequence[Array], degrees: dict[Place, Array]) -> list[Array]:
    """Gives `run(message, arrays)`. `degrees` has an entry for each end that is worth moving products to."""
    program, places = message.program, list(message.outputs.values())
    inputs = dict(zip(program.inputs, message.inputs.values(), strict=True))
    readers = collections.Counter(
        [*program.outputs, *(each for step in program.steps for each in step.inputs)]
    )
    found = [
        _as_sunk(value, place, inputs, readers, degrees)
        for value, place in zip(program.outputs, places, strict=True)
    ]
    if not any(found):
        return list(run(message, arrays))

    # Two products of one value, such as a gradient's for the nodes and for the matrix, share its sum.
    keys = [
        (sunk.product.inputs[sunk.side], sunk.end, True) if sunk else (value, place, False)
        for sunk, value, place in zip(found, program.outputs, places, strict=True)
    ]
    distinct = list(dict.fromkeys(keys))

    def function(*rows: Any) -> list[Any]:
        results = evaluate(
            program, [key[0] for key in distinct], dict(zip(program.inputs, rows, strict=True))
        )
        return [
            widen(jnp.asarray(each)) if key[2] else each for each, key in zip(results, distinct, strict=True)
        ]

    rows = [value.aval for value in program.inputs]
    rest = Message.trace(function, rows, list(inputs.values()), [key[1] for key in distinct])
    sums = dict(zip(distinct, run(rest, arrays), strict=True))
    given = dict(zip(program.inputs, arrays, strict=True))

    def finish(value: Value, place: Place, sunk: _Sunk, summed: Array) -> Array:
        product, other = sunk.product, sunk.product.inputs[1 - sunk.side]
        [first, *_] = chain = _chain(other)
        has_edges = degrees[sunk.end] != 0

        def in_use(array: Array) -> Array:
            """NaN in a node without edges must reach nothing, since no edge reads it."""
            return jnp.where(lax.expand_dims(has_edges, range(1, array.ndim)), array, 0)

        def moved(array: Array, chain: list[Value]) -> Array:
            return jnp.asarray(evaluate(program, chain[-1:], {chain[0]: array})[0])

        def multiply(pair: list[Array], **changes: Any) -> Array:
            pair = [each.astype(summed.dtype) for each in (pair[::-1] if sunk.side else pair)]
            return bind(product, pair, preferred_element_type=summed.dtype, **changes)[0].astype(
                value.aval.dtype
            )

        if place != "shared":
            matrix = moved(given[first], chain)
            return in_use(jax.vmap(lambda row: moved(multiply([row, matrix]), _chain(value)))(summed))
        contracted, batch = jax.tree.map(lambda axis: axis + 1, product.params["dimension_numbers"])
        numbers = tuple((0, *axes) for axes in contracted), batch
        rows = in_use(jax.vmap(lambda row: moved(row, chain))(given[first]))
        return moved(multiply([summed, rows], dimension_numbers=numbers), _chain(value))

    return [
        finish(value, place, sunk, sums[key]) if sunk else sums[key]
        for value, place, sunk, key in zip(program.outputs, places, found, keys, strict=True)
    ]


def _chain(value: Value) -> list[Value]:
    """The reshapes and transposes that lead to `value`: `[x, x.T, x.T.ravel()]` for `x.T.ravel()`."""
    chain = [value]
    while (step := chain[0].made_by(*_MOVES)) and step.inputs[0].aval.size == value.aval.size:
        chain.insert(0, step.inputs[0])
    return chain


def _as_sunk(
    value: Value,
    place: Place,
    inputs: dict[Value, Place],
    readers: collections.Counter[Value],
    ends: dict[Place, Array],
) -> _Sunk | None:
    chain = _chain(value)
    product = chain[0].made_by("dot_general")
    if not product or unknown_parameters(product) or any(readers[each] > 1 for each in chain):
        return None
    for side, (summed, other) in enumerate((product.inputs, product.inputs[::-1])):
        read_at = inputs.get(_chain(other)[0])
        end, matrix = (read_at, value) if place == "shared" else (place, other)
        is_linear = place == "shared" or read_at == "shared"
        fits = all(is_float(each.aval.dtype) for each in (summed, other, value))
        is_large = summed.aval.size <= matrix.aval.size >= _SMALLEST_MATRIX
        if end in ends and is_linear and fits and is_large and summed.aval.size <= LARGEST_VALUE:
            return _Sunk(product, side, end)
    return None
