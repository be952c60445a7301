"""The command line."""

import argparse
import datetime
import itertools
import shlex
import sys
import time
from collections.abc import Sequence
from pathlib import Path

import jax

import jgs
from bench import machine, ops, report, results, suites
from bench.base import Entry
from bench.cases import Case, expand_datasets
from bench.comparisons import Comparison
from bench.results import Document
from bench.runner import Runner
from bench.suites import models

_DEFAULT_DATASETS = ("arxiv-like", "star")
_DEFAULT_FEATURE = 64
_CASE_FLAGS = ("op", "feature", "out_feature", "reduce", "dtype", "backward", "backend")
# A worker takes seconds to start, which pays only if it gets about this many contenders to compile.
_ENTRIES_PER_WORKER = 4
_MOST_WORKERS = 16  # Each holds about half a gigabyte of the card.


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be a positive integer, got {text!r}")
    return int(text)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "python bench/run.py",
        description="Times jgs against its peers. See docs/benchmark.md.",
        allow_abbrev=False,
    )
    flag = parser.add_argument
    flag("--dataset", nargs="+", metavar="NAME", help="names of jgs.datasets, files, or core, real, small")
    flag("--op", nargs="+", choices=[*ops.OPS, *models.PROBLEMS], help="default: reduce")
    flag("--feature", nargs="+", type=_positive, metavar="F", help=f"default: {_DEFAULT_FEATURE}")
    flag("--out-feature", nargs="+", type=_positive, metavar="K", help="of matmul; default: F")
    flag("--reduce", nargs="+", choices=ops.REDUCTIONS, help="default: sum")
    flag("--dtype", nargs="+", choices=["float32", "bfloat16", "float16"], help="default: float32")
    flag("--backward", action="store_true", help="time the forward pass and one vjp")
    flag("--backend", nargs="+", metavar="NAME", help="default: auto and all here but the interpreter")
    flag("--peers", nargs="*", choices=suites.PEER_NAMES, help="default: all; no names: none")
    flag("--suite", nargs="+", choices=[*suites.names(), "all"], help="sets of cases, with a summary")
    flag("--only", nargs="+", metavar="TEXT", help="those cases of a suite whose names contain any of these")
    flag("--repeat", type=_positive, metavar="N", help="count the distinct results of N more runs")
    flag("--platform", choices=["cpu", "gpu"], help="default: JAX's")
    flag(
        "--workers", type=int, metavar="N", help="processes that compile; default: by cores on a GPU, else 0"
    )
    flag("--json", type=Path, metavar="FILE", help="write the results, after every case")
    flag("--update", action="store_true", help="keep the other cases of that file")
    flag(
        "--report", nargs="+", type=Path, metavar="FILE", help="print result files as Markdown; runs nothing"
    )
    flag("--plot", nargs="+", type=Path, metavar="FILE", help="draw charts beside result files; runs nothing")
    return parser


def _plan_from_flags(options: argparse.Namespace, platform: str) -> dict[Entry, int]:
    if options.only:
        raise ValueError("--only needs --suite.")
    available = jgs.available_backends()
    backends = options.backend or ["auto", *(name for name in available if not name.endswith("interpret"))]
    if unknown := [name for name in backends if name not in ("auto", *available)]:
        raise ValueError(
            f"--backend {unknown[0]} is not available here. Use one of auto, {', '.join(available)}."
        )
    settings = itertools.product(
        options.op or ["reduce"],
        expand_datasets(options.dataset or _DEFAULT_DATASETS, platform),
        options.feature or [_DEFAULT_FEATURE],
        options.reduce or ["sum"],
        options.dtype or ["float32"],
        [options.backward],
        options.out_feature or [None],
    )
    cases = [
        Case(op, dataset, models.WIDTH) if op in models.PROBLEMS else ops.make_case(op, dataset, *others)
        for op, dataset, *others in settings
    ]
    entries = (entry for case in cases for entry in suites.entries(case, platform, backends, options.peers))
    return dict.fromkeys(entries, options.repeat or 0)


