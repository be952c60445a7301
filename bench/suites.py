"""The suites. Each is a list of comparisons, and each `Comparison` is one row of the summary.

A suite uses the core cases and `backend="auto"` unless it says otherwise here.

- `sum`: the sum against the fastest peer and plain JAX, and the bits of 10 runs. On a GPU also the sum with
  its gradient, wall times, and `triton` against `auto`.
- `ops`: the max, the weighted sum and the softmax with gradients, and `segment_sum`, against plain JAX. On a
  CPU also the max against PyTorch.
- `attention`: GAT, GATv2 and dot-product attention with gradients against plain JAX, and on a GPU against
  PyG; GATv2's peak memory.
- `routes`, on a GPU: `triton` against `pallas` for the sum, the max and the three attentions with gradients,
  on the real graphs.
- `messages`: those of `bench.messages` through `propagate` against plain JAX, in time and temporary memory;
  on a GPU, `mace` against e3j; the op `propagate`.
- `matmul`: `auto` against the two separate steps, from F to F and from 128 to 32.
- `models`: on a GPU, training steps against XLA's scatter and PyG. On github, the time of the first step, on
  a GPU also for `triton`.
- `fuse`: the GCN step under `jgs.fuse`, on the real graphs.
- `sweep`: the sum at F = 1 to 602 on three real graphs, and the small graphs.
- `unseen`: the sum on the graphs of `bench.unseen`, whose kinds the core lacks.
- `bandwidth`, on a GPU: bfloat16 against float32, and the share of copy bandwidth.
- `memory`, on a CPU: the temporary memory of every reduction with its gradient, against E x F.
- `compile`, on a CPU: the compile time with a million closed-over edges.
- `scatter`, on a GPU: `gather_scatter` on `pallas` and `triton` against XLA's scatter.
- `atomics`: `sorted` and `shuffled`, with and without the gradient, on the graphs of `bench.sweeps`.
- `arrays`, on a GPU: `scatter_add`, a bincount, `scatter` and `take_along_axis` on both, against `xla`. Whole
  results are checked.
- `training`: an epoch of GIN on NCI109 with its loading, against PyG and jraph, and a GraphSAGE step with its
  sampling, against the model alone.
- `raw`: the op `raw` with and without its gradient, and the programs of `bench.contenders.raw`, against plain
  JAX.
- `optimize`: the sum after `jgs.optimize`, against the same without it and against the fastest peer, and the
  time that optimising takes.

"Plain JAX" is the faster of its two forms in each case, with two exceptions that save time. On a CPU, XLA
makes no use of sortedness, so most suites run only `jax-sorted`. So does the softmax on generated graphs
everywhere, since on an H100 `jax-scatter` is at least 12 times slower there.
"""

import dataclasses
import itertools
from collections.abc import Iterable, Iterator
from typing import Any

from bench import arrays, contenders, graphs, measures, messages, results, sweeps, training, unseen
from bench.cases import CORE_WIDTHS, REAL, SMALL, Case, Request, expand_datasets
from bench.measures import Measure
from bench.ops import REDUCTIONS, make_case
from bench.results import Document

SUITES = (
    *("sum", "ops", "attention", "routes", "messages", "matmul", "models", "fuse"),
    *("sweep", "unseen", "bandwidth", "memory", "compile", "scatter", "atomics", "arrays", "training"),
    *("raw", "optimize"),
)

_SWEEP_WIDTHS = (1, 3, 16, 64, 100, 256, 602)
# A graph with hubs, a dense one and one with locality.
_SWEEP_GRAPHS = ("github", "tolokers", "road-fla")
_ATTENTION, _STEPS = ("gat", "gatv2", "dot"), ("gcn", "sage")
_KINDS = {"real": (*REAL, training.EPOCH.dataset), "small": SMALL, "unseen": unseen.GRAPHS}


@dataclasses.dataclass(frozen=True)
class Comparison:
    suite: str
    title: str
    cases: tuple[Case, ...]
    peers: tuple[str, ...] | None  # None means all
    measure: Measure
    backends: tuple[str, ...] = ("auto",)
    is_cost: bool = False  # A cost is worst where it is largest, and has no mean.
    repeats: int = 0
    times_compile: bool = False

    def request(self, case: Case) -> Request:
        return Request(case, self.backends, self.peers, self.repeats, self.times_compile)


