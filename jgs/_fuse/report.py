"""The list of what `fuse` replaces and what it leaves."""

import dataclasses
from collections.abc import Iterator
from typing import Any

import jax

from jgs import _backends
from jgs._compiler.program import Step, flatten
from jgs._fuse.ahead import sort
from jgs._fuse.matching import Plan, bodies, on_mesh_of, plan_body
from jgs._fuse.messages import jgs_region
from jgs._fuse.replacements import Replacement
from jgs._ops.one_device import SCOPE

_USUAL_NAMES = {"remat2": "checkpoint", "custom_jvp_call": "custom_jvp", "custom_vjp_call": "custom_vjp"}
_STORED = "the messages are stored, for a max or a min, or because the message has side effects"
_NO_KERNEL = "no step of the message is one for the kernels"


@dataclasses.dataclass(frozen=True)
class FusionSite:
    """One gather or scatter of the original function, a call of `jgs.propagate`, or a step of its message.

    Attributes:
        operation: the primitive, such as "scatter-add". A gather that is fused into it is not listed.
        shape: that of its result.
        source: the file and line that it comes from.
        inside: the loops, branches and calls around it, outermost first.
        kernel: the jgs function that replaces it, or None.
        reason: why it is left as it is, or None.
        stored: the shapes of the wide arrays with a row for each edge that the kernel still reads or writes.
    """

    operation: str
    shape: tuple[int, ...]
    source: str
    inside: tuple[str, ...]
    kernel: str | None
    reason: str | None
    stored: tuple[tuple[int, ...], ...] = ()

    def __str__(self) -> str:
        where = f" in {'/'.join(self.inside)}" if self.inside else ""
        outcome = f"fused as jgs.{self.kernel}" if self.kernel else f"left: {self.reason}"
        outcome += (
            f"; still stores {', '.join(str(list(each)) for each in self.stored)}" if self.stored else ""
        )
        return f"{self.operation} {list(self.shape)}{where} at {self.source or '?'}\n    {outcome}"


@dataclasses.dataclass(frozen=True, repr=False)
class FusionReport:
    """What `jgs.fusion_report` returns. `sites` are in the order in which they run.

    `moved` has the source line of each matrix product that now runs for each node instead of each edge.
    """

    sites: tuple[FusionSite, ...]
    moved: tuple[str, ...] = ()

    @property
    def fused(self) -> tuple[FusionSite, ...]:
        return tuple(site for site in self.sites if site.kernel)

    @property
    def left(self) -> tuple[FusionSite, ...]:
        return tuple(site for site in self.sites if not site.kernel)

    def __repr__(self) -> str:
        moved = (
            f"dot_general at {source or '?'}\n    moved from the edges to the nodes" for source in self.moved
        )
        return "\n".join([f"{len(self.fused)} fused, {len(self.left)} left", *map(str, self.sites), *moved])


def make_report(plan: Plan) -> FusionReport:
    return FusionReport(tuple(_sites(plan, ())), tuple(_moved(plan)))


def _moved(plan: Plan) -> Iterator[str]:
    yield from dict.fromkeys(step.source for own in plan.replacements for step in own.moved)
    for body in (body for item in plan.items if isinstance(item, Step) for body in bodies(item)):
        yield from _moved(plan_body(body, plan.settings))


def _sites(plan: Plan, inside: tuple[str, ...]) -> Iterator[FusionSite]:
    for item in plan.items:
        if isinstance(item, Replacement):
            yield from _sites_of_replacement(item, plan.settings.backend, inside)
            continue
        if item in plan.reasons:
            shape = getattr(item.outputs[0].aval, "shape", ()) if item.outputs else ()
            yield FusionSite(item.name, shape, item.source, inside, None, plan.reasons[item])
        elif SCOPE in str(item.source_info.name_stack):
            yield from _sites_of_propagate(item, inside)
        around = inside if item.name == "jit" else (*inside, _USUAL_NAMES.get(item.name, item.name))
        for body in bodies(item):
            yield from _sites(plan_body(body, plan.settings), around)


def _sites_of_replacement(own: Replacement, backend: str, inside: tuple[str, ...]) -> Iterator[FusionSite]:
    step, stored = own.step, tuple(value.shape for value in own.stored)
    site = FusionSite(step.name, step.outputs[0].shape, step.source, inside, own.kernel, None, stored)
    if own.compute.func is not jgs_region:
        yield site
        return

    def compute(*operands: Any) -> Any:
        """This goes around the cache, which would give every layer the source lines of the first."""
        edges = sort(
            own.sorting, dict(zip(own.inputs, operands, strict=True)).__getitem__, backend, prepared=False
        )
        return jgs_region.__wrapped__(edges, operands, backend=backend, **own.compute.keywords)  # type: ignore[attr-defined]

    with on_mesh_of(own.inputs):
        steps = flatten(jax.make_jaxpr(compute)(*(value.aval for value in own.inputs))).steps
    whole, *left = _sites_of_propagate(next(each for each in steps if each.name == "jgs_propagate"), inside)
    yield dataclasses.replace(site, kernel=whole.kernel, reason=whole.reason)
    yield from left


def _sites_of_propagate(step: Step, inside: tuple[str, ...]) -> Iterator[FusionSite]:
    """A call of `jgs.propagate` is one or more steps. What stays outside depends on the back end."""

    def site(at: Step, operation: str, kernel: str | None = None, reason: str | None = None) -> FusionSite:
        return FusionSite(operation, at.outputs[0].shape, at.source, inside, kernel, reason)

    called = step.params.get("name") if step.name == "jit" else step.name
    if called == "jgs_reduce_messages":
        yield site(step, "propagate", "gather_segment_reduce")
    elif called == "jgs_segment_reduce":
        yield site(step, "propagate", reason=_STORED)
    elif called == "jgs_propagate":
        name = step.params["backend"]
        backend = (
            _backends.preferred(_backends.default_platform()) if name == "auto" else _backends.load(name)
        )
        if reason := backend.cannot_print():
            yield site(step, "propagate", reason=reason)
            return
        if (plan := backend.plan(step.params["message"])) is None:
            yield site(step, "propagate", reason="the back end is xla")
            return
        yield (
            site(step, "propagate", "propagate")
            if plan.kernels
            else site(step, "propagate", reason=_NO_KERNEL)
        )
        yield from (site(left, left.name, reason=reason) for left, reason in plan.left.items())
