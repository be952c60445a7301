"""The project's speed targets, grouped into suites, each with the cases behind it."""

import dataclasses
import itertools
from collections.abc import Iterable
from typing import Any

from bench import arrays, contenders, measures, results, sweeps, unseen
from bench.cases import CORE_WIDTHS, Case, Request, expand_datasets
from bench.measures import Measure
from bench.ops import REDUCTIONS, make_case
from bench.results import Document

SUITES = (
    "sum",
    "ops",
    "attention",
    "matmul",
    "models",
    "fuse",
    "sweep",
    "unseen",
    "bandwidth",
    "memory",
    "compile",
    "scatter",
    "atomics",
    "arrays",
)

# A ratio this close to its target meets it.
_SLACK = 0.05
_SWEEP_WIDTHS = (1, 3, 16, 64, 100, 256, 602)
# A graph with hubs, a dense one and one with locality.
_SWEEP_GRAPHS = ("github", "tolokers", "road-fla")
_SEPARATE_STEPS = ("jgs-aggregate_first",)


@dataclasses.dataclass(frozen=True)
class Target:
    suite: str
    title: str
    cases: tuple[Case, ...]
    peers: tuple[str, ...] | None
    measure: Measure
    mean: float | None = None  # the bound on the geometric mean
    each: float | None = None  # the bound on every case
    at_most: bool = False
    repeats: int = 0
    backends: tuple[str, ...] = ("auto",)


@dataclasses.dataclass(frozen=True)
class Outcome:
    target: Target
    values: dict[Case, float]
    complete: bool  # whether every case ran, with every peer

    @property
    def worst(self) -> Case:
        return (max if self.target.at_most else min)(self.values, key=self.values.__getitem__)

    @property
    def verdict(self) -> str:
        target = self.target
        if not self.values:
            return "not measured"
        if target.each is None and target.mean is None:
            return "no target"
        bounds = [(self.values[self.worst], target.each), (results.mean(self.values.values()), target.mean)]
        if not all(
            bound is None or (value <= bound if target.at_most else value >= (1 - _SLACK) * bound)
            for value, bound in bounds
        ):
            return "MISSED"
        return "met" if self.complete else "met, with gaps"


def _cases(op: str, datasets: Iterable[str], widths: Iterable[int], **options: Any) -> tuple[Case, ...]:
    pairs = itertools.product(datasets, widths)
    return tuple(dict.fromkeys(make_case(op, dataset, width, **options) for dataset, width in pairs))


def _speed(
    suite: str, title: str, cases: tuple[Case, ...], peers: tuple[str, ...] | None, **bounds: Any
) -> Target:
    return Target(suite, title, cases, peers, lambda document, record: results.ratio(record, peers), **bounds)


def _backend_against(
    suite: str, backend: str, cases: tuple[Case, ...], baseline: str, peers: tuple[str, ...], **bounds: Any
) -> Target:
    """A named back end against a peer, or against "jgs:xla"."""
    return Target(
        suite,
        f"{cases[0].op} on {backend} / {baseline}",
        cases,
        peers,
        lambda document, record: results.ratio(record, (baseline,), f"jgs:{backend}"),
        backends=("xla", backend) if baseline == "jgs:xla" else (backend,),
        **bounds,
    )


def _scatter_targets(platform: str) -> list[Target]:
    """Those that tell where `auto` should take an atomic or an array kernel, and the study of atomics."""
    found = []
    for backward, peers in (
        (False, ("jax", "atomic", "kernels")),
        (True, ("jax", "atomic-xla", "atomic-triton")),
    ):
        cases = tuple(
            make_case(order, point.dataset, point.feature, backward=backward)
            for order in sweeps.ORDERS
            for point in sweeps.POINTS
        )
        title = f"distinct results of the default in 5 runs, {'with gradient' if backward else 'forward'}"
        found.append(
            Target(
                "atomics",
                title,
                cases,
                peers,
                measures.own("distinct_results"),
                each=1,
                at_most=True,
                repeats=5,
            )
        )
    if platform == "cpu":
        return found
    core = _cases("gather_scatter", expand_datasets(["core"], platform), CORE_WIDTHS)
    for backend in ("pallas", "triton"):
        found.append(_backend_against("scatter", backend, core, "jax-scatter", ("jax",), mean=1.0))
        for _, group in itertools.groupby(arrays.PROBLEMS, lambda case: case.op):
            found.append(_backend_against("arrays", backend, tuple(group), "jgs:xla", ("kernels",), mean=1.0))
    return found


