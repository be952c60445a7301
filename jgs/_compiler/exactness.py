"""Makes two kernels compute a value to the same bits, as the derivative of a max needs of its terms.

That derivative finds the winners by comparing each term with the max, which another kernel has found. A
kernel may fuse a product into a sum, and add up channels in any order. So the steps behind a *pinned* value
each round by themselves, and those whose order could differ are computed once and stored.

    message:  tanh(a * b + c) * norm(h)
    stored:   norm(h), one number for each edge
    pinned:   tanh(a * b + c) * stored
"""

from typing import Any

import jax
from jax import Array, lax
from jax.ad_checkpoint import checkpoint_name

from jgs._compiler import moves
from jgs._compiler.message import Message, places_of, varies
from jgs._compiler.operations import COMPOSED, RULES
from jgs._compiler.products import contracted_size
from jgs._compiler.program import Program, Step, Value, ancestors, reads
from jgs._compiler.unrolling import NARROWEST

_MARK, _SCORE = "jgs_pinned", "jgs_score"


def pinned(value: Any) -> Array:
    return checkpoint_name(value, _MARK)


def pinned_steps(program: Program) -> set[Step]:
    return set(ancestors(program, _marked(program, _MARK)))


def score(value: Any) -> Array:
    """Marks a softmax's score, which must match an earlier pass's more closely than two TF32 products do."""
    return checkpoint_name(value, _SCORE)


def score_steps(program: Program, join: str) -> set[Step]:
    return set(ancestors(program, _marked(program, _SCORE) + program.outputs[: join == "softmax"]))


def _marked(program: Program, name: str) -> list[Value]:
    return [step.inputs[0] for step in program.steps if step.name == "name" and step.params["name"] == name]


def to_store(message: Message, outputs: list[Value]) -> list[Value]:
    """The values of `message.opened` that no kernel may compute twice on the way to these outputs."""
    program = message.opened
    places = places_of(program, message.inputs.values())
    loose = {
        value
        for step in program.steps
        if not _can_pin(step)
        for value in step.outputs
        if varies(places[value])
    }
    read = [*outputs, *reads(program, outputs, loose)]
    return [value for value in dict.fromkeys(read) if value in loose]


def _can_pin(step: Step) -> bool:
    if step.name == "dot_general":
        # Terms too few for a vector are always added up one after the other.
        return contracted_size(step) < NARROWEST
    return step.name in (*moves.MOVES, *moves.READS, *RULES, *COMPOSED)


def computed_once(array: Array) -> Array:
    """Keeps XLA from computing the array again in each of its fusions, where it could round otherwise."""
    # An older XLA drops barriers before it fuses on a CPU, but it never repeats a division by an array.
    if jax.__version_info__ < (0, 11, 2):
        array = array / lax.optimization_barrier(lax.full_like(lax.stop_gradient(array), 1))
    return lax.optimization_barrier(array)
