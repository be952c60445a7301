"""Moves steps out of a message: those that all edges share, and costly ones that read one end only.

This happens once, before any derivative is taken. JAX then differentiates the moved steps as ordinary code.

    before:  for each edge:  h = tanh(source);  where(h == h.max(), destination, 0)
    after:   for each node:  h = tanh(x);  top = h.max()
             for each edge:  where(h == top, destination, 0)

`tanh` is cheap, but it moves with the max that reads it. A kernel would round it otherwise than XLA does, and
no feature might equal the max.
"""

import functools
from collections.abc import Callable, Container, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jgs._compiler.invariants import has_own_backward
from jgs._compiler.message import ENDS, Message, Place, places_of
from jgs._compiler.program import Program, Step, Value, ancestors, evaluate, reads
from jgs._compiler.splitting import split_products
from jgs._sharding import mesh

# These cost more than reading their result back for each edge does.
_COSTLY = {"dot_general", "conv_general_dilated", "sort", "top_k", "scan", "while", "cumsum", "fft"}
_COSTLY |= {"reduce_sum", "reduce_max", "reduce_min", "argmax", "argmin", "jgs_grouped_product"}
# These only copy or choose numbers, so they give the same bits wherever they run.
_SAME_BITS = {
    "broadcast_in_dim",
    "reshape",
    "squeeze",
    "transpose",
    "slice",
    "split",
    "unstack",
    "rev",
    "gather",
}
_SAME_BITS |= {"concatenate", "stack", "pad", "tile", "select_n", "max", "min", "neg", "abs"}
_SAME_BITS |= {"stop_gradient", "copy", "pvary"}


def hoist(
    message: Message, arrays: Sequence[Array], degrees: dict[Place, Array]
) -> tuple[Message, list[Array]]:
    """An equal message with less to do for each edge, and its operands.

    `degrees` has an entry for each end at which steps are worth moving to the nodes.
    """
    places = list(message.inputs.values())
    program = split_products(message.program, places)
    moved = _choose(program, places, degrees)
    inputs = [value for value in reads(program, program.outputs, moved) if value in moved]

    # `found` keeps each shared value, so that the edges and both ends read one result of each shared step.
    found = dict(zip(program.inputs, arrays, strict=True))
    evaluate(program, [value for value in inputs if moved[value] == "shared"], found)
    for end in ENDS:
        if wanted := [value for value in inputs if moved[value] == end and value.step]:
            given = {value for value, place in moved.items() if place == "shared" or not value.step}
            read = [value for value in reads(program, wanted, given) if value in given]
            rows, shared = ([value for value in read if moved[value] == place] for place in (end, "shared"))
            results = on_rows_in_use(
                functools.partial(_of_one_node, program, wanted, rows + shared),
                degrees[end] != 0,
                [found[value] for value in rows],
                evaluate(program, shared, found),
            )
            found.update(zip(wanted, results, strict=True))

    def rest(*rows: Any) -> list[Any]:
        return evaluate(program, program.outputs, dict(zip(inputs, rows, strict=True)))

    types = [value.aval for value in inputs]
    rest_message = Message.trace(rest, types, [moved[value] for value in inputs], [*message.outputs.values()])
    return rest_message, [found[value] for value in inputs]


def _choose(program: Program, places: Sequence[Place], ends: Container[Place]) -> dict[Value, Place]:
    """The values that the new message can take as inputs, with their places."""
    depends = places_of(program, places)
    moved: dict[Value, Place] = dict(zip(program.inputs, places, strict=True))
    movable: dict[Step, Place] = {}
    # On a node, a `custom_vjp` rule would get the sum of its edges' cotangents. So it stays, with all that
    # follows it. One that reads only shared values gets that sum under `vmap` too.
    staying = set[Value]()
    for step in program.steps:
        read_at = depends[step.outputs[0]]
        at = [place for place in read_at if place != "shared"]
        if read_at == {"shared"}:
            moved.update(dict.fromkeys(step.outputs, "shared"))
        elif len(at) == 1 and at[0] in ends:
            if has_own_backward(step) or not staying.isdisjoint(step.inputs):
                staying.update(step.outputs)
            else:
                movable[step] = at[0]
    for step, end in movable.items():
        if step.name in _COSTLY and not _grows(step):
            moved.update(dict.fromkeys(step.outputs, end))

    # A step that rounds must not run both for the nodes and for the edges, even if it is written twice.
    numbers = _number_steps(program)
    read = [value for value in reads(program, program.outputs, moved) if moved.get(value) in ENDS]
    on_nodes = {numbers[step] for step in ancestors(program, read)}
    for step, end in movable.items():
        if numbers[step] in on_nodes and _rounds(step):
            moved.update(dict.fromkeys(step.outputs, end))
    return moved


def _number_steps(program: Program) -> dict[Step, int]:
    """Steps that compute the same get the same number. So may some that differ in a constant or a body."""
    numbers: dict[Step, int] = {}
    seen: dict[Any, int] = {}

    def name(value: Value) -> Any:
        if value.step:
            return numbers[value.step], value.step.outputs.index(value)
        return value if value.constant is None else value.shape

    for step in program.steps:
        key = step.name, None if step.has_body else repr(step.params), *map(name, step.inputs)
        numbers[step] = seen.setdefault(key, len(seen))
    return numbers


def _rounds(step: Step) -> bool:
    types = [value.aval.dtype for value in step.outputs]
    if step.name == "convert_element_type" and step.inputs[0].aval.dtype.itemsize <= types[0].itemsize:
        return False
    return step.name not in _SAME_BITS and any(jnp.issubdtype(dtype, jnp.inexact) for dtype in types)


def _of_one_node(
    program: Program, wanted: list[Value], given: list[Value], rows: list[Array], shared: list[Array]
) -> list[Any]:
    return evaluate(program, wanted, dict(zip(given, rows + shared, strict=True)))


def on_rows_in_use(
    function: Callable[[Any, Any], Any], in_use: Array, rows: Sequence[Array], shared: Sequence[Any]
) -> Any:
    """Maps `function(row, shared)` over rows, of which only those `in_use` reach a gradient.

    The cotangent of another row's result is 0, but that row may hold NaN, or be 0 where the function divides
    by it, and 0 times NaN is NaN. So it borrows the values of a row that is in use.
    """
    first = lax.argmax(in_use, 0, np.int32) if in_use.size != 0 else None

    def borrow(array: Array) -> Array:
        if first is None:
            return array
        if (split := mesh.split_axes(array))[0]:  # JAX cannot slice an axis that is split between devices.
            sharding = jax.typeof(array).sharding.update(spec=mesh.spec([(), *split[1:]]))
            lent = array.at[first[None]].get(out_sharding=sharding)
        else:
            lent = lax.dynamic_slice_in_dim(array, first, 1)
        return jnp.where(lax.expand_dims(in_use, range(1, array.ndim)), array, lax.stop_gradient(lent))

    # Where no row is in use there is none to borrow, and the shared arrays must get no gradient at all.
    guarded = [
        each if isinstance(each, jax.Ref) else jnp.where(in_use.any(), each, lax.stop_gradient(each))
        for each in shared
    ]
    return jax.vmap(lambda row: function(row, guarded), axis_size=in_use.shape[0])(list(map(borrow, rows)))


def _grows(step: Step) -> bool:
    """Whether an outer product would be gathered for each edge in place of its far smaller factors."""
    return sum(value.aval.size for value in step.outputs) > sum(value.aval.size for value in step.inputs)