def kind_of_graph(case: Case) -> str:
    """No comparison mixes these kinds, so that a generated graph never enters the mean of real ones."""
    other = "none" if case in arrays.PROBLEMS else "generated"
    return next((kind for kind, names in _KINDS.items() if case.dataset in names), other)


def _cases(
    op: str, datasets: Iterable[str], widths: Iterable[int] = CORE_WIDTHS, **options: Any
) -> tuple[Case, ...]:
    pairs = itertools.product(datasets, widths)
    return tuple(dict.fromkeys(make_case(op, dataset, width, **options) for dataset, width in pairs))


def _name(backend: str) -> str:
    return "jgs" if backend == "auto" else f"jgs:{backend}"


def _speed(
    suite: str, cases: tuple[Case, ...], against: str, peers: tuple[str, ...] | None, note: str = ""
) -> Comparison:
    return Comparison(suite, f"{cases[0].subject}{note} / {against}", cases, peers, measures.speedup(peers))


def _backend_speed(
    suite: str, cases: tuple[Case, ...], backend: str, baseline: str, peers: tuple[str, ...] = ()
) -> Comparison:
    """One back end of jgs against another."""
    measure = measures.speedup((_name(baseline),), _name(backend))
    title = f"{cases[0].subject} on {backend} / on {baseline}"
    return Comparison(suite, title, cases, peers, measure, (baseline, backend))


def _distinct(suite: str, cases: tuple[Case, ...], peers: tuple[str, ...], repeats: int) -> Comparison:
    title = f"{cases[0].subject}: distinct results in {repeats} runs"
    measure = measures.own("distinct_results")
    return Comparison(suite, title, cases, peers, measure, is_cost=True, repeats=repeats)


def _first_call(backend: str) -> Comparison:
    """One graph is enough, since the time is spent on compiling."""
    cases = tuple(make_case(op, "github") for op in _STEPS)
    measure = measures.against_plain("first_call_s", lambda ours, theirs: ours - theirs, _name(backend))
    title = f"first training step on {backend}: seconds more than plain JAX"
    return Comparison("models", title, cases, ("jax",), measure, (backend,), is_cost=True, times_compile=True)


def _messages(platform: str) -> Iterator[Comparison]:
    saving = measures.against_plain("temp_bytes", lambda ours, theirs: theirs / ours)
    for op in (*messages.MESSAGES, "painn_forces"):
        datasets = REAL if op == "gated" else [messages.dataset(op, platform)]
        width = messages.CHANNELS if op == "tensor_product" else messages.WIDTH
        cases = tuple(Case(op, dataset, width, backward=True) for dataset in datasets)
        orders = [cases]
        if op in messages.TENSOR_PRODUCTS:
            forward, second = (Case(name, datasets[0], width) for name in (op, op + messages.SECOND_ORDER))
            orders = [(forward,), cases, (second,)]
        for own in orders:
            yield _speed("messages", own, "plain JAX", ("jax",))
            if op == "mace" and platform == "gpu":
                yield _speed("messages", own, "e3j", ("e3j",))
        if op == "gated":
            title = f"{cases[0].subject}: temporary bytes over E x F"
            yield Comparison("messages", title, cases, ("jax",), measures.temporary_share, is_cost=True)
        else:
            title = f"{cases[0].subject}: plain JAX's temporary memory over that of jgs"
            yield Comparison("messages", title, cases, ("jax",), saving)
    title = "x * weight with gradient through propagate / gather_segment_reduce"
    measure = measures.speedup(("jgs-weighted",))
    yield Comparison("messages", title, _cases("propagate", REAL, backward=True), (), measure)


