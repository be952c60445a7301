"""`knn_graph` against a sort of all distances. Small whole numbers make those exact, with many ties."""

import functools

import brute_force
import jax
import numpy as np
import programs
import pytest

import jgs


def assert_finds(graph, expected):
    np.testing.assert_array_equal(np.reshape(graph.senders, expected.shape), expected)
    destinations = np.where(expected < 0, -1, np.arange(len(expected))[:, None])
    np.testing.assert_array_equal(np.reshape(graph.receivers, expected.shape), destinations)


def test_random_batches(backend):
    search = jax.jit(lambda x, batch: jgs.knn_graph(x, 6, batch=batch, backend=backend))
    for seed in range(1 if backend in ("pallas_interpret", "triton") else 4):
        random = np.random.default_rng(seed)
        x = random.integers(0, 5 - seed, (170, 3)).astype(np.float32)
        batch = random.choice([-1, 0, 2, 900], len(x), p=[0.05, 0.02, 0.83, 0.1])
        x[seed] = np.nan
        assert_finds(search(x, batch), brute_force.nearest_points(x, 6, x, batch, batch, True))
    assert ('names = "jgs_nearest"' in programs.lowered_text(search, x, batch)) == (backend != "xla")


@pytest.mark.slow
def test_queries_with_many_features_under_vmap(backend):
    random = np.random.default_rng(0)
    x, queries = (random.integers(-2, 3, (2, count, 64)).astype(np.float64) for count in (150, 21))
    batch, query_batch = (random.choice([-1, 0, 1], count, p=[0.1, 0.7, 0.2]) for count in (150, 21))

    def search(x, queries):
        return jgs.knn_graph(x, 70, queries=queries, batch=batch, query_batch=query_batch, backend=backend)

    with jax.enable_x64():
        graphs = jax.vmap(search)(x + 2**30, queries + 2**30)
    assert (graphs.num_sources, graphs.num_destinations) == (150, 21)
    for member in range(2):
        expected = brute_force.nearest_points(x[member], 70, queries[member], batch, query_batch, False)
        assert_finds(jax.tree.map(lambda leaf, member=member: leaf[member], graphs), expected)


@pytest.mark.slow
def test_loops_and_empty_input():
    assert_finds(jgs.knn_graph([[0], [0], [5]], 2, loop=True), np.array([[0, 1], [0, 1], [2, 0]]))
    assert_finds(jgs.knn_graph(np.zeros((0, 1)), 2, queries=[[1.0]]), np.array([[-1, -1]]))


@pytest.mark.exhaustive
def test_memory_follows_the_points(backend):
    x = jax.ShapeDtypeStruct((50_000, 8), np.float32)
    compiled = jax.jit(functools.partial(jgs.knn_graph, k=4, backend=backend)).lower(x).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 400 * len(x)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"k": 1025}, "at most 1024"),
        ({"x": np.zeros(4)}, r"\[points, dimensions\]"),
        ({"queries": np.zeros((4, 2))}, "2 dimensions, but x has 3"),
        ({"queries": np.zeros((4, 3)), "batch": [0] * 4}, "Pass query_batch"),
        ({"query_batch": [0] * 4}, "Pass query_batch"),
        ({"batch": [0] * 3}, r"batch must have shape \(4,\)"),
    ],
)
def test_refusals(change, cause):
    with pytest.raises(ValueError, match=cause):
        jgs.knn_graph(**{"x": np.zeros((4, 3)), "k": 2} | change)
