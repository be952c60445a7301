"""The list of what `fuse` replaces and what it leaves."""

import dataclasses
from collections.abc import Iterator

from jgs._fuse.matching import Plan, bodies, plan_body

_USUAL_NAMES = {"remat2": "checkpoint", "custom_jvp_call": "custom_jvp", "custom_vjp_call": "custom_vjp"}


@dataclasses.dataclass(frozen=True)
class FusionSite:
    """One gather or scatter of the original function.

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
        around = inside if step.name == "jit" else (*inside, _USUAL_NAMES.get(step.name, step.name))
        for body in bodies(step):
            yield from list_sites(plan_body(body), around)
