"""Divides a message between XLA and a back end's kernels.

XLA first computes whatever the kernels load, such as a matrix product. Then one pass over the edges makes the
sums at the sources, and one those at the destinations. A pass also stores the values for each edge that XLA
would otherwise need gathers for. XLA computes the remaining outputs from those.
"""

import dataclasses
import math
from collections.abc import Iterable, Iterator

from jgs._compiler.batch import summed_from
from jgs._compiler.message import ENDS, Message, Place, places_of, varies
from jgs._compiler.program import Step, Value, ancestors
from jgs._compiler.unrolling import MATRIX_PRODUCT, MOVES, Unrolled, behind_tie, only_picks
from jgs._compiler.vectors import Abilities, Operations, Slice

Parts = list[tuple[Slice, int]]

# Shorter axes are unrolled into scalars. A longer one does not fit the registers of a thread block.
_NARROWEST, _WIDEST = 8, 2048
# A width that fits nothing turns every vector into scalars. Beyond this many, that takes too long to compile.
_MOST_WITHOUT_VECTORS = 500


@dataclasses.dataclass
class Pass:
    """One kernel, which makes sums at the nodes at `end`, and stores other values for each edge."""

    end: Place
    sums: dict[Value, Parts]
    stores: dict[Value, Parts]

    @property
    def results(self) -> list[int]:
        return [number for parts in (*self.sums.values(), *self.stores.values()) for _, number in parts]

    def inputs(self, operations: Operations) -> list[Value]:
        """The values that it loads."""
        return _loaded(operations, self.results)


def _loaded(operations: Operations, results: Iterable[int]) -> list[Value]:
    needed = map(operations.__getitem__, operations.needed_by(results))
    return list(dict.fromkeys(each.detail[0] for each in needed if each.name == "load"))


@dataclasses.dataclass
class Stages:
    operations: Operations
    passes: list[Pass]
    left: dict[Step, str]  # The steps that XLA runs for each edge, with the reason.
    # The elements that XLA reads and writes for each edge. It is 0 if the kernels do everything.
    traffic: int


def divide(message: Message, abilities: Abilities) -> Stages:
    """Tries the widths of the message's axes, and takes the one that leaves the least to XLA."""
    choices: list[Stages] = []
    for width in (*_likely_widths(message, abilities)[:6], 1):
        stages = _Division(message, width, abilities).stages()
        needed = stages.operations.needed_by(number for own in stages.passes for number in own.results)
        has_vectors = any(stages.operations[each].is_vector for each in needed)
        if choices and not has_vectors and len(needed) > _MOST_WITHOUT_VECTORS:
            continue
        choices.append(stages)
        if stages.passes and {*stages.left.values()} <= {MATRIX_PRODUCT}:
            break  # The kernels do all that they can, and a try takes tenths of a second on a long message.
    return min(
        choices,
        key=lambda stages: (
            stages.traffic,
            sum(len(stages.operations.needed_by(each.results)) for each in stages.passes),
        ),
    )


