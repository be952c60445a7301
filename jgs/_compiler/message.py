"""A function of one edge, with the place of each input and output.

An input is read at the edge's source, at its destination or at the edge itself, or is shared by all edges. An
output is summed at the source, summed at the destination, kept for the edge, or summed over all edges.
Reading at a place is the transpose of summing at that place. So the tangent of a message is a message, and so
is its transpose, in which inputs and outputs change roles and keep their places.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Literal

import jax
import numpy as np

from jgs._compiler.program import AnyJaxpr, Program, Value, ancestors, evaluate, flatten, reads
from jgs._structure import Edges

Place = Literal["source", "destination", "edge", "shared"]
ENDS: tuple[Place, Place] = ("source", "destination")


@dataclasses.dataclass(frozen=True, eq=False)
class Message:
    """The inputs and outputs of `jaxpr` that are still in use, each by its position and with its place."""

    jaxpr: AnyJaxpr
    inputs: dict[int, Place]
    outputs: dict[int, Place]
    # How a node's terms are combined: "add", "max" or "softmax". With the last two, all outputs are at the
    # destination. A "max" is never differentiated, and the module `softmax` describes its outputs.
    join: str = "add"

    @staticmethod
    def trace(
        function: Callable[..., Sequence[Any]],
        rows: Sequence[Any],
        inputs: Sequence[Place],
        outputs: Sequence[Place],
    ) -> Message:
        """`rows` are the types of one edge's inputs. `function` must close over no traced value."""
        return Message(jax.make_jaxpr(function)(*rows), dict(enumerate(inputs)), dict(enumerate(outputs)))

    @functools.cached_property
    def program(self) -> Program:
        """The steps with their custom derivative rules, for differentiating."""
        return self._in_use(flatten(self.jaxpr))

    @functools.cached_property
    def opened(self) -> Program:
        """The steps without those rules, for computing."""
        return self._in_use(flatten(self.jaxpr, opens_rules=True))

    def _in_use(self, whole: Program) -> Program:
        outputs = [whole.outputs[position] for position in self.outputs]
        return Program(
            [whole.inputs[position] for position in self.inputs], ancestors(whole, outputs), outputs
        )

    def __call__(self, *rows: Any) -> list[Any]:
        return evaluate(self.program, self.program.outputs, dict(zip(self.program.inputs, rows, strict=True)))

    def __repr__(self) -> str:
        join = self.join * (self.join != "add")
        return f"({', '.join(self.inputs.values())}) -> {join}({', '.join(self.outputs.values())})"

    def result_shapes(self, edges: Edges) -> list[tuple[tuple[int, ...], Any]]:
        """The shape and type of each output over all edges."""
        rows = {
            "source": (edges.num_sources,),
            "destination": (edges.num_destinations,),
            "edge": (edges.num_edges,),
        }
        pairs = zip(self.program.outputs, self.outputs.values(), strict=True)
        return [((*rows.get(place, ()), *value.shape), value.aval.dtype) for value, place in pairs]

    def only(self, wanted: Sequence[bool]) -> tuple[Message, list[bool]]:
        """The message with just the `wanted` outputs, and for each input whether that still reads it."""
        outputs = [value for value, keep in zip(self.program.outputs, wanted, strict=True) if keep]
        read = set(reads(self.program, outputs))
        used = [value in read for value in self.program.inputs]
        return Message(self.jaxpr, _select(self.inputs, used), _select(self.outputs, wanted), self.join), used

    @property
    def reversed(self) -> Message:
        """The same message on the reversed edges."""
        other: dict[Place, Place] = {"source": "destination", "destination": "source"}
        inputs, outputs = (
            {at: other.get(place, place) for at, place in each.items()}
            for each in (self.inputs, self.outputs)
        )
        return Message(self.jaxpr, inputs, outputs)

    def depends_on(self, inputs: Iterable[int]) -> list[bool]:
        """For each output, whether it is computed from any of the inputs with these indices."""
        reached = {self.program.inputs[index] for index in inputs}
        for step in self.program.steps:
            if not reached.isdisjoint(step.inputs):
                reached.update(step.outputs)
        return [value in reached for value in self.program.outputs]

    def primal(self, rows: Sequence[Any], moving: Sequence[int]) -> Message:
        """The message with each custom derivative rule's forward half in place of the function that has it.

        As in plain JAX, a second derivative then differentiates the rule's code rather than the function's.
        """
        if not any(step.has_body for step in self.program.steps):
            return self

        def function(*given: Any) -> list[Any]:
            return jax.linearize(
                self._varying(dict(enumerate(given)), moving), *(given[index] for index in moving)
            )[0]

        traced = Message.trace(function, rows, [*self.inputs.values()], [*self.outputs.values()])
        return dataclasses.replace(traced, join=self.join)

    def tangent(self, rows: Sequence[Any], moving: Sequence[int]) -> Message:
        """Takes the inputs and then a tangent for each `moving` one, and gives the outputs' tangents."""

        def function(*given: Any) -> list[Any]:
            fixed, tangents = dict(enumerate(given[: len(rows)])), list(given[len(rows) :])
            return jax.jvp(self._varying(fixed, moving), [fixed[index] for index in moving], tangents)[1]

        places = list(self.inputs.values())
        types = [*rows, *(rows[index] for index in moving)]
        return Message.trace(
            function, types, places + [places[index] for index in moving], [*self.outputs.values()]
        )

    def transpose(self, rows: Sequence[Any], linear: Sequence[int], cotangents: Sequence[Any]) -> Message:
        """Takes the other inputs and then the outputs' cotangents, and gives those of the `linear` inputs."""
        others = [index for index in range(len(rows)) if index not in linear]

        def function(*given: Any) -> Sequence[Any]:
            part = self._varying(dict(zip(others, given, strict=False)), linear)
            return jax.linear_transpose(part, *(rows[index] for index in linear))(list(given[len(others) :]))

        places = list(self.inputs.values())
        inputs = [*(places[index] for index in others), *self.outputs.values()]
        types = [*(rows[index] for index in others), *cotangents]
        return Message.trace(function, types, inputs, [places[index] for index in linear])

    def _varying(self, fixed: dict[int, Any], indices: Sequence[int]) -> Callable[..., list[Any]]:
        """The message as a function of the inputs with these indices alone."""

        def function(*new: Any) -> list[Any]:
            rows = fixed | dict(zip(indices, new, strict=True))
            return self(*(rows[index] for index in range(len(self.inputs))))

        return function

    # Outside `jit`, every call traces its message anew. Equal ones must compare equal, or each would compile.

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, Message) and self._computation == other._computation)

    def __hash__(self) -> int:
        return hash(repr(self))

    @functools.cached_property
    def _computation(self) -> tuple[Any, ...]:
        program = self.opened
        variables = [*program.inputs, *(value for step in program.steps for value in step.outputs)]
        numbers = {value: number for number, value in enumerate(variables)}

        def name(value: Value) -> Any:
            return numbers[value] if value in numbers else (value.aval, np.asarray(value.constant).tobytes())

        steps = [(step.equation.primitive, step.params, *map(name, step.inputs)) for step in program.steps]
        return repr(self), [value.aval for value in program.inputs], steps, list(map(name, program.outputs))


def _select(places: dict[int, Place], keep: Sequence[bool]) -> dict[int, Place]:
    return dict(item for item, kept in zip(places.items(), keep, strict=True) if kept)


def places_of(program: Program, inputs: Iterable[Place]) -> dict[Value, frozenset[Place]]:
    """The places of the inputs from which each value is computed. Constants have none."""
    found = {value: frozenset([place]) for value, place in zip(program.inputs, inputs, strict=True)}
    for step in program.steps:
        places = frozenset().union(*(found.setdefault(value, frozenset()) for value in step.inputs))
        found.update(dict.fromkeys(step.outputs, places))
    return {value: frozenset() for value in program.outputs} | found


def varies(places: frozenset[Place]) -> bool:
    """Whether a value that is computed from these places differs from edge to edge."""
    return bool(places - {"shared"})
