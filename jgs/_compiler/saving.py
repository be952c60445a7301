"""Saves a message's large matrix products for its derivatives, which compute all else again.

    message:  out = norm(silu(a) @ W)
    primal:   h = silu(a);  p = h @ W;  out = norm(p)      # h and p are further outputs, for each edge
    tangent:  dp = silu'(a) * da @ W + h @ dW;  dout = norm'(p) * dp      # they are further inputs

They are ordinary outputs and inputs, so this holds at every order, and `jax.checkpoint` undoes it.
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jgs._compiler.message import Message, places_of, varies
from jgs._compiler.products import LONGEST_NARROW_SIDE, contracted_size, count_batches
from jgs._compiler.program import Step, Value, bind, evaluate


def large_products(message: Message) -> dict[Step, list[Value]]:
    """What is saved of each: its result, and its operand unless the message is given that."""
    places, found = places_of(message.program, message.inputs.values()), {}
    for step in message.program.steps:
        if step.name != "dot_general" or not jnp.issubdtype(step.outputs[0].aval.dtype, jnp.inexact):
            continue
        rows = [value for value in step.inputs if varies(places[value])]
        for side, matrix in enumerate(step.inputs):
            if rows and matrix not in rows and shorter_side(step, side) > LONGEST_NARROW_SIDE:
                found[step] = [step.outputs[0], *(each for each in map(Value.unshaped, rows) if each.step)]
    return found


def shorter_side(product: Step, side: int) -> int:
    """The lesser of the rows and the columns of the matrix that is this operand of a product."""
    terms = contracted_size(product)
    return min(terms, product.inputs[side].aval.size // max(terms * count_batches(product), 1))


def giving(message: Message, rows: Sequence[Any], saved: Sequence[Value]) -> Message:
    """The message with the `saved` values as further outputs."""
    program = message.program

    def function(*given: Any) -> list[Any]:
        return evaluate(program, [*program.outputs, *saved], dict(zip(program.inputs, given, strict=True)))

    outputs = [*message.outputs.values(), *["edge"] * len(saved)]
    return Message.trace(function, rows, [*message.inputs.values()], outputs)  # type: ignore[arg-type]


def taking(message: Message, rows: Sequence[Any], products: dict[Step, list[Value]]) -> Message:
    """The message with what is saved of the `products` as further inputs, whose types end `rows`."""
    program, saved = message.program, values_of(products)

    def function(*given: Any) -> list[Any]:
        held = dict(zip(saved, given[len(program.inputs) :], strict=True))

        def replaced(step: Step, values: list[Value], arrays: Sequence[Any]) -> list[Any]:
            pairs = zip(values, arrays, strict=True)
            return [
                _known(each, held[unshaped].reshape(value.shape))
                if (unshaped := value.unshaped()) in products.get(step, ())
                else each
                for value, each in pairs
            ]

        def run(step: Step, operands: list[Any]) -> list[Any]:
            return replaced(step, step.outputs, bind(step, replaced(step, step.inputs, operands)))

        return evaluate(program, program.outputs, dict(zip(program.inputs, given, strict=False)), run)

    inputs = [*message.inputs.values(), *["edge"] * len(saved)]
    return Message.trace(function, rows, inputs, [*message.outputs.values()])  # type: ignore[arg-type]


def values_of(products: dict[Step, list[Value]]) -> list[Value]:
    return list(dict.fromkeys(value for saved in products.values() for value in saved))


@jax.custom_jvp
def _known(computed: Any, saved: Any) -> Any:
    """The two are equal. The value is read from one, and the tangent from the other."""
    return saved


_known.defjvp(lambda values, tangents: (values[1], tangents[0]))
