"""Charts from a result file."""

from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, NullLocator

from bench import report, results, sweeps
from bench.cases import Case
from bench.results import Document

# Labels, colours and line styles. Atomics are dashed.
_METHODS = {
    "jgs": ("gather_segment_reduce", "black", "o-"),
    "jax-sorted": ("XLA, told that edges are sorted", "#999999", "s--"),
    "atomic-xla": ("gather_scatter, xla", "#d55e00", "s--"),
    "atomic-pallas": ("gather_scatter, pallas", "#e69f00", "^--"),
    "atomic-triton": ("gather_scatter, triton", "#cc79a7", "v--"),
    "edge-chunks": ("sorted edges, atomic chunk ends", "#009e73", "D--"),
    "csr-row": ("CSR, one row to a program", "#0072b2", "^-"),
    "csr-rows": ("CSR, several rows, no balancing", "#56b4e9", "v-"),
}


def _atomics(document: Document, backward: bool) -> Figure | None:
    """A row for each order of the edges, and a column for each sweep."""
    records = {results.case_of(record): record for record in document["cases"]}
    figure, lines = Figure(figsize=(10, 6.6), layout="constrained"), {}
    grid = figure.subplots(len(sweeps.ORDERS), len(sweeps.SWEEPS), sharey=True)
    for order, row in zip(sweeps.ORDERS, grid, strict=True):
        row[0].set_ylabel(f"{order} edges")
        for axes, (varied, points) in zip(row, sweeps.SWEEPS.items(), strict=True):
            found = {}
            for point in points:
                if record := records.get(Case(order, point.dataset, point.feature, backward=backward)):
                    settings = point.degree, record["graph"]["largest_in_degree"], point.feature
                    found[dict(zip(sweeps.SWEEPS, settings, strict=True))[varied]] = record
            for name, (label, color, style) in _METHODS.items():
                times = {
                    tick: results.seconds(record, result)
                    for tick, record in found.items()
                    if (result := results.named(record, name))
                }
                if times:
                    [lines[label]] = axes.plot(list(times), list(times.values()), style, color=color, ms=4)
            axes.set(xscale="log", yscale="log", xlabel=varied)
            axes.set_xticks(list(found), [f"{tick:,}" for tick in found])
            axes.xaxis.set_minor_locator(NullLocator())
            axes.yaxis.set_major_formatter(FuncFormatter(lambda seconds, _: report.duration(seconds)))
            axes.grid(linewidth=0.3)
    base, passes = sweeps.Point(), "with its gradient" if backward else "forward"
    figure.suptitle(
        f"Sum, {passes}: {report.hardware(document)}\nSynthetic graphs of {sweeps.EDGES:,} edges; where not "
        f"varied, uniform degree {base.degree} and F = {base.feature}",
        fontsize=10,
    )
    figure.legend(lines.values(), lines, loc="outside lower center", ncols=4, frameon=False, fontsize=8)
    return figure if lines else None


def _speedups(document: Document, subject: str, ratios: dict[str, float]) -> Figure:
    """Bars from 1x, so that a loss points the other way."""
    figure = Figure(figsize=(8, 1.1 + 0.22 * len(ratios)), layout="constrained")
    axes = figure.subplots()
    bars = axes.barh(list(ratios), [ratio - 1 for ratio in ratios.values()], left=1)
    axes.bar_label(bars, [f"{ratio:.2f}x" for ratio in ratios.values()], padding=2, fontsize=8)
    axes.set(xscale="log", xlabel="the fastest peer's time over that of jgs", ylim=(len(ratios) - 0.5, -0.5))
    axes.set_xticks([1], ["1x"])
    axes.xaxis.set_minor_locator(NullLocator())
    axes.margins(x=0.15)
    figure.suptitle(f"{subject}: {report.hardware(document)}", fontsize=10)
    return figure


def draw(document: Document, stem: Path) -> list[Path]:
    """Writes the charts of the suite `atomics`, and one for each other op that has peers."""
    charts = {"atomics forward": _atomics(document, False), "atomics backward": _atomics(document, True)}
    for subject, records in report.by_subject(document).items():
        ratios = {report.label(record): ratio for record in records if (ratio := results.ratio(record))}
        if ratios and records[0]["case"]["op"] not in sweeps.ORDERS:
            charts[subject] = _speedups(document, subject, ratios)
    paths = []
    for title, figure in charts.items():
        if figure:
            paths.append(stem.with_name(f"{stem.name}-{title.replace(' ', '-')}.png"))
            figure.savefig(paths[-1], dpi=130)
    return paths