def all_targets(platform: str) -> list[Target]:
    gpu = platform != "cpu"
    core, real, small = (expand_datasets([alias], platform) for alias in ("core", "real", "small"))
    # XLA on a CPU makes no use of sortedness, so beyond the forward sum one of the two slow forms is enough.
    plain = ("jax",) if gpu else ("jax-sorted",)

    def on_core(op: str, **options: Any) -> tuple[Case, ...]:
        return _cases(op, core, CORE_WIDTHS, **options)

    def against_plain(
        suite: str, cases: tuple[Case, ...], on_gpu: float, on_cpu: float, **bounds: Any
    ) -> Target:
        peers = ("jax",) if cases[0].op in ("raw", "fuse") else plain
        return _speed(
            suite, f"{cases[0].subject} / plain JAX", cases, peers, mean=on_gpu if gpu else on_cpu, **bounds
        )

    sums, gradients = on_core("reduce"), on_core("reduce", backward=True)
    generated = tuple(case for case in sums if case.dataset not in real)
    maxima = on_core("reduce", reduce="max", backward=True)
    attention = [on_core(op, backward=True) for op in ("gat", "gatv2")]
    sweep = _cases("reduce", _SWEEP_GRAPHS, _SWEEP_WIDTHS) + _cases("reduce", small, CORE_WIDTHS)
    held_out = _cases("reduce", unseen.GRAPHS, unseen.WIDTHS)
    steps = (
        on_core("gcn") + on_core("sage")
        if gpu
        else _cases("gcn", ["github"], [128]) + _cases("sage", ["github"], [128])
    )
    found = [
        _speed("sum", "reduce sum / fastest peer, real graphs", _cases("reduce", real, CORE_WIDTHS), None),
        _speed("sum", "reduce sum / plain JAX, generated graphs", generated, plain),
        Target(
            "sum",
            "distinct results in 10 runs, with gradient",
            gradients,
            (),
            measures.own("distinct_results"),
            each=1,
            at_most=True,
            repeats=10,
        ),
        against_plain("ops", maxima, 3.5, 5),
        against_plain("ops", on_core("weighted", backward=True), 2, 5),
        against_plain("ops", on_core("segment_softmax", backward=True), 5, 5),
        against_plain("ops", on_core("segment_sum"), 1, 5, each=0.9 if gpu else None),
        against_plain("ops", _cases("raw", core, [128]), 2, 5),
        *(against_plain("attention", cases, 2.5, 8) for cases in attention),
        Target(
            "attention",
            "gatv2 peak memory, plain JAX / jgs",
            _cases("gatv2", ["tolokers"], [128], backward=True),
            plain,
            measures.against_plain("peak_bytes", lambda ours, theirs: theirs / ours),
            each=10,
        ),
        Target(
            "matmul",
            "matmul: two steps / auto",
            _cases("matmul", core, [128]) + _cases("matmul", core, [128], out_feature=32),
            (),
            lambda document, record: results.ratio(record, _SEPARATE_STEPS),
            each=1.0,
        ),
        Target(
            "models",
            "first call, seconds more than plain JAX",
            steps,
            ("jax",),
            measures.against_plain("first_call_s", lambda ours, theirs: ours - theirs),
            each=3,
            at_most=True,
        ),
        against_plain("fuse", _cases("fuse", real, [128]), 1.5, 5),
        _speed("sweep", "widths and small graphs / plain JAX", sweep, plain, each=0.9),
        _speed("unseen", "unseen graphs / plain JAX", held_out, plain, each=0.9),
        _speed("unseen", "unseen graphs / fastest peer", held_out, None),
    ]
    if gpu:
        largest = ("road-fla", "reddit-like", "products-like")
        halves = _cases("reduce", largest, [128], dtype="bfloat16")
        found += [
            _speed("sum", "reduce sum with gradient / plain JAX", gradients, plain, mean=2.5),
            Target("sum", "a lone call's wall time / plain JAX", sums, plain, measures.by_wall_time(plain)),
            Target("sum", "a lone call's wall time / fastest peer", sums, None, measures.by_wall_time(None)),
            _backend_against("sum", "triton", sums, "jgs", (), mean=0.9),
            *(
                _speed("attention", f"{cases[0].subject} / PyG", cases, ("pyg",), mean=15)
                for cases in attention
            ),
            *(
                _speed("models", f"{op} step / scatter on xla", on_core(op), plain, mean=2)
                for op in ("gcn", "sage")
            ),
            *(
                _speed("models", f"{op} step / PyG", on_core(op), ("pyg",), mean=1.3)
                for op in ("gcn", "sage")
            ),
            Target("bandwidth", "bfloat16 against float32", halves, (), measures.gain_over_float32, mean=1.5),
            Target(
                "bandwidth",
                "floor bytes, share of copy bandwidth",
                _cases("reduce", ["road-fla"], [128]),
                (),
                measures.share_of_bandwidth("floor_bytes"),
                each=0.85,
            ),
            Target(
                "bandwidth",
                "gathered bytes, share of copy bandwidth",
                _cases("reduce", ["products-like"], [128]),
                (),
                measures.share_of_bandwidth("gathered_bytes"),
                each=0.85,
            ),
        ]
    else:
        # On road-fla, three arrays of N x F are already as large as one of E x F.
        dense = [name for name in core if name != "road-fla"]
        every = tuple(
            case for name in REDUCTIONS for case in _cases("reduce", dense, [128], reduce=name, backward=True)
        )
        found += [
            _speed("sum", "reduce sum / plain JAX", sums, ("jax",), mean=15),
            _speed("ops", "reduce max with gradient / PyTorch amax", maxima, ("torch-reduce",), mean=2),
            Target(
                "memory",
                "temporary bytes over E x F, with gradient",
                every,
                (),
                measures.temporary_share,
                each=0.99,
                at_most=True,
            ),
            Target(
                "compile",
                "seconds to compile with closed-over edges",
                _cases("closed_over", ["tolokers"], [32], backward=True),
                (),
                measures.own("compile_s"),
                each=3,
                at_most=True,
            ),
        ]
    return sorted(found + _scatter_targets(platform), key=lambda target: SUITES.index(target.suite))


def requests(chosen: Iterable[Target], platform: str) -> list[Request]:
    """A case gets the peers of all its targets, chosen or not, since it replaces its equal in a file."""
    cases: set[Case] = set()
    for target in chosen:
        cases.update(target.cases)
        if target.measure is measures.gain_over_float32:
            cases.update(dataclasses.replace(case, dtype="float32") for case in target.cases)
    return [
        Request(case, target.backends, target.peers, repeats=target.repeats)
        for target in all_targets(platform)
        for case in target.cases
        if case in cases
    ]


def evaluate(document: Document, target: Target) -> Outcome:
    """A contender that does not fit is excused. Any other that lacks a right result leaves a gap."""
    values, complete = {}, True
    for case in target.cases:
        if (record := results.find(document, case)) is None:
            complete = False
            continue
        if (value := target.measure(document, record)) is not None:
            values[case] = value
        settled = {r["name"] for r in record["results"] if r["status"] in ("ok", "does not fit")}
        wanted = contenders.entries(
            Request(case, target.backends, target.peers), document["machine"]["platform"]
        )
        complete &= all(entry.name in settled for entry in wanted)
    return Outcome(target, values, complete)
