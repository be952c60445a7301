"""Merges calls of `jgs.propagate` on the same edges into one message.

    before:  w = propagate(f, graph, "none", edge=r);  out = propagate(g, graph, source=x, edge=w)
    after:   out = propagate(lambda s, d, r: g(s, d, f(s, d, r)), graph, source=x, edge=r)

Calls that read the same rows merge too, such as a message and its tangent.
"""

from typing import Any

import jax

from jgs._compiler.message import Message, Place
from jgs._compiler.plan import Setting, make_plan
from jgs._compiler.program import Program, Step, Value, spliced
from jgs._primitives.propagate import propagate, row_type


def merge_messages(program: Program, *, for_gpu: bool) -> bool:
    """Changes the program's steps, and returns whether it did."""
    done, has_merged = list[Step](), False
    for position, step in enumerate(program.steps):
        earlier = [each for each in reversed(done) if _share_rows(each, step)] if is_message(step) else []
        for other in earlier:
            start = done.index(other)
            waiting = _following(other, done[start + 1 :])
            has_effects = any(each.equation.effects for each in waiting)
            if has_effects or any(value.step in waiting for value in step.inputs):
                continue
            later = [*waiting, *program.steps[position + 1 :]]
            read = {*program.outputs, *(value for each in later for value in each.inputs)}
            if merged := _merged(other, step, read, for_gpu):
                independent = [each for each in done[start + 1 :] if each not in waiting]
                done[start:] = [*independent, *merged, *waiting]
                has_merged = True
                break
        else:
            done.append(step)
    program.steps = done
    return has_merged


def is_message(step: Step) -> bool:
    return step.name == "jgs_propagate"


def _operands(step: Step) -> tuple[Any, list[tuple[Value, Place]]]:
    """The edges, and each array with its place."""
    edges, arrays = step.params["tree"].unflatten(step.inputs)
    return edges, list(zip(arrays, step.params["message"].inputs.values(), strict=True))


def _results(step: Step) -> list[tuple[Value, Place]]:
    return list(zip(step.outputs, step.params["message"].outputs.values(), strict=True))


def _share_rows(first: Step, second: Step) -> bool:
    if not is_message(first) or first.params["backend"] != second.params["backend"]:
        return False
    if any(step.params["message"].join != "add" for step in (first, second)):
        return False
    (edges, given), (other_edges, read) = _operands(first), _operands(second)
    kept = [each for each in _results(first) if each[1] == "edge"]
    is_direct = all(each in kept for each in read if each[0].step is first)
    shared = [each for each in read if each in given + kept and each[1] != "shared"]
    return is_direct and bool(shared) and jax.tree.flatten(edges) == jax.tree.flatten(other_edges)


def _following(step: Step, steps: list[Step]) -> dict[Step, None]:
    """Those of the steps that wait for this one, in order."""
    found = dict[Step, None]()
    for each in steps:
        if any(value.step is step or value.step in found for value in each.inputs):
            found[each] = None
    return found


def _merged(first: Step, second: Step, read: set[Value], for_gpu: bool) -> list[Step] | None:
    """The steps that give the results which are `read`. None if one message would cost more than two."""
    edges, given = _operands(first)
    inputs = list(dict.fromkeys(each for each in given + _operands(second)[1] if each[0].step is not first))
    outputs = [each for each in _results(first) + _results(second) if each[0] in read]

    def function(*rows: Any) -> list[Any]:
        known = dict(zip(inputs, rows, strict=True))
        for step in (first, second):
            results = step.params["message"](*(known[each] for each in _operands(step)[1]))
            known.update(zip(_results(step), results, strict=True))
        return [known[each] for each in outputs]

    places = [place for _, place in inputs]
    rows = [row_type(value.aval, place) for value, place in inputs]
    message = Message.trace(function, rows, places, [place for _, place in outputs])
    setting = Setting(for_gpu, edges.has_short_rows)
    cost_apart = sum(make_plan(step.params["message"], setting).cost for step in (first, second))
    if not outputs or make_plan(message, setting).cost >= cost_apart:
        return None
    return spliced(
        lambda edges, arrays: propagate(edges, message, arrays, backend=first.params["backend"]),
        (edges, [value for value, _ in inputs]),
        [value for value, _ in outputs],
        second,
    )
