"""Results as tables, in Markdown that also reads well in a terminal."""

import collections
import statistics
from collections.abc import Iterable, Sequence

from bench import results, suites
from bench.comparisons import Comparison
from bench.results import Document, Record, Result

# These releases of jaxlib are reported to scatter slowly into hubs on a GPU, which would flatter jgs.
_SLOW_SCATTER = ("0.10.2", "0.11.0")


def table(head: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [head, *rows]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    lines.insert(1, ["-" * width for width in widths])
    return "\n".join(f"| {' | '.join(map(str.ljust, line, widths))} |" for line in lines)


def duration(seconds: float | None) -> str:
    if seconds is None:
        return ""
    unit, scale = ("us", 1e6) if seconds < 9.995e-4 else ("ms", 1e3) if seconds < 0.9995 else ("s", 1)
    return f"{seconds * scale:.3g} {unit}"


def _times(value: float | None) -> str:
    return "" if value is None else f"{value:.2f}x" if value < 10 else f"{value:.1f}x"


def _megabytes(count: int | None) -> str:
    return "" if count is None else f"{count / 1e6:,.1f}"


def label(record: Record) -> str:
    return results.case_of(record).setting + (" (synthetic)" if record["graph"]["synthetic"] else "")


def by_subject(document: Document) -> dict[str, list[Record]]:
    groups = collections.defaultdict(list)
    for record in sorted(document["cases"], key=lambda r: (r["graph"]["edges"], r["case"]["feature"])):
        groups[results.case_of(record).subject].append(record)
    return dict(sorted(groups.items()))


def hardware(document: Document) -> str:
    machine = document["machine"]
    return machine["device"] + (f", {machine['cores']} cores" if machine["platform"] == "cpu" else "")


def _detail_row(record: Record, result: Result) -> list[str]:
    if "wall_s" not in result:
        return [result["name"], result["status"], *[""] * 7]
    ours = next((r for r in results.timed(record) if r["group"] == "jgs"), None)
    seconds, spread = results.seconds(record, result), result["device_s"] or result["wall_s"]
    error = "" if result.get("error") is None else f"{result['error']:.0e}"
    return [
        result["name"],
        duration(seconds),
        f"{(spread['max'] - spread['min']) / spread['median']:.0%}",
        duration(result["wall_s"]["median"]),
        _times(seconds / results.seconds(record, ours) if ours else None),
        error + (" WRONG" if result["status"] == "wrong" else ""),
        _megabytes(result.get("temp_bytes")),
        _megabytes(result.get("peak_bytes")),
        duration(result["first_call_s"]),
    ]


def details(document: Document) -> str:
    """For each case, one row for each contender."""
    head = ["contender", "time", "spread", "wall", "over jgs", "error", "temp MB", "peak MB", "first call"]
    parts = []
    for record in (record for records in by_subject(document).values() for record in records):
        title = f"{results.case_of(record).subject}, {label(record)}"
        if floor := results.floor_seconds(document, record):
            title += f"; floor {duration(floor)}"
        counts = [f"{r['name']} {r['distinct_results']}" for r in record["results"] if "repeats" in r]
        title += f"; distinct results: {', '.join(counts)}" if counts else ""
        parts += [title, table(head, [_detail_row(record, result) for result in record["results"]])]
    return "\n\n".join(parts)


def first_calls(document: Document) -> list[str]:
    """The details of the cases whose compile times are results, if there are any."""
    cold = [record for record in document["cases"] if any("cold" in each for each in record["results"])]
    return ["### Memory and first calls", details(document | {"cases": cold})] if cold else []


def _overview(document: Document, records: list[Record]) -> str:
    """One row for each case, and one column for each contender."""
    names = list(dict.fromkeys(result["name"] for record in records for result in results.timed(record)))
    rows = []
    for record in records:
        ours, found = results.named(record), [results.named(record, name) for name in names]
        rate = ours and record["gathered_bytes"] and record["gathered_bytes"] / results.seconds(record, ours)
        rows.append(
            [
                label(record),
                *(duration(results.seconds(record, result) if result else None) for result in found),
                _times(results.ratio(record)),
                duration(ours["wall_s"]["median"]) if ours and ours["device_s"] else "",
                duration(results.floor_seconds(document, record)),
                f"{rate / 1e9:,.0f}" if rate else "",
            ]
        )
    head = ["case", *names, "fastest peer / jgs", "jgs wall", "floor", "gathered GB/s"]
    used = [column for column in range(len(head)) if any(row[column] for row in rows)]
    return table([head[column] for column in used], [[row[column] for column in used] for row in rows])


def summary(document: Document, chosen: Iterable[Comparison]) -> str:
    rows = []
    for comparison in chosen:
        values, lacking = suites.evaluate(document, comparison)
        worst = (max if comparison.is_cost else min)(values, key=values.__getitem__, default=None)
        rows.append(
            [
                comparison.title,
                suites.kind_of_graph(comparison.cases[0]),
                f"{len(values)}/{len(comparison.cases)}",
                f"{statistics.geometric_mean(values.values()):.2f}"
                if worst and not comparison.is_cost
                else "",
                f"{values[worst]:.2f} ({worst.setting})" if worst else "",
                ", ".join(lacking),
            ]
        )
    return table(["measure", "graphs", "cases", "mean", "worst", "lacking in some cases"], rows)


def run_to_run(document: Document) -> list[str]:
    """How far each contender's results move between runs, at worst, if any case was repeated."""
    found = collections.defaultdict(list)
    for record in document["cases"]:
        for result in results.timed(record):
            if result.get("run_to_run") is not None:
                found[results.case_of(record).subject, result["name"]].append(result)
    rows = [
        [
            *key,
            f"{sum(result['distinct_results'] > 1 for result in repeated)}/{len(repeated)}",
            f"{max(result['run_to_run'] for result in repeated):.1e}".replace("0.0e+00", "0"),
        ]
        for key, repeated in sorted(found.items())
    ]
    head = ["op", "contender", "cases whose bits vary", "largest relative difference"]
    return ["### Differences between runs", table(head, rows)] if rows else []


def losses(document: Document) -> list[str]:
    found = []
    for record in document["cases"]:
        if (ratio := results.ratio(record)) and ratio < 1 and (peer := results.fastest(record)):
            found.append(f"- {results.case_of(record)}: {_times(ratio)} against {peer['name']}")
    return sorted(found)


def left_out(document: Document) -> list[str]:
    cases = collections.defaultdict(list)
    for record in document["cases"]:
        for result in record["results"]:
            if result["status"] != "ok":
                cases[f"{result['name']}, {result['status']}: {result['reason']}"].append(
                    results.case_of(record)
                )
    return [
        f"- {cause} ({'; '.join(map(str, where)) if len(where) < 3 else f'{len(where)} cases'})"
        for cause, where in sorted(cases.items())
    ]


def warnings(document: Document) -> list[str]:
    used = {document["runs"][record["run"]]["versions"]["jaxlib"] for record in document["cases"]}
    return [
        f"jaxlib {version} is reported to scatter slowly into hubs on a GPU: publish no ratio against it."
        for version in sorted(used)
        if document["machine"]["platform"] == "gpu" and version.startswith(_SLOW_SCATTER)
    ]


def markdown(document: Document) -> str:
    platform = document["machine"]["platform"]
    parts = [f"## {hardware(document)}", *warnings(document)]
    for number in sorted({record["run"] for record in document["cases"]}):
        run = document["runs"][number]
        versions = ", ".join(f"{name} {version}" for name, version in run["versions"].items())
        parts.append(
            f"`{run['command']}` on {run['date']}, with {versions}. "
            f"Copy bandwidth: {run['copy_bandwidth'] / 1e9:,.0f} GB/s."
        )
    if measured := [each for each in suites.comparisons(platform) if suites.evaluate(document, each)[0]]:
        parts += ["### Summary", summary(document, measured)]
    for subject, records in by_subject(document).items():
        parts += [f"### {subject}", _overview(document, records)]
    parts += first_calls(document) + run_to_run(document)
    parts += ["### Losses", "\n".join(losses(document)) or "None."]
    parts += ["### Left out", "\n".join(left_out(document)) or "Nothing."]
    return "\n\n".join(parts)