def _everywhere(core: tuple[str, ...], plain: tuple[str, ...]) -> Iterator[Comparison]:
    yield _speed("sum", _cases("reduce", core), "fastest peer", None)
    yield _speed("sum", _cases("reduce", core), "plain JAX", ("jax",))
    yield _distinct("sum", _cases("reduce", core, backward=True), (), 10)
    yield _speed("ops", _cases("reduce", core, reduce="max", backward=True), "plain JAX", plain)
    yield _speed("ops", _cases("weighted", core, backward=True), "plain JAX", plain)
    yield _speed("ops", _cases("segment_softmax", REAL, backward=True), "plain JAX", plain)
    # `jax-scatter` is the slower form on the generated graphs, and on `star` a call takes an H100 45 s.
    generated = [name for name in core if name not in REAL]
    yield _speed("ops", _cases("segment_softmax", generated, backward=True), "plain JAX", ("jax-sorted",))
    yield _speed("ops", _cases("segment_sum", core), "plain JAX", plain)
    yield _speed("raw", _cases("raw", core), "plain JAX", ("jax",))
    yield _speed("raw", _cases("raw", REAL, backward=True), "plain JAX", ("jax",))
    yield _speed(
        "raw", tuple(Case("raw_layers", name, 64, backward=True) for name in REAL), "plain JAX", ("jax",)
    )
    narrow = tuple(Case("unsorted_sum", name, width) for name in REAL for width in (1, 2, 3, 4))
    yield _speed("raw", narrow, "jax.ops", ("jax",), ", F = 1 to 4")
    optimized = _cases("optimized", (*REAL, graphs.CLUSTERED))
    yield Comparison(
        "optimize", "optimized / without optimize", optimized, (), measures.speedup(("jgs-prepared",))
    )
    title = "optimized / fastest peer"
    yield Comparison("optimize", title, _cases("optimized", REAL), (), measures.optimized_over_peers)
    yield Comparison(
        "optimize", "seconds to optimize", optimized, (), measures.own("optimize_s"), is_cost=True
    )
    for op in _ATTENTION:
        yield _speed("attention", _cases(op, core, backward=True), "plain JAX", plain)
    saving = measures.against_plain("peak_bytes", lambda ours, theirs: theirs / ours)
    title = "gatv2 with gradient: plain JAX's peak memory over that of jgs"
    yield Comparison("attention", title, _cases("gatv2", ["tolokers"], backward=True), plain, saving)
    for widths, cases in (
        ("F to F", _cases("matmul", core)),
        ("128 to 32", _cases("matmul", core, [128], out_feature=32)),
    ):
        measure = measures.speedup(("jgs-aggregate_first",))
        yield Comparison("matmul", f"matmul from {widths} / two steps", cases, (), measure)
    yield _first_call("auto")
    yield _speed("fuse", _cases("fuse", REAL), "plain JAX", ("jax",))
    yield _speed(
        "sweep", _cases("reduce", _SWEEP_GRAPHS, _SWEEP_WIDTHS), "plain JAX", plain, ", F = 1 to 602"
    )
    yield _speed("sweep", _cases("reduce", SMALL), "plain JAX", plain)
    yield _speed("unseen", _cases("reduce", unseen.GRAPHS, unseen.WIDTHS), "fastest peer", None)
    yield _speed("unseen", _cases("reduce", unseen.GRAPHS, unseen.WIDTHS), "plain JAX", plain)
    for order, backward in itertools.product(sweeps.ORDERS, (False, True)):
        cases = tuple(
            make_case(order, each.dataset, each.feature, backward=backward) for each in sweeps.POINTS
        )
        peers = ("jax", "atomic-xla", "atomic-triton") if backward else ("jax", "atomic", "kernels")
        yield _distinct("atomics", cases, peers, 5)


def _on_gpu(core: tuple[str, ...]) -> Iterator[Comparison]:
    sums, gradients = _cases("reduce", REAL), _cases("reduce", REAL, backward=True)
    yield _speed("sum", gradients, "fastest peer", None)
    yield _speed("sum", _cases("reduce", core, backward=True), "plain JAX", ("jax",))
    for against, peers in (("fastest peer", None), ("plain JAX", ("jax",))):
        title = f"reduce sum, a lone call's wall time / {against}"
        yield Comparison("sum", title, _cases("reduce", core), peers, measures.by_wall_time(peers))
    yield _backend_speed("sum", sums, "triton", "auto")
    attention = [_cases(op, REAL, backward=True) for op in _ATTENTION]
    for cases in (gradients, _cases("reduce", REAL, reduce="max", backward=True), *attention):
        yield _backend_speed("routes", cases, "triton", "pallas")
    for op in _ATTENTION:
        yield _speed("attention", _cases(op, core, backward=True), "PyG", ("pyg",))
    yield _first_call("triton")
    for op in _STEPS:
        yield _speed("models", _cases(op, core), "scatter on xla", ("jax",), " step")
        yield _speed("models", _cases(op, core), "PyG", ("pyg",), " step")
    halves = _cases("reduce", core, dtype="bfloat16")
    yield Comparison("bandwidth", "reduce sum bfloat16 / float32", halves, (), measures.gain_over_float32)
    for counted, graph in (("floor", "road-fla"), ("gathered", "products-like")):
        title = f"reduce sum: {counted} bytes, share of copy bandwidth"
        measure = measures.share_of_bandwidth(f"{counted}_bytes")
        yield Comparison("bandwidth", title, _cases("reduce", [graph], [128]), (), measure)
    for backend in ("pallas", "triton"):
        title = f"gather_scatter on {backend} / plain JAX"
        measure = measures.speedup(("jax",), _name(backend))
        yield Comparison("scatter", title, _cases("gather_scatter", core), ("jax",), measure, (backend,))
        for _, group in itertools.groupby(arrays.PROBLEMS, lambda case: case.op):
            yield _backend_speed("arrays", tuple(group), backend, "xla", ("kernels",))


