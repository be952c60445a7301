"""The values that are easy to get wrong across shards, and the ways of splitting that are refused."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import reference
import sample_graphs
from meshes import collectives, cpu_mesh, put, run
from operations import OPERATIONS, assert_close, expected_with_gradients, widen

import jgs

NAN, INF = np.nan, np.inf
GRAPH = sample_graphs.small(size=(8, 8, 32))


@pytest.fixture
def mesh():
    return cpu_mesh(edges=4)


@pytest.mark.parametrize(("reduce", "sign"), [("max", 1), ("min", -1)])
def test_extremes_across_shards(mesh, reduce, sign):
    # One line for each shard. Segment 0 has three ties on two shards, 1 only negative values, 2 a NaN on a
    # middle shard, 3 a real infinity, and 4 nothing.
    ids = np.int32([[0, 0, 2], [0, 1, 2], [0, -1, 2], [1, 3, -1]]).ravel()
    data = np.float32([[4, 4, 1], [4, -3, NAN], [1, NAN, 9], [-5, -INF, 7]]).ravel()

    def function(data, ids):
        out, pullback = jax.vjp(
            lambda data: jgs.segment_reduce(data, ids, 5, reduce, empty_value=sign * 8), data
        )
        return out, pullback(jnp.ones_like(out))[0]

    out, gradient = jax.jit(function)(put(sign * data, mesh, "edges"), put(ids, mesh, "edges"))
    assert_close(out, sign * np.array([4, -3, NAN, -INF, 8]))
    assert_close(gradient, np.array([[1 / 3, 1 / 3, 0], [1 / 3, 1, 0], [0, 0, 0], [0, 1, 0]]).ravel())


def test_softmax_across_shards(mesh):
    ids = np.int32([0, 1, 2, 3, 0, 1, 2, 3])
    data = np.float32([-1000, -INF, 0, -INF, -1000, -INF, NAN, 1000])
    out = jgs.segment_softmax(put(data, mesh, "edges"), ids, 4)
    assert_close(out, np.array([0.5, 0, NAN, 0, 0.5, 0, NAN, 1]))


@pytest.mark.parametrize(("reduce", "expected"), [("sum", [-112, 0]), ("max", [100, 0]), ("mean", [36, 0])])
def test_narrow_integers_across_shards(mesh, reduce, expected):
    data = put(np.int8([100, 100, -50, -6]), mesh, "edges")
    assert jgs.segment_reduce(data, np.zeros(4, np.int32), 2, reduce).tolist() == expected


def test_a_false_promise_on_one_shard_gives_nan(mesh):
    ids = put(np.int32([0, 0, 1, 0, 1, 1, 1, 1]), mesh, "edges")
    out = jax.jit(lambda ids: jgs.segment_reduce(jnp.ones(8), ids, 2, "max", sorted=True))(ids)
    assert np.isnan(out).all()


def test_second_derivatives_of_a_max_across_shards(mesh):
    rng = np.random.default_rng(0)
    arrays, tangents = (
        {"x": rng.normal(size=8).astype(np.float32), "edge_weight": rng.normal(size=32).astype(np.float32)}
        for _ in range(2)
    )

    def loss(arrays, edges):
        return (jgs.gather_segment_reduce(**arrays, edge_index=edges, reduce="max") ** 2).sum() / 2

    def expected_gradient(arrays):
        out, pullback = reference.gather_segment_reduce(GRAPH, **arrays, reduce="max")
        return pullback(out)

    hessian_product = jax.jit(
        lambda at, along, edges: jax.jvp(lambda at: jax.grad(loss)(at, edges), [at], [along])
    )
    _, got = hessian_product(*put((arrays, tangents), mesh), put(GRAPH.index, mesh, None, "edges"))
    assert_close(got, reference.derivative(expected_gradient, widen(arrays), widen(tangents)))


def test_a_split_graph_counts_and_loops_as_a_whole(mesh):
    graph = jgs.prepare(put(GRAPH.index, mesh, None, "edges"), 8)
    np.testing.assert_array_equal(graph.receivers, np.where(GRAPH.exists, GRAPH.receivers, -1))
    np.testing.assert_array_equal(graph.out_degree, GRAPH.T.in_degree)
    looped, x = graph.with_self_loops(), np.arange(8, dtype=np.float32)
    np.testing.assert_array_equal(looped.in_degree, GRAPH.with_self_loops().in_degree)
    expected, _ = reference.gather_segment_reduce(GRAPH.with_self_loops().T, widen(x), reduce="mean")
    assert_close(jgs.gather_segment_reduce(x, looped.T, "mean"), expected)

    @jax.shard_map(mesh=mesh, in_specs=jax.P("edges"), out_specs=jax.P())
    def inside(graph):
        return jgs.gather_segment_reduce(x, graph.T, "mean")

    assert_close(jax.jit(inside)(looped), expected)


def test_split_weights_on_a_whole_graph(mesh):
    x, weight = np.arange(8, dtype=np.float32), np.arange(32, dtype=np.float32)
    out = jgs.gather_segment_reduce(
        x, jgs.prepare(GRAPH.index, 8), "mean", edge_weight=put(weight, mesh, "edges")
    )
    assert_close(out, reference.gather_segment_reduce(GRAPH, widen(x), widen(weight), "mean")[0])


def test_automatic_sharding_is_right_and_all_gathers_unless_its_axes_are_made_explicit():
    mesh = cpu_mesh(jax.sharding.AxisType.Auto, features=4)
    x = np.arange(64, dtype=np.float32).reshape(8, 8)
    expected, _ = reference.gather_segment_reduce(GRAPH, widen(x))

    def function(x):
        return jgs.gather_segment_reduce(x, GRAPH.index)

    explicit = jax.sharding.explicit_axes(function, in_sharding=(jax.P(None, "features"),))
    for form, kinds in ((function, {"all-gather"}), (explicit, set())):
        with jax.set_mesh(mesh):
            out, compiled = run(form, put(x, mesh, None, "features"))
            report = jgs.hlo.inspect(form, put(x, mesh, None, "features"))
        flagged = [(np.prod(each.shape), each.kernel) for each in report.all_gathers]
        assert flagged == [(x.size, "jgs_cpu_sum_unsorted")] * len(kinds)
        assert ("explicit_axes" in str(report)) == bool(kinds)
        assert_close(out, expected)
        assert {one.kind for one in collectives(compiled)} == kinds


def test_inspect_does_not_flag_a_gather_that_was_asked_for(mesh):
    with jax.set_mesh(mesh):
        report = jgs.hlo.inspect(
            lambda x: jgs.gather_segment_reduce(jax.reshard(x, jax.P()), GRAPH.index),
            put(np.ones((8, 8), np.float32), mesh, None, "edges"),
        )
    assert "all-gather" in report.text and report.kernels and not report.all_gathers


@pytest.mark.parametrize("name", ["mean-E", "edge_dot"])
def test_split_edges_on_a_tall_half_table(name, mesh):
    """Its rows are gathered before they are converted, and its gradient is still rounded once."""
    op, graph = OPERATIONS[name], sample_graphs.small(size=(5000, 9, 64))
    (arrays, cotangent), function = op.draw(graph, dtype=jnp.bfloat16), op.bind(graph, "auto")
    edges = put(graph.index, mesh, None, "edges")
    with jax.set_mesh(mesh):
        out, pullback = jax.vjp(jax.jit(lambda arrays: function(arrays, edges)), arrays)
        actual = out, pullback(jax.device_put(cotangent, out.sharding))[0]
    assert_close(actual, expected_with_gradients(op, arrays, graph, cotangent), jnp.bfloat16)


def test_refusals(mesh):
    x, edges = np.ones((8, 4), np.float32), put(GRAPH.index, mesh, None, "edges")
    whole, split = jgs.prepare(GRAPH.index, 8), jgs.prepare(edges, 8)

    def inside(graph, spec):
        reduce = jax.shard_map(jgs.gather_segment_reduce, mesh=mesh, in_specs=(jax.P(), spec), out_specs=spec)
        return jax.jit(reduce)(x, put(graph, mesh, *spec))

    for call, message in [
        (lambda: jgs.gather_segment_reduce(put(x, mesh, "edges"), GRAPH.index), "node axis.*partition"),
        (
            lambda: jgs.gather_segment_reduce(put(x, mesh, None, "edges"), edges),
            "and another on its edge axis",
        ),
        (lambda: jgs.gather_segment_reduce(x, put(GRAPH.index, cpu_mesh(ends=2), "ends")), "must be whole"),
        (lambda: jgs.gather_segment_reduce(x, put(whole, mesh, "edges")), "after it was sorted"),
        (lambda: inside(whole, jax.P("edges")), "not split as it was"),
        (lambda: inside(split, jax.P()), "not split as it was"),
        (lambda: jgs.gather_segment_reduce(x, put(split, cpu_mesh(edges=2), "edges")), "as it was"),
        (lambda: jgs.gather_segment_reduce(x, jax.device_get(split)), "under the mesh that it was made on"),
        (lambda: jgs.prepare(GRAPH.index, 8, axis_name="edges"), "not an axis of an enclosing shard_map"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
