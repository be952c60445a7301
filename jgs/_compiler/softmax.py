"""Sums values by the softmax of their scores in one walk, as an *online softmax*.

A message with the join "softmax" gives `(score, score, *values)`. Its results for each node are

    top = max(score);  total = sum(exp(score - top));  mean = sum(exp(score - top) * value) / total

A kernel keeps all three up to date as it goes. An edge whose score is above `top` shrinks what came before:

    kept = total * exp(top - new_top);  added = exp(score - new_top);  total = kept + added
    mean = kept / total * mean + added / total * value

So nothing overflows where the result does not. `Admit` in `include/operations.h` merges the pieces of a long
row by the same rule.
"""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jgs._compiler import exactness
from jgs._compiler.kernel import Builder, Output
from jgs._compiler.message import Message
from jgs._compiler.program import Value
from jgs._compiler.unrolling import Unroller

# Two kernels may round a score differently. From this size on, that could change its weight severalfold.
_HUGE_SCORE, _ROUNDING = 2.0**20, 2.0**-20
# Only rounding takes a score above the greatest. Further above than this, its weight could overflow.
_MOST_EXCESS = 16


def first_top(dtype: Any) -> Any:
    """The `top` before the first edge. It is finite, so that a score of -inf weighs 0."""
    return np.finfo(dtype).min


def outputs(unroller: Unroller, values: Sequence[Value]) -> list[Output]:
    """The sums of a kernel that computes these outputs of such a message."""
    make, (score, _, *rest) = unroller.operations, values
    states = [(elements, _admit(make, number)) for elements, number in unroller.strips(score)]
    found = [[(elements, state[which]) for elements, state in states] for which in (0, 1)]
    for value in rest:
        found.append([])
        for elements, (its_score, number) in unroller.strips_beside(score, value):
            *_, kept, added = _admit(make, its_score)
            found[-1].append((elements, make.running("fmuladd", 0, kept, make("mul", added, number))))
    return [Output(value, value.aval.dtype, strips) for value, strips in zip(values, found, strict=True)]


def _admit(make: Builder, score: int) -> tuple[int, int, int, int]:
    """The running top and total, and the shares that the earlier edges and this one have of the mean."""
    zero, one = (make.constant(number, make[score].dtype) for number in (0, 1))
    top = make.running("max", first_top(make[score].dtype), score)
    excess = make("sub", score, top)
    rises, smaller = make("gt", excess, zero), make("exp", make("neg", make("abs", excess)))
    decay = make("select", rises, one, smaller)
    added = make("select", rises, smaller, make("fmuladd", score, zero, one))  # It is NaN for +inf.
    total = make.running("fmuladd", 0, decay, added)
    kept = make("mul", total, decay)
    both = make("add", kept, added)
    inverse = make("div", one, make("select", make("eq", both, zero), both, one))
    return top, total, make("mul", kept, inverse), make("mul", added, inverse)


def weighted(message: Message, rows: Sequence[Any]) -> Message:
    """The message that sums each edge's weight and its weighted values. `rows` end with a top and a total.

    The results do not change with `top`. So their tangents follow from those of these sums, with both fixed:

        d total = d sum(weight) * total;  d mean = d sum(weight * value) - d sum(weight) * mean
    """

    def function(*given: Array) -> list[Array]:
        score, _, *values = map(jnp.asarray, message(*given[:-2]))
        weight = weight_of(exactness.score(score), *given[-2:])
        return [weight, *(per_node(weight, value) * value for value in values)]

    places = [*message.inputs.values(), "destination", "destination"]
    return Message.trace(function, rows, places, [*message.outputs.values()][1:])  # type: ignore[arg-type]


def weight_of(score: Array, top: Array, total: Array) -> Array:
    """`exp(score - top) / total`, and 0 if all scores are -inf."""
    excess = score - top
    is_top = excess > jnp.where(abs(top) > _HUGE_SCORE, -_ROUNDING * abs(top), _MOST_EXCESS)
    power = jnp.exp(excess - lax.stop_gradient(jnp.where(is_top, excess, 0)))
    return power * (1 / jnp.where(total == 0, 1, total))


def per_node(numbers: Array, like: Array) -> Array:
    """Gives an array the further axes of `like`, whose shape begins with its own."""
    return lax.expand_dims(numbers, range(numbers.ndim, like.ndim))
