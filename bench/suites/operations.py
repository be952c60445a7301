"""The suites of the operations in `bench.ops`. They run the core cases, unless it says otherwise here.

- `sum`: the sum against the fastest peer and plain JAX, and the bits of 10 runs. On a GPU also the sum with
  its gradient, wall times, and `triton` against `auto`.
- `ops`: the max and the softmax with gradients, and `segment_sum`.
- `attention`: GAT and GATv2 with gradients, on a GPU also against PyG.
- `matmul`: `auto` against the two separate steps.
- `sweep`: the sum at F = 1 to 602 on three real graphs, and the small graphs.
- `unseen`: the sum on the graphs of `bench.unseen`.
- `scatter`, on a GPU: `gather_scatter` on `pallas` and `triton` against XLA's scatter.
- `atomics`: `sorted` and `shuffled`, with and without the gradient, on the graphs of `bench.sweeps`.
- `raw`: the sum from shuffled edges, with and without its gradient.
- `optimize`: the sum after `jgs.optimize`, and the time that optimising takes.

"Plain JAX" is the faster of its two forms. On a CPU, XLA makes no use of sortedness, so beyond the forward
sum only `jax-sorted` runs.
"""

import dataclasses
import itertools
from collections.abc import Iterable, Iterator
from typing import Any

from bench import graphs, results, sweeps, unseen
from bench.cases import CORE_WIDTHS, REAL, SMALL, Case, expand_datasets
from bench.comparisons import Comparison, Measure, Peers, backend_speed, figure, speed, speedup
from bench.contenders import atomics, cusparse, libraries, ours, plain
from bench.operations import Operation
from bench.ops import OPS, make_case
from bench.results import Document, Record

PROBLEMS = dict.fromkeys(OPS, Operation)
CONTENDERS = tuple(
    each for module in (ours, plain, libraries, cusparse, atomics) for each in module.CONTENDERS
)

_SWEEP_WIDTHS = (1, 3, 16, 64, 100, 256, 602)
_SWEEP_GRAPHS = ("github", "tolokers", "road-fla")  # one with hubs, a dense one, and one with locality


def _cases(
    op: str, datasets: Iterable[str], widths: Iterable[int] = CORE_WIDTHS, **options: Any
) -> tuple[Case, ...]:
    pairs = itertools.product(datasets, widths)
    return tuple(dict.fromkeys(make_case(op, dataset, width, **options) for dataset, width in pairs))


def _distinct(suite: str, cases: tuple[Case, ...], peers: Peers, repeats: int) -> Comparison:
    title = f"{cases[0].subject}: distinct results in {repeats} runs"
    return Comparison(suite, title, cases, peers, figure("distinct_results"), is_cost=True, repeats=repeats)


def _optimized_over_peers(document: Document, record: Record) -> float | None:
    """The gain of `optimize`, times the lead that the same sum has without it."""
    without = results.find(document, dataclasses.replace(results.case_of(record), op="reduce"))
    gain, lead = results.ratio(record, ("jgs-prepared",)), without and results.ratio(without, None)
    return gain * lead if gain and lead else None


def _by_wall_time(peers: Peers) -> Measure:
    def measure(document: Document, record: Record) -> float | None:
        return results.ratio(record | {"results": [r | {"device_s": None} for r in record["results"]]}, peers)

    return measure


def comparisons(platform: str) -> Iterator[Comparison]:
    core, on_gpu = expand_datasets(["core"], platform), platform == "gpu"
    jax = ("jax",) if on_gpu else ("jax-sorted",)
    sums, gradients = _cases("reduce", core), _cases("reduce", REAL, backward=True)
    yield speed("sum", sums, "fastest peer", None)
    yield speed("sum", sums, "plain JAX", ("jax",))
    yield _distinct("sum", gradients + _cases("reduce", ["star"], backward=True), (), 10)
    if on_gpu:
        yield speed("sum", gradients, "fastest peer", None)
        yield speed("sum", _cases("reduce", core, backward=True), "plain JAX", jax)
        for against, peers in (("fastest peer", None), ("plain JAX", jax)):
            title = f"reduce sum, a lone call's wall time / {against}"
            yield Comparison("sum", title, sums, peers, _by_wall_time(peers))
        yield backend_speed("sum", _cases("reduce", REAL), "triton", "auto")

    maxima = _cases("reduce", core, reduce="max", backward=True)
    yield speed("ops", maxima, "plain JAX", jax)
    if not on_gpu:
        yield speed("ops", maxima, "PyTorch", ("torch-reduce",))
    yield speed("ops", _cases("segment_softmax", REAL, backward=True), "plain JAX", jax)
    yield speed("ops", _cases("segment_sum", REAL), "plain JAX", jax)
    for op in ("gat", "gatv2"):
        yield speed("attention", _cases(op, core, backward=True), "plain JAX", jax)
        if on_gpu:
            yield speed("attention", _cases(op, core, backward=True), "PyG", ("pyg",))
    narrowing = _cases("matmul", core, [128], out_feature=32)
    for widths, cases in (("F to F", _cases("matmul", core)), ("128 to 32", narrowing)):
        title = f"matmul from {widths} / two steps"
        yield Comparison("matmul", title, cases, (), speedup(("jgs-aggregate_first",)))

    yield speed("sweep", _cases("reduce", _SWEEP_GRAPHS, _SWEEP_WIDTHS), "plain JAX", jax, ", F = 1 to 602")
    yield speed("sweep", _cases("reduce", SMALL), "plain JAX", jax)
    yield speed("unseen", _cases("reduce", unseen.GRAPHS, unseen.WIDTHS), "fastest peer", None)
    yield speed("unseen", _cases("reduce", unseen.GRAPHS, unseen.WIDTHS), "plain JAX", jax)

    for backend in ("pallas", "triton") if on_gpu else ():
        title, measure = f"gather_scatter on {backend} / plain JAX", speedup(jax, f"jgs:{backend}")
        yield Comparison("scatter", title, _cases("gather_scatter", core), jax, measure, (backend,))
    for order, backward in itertools.product(sweeps.ORDERS, (False, True)):
        cases = tuple(Case(order, each.dataset, each.feature, backward=backward) for each in sweeps.POINTS)
        others = ("jax", "atomic-xla", "atomic-triton") if backward else ("jax", "atomic", "kernels")
        yield _distinct("atomics", cases, others, 5)

    yield speed("raw", _cases("raw", core), "plain JAX", ("jax",))
    yield speed("raw", _cases("raw", REAL, backward=True), "plain JAX", ("jax",))
    optimized = _cases("optimized", (*REAL, graphs.CLUSTERED))
    yield speed("optimize", optimized, "without optimize", ("jgs-prepared",))
    yield Comparison(
        "optimize", "optimized / fastest peer", _cases("optimized", REAL), (), _optimized_over_peers
    )
    yield Comparison("optimize", "seconds to optimize", optimized, (), figure("optimize_s"), is_cost=True)
