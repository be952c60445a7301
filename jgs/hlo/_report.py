"""What `inspect` returns, and how it prints."""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Sequence
from os.path import basename

# A printed report shows at most this many rows of each kind. Its fields hold them all.
_PRINTED_ROWS = 8
_PRINTED_INTERMEDIATES = 3
_ALL_GATHER_REMEDY = """
XLA cannot split a kernel over Auto mesh axes, so it gathers the operands and every device does all the work.
Use Explicit axes or shard_map, or wrap the call in jax.sharding.explicit_axes."""


@dataclasses.dataclass(frozen=True)
class Scatter:
    """One of XLA's scatters.

    Attributes:
        shape: that of the array that is written to.
        dtype: its type, by HLO's name, such as "f32".
        sorted: whether XLA knows the indices to be sorted.
        atomic: whether it needs atomic operations on the report's platform.
        fused_gather: whether the updates are gathered in the same kernel, and so never stored.
        source: "file:line" in the user's code, or "" if XLA has lost it.
    """

    shape: tuple[int, ...]
    dtype: str
    sorted: bool
    atomic: bool
    fused_gather: bool
    source: str


@dataclasses.dataclass(frozen=True)
class Sort:
    """A sort of keys of this `shape` and `dtype`. `kind` says whose it is: "xla", "cub" or "jgs"."""

    shape: tuple[int, ...]
    dtype: str
    kind: str
    source: str


@dataclasses.dataclass(frozen=True)
class Intermediate:
    """An array that the program writes to memory and does not return. `operation` is what makes it."""

    shape: tuple[int, ...]
    dtype: str
    bytes: int
    operation: str
    source: str


@dataclasses.dataclass(frozen=True)
class AllGather:
    """An operand of one of jgs's kernels that XLA copies whole to every device. `shape` is the whole one."""

    shape: tuple[int, ...]
    dtype: str
    kernel: str
    source: str


@dataclasses.dataclass(frozen=True, repr=False)
class Report:
    """A summary of one program, which prints as a table. An operation in a loop is listed once.

    Shapes and types are XLA's: it may add axes of length 1 or widen a half type, and a sharded program shows
    one device's part. XLA reuses memory, so the intermediates may add up to more than `temp_bytes`. Each
    `source` is the "file:line" of the innermost call outside installed packages, or empty where XLA has lost
    it.

    Attributes:
        platform: "cpu", "cuda", ...
        compiled: True for optimised HLO. False for the lowered program, in which nothing is fused or merged.
        note: says in words which of the two it is, and why.
        scatters: in the order of the program, as are `sorts` and `custom_calls`.
        sorts: XLA's own, CUB's on a GPU, and those of jgs.
        custom_calls: the name of each. A Pallas or Triton call goes by its kernel's name.
        temp_bytes: the scratch memory that XLA reserves on each device; None unless `compiled`.
        intermediates: largest first.
        text: the HLO.
        all_gathers: what automatic sharding gathers for jgs's kernels. Empty unless `compiled`.
    """

    platform: str
    compiled: bool
    note: str
    scatters: tuple[Scatter, ...]
    sorts: tuple[Sort, ...]
    custom_calls: tuple[str, ...]
    temp_bytes: int | None
    intermediates: tuple[Intermediate, ...]
    text: str
    all_gathers: tuple[AllGather, ...] = ()

    @property
    def kernels(self) -> tuple[str, ...]:
        """Those `custom_calls` that are jgs's."""
        return tuple(name for name in self.custom_calls if name.startswith("jgs_"))

    def __repr__(self) -> str:
        scatters = [(array_text(each), _traits(each), basename(each.source)) for each in self.scatters]
        sorts = [(array_text(each), each.kind, basename(each.source)) for each in self.sorts]
        largest = [
            (array_text(each), f"{bytes_text(each.bytes)}, {each.operation}", basename(each.source))
            for each in self.intermediates[:_PRINTED_INTERMEDIATES]
        ]
        rows = [
            *_section("scatters", scatters),
            *_section("sorts", sorts),
            *_section("custom calls", [(name, "", "") for name in self.custom_calls]),
            ("temp memory", bytes_text(self.temp_bytes), "", ""),
            *_section("largest", largest),
        ]
        gathered = [
            (array_text(each), f"for {each.kernel}", basename(each.source)) for each in self.all_gathers
        ]
        if gathered:
            rows += _section("all-gathers", gathered)
        return f"{self.platform}: {self.note}\n{table(rows)}{_ALL_GATHER_REMEDY if gathered else ''}"


def array_text(array: Scatter | Sort | Intermediate | AllGather) -> str:
    return f"{array.dtype}[{','.join(map(str, array.shape))}]"


def bytes_text(count: int | None) -> str:
    if count is None:
        return "unknown"
    for unit, size in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if count >= size:
            return f"{count / size:.1f} {unit}"
    return f"{count} B"


def times(text: str, count: int) -> str:
    return text if count == 1 else f"{text} x{count}"


def table(rows: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def _traits(scatter: Scatter) -> str:
    order = "sorted" if scatter.sorted else "unsorted"
    return ", ".join([order] + ["atomic"] * scatter.atomic + ["gather fused in"] * scatter.fused_gather)


def _section(title: str, rows: Sequence[tuple[str, str, str]]) -> list[tuple[str, ...]]:
    merged = [(times(first, count), *rest) for (first, *rest), count in collections.Counter(rows).items()]
    if len(merged) > _PRINTED_ROWS:
        merged[_PRINTED_ROWS:] = [(f"and {len(merged) - _PRINTED_ROWS} more", "", "")]
    return [("" if index else title, *row) for index, row in enumerate(merged or [("none", "", "")])]
