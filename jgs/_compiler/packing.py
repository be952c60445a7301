"""Lays out the rows at a message's ends as a kernel reads and writes them best.

e3nn keeps a node's vectors as `[F, 3]`, so each component's channels lie three apart. Transposing that to
`[3, F]` costs one pass over the nodes, and spares every edge the strides.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jgs._compiler.message import ENDS, Message, Place

# Gives a message's outputs for these operands.
Run = Callable[[Message, Sequence[Array]], Sequence[Array]]
# A last axis of this length is good enough, even if another is longer.
_LONG = 16


def packed(run: Run, message: Message, arrays: Sequence[Array]) -> list[Array]:
    """Gives `run(message, arrays)`, from a message whose rows are all flat."""
    program = message.program
    inputs = list(zip((value.shape for value in program.inputs), message.inputs.values(), strict=True))
    outputs = list(zip((value.shape for value in program.outputs), message.outputs.values(), strict=True))

    def function(*rows: Any) -> list[Array]:
        results = message(*(_unpack(row, *layout) for row, layout in zip(rows, inputs, strict=True)))
        return [_pack(jnp.asarray(row), *layout) for row, layout in zip(results, outputs, strict=True)]

    types = [
        value.aval if place == "shared" else _flat(value.aval)
        for value, (_, place) in zip(program.inputs, inputs, strict=True)
    ]
    flat = Message.trace(function, types, [*message.inputs.values()], [*message.outputs.values()])
    results = run(flat, [_pack(array, *layout) for array, layout in zip(arrays, inputs, strict=True)])
    return [_unpack(array, *layout) for array, layout in zip(results, outputs, strict=True)]


def _flat(row: Any) -> Any:
    return row.update(shape=(row.size,), sharding=row.sharding.update(spec=jax.P()))


def _pack(array: Array, shape: Sequence[int], place: Place) -> Array:
    """The array's last axes are a row of this shape."""
    if place == "shared":
        return array
    leading = array.ndim - len(shape)
    array = array.transpose([*range(leading), *(leading + axis for axis in _order(shape, place))])
    return array.reshape(*array.shape[:leading], int(np.prod(shape)))


def _unpack(array: Array, shape: Sequence[int], place: Place) -> Array:
    if place == "shared":
        return array
    order, leading = _order(shape, place), array.ndim - 1
    array = array.reshape((*array.shape[:-1], *(shape[axis] for axis in order)))
    return array.transpose([*range(leading), *(leading + np.argsort(order))])


def _order(shape: Sequence[int], place: Place) -> Sequence[int]:
    lengths = [size for size in shape if size != 1]
    if place not in ENDS or not lengths or lengths[-1] >= min(_LONG, max(lengths)):
        return range(len(shape))
    return sorted(range(len(shape)), key=lambda axis: shape[axis] == max(lengths))
