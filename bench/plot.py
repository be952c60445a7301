"""Charts from a result file."""

from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter

from bench import report, results, sweep_plot, sweeps
from bench.results import Document, Record

_COMPARISONS = (("plain JAX", ("jax",), "#9db4c8"), ("the fastest peer", None, "#1f5f99"))


def _speedups(document: Document, subject: str, records: list[Record]) -> Figure:
    """Bars from 1x, so that a loss points the other way."""
    only_plain = all(results.ratio(record) == results.ratio(record, ("jax",)) for record in records)
    comparisons = _COMPARISONS[:1] if only_plain else _COMPARISONS
    figure = Figure(
        figsize=(8, 1.3 + 0.2 * len(records) * (0.5 + len(comparisons) / 2)), layout="constrained"
    )
    axes, height = figure.subplots(), 0.8 / len(comparisons)
    for number, (name, among, color) in enumerate(comparisons):
        ratios = {row: ratio for row, record in enumerate(records) if (ratio := results.ratio(record, among))}
        places = [row - 0.4 + (number + 0.5) * height for row in ratios]
        bars = axes.barh(
            places, [r - 1 for r in ratios.values()], height, left=1, color=color, label=f"against {name}"
        )
        axes.bar_label(bars, [f"{ratio:.1f}x" for ratio in ratios.values()], padding=2, fontsize=7)
    axes.set_yticks(range(len(records)), map(report.label, records), fontsize=8)
    axes.set(xscale="log", xlabel="peer time / jgs time", ylim=(len(records) - 0.5, -0.5))
    axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    axes.xaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}x"))
    axes.xaxis.set_minor_formatter(NullFormatter())
    axes.margins(x=0.08)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.spines[["top", "right"]].set_visible(False)
    figure.suptitle(f"{subject}: {report.hardware(document)}", fontsize=10)
    figure.legend(loc="outside lower center", ncols=2, frameon=False, fontsize=8)
    return figure


def draw(document: Document, stem: Path) -> list[Path]:
    """Writes one chart for each op that has peers. Cases beyond the core ones get their own."""
    paths = sweep_plot.draw(document, stem)
    for subject, records in report.by_subject(document).items():
        records = [
            record
            for record in records
            if results.ratio(record) and record["case"]["op"] not in sweeps.ORDERS
        ]
        charts = {subject: records}
        core = [record for record in records if results.case_of(record).is_core]
        if 0 < len(core) < len(records):
            charts = {subject: core, f"{subject} sweep": [r for r in records if r not in core]}
        for title, shown in charts.items():
            if shown:
                paths.append(stem.with_name(f"{stem.name}-{title.replace(' ', '-')}.png"))
                _speedups(document, title, shown).savefig(paths[-1], dpi=130)
    return paths