def _plan_from_suites(
    options: argparse.Namespace, chosen: list[Comparison], platform: str
) -> dict[Entry, int]:
    if clashing := [name for name in _CASE_FLAGS if getattr(options, name)]:
        raise ValueError(f"--suite sets its own cases. Leave out --{clashing[0].replace('_', '-')}.")
    datasets = options.dataset and expand_datasets(options.dataset, platform)
    found = {
        entry: options.repeat or repeats
        for entry, repeats in suites.plan(chosen, platform).items()
        if any(text in str(entry.case) for text in options.only or [""])
        and (not datasets or entry.case.dataset in datasets)
        and entry.contender.is_among(options.peers)
    }
    if not found:
        which = "with these names" if options.only else "on these datasets"
        raise ValueError(f"--suite {' '.join(options.suite)} has no cases for {platform} {which}.")
    return found


def _default_workers(plan: dict[Entry, int], platform: str) -> int:
    cold = sum(suites.PROBLEMS[entry.case.op].is_cold for entry in plan)  # Each needs a process in any case.
    wanted = max(cold, len(plan) // _ENTRIES_PER_WORKER)
    most = min(machine.cores() - 1, wanted, _MOST_WORKERS)
    return most if platform == "gpu" and most > 1 else 0


def _open_document(options: argparse.Namespace) -> Document:
    if options.update and not options.json:
        raise ValueError("--update needs --json FILE.")
    if options.json:
        options.json.parent.mkdir(parents=True, exist_ok=True)
        if options.json.exists():
            if options.update:
                return results.resume(options.json, machine.describe())
            results.read(options.json)  # Anything but a result file is not overwritten.
    return results.new_document(machine.describe())


def _show(options: argparse.Namespace) -> int:
    if options.report:
        print("\n\n".join(report.markdown(results.read(path)) for path in options.report))
    for path in options.plot or ():
        try:
            from bench import plot
        except ImportError as error:
            raise ValueError("--plot needs matplotlib. Install jgs with its `bench` extra.") from error
        for chart in plot.draw(results.read(path), path.with_suffix("")):
            print(f"Wrote {chart}", file=sys.stderr)
    return 0


def _measure(options: argparse.Namespace, arguments: Sequence[str]) -> int:
    start = time.perf_counter()

    def say(message: str) -> None:
        print(f"[{time.perf_counter() - start:5.1f} s] {message}", file=sys.stderr, flush=True)

    platform, names = jax.default_backend(), options.suite or ()
    if options.platform not in (None, platform):
        raise ValueError(
            f"--platform is {options.platform}, but JAX runs on {platform}. Install its CUDA plugin."
        )
    chosen = [each for each in suites.comparisons(platform) if {each.suite, "all"} & {*names}]
    plan = _plan_from_suites(options, chosen, platform) if names else _plan_from_flags(options, platform)
    document = _open_document(options)
    workers = _default_workers(plan, platform) if options.workers is None else options.workers
    runner = Runner(plan, max(workers, 0), say)
    document["runs"].append(
        {
            "command": shlex.join(["python", "bench/run.py", *arguments]),
            "date": datetime.date.today().isoformat(),
            "versions": machine.versions(),
            "copy_bandwidth": machine.copy_bandwidth(),
        }
    )
    say("Timing")
    fresh: Document = document | {"cases": []}
    faults = []
    for record in runner.records():
        results.add(document, record)
        results.add(fresh, record)
        if options.json:
            results.write(document, options.json)
        for result in results.faults(record):
            where = f"{result['name']} in {results.case_of(record)}"
            faults.append(f"{result['status'].upper()}: {where}: {result['reason']}")
            say(faults[-1])

    parts = [report.hardware(document), *report.warnings(fresh)]
    if left_out := report.left_out(fresh) + [f"- {name}: {why}" for name, why in runner.unreadable.items()]:
        parts.append("\n".join(["Left out:", *left_out]))
    parts += (
        [*report.first_calls(fresh), report.summary(document, chosen)] if names else [report.details(fresh)]
    )
    print("\n\n".join(parts), flush=True)
    if faults:
        print(
            f"\nJGS FAILED OR WAS WRONG {len(faults)} TIMES. The first:",
            *faults[:5],
            sep="\n",
            file=sys.stderr,
        )
    return 1 if faults or runner.unreadable else 0


def main(arguments: Sequence[str]) -> int:
    parser = _parser()
    options = parser.parse_args(arguments)
    try:
        return _show(options) if options.report or options.plot else _measure(options, arguments)
    except (ValueError, OSError) as error:
        parser.exit(2, f"error: {error}\n")
