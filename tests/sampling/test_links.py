"""`Graph.find_edges`, `sample_negatives` and `to_undirected`, against the edge list in NumPy."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jgs

KEY, SOURCES, DESTINATIONS = jax.random.key(0), 9, 7
# Source 7 has every destination and source 8 has none. There are duplicates, and padding in the middle.
EDGES = np.hstack([np.random.default_rng(0).integers(-1, 7, (2, 45)), [[7] * 7, range(7)]])
FORMS = {
    "shuffled": lambda: jgs.prepare(EDGES, (SOURCES, DESTINATIONS)),
    "promised": lambda: jgs.prepare(EDGES[:, EDGES[1].argsort()], (SOURCES, DESTINATIONS), sorted=True),
    "looped and reversed": lambda: jgs.prepare(EDGES, SOURCES).with_self_loops().T,
    "empty": lambda: jgs.prepare(EDGES[:, :0], (SOURCES, DESTINATIONS)),
}


@pytest.fixture(
    scope="module",
    params=[
        *list(FORMS)[:1],
        *(pytest.param(name, marks=pytest.mark.exhaustive) for name in list(FORMS)[1:]),
    ],
)
def graph(request):
    return FORMS[request.param]()


def columns(graph):
    pairs = list(zip(graph.senders.tolist(), graph.receivers.tolist(), strict=True))
    return {pair: pairs.index(pair) for pair in pairs if min(pair) >= 0}


def test_find_edges_gives_the_first_column(graph):
    pairs, first = np.mgrid[-1:11, -1:11].reshape(2, -1), columns(graph)
    assert graph.find_edges(pairs).tolist() == [first.get(tuple(pair), -1) for pair in pairs.T.tolist()]


def test_negatives_are_uniform_among_the_others(graph):
    sources = np.arange(-1, SOURCES)
    assert_uniform(np.asarray(jgs.sample_negatives(KEY, graph, sources, 4000)), graph, sources)


def assert_uniform(drawn, graph, sources):
    draws, edges = drawn.shape[1], columns(graph)
    for source, row in zip(sources, drawn, strict=True):
        others = [end for end in range(graph.num_destinations) if source >= 0 and (source, end) not in edges]
        values, counts = np.unique(row, return_counts=True)
        assert values.tolist() == (others or [-1])
        assert abs(counts - draws / len(values)).max() < 4 * (draws / len(values)) ** 0.5


@pytest.mark.slow
def test_a_few_pairs_among_many_edges():
    """Nodes 0 and 1 are hubs on both sides, and source 0 has every destination."""
    random, count = np.random.default_rng(0), 40
    ends = (random.random((2, 3000)) ** 6 * count).astype(int) - (random.random((2, 3000)) < 0.02)
    ends = np.hstack([ends, [[0] * count, range(count)]])
    graph = jgs.prepare(ends[:, ends[1].argsort()], count, sorted=True)
    first = columns(graph)
    for pairs in np.zeros((2, 8), int), *random.integers(-1, 12, (20, 2, 8)):
        assert graph.find_edges(pairs).tolist() == [first.get(tuple(pair), -1) for pair in pairs.T.tolist()]

    sources = np.array([-1, 0, 1, 2, 30])
    drawn = np.hstack([jgs.sample_negatives(key, graph, sources, 6) for key in jax.random.split(KEY, 100)])
    assert_uniform(drawn, graph, sources)


@pytest.mark.exhaustive
@pytest.mark.parametrize("count", [2, 100])
def test_each_device_asks_for_its_own_pairs(count):
    mesh = jax.make_mesh((2,), ("data",), devices=jax.devices("cpu")[:2])
    ring = np.stack([np.arange(200), np.roll(np.arange(200), 1)])

    def ask(ring, sources):
        graph = jgs.prepare(ring, 200)
        others = jgs.sample_negatives(KEY, graph, sources, 1)[:, 0]
        return graph.find_edges((sources, sources - 1)), graph.find_edges((sources, others))

    sources = jax.device_put(np.arange(count) + 1, jax.NamedSharding(mesh, jax.P("data")))
    specs = {"in_specs": (jax.P(), jax.P("data")), "out_specs": jax.P("data")}
    found, missed = jax.jit(jax.shard_map(ask, mesh=mesh, **specs))(ring, sources)
    assert found.tolist() == sources.tolist() and missed.tolist() == [-1] * count


@pytest.mark.slow
def test_both_work_under_jit_and_vmap():
    def draw_and_find(graph, key, sources):
        negatives = jgs.sample_negatives(key, graph, sources, 1)[:, 0]
        return negatives, graph.find_edges((sources, negatives)), graph.find_edges((sources, sources))

    graph, sources = FORMS["shuffled"](), np.arange(6).reshape(2, 3)
    batched = jax.jit(jax.vmap(draw_and_find, (None, 0, 0)))
    negatives, found, loops = batched(graph, jax.random.split(KEY), sources)
    assert (negatives >= 0).all() and (found == -1).all()
    assert loops.ravel().tolist() == [columns(graph).get((node, node), -1) for node in range(6)]


def test_to_undirected_leaves_out_padding():
    edges, weights = jgs.to_undirected([[2, -1, 1, 0], [0, 1, 1, 2]], np.array([1, 9, 3, 4]), "mean")
    assert (edges.tolist(), weights.tolist()) == ([[0, 1, 2], [2, 1, 0]], [2.5, 3, 2.5])
    edges, weights = jgs.to_undirected(EDGES[:, :0], np.ones((0, 3)))
    assert (edges.shape, weights.shape) == ((2, 0), (0, 3))


@pytest.mark.parametrize("reduce", ["sum", "mean", "max", "min"])
def test_to_undirected_is_that_of_pyg(reduce):
    utils, torch = pytest.importorskip("torch_geometric.utils"), pytest.importorskip("torch")
    edges, values = torch.tensor(abs(EDGES)), torch.tensor(np.random.default_rng(0).normal(size=(52, 2)))
    ours, theirs = jgs.to_undirected(edges, values, reduce), utils.to_undirected(edges, values, reduce=reduce)
    assert_array_equal(ours[0], theirs[0])
    assert_allclose(ours[1], theirs[1])
    assert_array_equal(jgs.to_undirected(edges), theirs[0])


def test_refusals():
    with pytest.raises(ValueError, match=r"pairs must have shape \[2, E\].*pairs.T"):
        FORMS["shuffled"]().find_edges(EDGES.T)
    with pytest.raises(TypeError, match=r"Call jgs\.prepare"):
        jgs.sample_negatives(KEY, EDGES, [0], 1)
    with pytest.raises(ValueError, match="count must be at least 0"):
        jgs.sample_negatives(KEY, FORMS["shuffled"](), [0], -1)
    with pytest.raises(ValueError, match="a row for each of 52 edges"):
        jgs.to_undirected(EDGES, np.ones(3))
    with pytest.raises(TypeError, match="outside jit"):
        jax.eval_shape(jgs.to_undirected, EDGES)
