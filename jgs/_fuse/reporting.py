"""Describes a plan: what is replaced, what is left, and which arrays on edges remain."""

import dataclasses
import math
from collections.abc import Iterator
from typing import Any

import jax

from jgs import _backends
from jgs._compiler.program import AnyJaxpr, Step, Value, flatten
from jgs._fuse.ahead import sort
from jgs._fuse.feature_indices import has_built_in_index, mark_built_in
from jgs._fuse.labels import Item, Labels
from jgs._fuse.matching import Plan, bodies, on_mesh_of, plan_body
from jgs._fuse.merging import is_message
from jgs._fuse.messages import jgs_region
from jgs._fuse.replacements import Replacement
from jgs._fuse.report import EdgeArray, FusionReport, FusionSite
from jgs._ops.one_device import SCOPE
from jgs._ops.reducers import FIRST_PASS

_USUAL_NAMES = {"remat2": "checkpoint", "custom_jvp_call": "custom_jvp", "custom_vjp_call": "custom_vjp"}
_STORED = "the messages are stored, since there are no kernels or the message cannot be fused"
_NO_GAIN = "a message would move no fewer bytes here, or would not repay its sort"
_NO_KERNEL = "no step of the message is one for the kernels"


def make_report(jaxpr: AnyJaxpr, plan: Plan) -> FusionReport:
    reporter = _Reporter()
    reporter.visit(plan, ())
    remaining = sorted(reporter.remaining, key=lambda array: -array.nbytes)
    return FusionReport(
        _bytes_as_written(jaxpr), tuple(remaining), tuple(reporter.sites), tuple(reporter.moved)
    )


def _bytes_as_written(jaxpr: AnyJaxpr) -> int:
    program = flatten(jaxpr)
    mark_built_in(program)
    with on_mesh_of(program.inputs):
        labels = Labels(program.steps)
    total = sum(
        _nbytes(value) for step in program.steps if _writes_edges(labels, step) for value in step.outputs
    )
    for step in filter(is_message, program.steps):
        message = step.params["message"].program
        total += _count_edges(step) * sum(
            _nbytes(value) for each in message.steps if not labels.is_view(each) for value in each.outputs
        )
    return total + sum(_bytes_as_written(body) for step in program.steps for body in bodies(step))


def _writes_edges(labels: Labels, step: Step) -> bool:
    is_free = labels.is_view(step) and step not in labels.gathers and step.name != "concatenate"
    return step in labels.layouts and not labels.is_sink(step) and not is_free


def _nbytes(value: Value) -> int:
    return value.aval.size * value.aval.dtype.itemsize


def _count_edges(call: Step) -> int:
    count = call.params["tree"].unflatten(call.inputs).edges.destinations.aval.size
    return count if isinstance(count, int) else 0


