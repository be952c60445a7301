"""`optimize` changes how the kernels go through a graph, and nothing else."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import programs
import pytest
import scipy.sparse
from numpy.testing import assert_array_equal
from operations import OPERATIONS, assert_close, expected_with_gradients, with_gradients
from reference import EdgeList

import jgs
from jgs._backends.gpu import backend as gpu
from jgs._backends.gpu import optimize as on_gpu
from jgs._backends.gpu import sharing
from jgs._structure import as_array

ON_GPU = ("pallas", "pallas_interpret", "triton")


@pytest.fixture(autouse=True)
def small_graphs_share_their_sources(monkeypatch):
    monkeypatch.setattr(gpu, "_FEWEST_SHARED", 0)
    monkeypatch.setattr(sharing, "_ROW_COST", 4)


def shuffled(senders, receivers, counts):
    """With the edges and the nodes in a random order, and some padding."""
    rng = np.random.default_rng(0)
    ends = [rng.permutation(count)[end] for end, count in zip((senders, receivers), counts, strict=True)]
    order = rng.permutation(len(senders) + 2)
    ends = np.append(ends[0], [-1, 0])[order], np.append(ends[1], [0, counts[1]])[order]
    return EdgeList(*map(np.int32, ends), *counts)


@functools.cache
def dense():
    """Two blocks of like rows, a few stray and repeated edges, a hub, and empty rows."""
    rng = np.random.default_rng(0)
    has = rng.random((75, 150)) < 0.03
    has[:40, :90] |= rng.random((40, 90)) < 0.8
    has[40:70, 70:] |= rng.random((30, 80)) < 0.9
    has[72:] = False
    receivers, senders = np.nonzero(has)
    senders = np.concatenate([senders, senders[::9], rng.integers(150, size=900)])
    return shuffled(senders, np.concatenate([receivers, receivers[::9], np.full(900, 3)]), (150, 75))


@functools.cache
def clustered():
    """Communities of 50 nodes, and a row that the CPU cuts into pieces."""
    rng = np.random.default_rng(0)
    receivers = rng.integers(7_000, size=50_000)
    senders = np.append(receivers // 50 * 50 + rng.integers(50, size=50_000), np.full(4_500, 9))
    return shuffled(senders, np.append(receivers, np.full(4_500, 8)), (7_000, 7_100))


def prepare(graph):
    return jgs.prepare(graph.index, (graph.num_sources, graph.num_destinations))


@functools.cache
def with_shared_sources(backend):
    return jgs.optimize(prepare(dense()), backend=backend if backend in ON_GPU else "pallas_interpret")


@pytest.mark.parametrize("name, width", [("sum", 16), ("mean", 50), ("max", 16), ("sum-E", 16)])
def test_shared_sources(name, width, backend):
    op, optimized = OPERATIONS[name], with_shared_sources(backend)
    arrays, cotangent = op.draw(dense(), H=1, D=width)
    function = with_gradients(op.bind(dense(), backend))
    expected = expected_with_gradients(op, arrays, dense(), cotangent)
    assert_close(jax.jit(function)(arrays, optimized, cotangent), expected)
    if backend in ON_GPU:
        kernels = programs.kernel_names(
            programs.lowered_text(function, arrays, optimized, cotangent), backend
        )
        assert ("shared_sources" in kernels) == (name in ("sum", "mean"))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
def test_extreme_values_reach_only_their_neighbours(dtype, backend):
    graph = dense()
    x = np.random.default_rng(1).integers(-3, 4, (150, 16)).astype(np.float32)
    x[0, 0], x[1, 1], x[2, 2], x[3, 2] = np.nan, np.inf, np.inf, -np.inf
    if dtype == "float32":
        x[:, 4], x[:, 5] = 0, 0
        x[4, 4], x[5, 5] = 1 + 2.0**-22, 1e-30  # The first needs all three parts.
    expected = np.zeros((75, 16))
    with np.errstate(invalid="ignore"):
        np.add.at(expected, graph.receivers[graph.exists], x[graph.senders[graph.exists]])
    assert 0 < np.isnan(expected[:, 0]).sum() < 60
    for columns in (slice(None), np.arange(16).clip(3)):
        found = jgs.gather_segment_reduce(
            x[:, columns].astype(dtype), with_shared_sources(backend), backend=backend
        )
        np.testing.assert_allclose(
            np.float64(found), np.float64(expected[:, columns].astype(dtype)), rtol=1.5e-7
        )


@pytest.mark.thorough
@pytest.mark.parametrize(
    "name, dtype, width", [("sum", "float32", 40), ("mean-E", "bfloat16", 9), ("max", "float32", 1)]
)
@pytest.mark.slow
def test_another_order_of_the_rows_keeps_the_bits(name, dtype, width, backend, monkeypatch):
    monkeypatch.setattr(on_gpu, "_FEWEST_SOURCES", 0)
    monkeypatch.setattr(sharing, "CANDIDATES", 1_000)
    op, graph = OPERATIONS[name], prepare(clustered())
    optimized = jgs.optimize(graph, backend=backend)
    for before, after in ((graph._edges, optimized._edges), (graph._edges.T, optimized._edges.T)):
        old, new = (as_array(each.ordering.schedule.target) for each in (before, after))
        assert jnp.array_equal(old[: len(new)], new) != (backend in ON_GPU)
        assert (after.ordering.visit is not None) == (backend == "cpu")
    arrays, cotangent = op.draw(clustered(), dtype=jnp.dtype(dtype), H=1, D=width)
    function = jax.jit(with_gradients(op.bind(clustered(), backend)))
    found, expected = (function(arrays, each, cotangent) for each in (optimized, graph))
    jax.tree.map(lambda one, other: assert_array_equal(np.float32(one), np.float32(other)), found, expected)


@pytest.mark.slow
def test_a_mesh_is_put_in_order_and_a_random_graph_is_left():
    nodes = np.arange(90 * 90).reshape(90, 90)
    senders = np.concatenate([np.roll(nodes, step, axis).ravel() for step in (1, -1) for axis in (0, 1)])
    mesh = prepare(shuffled(senders, np.tile(nodes.ravel(), 4), (8_100, 8_100)))
    assert jgs.optimize(mesh, backend="cpu")._edges.ordering.visit is not None
    random = jgs.prepare(np.random.default_rng(0).integers(5_000, size=(2, 200_000)), 5_000)
    assert jax.tree.structure(jgs.optimize(random, backend="cpu")) == jax.tree.structure(random)
    # For a GPU, the schedule only loses the entries at its end that stand for no run.
    before, after = random._edges, jgs.optimize(random, backend="pallas_interpret")._edges
    for old, new in ((before.ordering, after.ordering), (before.T.ordering, after.T.ordering)):
        assert new.visit is None and new.shared is None
        is_run = as_array(old.schedule.target) != -1
        for name in ("first", "count", "target"):
            was, now = (as_array(getattr(each.schedule, name)) for each in (old, new))
            np.testing.assert_array_equal(now, was[is_run])


@pytest.mark.parametrize(("unknowns", "is_shared"), [(5, False), (16, True)])
def test_short_rows_share_no_sources_however_alike_they_are(unknowns, is_shared, monkeypatch):
    """A finite-element mesh of quadrilaterals has nine edges in a row for each unknown of a point."""
    monkeypatch.undo()
    line = scipy.sparse.diags_array([1.0, 1.0, 1.0], offsets=[-1, 0, 1], shape=(16, 16))
    mesh = scipy.sparse.kron(scipy.sparse.kron(line, line, "csr"), np.ones((unknowns, unknowns)), "csr")
    assert (sharing.plan(mesh.astype(bool), None) is not None) == is_shared


@pytest.mark.parametrize("backend", ["cpu", "pallas_interpret"], indirect=True)
@pytest.mark.slow
def test_the_result_goes_wherever_a_graph_does(backend):
    edges = clustered().index if backend == "cpu" else dense().index
    edges = edges[:, (edges.max(0) < 7_000) & (edges.min(0) >= 0)]
    count = int(edges.max()) + 1
    graph = jgs.prepare(edges[:, np.argsort(edges[1])], count, sorted=True)
    optimized = jgs.optimize(jgs.optimize(graph, backend=backend), backend=backend)
    assert optimized._edges.ordering.visit or optimized._edges.ordering.shared
    assert len(jax.tree.leaves(optimized)) <= 8
    x = np.random.default_rng(0).integers(-9, 9, (2, count, 8)).astype(np.float32)

    @jax.jit
    def use(graph):
        reduce = functools.partial(jgs.gather_segment_reduce, backend=backend)
        return (
            (graph.senders, graph.receivers, graph.in_degree, graph.out_degree),
            jax.vmap(reduce, (0, None))(x, graph.T),
            jax.vmap(reduce)(x, jax.tree.map(lambda leaf: jnp.stack([leaf] * 2), graph)),
            reduce(x[0], graph.with_self_loops()),
            jgs.sample_neighbors(jax.random.key(0), graph, jnp.arange(4), [2]).edge_ids,
        )

    jax.tree.map(assert_array_equal, use(optimized), use(graph))


@pytest.mark.parametrize("edges, nodes", [(0, 0), (0, 5_000), (3, 5_000)])
def test_graphs_of_nothing_but_padding(edges, nodes):
    graph = jgs.optimize(jgs.prepare(np.full((2, edges), -1), nodes))
    assert_array_equal(jgs.gather_segment_reduce(jnp.ones(nodes), graph), np.zeros(nodes))


def test_refusals():
    graph = prepare(dense())
    with pytest.raises(TypeError, match=r"takes a Graph from jgs\.prepare, but got a ndarray"):
        jgs.optimize(dense().index)
    with pytest.raises(TypeError, match="outside jit"):
        jax.jit(jgs.optimize)(graph)
    with pytest.raises(ValueError, match="batch of graphs"):
        jgs.optimize(jax.tree.map(lambda leaf: leaf[None], graph))
    with pytest.raises(ValueError, match="Unknown backend"):
        jgs.optimize(graph, backend="cuda")