def _likely_widths(message: Message, abilities: Abilities) -> list[int]:
    """The widths that the arithmetic has, beginning with the one that should need the fewest operations."""
    depends = places_of(message.opened, message.inputs.values())
    steps = [step for step in message.opened.steps if step.name not in MOVES]
    values = [each for step in steps for each in (*step.inputs, *step.outputs)] + message.opened.outputs
    shapes = [value.shape for value in values if varies(depends[value])]
    lengths = {length for shape in shapes for length in shape}
    narrowest = _NARROWEST if max(lengths, default=0) >= _NARROWEST else abilities.narrowest
    widths = {length for length in lengths if narrowest <= length <= _WIDEST}
    widths |= {math.gcd(one, other) for one in widths for other in widths}

    def operations(width: int) -> int:
        return sum(math.prod(shape) // (1 if all(n % width for n in shape) else width) for shape in shapes)

    return sorted((width for width in widths if width >= narrowest), key=operations)


class _Division:
    def __init__(self, message: Message, width: int, abilities: Abilities) -> None:
        self._program, self._unrolled = message.opened, Unrolled(message, width, abilities)
        self._abilities = abilities
        self._operations = self._unrolled.operations
        self._depends = places_of(self._program, message.inputs.values())
        self._outputs = list(zip(self._program.outputs, message.outputs.values(), strict=True))

    def stages(self) -> Stages:
        sums = {
            (value, end): self._parts(value) for end in ENDS for value, place in self._outputs if place == end
        }
        fused = {
            key: parts for key, parts in sums.items() if parts and len(parts) <= self._abilities.most_sums
        }
        loaded = {each for parts in fused.values() for each in self._loads(parts)}
        before = {value for step in ancestors(self._program, loaded) for value in step.outputs}

        wanted = [value for value, end in sums if (value, end) not in fused]
        wanted += [value for value, place in self._outputs if place == "edge"]
        wanted += [each for value, place in self._outputs if place == "shared" for each in summed_from(value)]
        stores = dict(self._stores(wanted, before))
        loaded |= {each for parts in stores.values() for each in self._loads(parts)}

        for value in stores.keys() & {value for value, end in fused if end == "source"}:
            # A value that the first pass has stored is cheaper to load than to compute again.
            if (value, "destination") in fused and (parts := self._unrolled.parts_in_memory(value)):
                fused[value, "destination"] = parts
        passes = self._passes(fused, stores)
        in_xla = ancestors(self._program, loaded) + ancestors(self._program, wanted, stores)
        left = {step: self._unrolled.left[step] for step in in_xla if step in self._unrolled.left}
        for value in (value for value, end in sums if (value, end) not in fused and value.step):
            left.setdefault(value.step, "its sum does not fit the registers")  # type: ignore[arg-type]
        # What XLA reads or writes for each edge. An output that a kernel has stored needs nothing more.
        kept = {value for value, place in self._outputs if place == "edge" and value in stores}
        moved = {*(value for value in loaded if value.step), *(set(wanted) - kept), *(stores.keys() - kept)}
        moved |= {value for step in left for value in (*step.inputs, *step.outputs)}
        traffic = sum(value.aval.size for value in moved if varies(self._depends[value]))
        return Stages(self._operations, passes, left, traffic)

    def _parts(self, value: Value) -> Parts | None:
        parts = self._unrolled.parts(value) if value.aval.dtype != bool else None
        return parts if parts and self._count(parts) <= self._abilities.most_operations else None

    def _count(self, *parts: Parts) -> int:
        return len(self._operations.needed_by(number for own in parts for _, number in own))

    def _loads(self, parts: Parts) -> list[Value]:
        return _loaded(self._operations, (number for _, number in parts))

    def _stores(self, wanted: list[Value], before: set[Value]) -> Iterator[tuple[Value, Parts]]:
        """Goes back from what XLA has to deliver, to the latest values that a kernel can compute for it."""
        open_values, compared = set(wanted), set[Value]()
        for step in reversed(self._program.steps):
            for value in step.outputs:
                if value not in open_values or value in before or self._depends[value].isdisjoint(ENDS):
                    continue
                in_xla = step in self._unrolled.left or (value in compared and only_picks(step))
                parts = None if in_xla else self._parts(value)
                computes = parts and any(self._operations[number].operands for _, number in parts)
                if parts and computes and all(self._is_ready(each, before) for each in self._loads(parts)):
                    yield value, parts
                else:
                    open_values.update(step.inputs)
                    compared |= behind_tie(step)

    def _is_ready(self, value: Value, before: set[Value]) -> bool:
        """Whether a kernel can load the value without making XLA gather anything for it."""
        return value.step is None or value in before or self._depends[value].isdisjoint(ENDS)

    def _passes(self, sums: dict[tuple[Value, Place], Parts], stores: dict[Value, Parts]) -> list[Pass]:
        """Each output joins the first pass that has room for it."""
        passes: list[Pass] = []

        def has_room(own: Pass, parts: Parts, end: Place | None) -> bool:
            """`end` is that of a sum. A value that is stored can join a pass by either end."""
            sums = sum(map(len, (parts, *own.sums.values())))
            if end is not None and (end != own.end or sums > self._abilities.most_sums):
                return False
            return (
                self._count(parts, *own.sums.values(), *own.stores.values())
                <= self._abilities.most_operations
            )

        def with_room(parts: Parts, end: Place | None = None) -> Pass:
            for own in passes:
                if has_room(own, parts, end):
                    return own
            passes.append(Pass(end or "destination", {}, {}))
            return passes[-1]

        for (value, end), parts in sums.items():
            with_room(parts, end).sums[value] = parts
        for value, parts in stores.items():
            summing = next((own for own in passes if value in own.sums), None)
            (summing or with_room(parts)).stores[value] = parts
        return passes
