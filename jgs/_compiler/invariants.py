"""Finds the steps of a message that `vmap` would run once for all edges, also inside calls and loops.

For most steps that makes no difference. But a random draw then gives every edge the same numbers, and a
`custom_vjp` rule gets the sum of all edges' cotangents.
"""

from collections.abc import Iterator, Sequence

import jax
import numpy as np
from jax.extend import source_info_util
from jax.extend.core import ClosedJaxpr, jaxprs_in_params

from jgs._compiler.message import Message, places_of, varies
from jgs._compiler.program import AnyJaxpr, Program, Step, Value, flatten

# A step, and for each of its operands whether that differs from edge to edge.
_Visit = tuple[Step, list[bool]]

# JAX's other primitives whose names start with `random_` draw numbers.
_MAKE_KEYS = {f"random_{name}" for name in ("seed", "split", "fold_in", "wrap", "unwrap", "clone")}
# The backward rules of these can be any function of the cotangent, such as a clip.
_OWN_BACKWARD = {"custom_vjp_call", "custom_lin", "call_hi_primitive"}
_LOOPS = {"scan", "while"}
# The bodies of these take the step's last operands, and give its results.
_CALLS = {"jit", "closed_call", "remat2", "custom_jvp_call", "custom_vjp_call", "cond", *_LOOPS}

KEY_FOR_EACH_EDGE = (
    "Draw the numbers outside and pass them in `edge`, or pass a key for each edge there, from "
    "jax.random.split(key, num_edges). For inference, turn dropout off."
)


def refuse_shared_draws(message: Message) -> None:
    outer, source = set(message.program.steps), ""
    for step, varying in _visits(message, message.program.steps):
        if step in outer:  # The steps inside JAX's own functions may not know the user's line.
            source = source_info_util.summarize(step.origin.source_info)
        has_key = step.name.startswith(("random_", "rng_")) and step.name not in _MAKE_KEYS
        if (has_key and not varying[0]) or (step.name == "threefry2x32" and not any(varying)):
            raise ValueError(
                f"The message draws random numbers at {source} from a key that all edges share, so "
                f"every edge would get the same ones. {KEY_FOR_EACH_EDGE}"
            )


def refuse_writes(message: Message) -> None:
    """`vmap` refuses this too, but in terms of a batch. NNX's batch normalisation can keep its state so."""
    if not message.jaxpr.effects:
        return
    whole = flatten(message.jaxpr)
    for step in whole.steps:
        if step.name == "swap" and step.inputs[0] in whole.inputs:
            raise ValueError(
                f"The message writes to a Ref at {step.source}, but it sees only one edge. Return the value, "
                "and write outside propagate."
            )


def has_own_backward(step: Step) -> bool:
    """Whether the gradient of the step need not be linear in the cotangent."""
    inner = (each for body in jaxprs_in_params(step.params) for each in _opened(body).steps)
    return step.name in _OWN_BACKWARD or any(map(has_own_backward, inner))


def needs_vmap(message: Message) -> bool:
    """Whether the message has a step that neither the primitive nor `hoist` runs as `vmap` would.

    That is a side effect other than reading a shared `Ref`, or a `custom_vjp` of shared values that cannot be
    moved out, because the call around it also reads the edge.
    """
    if message.jaxpr.effects:
        whole = flatten(message.jaxpr)
        depends = places_of(whole, message.inputs.values())
        for step in whole.steps:
            if step.equation.effects and (step.name != "get" or depends[step.outputs[0]] != {"shared"}):
                return True
    depends = places_of(message.program, message.inputs.values())
    staying = [step for step in message.program.steps if varies(depends[step.outputs[0]])]
    return any(step.name in _OWN_BACKWARD and not any(varying) for step, varying in _visits(message, staying))


def _visits(message: Message, steps: Sequence[Step]) -> Iterator[_Visit]:
    """`steps` must include all that depend on the edge."""
    pairs = zip(message.program.inputs, message.inputs.values(), strict=True)
    return _follow(steps, {value for value, place in pairs if place != "shared"})


def _follow(steps: Sequence[Step], varying: set[Value]) -> Iterator[_Visit]:
    """Visits the steps and those in their bodies, and adds the results that vary to `varying`."""
    for step in steps:
        given = [value in varying for value in step.inputs]
        yield step, given
        for body in map(_opened, jaxprs_in_params(step.params)):
            is_call = step.name in _CALLS and len(body.outputs) == len(step.outputs)
            flags = given[len(given) - len(body.inputs) :] if is_call else [any(given)] * len(body.inputs)
            inside = {value for value, flag in zip(body.inputs, flags, strict=False) if flag}
            yield from _follow(body.steps, inside)
            if is_call:
                varying.update(b for a, b in zip(body.outputs, step.outputs, strict=True) if a in inside)
        if any(given) and (step.name not in _CALLS or (step.name == "cond" and given[0])):
            varying.update(step.outputs)
        elif any(given) and step.name in _LOOPS:
            # Only the first round was followed. Later ones may mix the carries, but hardly into a key.
            varying.update(value for value in step.outputs if not _is_key(value))


def _is_key(value: Value) -> bool:
    dtype = value.aval.dtype
    return jax.dtypes.issubdtype(dtype, jax.dtypes.prng_key) or dtype == np.uint32


def _opened(body: AnyJaxpr) -> Program:
    """A body may come without the values of its constants, which are not needed here."""
    return flatten(ClosedJaxpr(body, [None] * len(body.constvars)))