class _Reporter:
    def __init__(self) -> None:
        self.sites, self.remaining, self.moved = list[FusionSite](), list[EdgeArray](), dict[str, None]()

    def visit(self, plan: Plan, inside: tuple[str, ...]) -> None:
        with on_mesh_of(plan.program.inputs):
            labels = Labels(plan.program.steps)
        wide = labels.wide_steps(plan.program.steps)
        for item in plan.items:
            if isinstance(item, Replacement):
                self._replacement(item, plan.settings.backend, inside)
                for value in (each for each in item.outputs if each.step in labels.layouts):
                    if value.step and not labels.is_sink(value.step):
                        self._keep(value.step, value, _reader_of(value, plan, labels))
                continue
            if item in plan.reasons and not has_built_in_index(item):
                shape = getattr(item.outputs[0].aval, "shape", ()) if item.outputs else ()
                self.sites.append(FusionSite(item.name, shape, item.source, inside, None, plan.reasons[item]))
            elif SCOPE in (scope := str(item.source_info.name_stack)):
                sites = list(self._message(item, inside))
                self.sites += [] if FIRST_PASS in scope else sites
            for value in item.outputs if _writes_edges(labels, item) else ():
                reason = _NO_GAIN if item in wide else "it is narrow, so XLA computes it"
                self._keep(item, value, plan.reasons.get(item, reason))
            around = inside if item.name == "jit" else (*inside, _USUAL_NAMES.get(item.name, item.name))
            for body in bodies(item):
                self.visit(plan_body(body, plan.settings), around)

    def _keep(self, step: Step, value: Value, reason: str, *rows: int) -> None:
        shape = (*rows, *(size for size in value.shape if size != 1)) if rows else value.shape
        self.remaining.append(
            EdgeArray(step.name, shape, math.prod(rows) * _nbytes(value), step.source, reason)
        )

    def _replacement(self, replacement: Replacement, backend: str, inside: tuple[str, ...]) -> None:
        step, stored = replacement.step, tuple(value.shape for value in replacement.stored)
        site = FusionSite(
            step.name, step.outputs[0].shape, step.source, inside, replacement.kernel, None, stored
        )
        self.moved.update(dict.fromkeys(each.source for each in replacement.moved))
        if replacement.compute.func is not jgs_region:
            self.sites.append(site)
            return

        def compute(*operands: Any) -> Any:
            """This goes around the cache, which would give every layer the source lines of the first."""
            given = dict(zip(replacement.inputs, operands, strict=True))
            edges = sort(replacement.sorting, given.__getitem__, backend, prepared=False)
            return jgs_region.__wrapped__(edges, operands, backend=backend, **replacement.compute.keywords)  # type: ignore[attr-defined]

        with on_mesh_of(replacement.inputs):
            steps = flatten(jax.make_jaxpr(compute)(*(value.aval for value in replacement.inputs))).steps
        calls = (each for each in steps if FIRST_PASS not in str(each.source_info.name_stack))
        whole, *left = next(
            filter(None, (list(self._message(each, inside, is_region=True)) for each in calls))
        )
        self.sites += (
            dataclasses.replace(site, kernel=whole.kernel, reason=whole.reason, products=whole.products),
            *left,
        )

    def _message(
        self, step: Step, inside: tuple[str, ...], *, is_region: bool = False
    ) -> Iterator[FusionSite]:
        """A call of `jgs.propagate` is one or more steps. What stays outside depends on the back end."""

        def site(
            at: Step, operation: str, kernel: str | None = None, reason: str | None = None
        ) -> FusionSite:
            return FusionSite(operation, at.outputs[0].shape, at.source, inside, kernel, reason)

        called = step.params.get("name") if step.name == "jit" else step.name
        if called == "jgs_reduce_messages":
            yield site(step, "propagate", "gather_segment_reduce")
        elif called == "jgs_grouped_product":
            yield site(step, "dot_general", reason="XLA multiplies the rows of each kind by their matrix")
        elif called == "jgs_segment_reduce":
            yield site(step, "propagate", reason=_STORED)
        if not is_message(step):
            return
        name, message, count = step.params["backend"], step.params["message"], _count_edges(step)
        backend = (
            _backends.preferred(_backends.default_platform()) if name == "auto" else _backends.load(name)
        )
        problem = backend.cannot_print()
        plan = None if problem else backend.plan(message, step.params["tree"].unflatten(step.inputs).edges)
        reason = problem or ("the back end is xla" if plan is None else None if plan.kernels else _NO_KERNEL)
        products = (each.step.source for kernel in (plan.kernels if plan else ()) for each in kernel.products)
        whole = site(step, "propagate", None if reason else "propagate", reason)
        yield dataclasses.replace(whole, products=tuple(dict.fromkeys(products)))
        if plan is None:
            for each in (each for each in message.program.steps if not Labels.is_view(each)):
                self._keep(each, each.outputs[0], str(reason), count)
            return
        yield from (site(left, left.name, reason=why) for left, why in plan.left.items())
        kept = {value.unshaped() for value, place in plan.analysis.outputs if place == "edge"}
        arrays = {
            output.value: "XLA or a second kernel reads it" for each in plan.kernels for output in each.stores
        }
        arrays |= {left.outputs[0]: why for left, why in plan.left.items()}
        for value, why in arrays.items():
            is_result = value.unshaped() in kept
            if value.step and value not in plan.analysis.bulky and not (is_region and is_result):
                self._keep(value.step, value, "it is a result of the message" if is_result else why, count)


def _reader_of(value: Value, plan: Plan, labels: Labels) -> str:
    """Why a kernel stores the value, which is the step that ends its region."""
    readers: list[Item] = [item for item in plan.items if value in item.inputs]
    for reader in readers:
        if isinstance(reader, Step) and reader in labels.layouts and labels.is_view(reader):
            return _reader_of(reader.outputs[0], plan, labels)
    if not readers:
        return "the function returns it"
    first = readers[0] if isinstance(readers[0], Step) else readers[0].step
    is_message_step = first in labels.layouts and first is not readers[0]
    where = "in a later message" if is_message_step else "outside the message"
    return f"{first.name} at {first.source} reads it {where}"
