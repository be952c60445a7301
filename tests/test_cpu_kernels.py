"""What the suite of all back ends cannot see of the C++ kernels: tiles, pieces, threads and bad indices."""

import dataclasses
import functools
import hashlib
import os
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jgs
from jgs._backends import library as cpu_library
from jgs._backends.cpu.backend import Cpu
from jgs._structure import Edges, Ordering

cpu = Cpu()

PIECE_EDGES = 4096  # RowSchedule::kPieceEdges
# One below, at and above the widths of vectors and tiles, and rows of several tiles.
WIDTHS = (1, 3, 7, 8, 9, 16, 31, 32, 100, 128, 129, 300)


@pytest.fixture(autouse=True)
def _x64_on_cpu():
    with jax.enable_x64(True), jax.default_device(jax.devices("cpu")[0]):
        yield


def numpy_order(rows, sources, num_rows):
    keys = np.where((rows >= 0) & (rows < num_rows), rows, num_rows)
    edge = np.argsort(keys, kind="stable")
    bounds = np.searchsorted(keys[edge], np.arange(num_rows + 1))
    source = None if sources is None else np.where(keys < num_rows, sources, -1)[edge]
    return jax.tree.map(np.int32, Ordering(bounds[:-1], bounds[1:], keys[edge], source, edge))


@functools.cache
def make_edges(hub_edges=0, other_edges=150):
    """Shuffled edges with padding and empty rows. Destination 2 and source 1 each get `hub_edges` more."""
    rng = np.random.default_rng(0)
    num_sources, num_destinations = 23, 29
    senders = rng.integers(0, num_sources, other_edges + 2 * hub_edges, np.int32)
    receivers = rng.integers(1, num_destinations - 2, len(senders), np.int32)
    receivers[:hub_edges], senders[hub_edges : 2 * hub_edges] = 2, 1
    senders[-5:] = receivers[-5:] = -1
    senders[0], receivers[0] = num_sources - 1, num_destinations - 1  # reads the end of every array
    shuffle = rng.permutation(len(senders))
    senders, receivers = senders[shuffle], receivers[shuffle]
    forward, backward = (
        numpy_order(receivers, senders, num_destinations),
        numpy_order(senders, receivers, num_sources),
    )
    return Edges(
        sources=senders,
        destinations=receivers,
        in_degree=forward.stop - forward.start,
        out_degree=backward.stop - backward.start,
        ordering=forward,
        reverse_ordering=backward,
        num_sources=num_sources,
        num_destinations=num_destinations,
        prepared=True,
    )


def hub_edges():
    return make_edges(hub_edges=2 * PIECE_EDGES + 5)


def small_integers(seed, shape, dtype=np.float32):
    """Values whose sums are exact in any order and whose maxima tie."""
    low = 0 if np.dtype(dtype).kind == "u" else -3
    return np.random.default_rng(seed).integers(low, 4, shape).astype(dtype)


def run(kernel, *operands, **options):
    return jax.tree.map(np.asarray, jax.jit(functools.partial(kernel, **options))(*operands))


def aggregate(edges, x, weight=None, *, reduce="sum", count_ties=False):
    dtype = (weight if x is None else x).dtype
    options = {"reduce": reduce, "empty_value": 7, "count_ties": count_ties, "dtype": dtype}
    out, *ties = run(cpu.aggregate, edges, x, weight, **options)
    return out, ties[0] if ties else None


def products(x, weight, nodes):
    gathered = 1.0 if x is None else x.astype(np.float64)[nodes]
    return gathered * (1.0 if weight is None else weight.astype(np.float64)[..., None])


def reduce_rows(terms, rows, num_rows, reduce, empty=7):
    groups = (terms[rows == row] for row in range(num_rows))
    return np.stack(
        [getattr(np, reduce)(group, 0) if len(group) else np.full(terms.shape[1:], empty) for group in groups]
    )


def check_aggregate(edges, x, weight=None, *, reduce="sum", count_ties=False):
    out, ties = aggregate(edges, x, weight, reduce=reduce, count_ties=count_ties)
    terms = products(x, weight, edges.sources)
    expected = reduce_rows(terms, edges.destinations, edges.num_destinations, reduce)
    np.testing.assert_array_equal(out.astype(np.float64), expected.astype(out.dtype).astype(np.float64))
    if count_ties:
        counts = reduce_rows(
            terms == expected[edges.destinations], edges.destinations, len(out), "sum", empty=0
        )
        np.testing.assert_array_equal(ties[edges.in_degree > 0], counts[edges.in_degree > 0])


