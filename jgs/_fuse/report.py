"""The list of what `fuse` replaces and what it leaves."""

import dataclasses
from collections.abc import Iterator

from jgs import _backends
from jgs._fuse.matching import Plan, bodies, plan_body
from jgs._message.stages import divide
from jgs._ops.one_device import SCOPE
from jgs._program import Step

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
    """

    operation: str
    shape: tuple[int, ...]
    source: str
    inside: tuple[str, ...]
    kernel: str | None
    reason: str | None

    def __str__(self) -> str:
        where = f" in {'/'.join(self.inside)}" if self.inside else ""
        outcome = f"fused as jgs.{self.kernel}" if self.kernel else f"left: {self.reason}"
        return f"{self.operation} {list(self.shape)}{where} at {self.source or '?'}\n    {outcome}"


@dataclasses.dataclass(frozen=True, repr=False)
class FusionReport:
    """What `jgs.fusion_report` returns. `sites` are in the order of the program."""

    sites: tuple[FusionSite, ...]

    @property
    def fused(self) -> tuple[FusionSite, ...]:
        return tuple(site for site in self.sites if site.kernel)

    @property
    def left(self) -> tuple[FusionSite, ...]:
        return tuple(site for site in self.sites if not site.kernel)

    def __repr__(self) -> str:
        return "\n".join([f"{len(self.fused)} fused, {len(self.left)} left", *map(str, self.sites)])


def list_sites(plan: Plan, inside: tuple[str, ...] = ()) -> Iterator[FusionSite]:
    for step in plan.program.steps:
        if step in plan.replaced or step in plan.reasons:
            kernel = plan.replaced[step].kernel if step in plan.replaced else None
            shape = getattr(step.outputs[0].aval, "shape", ()) if step.outputs else ()
            yield FusionSite(step.name, shape, step.source, inside, kernel, plan.reasons.get(step))
        elif SCOPE in str(step.source_info.name_stack):
            yield from _sites_of_propagate(step, inside)
        around = inside if step.name == "jit" else (*inside, _USUAL_NAMES.get(step.name, step.name))
        for body in bodies(step):
            yield from list_sites(plan_body(body), around)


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
        if backend.abilities is None:
            yield site(step, "propagate", reason="the back end is xla")
            return
        stages = divide(step.params["message"], backend.abilities)
        yield (
            site(step, "propagate", "propagate")
            if stages.passes
            else site(step, "propagate", reason=_NO_KERNEL)
        )
        yield from (site(left, left.name, reason=reason) for left, reason in stages.left.items())
