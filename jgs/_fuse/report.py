"""What `jgs.fusion_report` returns, and how it prints."""

from __future__ import annotations

import dataclasses

_MOST_PRINTED = 5


@dataclasses.dataclass(frozen=True)
class EdgeArray:
    """An array with a row for each edge that is still in memory after `fuse`.

    Attributes:
        operation: the primitive that makes it.
        shape: its shape.
        nbytes: its size.
        source: the file and line that make it.
        reason: what keeps it.
    """

    operation: str
    shape: tuple[int, ...]
    nbytes: int
    source: str
    reason: str

    def __str__(self) -> str:
        what = f"{self.operation} {list(self.shape)}{_at(self.source)}"
        return f"{_size(self.nbytes):>9}  {what}\n{'':11}{self.reason}"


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
        products: the source line of each matrix product that runs inside the kernel.
    """

    operation: str
    shape: tuple[int, ...]
    source: str
    inside: tuple[str, ...]
    kernel: str | None
    reason: str | None
    stored: tuple[tuple[int, ...], ...] = ()
    products: tuple[str, ...] = ()

    def __str__(self) -> str:
        where = f" in {'/'.join(self.inside)}" if self.inside else ""
        outcome = f"fused as jgs.{self.kernel}" if self.kernel else f"left: {self.reason}"
        outcome += (
            f"; still stores {', '.join(str(list(each)) for each in self.stored)}" if self.stored else ""
        )
        outcome += "".join(f"\n    with the matrix product{_at(source)} inside" for source in self.products)
        return f"{self.operation} {list(self.shape)}{where}{_at(self.source)}\n    {outcome}"


@dataclasses.dataclass(frozen=True, repr=False)
class FusionReport:
    """What `jgs.fusion_report` returns.

    Attributes:
        bytes_before: the size of all arrays with a row for each edge that the function computes, as written.
        remaining: those that are left after `fuse`, the largest first.
        sites: the gathers, scatters and messages, in the order in which they run.
        moved: the source line of each matrix product that now runs for each node instead of each edge.
    """

    bytes_before: int
    remaining: tuple[EdgeArray, ...]
    sites: tuple[FusionSite, ...]
    moved: tuple[str, ...]

    @property
    def bytes_after(self) -> int:
        return sum(array.nbytes for array in self.remaining)

    @property
    def fused(self) -> tuple[FusionSite, ...]:
        return tuple(site for site in self.sites if site.kernel)

    @property
    def left(self) -> tuple[FusionSite, ...]:
        return tuple(site for site in self.sites if not site.kernel)

    def __repr__(self) -> str:
        lines = [f"On edges: {_size(self.bytes_before)} as written, {_size(self.bytes_after)} after fuse"]
        lines += ["The largest that remain:"] * bool(self.remaining) + [
            *map(str, self.remaining[:_MOST_PRINTED])
        ]
        lines += ["", f"{len(self.fused)} fused, {len(self.left)} left", *map(str, self.sites)]
        lines += (f"dot_general{_at(source)}\n    moved from the edges to the nodes" for source in self.moved)
        return "\n".join(lines)


def _at(source: str) -> str:
    return f" at {source}" * bool(source)


def _size(nbytes: int) -> str:
    unit, name = next((each for each in ((1e9, "GB"), (1e6, "MB")) if nbytes >= each[0]), (1e3, "kB"))
    return f"{nbytes / unit:.1f} {name}"
