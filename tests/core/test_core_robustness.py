"""Determinism, concurrency, real graphs and very large arrays."""

import concurrent.futures
import os

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import sample_graphs
from numpy.testing import assert_array_equal
from operations import OPERATIONS, assert_close, check_gradients, each_operation, slack_of, with_gradients
from reference import EdgeList

import jgs

pytestmark = pytest.mark.usefixtures("strict_promotion")

SKEWED = sample_graphs.skewed()


@each_operation("segment-mean", thorough="sum-E softmax gather gatv2-all")
def test_ten_runs_give_the_same_bits(op, backend):
    if backend == "xla" and jax.default_backend() != "cpu":
        pytest.skip("XLA's scatter on a GPU is not deterministic")
    arrays, cotangent = op.draw(SKEWED)
    function = jax.jit(with_gradients(op.bind(SKEWED, backend)))
    runs = {
        b"".join(
            np.asarray(leaf).tobytes() for leaf in jax.tree.leaves(function(arrays, SKEWED.index, cotangent))
        )
        for _ in range(10)
    }
    assert len(runs) == 1


@pytest.mark.thorough
def test_eight_independent_calls_in_one_jit(backend):
    """Each is large enough for the C++ kernels to use the thread pool, on which they must not wait."""
    op, graphs = OPERATIONS["sum"], [sample_graphs.skewed(seed) for seed in range(8)]
    function = op.bind(SKEWED, backend)
    arguments = [(op.draw(graph, seed, H=1, D=32)[0], graph.index) for seed, graph in enumerate(graphs)]
    outs = jax.jit(lambda arguments: [function(*pair) for pair in arguments])(arguments)
    expected = [op.expected(arrays, graph)[0] for (arrays, _), graph in zip(arguments, graphs, strict=True)]
    assert_close(outs, expected, slack=slack_of(backend))


@pytest.mark.thorough
def test_calls_from_several_threads(backend):
    """Two operations, so that the threads also trace, lower and compile at the same time."""
    device = jax.config.jax_default_device

    def work(seed):
        op, graph = OPERATIONS[("mean", "min")[seed % 2]], sample_graphs.skewed(seed)
        arrays, _ = op.draw(graph, seed, H=1, D=17)
        with jax.default_device(device):
            outs = [op.bind(graph, backend)(arrays, graph.index) for _ in range(5)]
        assert_close(outs, [op.expected(arrays, graph)[0]] * 5, slack=slack_of(backend))

    with concurrent.futures.ThreadPoolExecutor(6) as pool:
        list(pool.map(work, range(6)))


@pytest.mark.thorough
@pytest.mark.skipif("JGS_DATA" not in os.environ, reason="JGS_DATA does not name a folder of real graphs")
@pytest.mark.parametrize(("dataset", "name"), [("cora", "gat"), ("citeseer", "max"), ("github", "mean-E")])
def test_real_graphs(dataset, name, backend):
    data = jgs.datasets.load(dataset)
    graph = EdgeList(*np.asarray(data.edge_index), data.num_nodes, data.num_nodes)
    check_gradients(OPERATIONS[name], {dataset: graph}, backend, sizes={"H": 2, "D": 4})


@pytest.mark.thorough
@pytest.mark.skipif(os.environ.get("JGS_TEST_HUGE") != "1", reason="takes about 20 GB: set JGS_TEST_HUGE=1")
def test_more_than_two_to_the_31_features_in_all(backend):
    width, boundary = 256, 2**31 // 256
    check_far_rows(boundary + 1000, width, boundary, backend)


@pytest.mark.thorough
def test_the_huge_test_itself_at_a_small_size(backend):
    check_far_rows(1500, 8, 500, backend)


def check_far_rows(count, width, boundary, backend):
    """Reads and writes rows on both sides of `boundary`, forward and backward."""
    nodes = np.int32([0, 7, boundary - 1, boundary, boundary + 7, count - 1])
    near = sample_graphs.with_rows([1, 2, 0, 3, 700, 2], size=(6, 6, 708))
    op = OPERATIONS["sum-E"]
    # Small integers, so that a wrong row cannot hide in bfloat16's rounding.
    rng = np.random.default_rng(0)
    rows, cotangent_rows = rng.integers(1, 9, (2, 6, width)).astype(jnp.bfloat16)
    weight = rng.integers(1, 3, 708).astype(jnp.bfloat16)

    @jax.jit
    def run(rows, cotangent_rows, weight, nodes, edges):
        x, cotangent = (jnp.zeros((count, width), r.dtype).at[nodes].set(r) for r in (rows, cotangent_rows))
        function = with_gradients(op.bind(near._replace(num_destinations=count), backend))
        out, gradients = function({"x": x, "edge_weight": weight}, edges, cotangent)
        written = [(array != 0).any(1).sum() for array in (out, gradients["x"])]
        return (out[nodes], gradients | {"x": gradients["x"][nodes]}), written

    actual, written = run(rows, cotangent_rows, weight, nodes, nodes[near.index])
    out, pullback = op.expected({"x": rows, "edge_weight": weight}, near)
    expected = out, pullback(cotangent_rows.astype(float))
    for got, want in zip(*map(jax.tree.leaves, (actual, expected)), strict=True):
        np.testing.assert_allclose(np.asarray(got, float), want, rtol=2.0**-8)
    assert_array_equal(written, [5, 6])
