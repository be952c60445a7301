"""Decides which steps of a program are replaced, and drops those that are then unused."""

from __future__ import annotations

import dataclasses
import weakref
from collections.abc import Iterator

from jax.extend.core import jaxprs_in_params

from jgs._dtypes import is_float
from jgs._fuse.patterns import REDUCTIONS, NoMatch, Rows, read_messages, read_rows
from jgs._fuse.replacements import Dot, Lookup, Reduction, Replacement
from jgs._program import AnyJaxpr, Program, Step, Value, flatten, is_from_jgs

# With one number for each node, as in degree normalisation, a scatter is less work than sorting the edges.
MIN_FUSED_WIDTH = 2
# A gather or a scatter on its own still moves every message, so its rows must be wider to repay the sort.
MIN_LONE_WIDTH = 16

# The primitives whose bodies are rewritten, and the parameters that hold them. A custom derivative rule is
# another parameter, and stays as it is.
BODIES = {
    "jit": ("jaxpr",),
    "scan": ("jaxpr",),
    "while": ("cond_jaxpr", "body_jaxpr"),
    "cond": ("branches",),
    "remat2": ("jaxpr",),
    "shard_map": ("jaxpr",),
    "closed_call": ("call_jaxpr",),
    "custom_jvp_call": ("call_jaxpr",),
    "custom_vjp_call": ("call_jaxpr",),
}


@dataclasses.dataclass
class Plan:
    program: Program  # with only the steps that are still needed
    replaced: dict[Step, Replacement]
    reasons: dict[Step, str]  # why each remaining gather or scatter is left
    changes: bool  # whether anything is replaced, here or in a body

    def inputs(self, step: Step) -> list[Value]:
        return self.replaced[step].inputs if step in self.replaced else step.inputs


_plans: weakref.WeakKeyDictionary[AnyJaxpr, Plan] = weakref.WeakKeyDictionary()


def plan_body(jaxpr: AnyJaxpr) -> Plan:
    """The plan for a jaxpr that is compiled as a whole."""
    if jaxpr not in _plans:
        _plans[jaxpr] = _plan(flatten(jaxpr))
    return _plans[jaxpr]


def plan_function(jaxpr: AnyJaxpr) -> Plan:
    """The plan for the user's function, which may run outside `jit`, one step at a time.

    Its `jit` calls therefore stay calls, unless a pattern crosses their boundary.
    """
    crossed: set[int] = set()
    if len(jaxpr.eqns) > 1:
        for step, replacement in _plan(flatten(jaxpr)).replaced.items():
            origins = {id(part.origin) for part in (step, *replacement.absorbed)}
            crossed |= origins if len(origins) > 1 else set()
    return _plan(flatten(jaxpr, only=crossed))


def bodies(step: Step) -> Iterator[AnyJaxpr]:
    for name in () if is_from_jgs(step.equation) else BODIES.get(step.name, ()):
        held = step.params[name]
        yield from held if isinstance(held, tuple) else [held]


def changes_inside(step: Step) -> bool:
    return any(plan_body(body).changes for body in bodies(step))


def _plan(program: Program) -> Plan:
    plan = Plan(Program(program.inputs, [], program.outputs), {}, {}, changes=False)
    needed = set(program.outputs)
    for step in reversed(program.steps):
        if not step.equation.effects and needed.isdisjoint(step.outputs):
            continue
        try:
            if replacement := _replacement(step):
                plan.replaced[step] = replacement
        except NoMatch as reason:
            plan.reasons[step] = str(reason)
        needed.update(plan.inputs(step))
        plan.program.steps.append(step)
        plan.changes = plan.changes or step in plan.replaced or changes_inside(step)
    plan.program.steps.reverse()
    return plan


def _replacement(step: Step) -> Replacement | None:
    """None for a step that has nothing to do with indexing. Raises `NoMatch` for one that is left."""
    if step.name in REDUCTIONS:
        return _reduction(read_rows(step))
    if step.name == "gather":
        return _lookup(read_rows(step))
    if step.name == "reduce_sum":
        return _dot(step)
    if step.name.startswith("scatter"):
        raise NoMatch("only scatters that add or take a max or a min have a kernel")
    if step.name not in BODIES and _holds_indexing(step.params):
        raise NoMatch(f"fuse does not look inside {step.name}")
    return None


def _reduction(scatter: Rows) -> Reduction:
    messages = read_messages(scatter.step.inputs[2])
    if messages is not None and messages.gather.edge_axis != scatter.edge_axis:
        messages = None
    # JAX's derivative of a max finds the winners by equality, so rounding differently would lose them.
    if messages is not None and REDUCTIONS[scatter.step.name] != "sum" and not messages.is_exact:
        messages = None
    reduction = Reduction(scatter, messages)
    if messages is None:
        _check_lone(scatter)
    else:
        _check_width(scatter, MIN_FUSED_WIDTH)
    if not reduction.starts_empty:
        if reduction.reduce != "sum":
            raise NoMatch("it starts from other values, which would share the gradient of a tie differently")
        if scatter.num_edges < scatter.num_rows:
            raise NoMatch("it updates an array that has more rows than there are indices")
    return reduction


def _lookup(gather: Rows) -> Lookup:
    _check_lone(gather)
    if not is_float(gather.table.aval.dtype):
        raise NoMatch("a gather on its own gains only in its gradient, and integers have none")
    return Lookup(gather)


def _dot(step: Step) -> Dot | None:
    [terms], axes = step.inputs, sorted(step.params["axes"])
    product = terms.made_by("mul")
    if product is None or not axes or axes[0] == 0 or axes != list(range(axes[0], len(terms.shape))):
        return None
    left, right = (read_messages(value) for value in product.inputs)
    if left is None or right is None:
        return None
    fits = all(
        not side.factors
        and (side.gather.edge_axis, side.shape, side.dtype) == (0, terms.shape, terms.aval.dtype)
        and side.gather.width >= MIN_LONE_WIDTH
        and side.gather.num_edges >= side.gather.num_rows
        for side in (left, right)
    )
    return Dot(left, right, product, axes[0]) if fits else None


def _check_lone(rows: Rows) -> None:
    _check_width(rows, MIN_LONE_WIDTH)
    if rows.step.params["unique_indices"] or rows.num_edges < rows.num_rows:
        raise NoMatch("on its own, with unique indices or fewer indices than rows, it does not repay a sort")


def _check_width(rows: Rows, least: int) -> None:
    if rows.width < least:
        raise NoMatch(f"rows of width {rows.width} do not repay a sort (the least is {least})")


def _holds_indexing(params: dict[str, object]) -> bool:
    return any(
        equation.primitive.name.startswith(("gather", "scatter")) or _holds_indexing(equation.params)
        for body in jaxprs_in_params(params)
        for equation in body.eqns
    )