def _on_cpu(core: tuple[str, ...]) -> Iterator[Comparison]:
    yield _speed("ops", _cases("reduce", core, reduce="max", backward=True), "PyTorch", ("torch-reduce",))
    # On road-fla, three arrays of N x F are already as large as one of E x F.
    dense = [name for name in core if name != "road-fla"]
    cases = sum((_cases("reduce", dense, [128], reduce=name, backward=True) for name in REDUCTIONS), ())
    title = "every reduction with gradient: temporary bytes over E x F"
    yield Comparison("memory", title, cases, (), measures.temporary_share, is_cost=True)
    cases = _cases("closed_over", ["tolokers"], [32], backward=True)
    title = "closed-over edges: seconds to compile"
    yield Comparison("compile", title, cases, (), measures.own("compile_s"), is_cost=True)


def _training(platform: str) -> Iterator[Comparison]:
    for against, peer in (("PyG", "pyg-loader"), ("PyG with workers", "pyg-workers"), ("jraph", "jraph")):
        yield _speed("training", (training.EPOCH,), against, (peer,), ", with loading")
    for title, measure in (
        ("time over that of the model alone", measures.time_over("jgs-presampled")),
        ("edges dropped in a million", measures.own("dropped_per_million")),
    ):
        yield Comparison(
            "training", f"sampled_sage: {title}", (training.SAMPLED[platform],), (), measure, is_cost=True
        )


def comparisons(platform: str) -> list[Comparison]:
    """Those of all suites, with one for each kind of graph, and the real graphs first."""
    core = expand_datasets(["core"], platform)
    if platform == "cpu":
        # XLA on a CPU makes no use of sortedness, so beyond the forward sum one slow form is enough.
        mixed = [*_everywhere(core, ("jax-sorted",)), *_on_cpu(core)]
    else:
        mixed = [*_everywhere(core, ("jax",)), *_on_gpu(core)]
    mixed += [*_messages(platform), *_training(platform)]
    return [
        dataclasses.replace(each, cases=cases)
        for kind in ("real", "generated", "small", "unseen", "none")
        for each in sorted(mixed, key=lambda each: SUITES.index(each.suite))
        if (cases := tuple(case for case in each.cases if kind_of_graph(case) == kind))
    ]


def requests(chosen: Iterable[Comparison], platform: str) -> list[Request]:
    """A case gets the contenders of all its comparisons, since it replaces its equal in a file."""
    cases: set[Case] = set()
    for comparison in chosen:
        cases.update(comparison.cases)
        if comparison.measure is measures.gain_over_float32:
            cases.update(dataclasses.replace(case, dtype="float32") for case in comparison.cases)
    return [each.request(case) for each in comparisons(platform) for case in each.cases if case in cases]


def evaluate(document: Document, comparison: Comparison) -> tuple[dict[Case, float], list[str]]:
    """The value of each case that has one, and the contenders that lack a right result somewhere."""
    values, lacking = {}, set()
    for case in comparison.cases:
        if record := results.find(document, case):
            if (value := comparison.measure(document, record)) is not None:
                values[case] = value
            wanted = contenders.entries(comparison.request(case), document["machine"]["platform"])
            lacking |= {entry.name for entry in wanted if not results.named(record, entry.name)}
    return values, sorted(lacking)
