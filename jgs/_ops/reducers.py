"""A message's softmax, max and min.

A softmax is one pass (`_compiler.softmax`). A max is a pass that finds the greatest term, and has the
derivatives of a message that sums:

    top = max(term);  p = (term == top);  out = top, differentiated as sum(p * term) / sum(p)
"""

import collections
import dataclasses
import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jgs._compiler import exactness
from jgs._compiler.invariants import has_own_backward
from jgs._compiler.message import Message, Place
from jgs._compiler.program import ancestors, evaluate
from jgs._compiler.softmax import per_node
from jgs._ops import arguments
from jgs._primitives.propagate import propagate, row_types
from jgs._sharding import combine, mesh
from jgs._structure import Edges
from jgs._structure.dtypes import accumulator, is_float
from jgs._structure.reductions import finish, identity

# `fusion_report` lists a call once, and knows the passes that only prepare it by this name.
FIRST_PASS = "jgs_first_pass"


@dataclasses.dataclass
class Passes:
    """Runs functions of one edge's rows on this device's edges."""

    edges: Edges
    places: list[Place]
    arrays: list[Array]
    backend: str

    def reading(self, place: Place, arrays: Sequence[Array]) -> "Passes":
        """These passes with further operands, all read at `place`."""
        return Passes(
            self.edges, [*self.places, *[place] * len(arrays)], [*self.arrays, *arrays], self.backend
        )

    def prepare(
        self, function: Callable[..., Iterable[Any]], results: list[Place], join: str = "add"
    ) -> list[Array]:
        """Runs a pass that has no derivative."""
        with jax.named_scope(FIRST_PASS):
            return dataclasses.replace(self, arrays=lax.stop_gradient(self.arrays)).run(
                function, results, join
            )

    def run(
        self, function: Callable[..., Iterable[Any]], results: list[Place], join: str = "add"
    ) -> list[Array]:
        # The primitive takes an empty operand or result to mean that there is nothing to compute.
        rows = row_types(self.arrays, self.places)
        given = [index for index, row in enumerate(rows) if row.size != 0]

        def with_empty(*filled: Array) -> list[Array]:
            held = dict(zip(given, filled, strict=True))
            every = (
                held[index] if index in held else jnp.zeros(row.shape, row.dtype)
                for index, row in enumerate(rows)
            )
            return list(map(jnp.asarray, function(*every)))

        arrays = mesh.vary_alike([self.edges.destinations, *(self.arrays[index] for index in given)])[1:]
        places = [self.places[index] for index in given]
        message = dataclasses.replace(
            Message.trace(with_empty, row_types(arrays, places), places, results), join=join
        )
        wanted = [value.aval.size != 0 for value in message.program.outputs]
        found = propagate(combine.local(self.edges), message, arrays, wanted, backend=self.backend)
        return [
            jnp.zeros(*like) if each is None else each
            for each, like in zip(found, message.result_shapes(self.edges), strict=True)
        ]

    def greatest(self, function: Callable[..., Iterable[Any]], count: int) -> list[Array]:
        """The max of each output over all devices' edges. A node without edges gets the least number."""

        def across_devices(local: Array) -> Array:
            local = finish("max", local, per_node(self.edges.in_degree, local), identity("max", local.dtype))
            return combine.extremum("max", local, self.edges.split_over) if self.edges.split_over else local

        return list(map(across_devices, self.prepare(function, ["destination"] * count, "max")))


def with_common_rules_stored(
    passes: Passes, message: Message, groups: Sequence[Sequence[int]]
) -> tuple[Message, list[Array]]:
    """Stores each `custom_vjp` step that several `groups` of outputs read. Gives the rest and its operands.

    Each group is a pass of its own. A rule need not be linear, so it must get their cotangents as one sum.
    """
    program = message.program
    readers = collections.Counter(
        step for group in groups for step in ancestors(program, [program.outputs[index] for index in group])
    )
    common = [step for step, count in readers.items() if count > 1 and has_own_backward(step)]
    if not (stored := [value for step in common for value in step.outputs]):
        return message, passes.arrays

    def computing(values: Sequence[Any]) -> Callable[..., list[Any]]:
        return lambda *rows: evaluate(
            program, values, dict(zip([*program.inputs, *stored], rows, strict=False))
        )

    passes = passes.reading("edge", passes.run(computing(stored), ["edge"] * len(stored)))
    rows, outputs = row_types(passes.arrays, passes.places), [*message.outputs.values()]
    return Message.trace(computing(program.outputs), rows, passes.places, outputs), passes.arrays


def attention(passes: Passes, message: Message) -> tuple[Array, list[Array]]:
    """The first output is a score. Gives its softmax's total and the others' means, in at least 32 bits."""
    types = [value.aval.dtype for value in message.program.outputs]
    wide = functools.reduce(jnp.promote_types, (accumulator(arguments.floating(each)) for each in types))

    def terms(*rows: Array) -> list[Array]:
        score, *values = message(*rows)
        return [jnp.array(each, wide, copy=True) for each in (score, score, *values)]

    top, total, *means = passes.run(terms, ["destination"] * (len(types) + 1), "softmax")
    if not (axes := passes.edges.split_over):
        return total, means
    top = lax.stop_gradient(top)
    weight = total * jnp.exp(top - combine.extremum("max", top, axes))
    total = lax.psum(weight, axes)
    share = weight / jnp.where(total == 0, 1, total)
    return total, lax.psum([per_node(share, mean) * mean for mean in means], axes)


def extremes(passes: Passes, message: Message, names: Sequence[str]) -> list[Array]:
    """The max or the min of each output, in at least 32 bits. Tied terms share the gradient equally."""
    program, count = message.opened, len(message.inputs)
    stored = exactness.to_store(message, program.outputs)

    def signed(terms: Sequence[Any]) -> list[Array]:
        """A min is the max of the reversed order."""
        pairs = zip(map(jnp.asarray, terms), names, strict=True)
        return [term if name == "max" else -term if is_float(term.dtype) else ~term for term, name in pairs]

    def widened(terms: Sequence[Any]) -> list[Array]:
        return [combine.widen(term) if is_float(term.dtype) else term for term in signed(terms)]

    def pinned(*rows: Array) -> list[Array]:
        known = dict(zip([*program.inputs, *stored], lax.stop_gradient(rows), strict=False))
        return list(map(exactness.pinned, widened(evaluate(program, program.outputs, known))))

    def of_winners(*rows: Array) -> list[Array]:
        tops, terms = rows[count + len(stored) :], widened(message(*rows[:count]))
        wins = [term == top for term, top in zip(pinned(*rows), tops, strict=True)]
        sums = [
            jnp.where(won, term, jnp.zeros((), term.dtype)) for won, term in zip(wins, terms, strict=True)
        ]
        return [*sums, *(won.astype(np.float32) for won in wins)]

    def to_store(*rows: Array) -> list[Any]:
        return evaluate(program, stored, dict(zip(program.inputs, rows, strict=True)))

    passes = passes.reading("edge", passes.prepare(to_store, ["edge"] * len(stored)))
    tops = passes.greatest(pinned, len(names))
    found = passes.reading("destination", tops).run(of_winners, ["destination" for _ in [*names, *names]])
    sums, ties = (
        lax.psum(each, passes.edges.split_over) for each in (found[: len(names)], found[len(names) :])
    )
    return signed(
        [
            combine.with_derivatives_of(top, total / jnp.maximum(tied, 1).astype(top.dtype))
            if is_float(top.dtype)
            else top
            for top, total, tied in zip(tops, sums, ties, strict=True)
        ]
    )
