"""Takes each product with a looked-up matrix out of a message, so that its rows can be grouped by kind.

    before:  for each edge:  out[destination] += tanh(silu(source) @ weights[kind])
    after:   for each edge:  h = silu(source)
             for each kind:  p = h @ weights[kind]
             for each edge:  out[destination] += tanh(p)

This happens once, before any derivative is taken. The product reads an operand of the message in place, and
makes a sum or a mean of its result itself, also with a weight for each edge. So the usual relational message
saves nothing wide for its gradient.
"""

from collections.abc import Container, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jgs._backends.grouped import Factors
from jgs._compiler.invariants import has_own_backward
from jgs._compiler.message import ENDS, Message, Place
from jgs._compiler.parameters import unknown_parameters
from jgs._compiler.program import Program, Step, Value, ancestors, evaluate
from jgs._compiler.softmax import per_node
from jgs._graph import Graph
from jgs._ops.matrix_lookups import RESHAPES
from jgs._ops.reducers import Passes
from jgs._primitives.grouped import Operands, product
from jgs._primitives.propagate import row_types
from jgs._sharding import combine
from jgs._structure import Edges
from jgs._structure.dtypes import accumulator, is_float
from jgs._structure.reductions import finish


def take_products(
    message: Message, arrays: list[Array], edges: Edges, names: Sequence[str], backend: str
) -> tuple[Message, list[Array], dict[int, Array]]:
    """Runs the marked products. Gives the message that reads them, its operands, and the finished outputs."""
    program, results = message.program, dict[int, Array]()
    products = [step for step in program.steps if step.equation.primitive is product.primitive]
    if not products:
        return message, arrays, results
    places: dict[Value, Place] = dict(zip(program.inputs, message.inputs.values(), strict=True))
    known = dict(zip(program.inputs, arrays, strict=True))

    def computing(values: list[Value]) -> Any:
        return lambda *rows: evaluate(program, values, dict(zip(known, rows, strict=True)))

    def hold(value: Value, array: Array) -> None:
        known[value], places[value] = array, "edge"

    def rows_of(value: Value, ends: Container[Place] = ()) -> tuple[Array, Place]:
        """The value for each edge, or for each node if it is given at one of the `ends`."""
        origin = _before_reshapes(value, known)
        place = places.get(origin, "shared")
        passes = Passes(edges, [*places.values()], [*known.values()], backend)
        if place == "edge" or place in ends:
            return _reshaped(program, origin, value, known[origin]), place
        if not is_float(origin.aval.dtype):
            return passes.prepare(computing([value]), ["edge"])[0], "edge"
        # A `custom_vjp` rule must get one cotangent, so no later pass may compute its step again.
        rules = filter(has_own_backward, ancestors(program, [origin], known))
        kept = [each for step in rules for each in step.outputs]
        found, *more = passes.run(computing([origin, *kept]), ["edge"] * (1 + len(kept)))
        for each, array in zip(kept, more, strict=True):
            hold(each, array)
        return _reshaped(program, origin, value, found), "edge"

    for step in products:
        _, kind, inside, (x, table, *_) = step.params["tree"].unflatten(step.inputs)
        [y], (rows, place) = step.outputs, rows_of(x, ENDS)
        readers = [index for index, each in enumerate(program.outputs) if step in ancestors(program, [each])]
        output, name = program.outputs[readers[0]], names[readers[0]] if len(readers) == 1 else None
        term, scale = _as_term(program, output, y, products) if name in ("sum", "mean") else (None, None)
        factors = Factors(rows[:, 0], jnp.asarray(evaluate(program, [table], dict(known))[0]), None, None)
        operands = Operands(
            combine.local(edges),
            jnp.where(edges.exists, rows_of(kind)[0][:, 0], -1),
            inside and rows_of(inside)[0][:, 0],
            factors._replace(scale=scale and rows_of(scale)[0].reshape(edges.num_edges)),
        )
        # A sum must not be rounded before it is divided, or added to those of other devices.
        is_unfinished = term and (name == "mean" or edges.split_over)
        form = step.params["form"]._replace(
            shape=(edges.num_destinations if term else edges.num_edges, *y.shape[1:]),
            dtype=accumulator(y.aval.dtype) if is_unfinished else y.aval.dtype,
            places=(place, "destination" if term else "edge"),
        )
        found = product.bind(operands, form=form, backend=backend)[0][:, None]
        if term is None:
            hold(y, found)
            continue
        found = lax.psum(found, edges.split_over)
        if name == "mean":
            found = finish("mean", found, per_node(Graph(edges).in_degree, found), 0)
        found = _reshaped(program, y, term, found.astype(y.aval.dtype))
        results[readers[0]] = _reshaped(program, _before_reshapes(output), output, found) if scale else found

    inputs, outputs = [*places.values()], [*message.outputs.values()]
    rest = Message.trace(computing(program.outputs), row_types([*known.values()], inputs), inputs, outputs)
    return rest, [*known.values()], results


def _as_term(program: Program, output: Value, y: Value, products: list[Step]) -> tuple[Any, Any]:
    """If the output is `y`, apart from reshapes and a number that scales it: that term and that number."""
    if _before_reshapes(output) is y:
        return output, None
    if (step := _before_reshapes(output).made_by("mul")) and not unknown_parameters(step):
        for term, scale in (step.inputs, step.inputs[::-1]):
            while spread := scale.made_by("broadcast_in_dim"):
                scale = spread.inputs[0]
            is_number = scale.aval.size == 1 and {*products}.isdisjoint(ancestors(program, [scale]))
            if is_number and _before_reshapes(term) is y and term.shape == step.outputs[0].shape:
                return term, scale
    return None, None


def _before_reshapes(value: Value, known: Container[Value] = ()) -> Value:
    """The value before its elements were reshaped or transposed."""
    step = None if value in known else value.made_by(*RESHAPES)
    is_same = step and step.inputs[0].aval.size == value.aval.size
    return _before_reshapes(step.inputs[0], known) if step and is_same else value


def _reshaped(program: Program, origin: Value, value: Value, rows: Array) -> Array:
    """Rows of `origin` as rows of `value`."""
    return jax.vmap(lambda row: evaluate(program, [value], {origin: row})[0])(rows)
