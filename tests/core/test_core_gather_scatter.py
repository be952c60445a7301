"""`gather_scatter`: the values of `gather_segment_reduce`, by atomics and without a sort."""

import warnings

import jax
import jax.numpy as jnp
import numpy as np
import programs
import pytest
import sample_graphs
import scatter_backends
from numpy.testing import assert_array_equal
from operations import (
    OPERATIONS,
    assert_close,
    check_gradients,
    each_operation,
    expected_with_gradients,
    stack,
    with_gradients,
)

import jgs

pytestmark = [pytest.mark.usefixtures("strict_promotion"), pytest.mark.thorough_on_xla]

GRAPH = sample_graphs.small()

backend = scatter_backends.backend


@each_operation(thorough="scatter-sum-EH scatter-max")
def test_results_and_gradients_on_hubs(op, backend):
    check_gradients(op, sample_graphs.large_family(backend), backend, slack=4)


@each_operation("scatter-mean-E scatter-max-EH", thorough="scatter-sum scatter-min-EHD")
def test_results_and_gradients_on_small_graphs(op, backend):
    check_gradients(op, {f"seed {seed}": sample_graphs.small(seed) for seed in range(3)}, backend)


@each_operation(thorough="scatter-mean-E")
def test_per_example_gradients_over_graphs(op, backend):
    graphs = [GRAPH, sample_graphs.small(1)]
    draws = [op.draw(graph, seed) for seed, graph in enumerate(graphs)]
    arrays, cotangents = stack(draws)
    run = jax.jit(jax.vmap(with_gradients(op.bind(GRAPH, backend))))
    expected = [
        expected_with_gradients(op, draw[0], graph, draw[1])
        for graph, draw in zip(graphs, draws, strict=True)
    ]
    assert_close(run(arrays, stack([graph.index for graph in graphs]), cotangents), stack(expected))


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("reduce", "dtype", "x", "expected"),
    [
        ("max", np.float32, [-3, -5], -3),
        ("max", np.float32, [1, np.nan, 2], np.nan),
        ("min", np.float32, [1, -np.nan, -2], np.nan),
        ("min", np.float32, [np.inf], np.inf),
        ("max", np.float32, [-np.inf, -np.inf], -np.inf),
        ("max", np.float32, [1, -np.nan], np.nan),
        ("min", np.float16, [-1, np.nan], np.nan),
        ("max", np.int32, [-(2**31)], -(2**31)),
        ("min", np.int32, [5, -1, 2**31 - 1], -1),
        ("mean", np.float32, [], 0),
        ("sum", jnp.bfloat16, [1] * 3000, 3008),
        ("mean", np.float16, [40000, 40000], 40000),
        ("sum", np.int8, [100, 100], -56),
        ("max", np.uint32, [1, 2**31], 2**31),
    ],
    ids=lambda value: getattr(value, "__name__", str(value)[:16]),
)
def test_awkward_inputs(reduce, dtype, x, expected, backend):
    edges = np.arange(len(x)), np.zeros(len(x), int)
    out = jgs.gather_scatter(np.array(x, dtype), edges, reduce, num_segments=2, backend=backend)
    assert out.dtype == dtype
    assert_array_equal(np.asarray(out, float), [expected, 0])


@each_operation(thorough="scatter-min-E")
def test_float64(op, backend):
    with jax.enable_x64():
        check_gradients(op, {"small": GRAPH}, backend, dtype=np.float64)


@each_operation(thorough="scatter-sum-E")
def test_several_slabs_and_several_tiles_to_a_program(op, backend, monkeypatch):
    monkeypatch.setattr("pallas_kernels.scatter.tiling._MANY_TILES", 1)
    check_gradients(op, {"small": sample_graphs.small(size=(7, 6, 70))}, backend, sizes={"H": 2, "D": 22})


def test_the_named_back_end_runs_and_nothing_is_sorted(backend):
    op = OPERATIONS["scatter-sum"]
    arrays, cotangent = op.draw(GRAPH)
    text = programs.lowered_text(with_gradients(op.bind(GRAPH, backend)), arrays, GRAPH.index, cotangent)
    scatter_backends.assert_runs("scatter", backend, op.bind(GRAPH, backend), arrays, GRAPH.index)
    assert not any(name in text for name in ("stablehlo.sort", "jgs_cpu_order", "jgs_sort"))


def test_auto_is_xla_on_cpu_in_silence_even_for_a_graph():
    op = OPERATIONS["scatter-mean"]
    arguments = op.draw(GRAPH)[0], jgs.prepare(GRAPH.index, GRAPH.counts)
    with warnings.catch_warnings(action="error"):
        programs.assert_ran(programs.lowered_text(op.bind(GRAPH, "auto"), *arguments, platform="cpu"), "xla")
    assert_close(op.bind(GRAPH, "auto")(*arguments), op.expected(arguments[0], GRAPH)[0])


def test_a_graph_with_a_false_promise_gives_no_wrong_mean(backend):
    @jax.jit
    def mean(x, edges):
        return jgs.gather_scatter(x, jgs.prepare(edges, (3, 2), sorted=True), "mean", backend=backend)

    out = mean(jnp.array([10.0, 20.0, 30.0]), jnp.array([[0, 1, 2], [1, 0, 1]]))
    assert np.all(np.isnan(out) | (out == 20))