def check_edge_dot(edges, a, b):
    terms = products(a, None, edges.sources) * products(b, None, edges.destinations)
    expected = np.where(edges.destinations[:, None] >= 0, terms.sum(-1), 0)
    np.testing.assert_array_equal(run(cpu.edge_dot, edges, a, b, dtype=b.dtype).astype(np.float64), expected)


def operands(edges, heads, width, dtype=np.float32):
    """Arrays on the sources, the edges and the destinations."""
    return (
        small_integers(1, (edges.num_sources, heads, width), dtype),
        small_integers(2, (edges.num_edges, heads), dtype),
        small_integers(3, (edges.num_destinations, heads, width), dtype),
    )


@pytest.mark.parametrize("width", WIDTHS)
def test_widths(width):
    edges = make_edges()
    x, weight, y = operands(edges, 1, width)
    x_by_head, data, y_by_head = operands(edges, width, 1)
    check_aggregate(edges, x)
    check_aggregate(edges, x, reduce="mean")
    check_aggregate(edges, x, weight)
    check_aggregate(edges, None, data)
    check_aggregate(edges, x_by_head, data, reduce="min")
    check_aggregate(edges, x, reduce="max", count_ties=True)
    check_edge_dot(edges, x, y)
    check_edge_dot(edges, None, y_by_head)


@pytest.mark.parametrize(
    "dtype", [jnp.bfloat16, np.float16, np.float64, np.int32, np.int64, np.uint32, np.uint64]
)
def test_types(dtype):
    edges = make_edges()
    for heads, width in ((1, 3), (2, 70)):
        x, weight, y = operands(edges, heads, width, dtype)
        check_aggregate(edges, x, weight)
        check_aggregate(edges, x, reduce="max")
    check_aggregate(edges, None, weight, reduce="min")
    check_edge_dot(edges, x, y)
    check_edge_dot(edges, None, y[:, :1, :1])


@pytest.mark.parametrize("dtype", [jnp.bfloat16, np.float16])
def test_every_half_value_is_read_and_rounded_exactly(dtype):
    values = np.arange(1 << 16, dtype=np.uint16).view(dtype).reshape(1, 1, -1)
    rows = np.zeros(1, np.int32)
    ordering = numpy_order(rows, rows, 1)
    edges = Edges(rows, rows, rows + 1, rows + 1, ordering, ordering, 1, 1, prepared=True)
    for factor in (1.0, 1.5, -0.3):  # exact; ties and overflow; subnormal results
        with np.errstate(all="ignore"):
            exact = values.astype(np.float32) * np.float32(factor)
            expected = exact.astype(dtype).astype(np.float32)
            # XLA's threads flush subnormal float32 values to zero.
            normal = ~(
                np.minimum(np.abs(exact), np.abs(values.astype(np.float32))) < np.finfo(np.float32).tiny
            )
        out, _ = aggregate(edges, values, np.full((1, 1), factor, np.float32))
        np.testing.assert_array_equal(out.astype(np.float32)[normal], expected[normal])


@pytest.mark.parametrize("reduce", ["sum", "mean", "max", "min"])
def test_hubs(reduce):
    edges = hub_edges()
    x, weight, _ = operands(edges, 1, 35)
    check_aggregate(edges, x, weight, reduce=reduce, count_ties=reduce in ("max", "min"))
    check_aggregate(edges, x.astype(jnp.bfloat16), reduce=reduce)


def test_every_long_row_is_cut_wherever_it_lies():
    """One that was left whole would round otherwise, and whether it is would depend on the threads."""
    rng = np.random.default_rng(9)
    lengths = rng.integers(-3, 4, 3000).clip(0)
    lengths[[0, 1, -1, *rng.integers(3000, size=40)]] = PIECE_EDGES + rng.integers(0, 4, 43)
    rows = np.repeat(np.arange(3000, dtype=np.int32), lengths)
    edges = Edges(None, rows, np.int32(lengths), None, numpy_order(rows, None, 3000), None, 0, 3000, True)
    data = rng.normal(size=(len(rows), 16)).astype(np.float32)

    def in_order(terms):
        return np.cumsum(terms, 0)[-1] if len(terms) else np.zeros(16, np.float32)

    groups = np.split(data, np.cumsum(lengths)[:-1])
    expected = np.stack([in_order(group[:PIECE_EDGES]) + in_order(group[PIECE_EDGES:]) for group in groups])
    expected[lengths == 0] = 7
    np.testing.assert_array_equal(aggregate(edges, None, data)[0][..., 0], expected)


@pytest.mark.parametrize("reduce", ["max", "min"])
def test_nan_survives_from_any_piece_of_a_hub(reduce):
    edges = hub_edges()
    in_hub = np.flatnonzero(edges.destinations == 2)
    data = small_integers(0, (edges.num_edges, 4))
    data[in_hub[[0, PIECE_EDGES, -1]], [0, 1, 2]] = np.nan
    check_aggregate(edges, None, data, reduce=reduce)


def test_padding_inside_rows_is_not_counted():
    edges = hub_edges()
    ordering = edges.ordering
    dropped = (ordering.source == 3) | (ordering.row == 5)
    receivers = edges.destinations.copy()
    receivers[ordering.edge[dropped]] = -1
    ordering = ordering._replace(source=np.where(dropped, -1, ordering.source))
    edges = dataclasses.replace(edges, destinations=receivers, ordering=ordering)
    x, weight, _ = operands(edges, 1, 35)
    weight[receivers < 0] = np.nan
    check_aggregate(edges, x, weight, reduce="mean")
    check_aggregate(edges, None, weight, reduce="max")


@pytest.mark.parametrize(
    ("width", "out_width", "dtype"),
    [(1, 1, np.float32), (35, 41, np.float32), (600, 64, np.float32), (9, 19, np.float64)],
)
def test_matmul(width, out_width, dtype):
    edges = hub_edges() if width == 35 else make_edges()
    x, weight, _ = operands(edges, 1, width, dtype)
    kernel = small_integers(4, (width, out_width), dtype)
    out = run(
        cpu.aggregate_matmul, edges, x, weight, kernel, reduce="sum", precision=jax.lax.Precision.DEFAULT
    )
    rows = reduce_rows(products(x, weight, edges.sources), edges.destinations, len(out), "sum", empty=0)
    np.testing.assert_array_equal(out, rows[:, 0] @ kernel)


@pytest.mark.parametrize(
    ("shape", "num_rows", "has_sources"),
    [
        ((1,), 1, True),
        ((2, 3, 50), 7, True),
        ((2, 40_000), 1000, True),
        ((70_000,), 3, False),
        ((40_000,), 1 << 17, True),
    ],
)
def test_order(shape, num_rows, has_sources):
    rng = np.random.default_rng(0)
    rows, sources = rng.integers(-1, num_rows + 2, (2, *shape), np.int32)
    rows[..., 1:3] = np.array([-(2**31), 2**31 - 1])[: shape[-1] - 1]
    ordering = run(cpu.order, rows, sources if has_sources else None, num_rows=num_rows)
    for index in np.ndindex(shape[:-1]):
        expected = numpy_order(rows[index], sources[index] if has_sources else None, num_rows)
        jax.tree.map(
            lambda got, want, index=index: np.testing.assert_array_equal(got[index], want), ordering, expected
        )


def test_softmax_with_infinite_and_huge_scores_in_pieces_of_a_hub():
    edges = hub_edges()
    in_hub = np.flatnonzero(edges.destinations == 2)
    scores = np.zeros((edges.num_edges, 11), np.float32)
    scores[in_hub, 0] = scores[in_hub[:-1], 1] = -np.inf
    scores[in_hub[PIECE_EDGES + 1], 8:] = 1e30, np.inf, np.nan
    expected = np.full((len(in_hub), 11), 1 / len(in_hub))
    expected[:, [0, 1, 8]], expected[:, 9:] = 0, np.nan
    expected[-1, 1] = expected[PIECE_EDGES + 1, 8] = 1
    out = run(cpu.softmax, edges, scores)
    np.testing.assert_allclose(out[in_hub], expected, rtol=1e-6)
    assert np.isfinite(np.delete(out, in_hub, 0)).all()


@jax.jit
def call_every_row_kernel(edges, x, weight, y):
    options = {"empty_value": 0, "dtype": x.dtype}
    attended, pull_back = jax.vjp(
        lambda x: jgs.dot_product_attention(y, x, x, jgs.Graph(edges), backend="cpu"), x
    )
    return {
        "sum": cpu.aggregate(edges, x, weight, reduce="sum", count_ties=False, **options),
        "max": cpu.aggregate(edges, x, None, reduce="max", count_ties=True, **options)[0],
        "segments": cpu.aggregate(edges, None, weight, reduce="mean", count_ties=False, **options),
        "matmul": cpu.aggregate_matmul(
            edges, x, weight, x[:, 0].T, reduce="sum", precision=jax.lax.Precision.DEFAULT
        ),
        "attention": [attended, *pull_back(y)],
        "softmax": [cpu.softmax(edges, weight), cpu.softmax_derivative(edges, weight, weight)],
    }, cpu.edge_dot(edges, x, y, dtype=x.dtype)


def row_kernel_results(edges):
    rng = np.random.default_rng(7)
    arrays = [rng.normal(size=array.shape).astype(np.float32) for array in operands(edges, 1, 130)]
    results = call_every_row_kernel(edges, *arrays)
    return jax.tree.map(np.asarray, results)


def with_orderings(edges, change):
    return dataclasses.replace(
        edges, ordering=change(edges.ordering), reverse_ordering=change(edges.reverse_ordering)
    )


@pytest.mark.parametrize("field", ["start", "stop", "row", "source", "edge"])
def test_garbage_in_an_ordering_stays_in_bounds(field):
    """Beyond returning finite numbers, this is for the sanitizers to judge."""
    rng = np.random.default_rng(8)
    edges = hub_edges()
    extremes = [-(2**31), -1, 0, 22, 23, 28, 29, edges.num_edges - 1, edges.num_edges, 2**31 - 1]

    def spoil(ordering):
        garbage = rng.choice(np.int32(extremes), len(getattr(ordering, field)))
        return ordering._replace(**{field: garbage})

    edges = with_orderings(edges, spoil)
    results, _ = row_kernel_results(edges)
    is_marked = edges.ordering.stop < edges.ordering.start
    for out in (results["sum"][0], results["max"], results["matmul"], results["attention"][0]):
        assert np.isfinite(out[~is_marked]).all()
        assert np.isnan(out[is_marked]).all()


def test_a_false_promise_of_order_gives_nan_everywhere():
    edges = with_orderings(
        hub_edges(), lambda each: each._replace(start=each.start * 0, stop=each.stop * 0 - 1)
    )
    results, _ = row_kernel_results(edges)
    assert not any(out[~edges.exists].any() for out in results["softmax"])
    results["softmax"] = [out[edges.exists] for out in results["softmax"]]
    assert all(np.isnan(out).all() for out in jax.tree.leaves(results))


def test_handlers_refuse_operands_of_the_wrong_size():
    edges = make_edges()
    x, _, _ = operands(edges, 1, 3)
    with pytest.raises(jax.errors.JaxRuntimeError, match=r"wrong shape.* for x"):
        aggregate(edges, x[:-1])


def digests():
    """Of the aggregations, and of everything."""
    results = row_kernel_results(hub_edges())
    aggregations = [results[0][name] for name in ("sum", "max", "segments")]
    return [
        hashlib.sha256(b"".join(leaf.tobytes() for leaf in jax.tree.leaves(each))).hexdigest()
        for each in (aggregations, results)
    ]


def run_python(code, **environment):
    """The words that `code` prints in a new process, where this module can be imported."""
    path = os.pathsep.join([str(Path(__file__).parent), *sys.path])
    environment = {
        **os.environ,
        "PYTHONPATH": path,
        "JAX_PLATFORMS": "cpu",
        "JAX_DISABLE_MOST_OPTIMIZATIONS": str(jax.config.values["jax_disable_most_optimizations"]),
        "XLA_FLAGS": "",  # virtual devices would each add a thread
        **environment,
    }
    done = subprocess.run(
        [sys.executable, "-c", code], env=environment, capture_output=True, text=True, check=False
    )
    assert done.returncode == 0, done.stderr
    return done.stdout.split()


@pytest.mark.skipif(
    len(getattr(os, "sched_getaffinity", lambda _: [])(0)) < 2, reason="needs two cores, on Linux"
)
@pytest.mark.slow
def test_one_thread_gives_the_same_bits_as_many():
    confine = "import os; os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])"
    assert run_python(f"{confine}; import test_cpu_kernels as t; print(*t.digests())") == digests()


def check_instruction_set():
    """One case of each kind of code that depends on the width of a vector."""
    with jax.enable_x64(True):
        test_widths(3)
        test_widths(100)
        test_every_half_value_is_read_and_rounded_exactly(np.float16)
        test_every_half_value_is_read_and_rounded_exactly(jnp.bfloat16)
        test_matmul(35, 41, np.float32)
    print(cpu_library.instruction_set(), digests()[0])


@pytest.mark.parametrize("name", cpu_library.INSTRUCTION_SETS[:-1])
@pytest.mark.slow
def test_lesser_instruction_sets_are_right_and_aggregate_to_the_same_bits(name):
    rank = cpu_library.INSTRUCTION_SETS.index
    if rank(name) >= rank(cpu_library.instruction_set()):
        pytest.skip(f"the other tests run on {cpu_library.instruction_set()}, the best that this machine has")
    printed = run_python("import test_cpu_kernels as t; t.check_instruction_set()", JGS_CPU_ISA=name)
    assert printed == [name, digests()[0]]
