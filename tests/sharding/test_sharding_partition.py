"""`jgs.distributed.partition`: values, gradients, balance, what is exchanged, memory and refusals."""

import os
import re

import jax
import numpy as np
import pytest
import sample_graphs
from meshes import collectives, cpu_mesh, put, run
from operations import OPERATIONS, assert_close, expected_with_gradients, with_gradients
from reference import EdgeList

import jgs
from jgs.distributed import partition

NODES = 40
GRAPH = sample_graphs.small(size=(NODES, NODES, 160))
ASSIGNMENT = np.random.default_rng(0).permutation(NODES) % 8


def ring(count):
    nodes = np.arange(count, dtype=np.int32)
    return EdgeList(np.r_[nodes, nodes], np.r_[np.roll(nodes, 1), np.roll(nodes, -1)], count, count)


def check(name, graph, partitioned, backend="cpu", **sizes):
    """In shard order. Returns the compiled program."""
    op = OPERATIONS[name]
    arrays, cotangent = op.draw(graph, **sizes)
    shard = {"x": partitioned.shard_nodes, "edge_weight": partitioned.shard_edges}
    unshard = {"x": partitioned.unshard_nodes, "edge_weight": partitioned.unshard_edges}

    def function(arrays, edges):
        return jgs.gather_segment_reduce(**arrays, edge_index=edges, **op.options, backend=backend)

    placed = {name: shard[name](array) for name, array in arrays.items()}
    (out, gradients), compiled = run(with_gradients(function), placed, partitioned, shard["x"](cotangent))
    got = unshard["x"](out), {name: unshard[name](gradient) for name, gradient in gradients.items()}
    assert_close(got, expected_with_gradients(op, arrays, graph, cotangent))
    assert ("jgs_cpu_aggregate" in compiled.as_text()) == (backend == "cpu")
    return compiled


@pytest.mark.parametrize(
    ("name", "backend"), [("sum-E", "cpu"), ("mean", "cpu"), ("max-EH", "cpu"), ("min", "xla")]
)
def test_eight_shards_match_the_reference(name, backend):
    compiled = check(name, GRAPH, partition(GRAPH.index, NODES, cpu_mesh(nodes=8)), backend)
    assert {one.kind for one in collectives(compiled)} == {"collective-permute"}


def test_the_callers_assignment_is_kept():
    graph = partition(
        GRAPH.index, NODES, cpu_mesh(jax.sharding.AxisType.Auto, a=2, b=4), assignment=ASSIGNMENT
    )
    for shard, ids in enumerate(np.asarray(graph.node_ids).reshape(8, -1)):
        assert ids[ids >= 0].tolist() == np.flatnonzero(shard == ASSIGNMENT).tolist()
    check("mean-E", GRAPH, graph)


def test_the_callers_order_is_not_mistaken_for_shard_order():
    """Five nodes on each of eight shards would make both orders 40 rows long."""
    graph = partition(GRAPH.index, NODES, cpu_mesh(nodes=8), assignment=ASSIGNMENT)
    op = OPERATIONS["sum-E"]
    arrays, cotangent = op.draw(GRAPH)
    got = jax.jit(with_gradients(op.bind(GRAPH, "auto")))(arrays, graph, put(cotangent, cpu_mesh(nodes=8)))
    assert_close(got, expected_with_gradients(op, arrays, GRAPH, cotangent))


def test_only_the_rows_that_a_shard_needs_are_exchanged():
    edges = ring(64)
    graph = partition(edges.index, 64, cpu_mesh(nodes=8))
    assert (graph.num_rows, graph.halo_rows) == (64, 2)
    # One row of 3 x 5 from each neighbour, and its gradient back.
    assert collectives(check("sum", edges, graph)) == [("collective-permute", 15)] * 4


def test_shards_that_share_no_edges_exchange_nothing():
    nodes = np.arange(16, dtype=np.int32)
    pairs = EdgeList(nodes, nodes ^ 1, 16, 16)
    assert not collectives(check("sum", pairs, partition(pairs.index, 16, cpu_mesh(nodes=8))))


def test_shards_are_balanced_by_edges():
    destinations = (np.random.default_rng(0).random(20_000) ** 2 * 2_000).astype(np.int32)
    graph = partition((destinations, destinations), 2_000, cpu_mesh(nodes=8))
    counts = (np.asarray(graph.edge_ids).reshape(8, -1) >= 0).sum(1)
    assert counts.sum() == 20_000
    assert np.abs(counts - 2_500).max() <= np.bincount(destinations).max()


@pytest.mark.parametrize("num_nodes", [0, 3])
def test_no_edges_and_fewer_nodes_than_shards(num_nodes):
    graph = partition(np.zeros((2, 0), np.int32), num_nodes, cpu_mesh(nodes=8))
    out = jgs.gather_segment_reduce(np.ones((num_nodes, 2), np.float32), graph, "max", empty_value=-7)
    assert_close(out, np.full((num_nodes, 2), -7.0))


@pytest.mark.parametrize(("num_nodes", "num_edges", "width"), [(3, 0, 2), (0, 0, 2), (0, 2, 2), (3, 2, 0)])
@pytest.mark.parametrize("wrap", [jax.jit, lambda function: function], ids=["jit", "eager"])
def test_empty_arrays_move_between_the_orders(wrap, num_nodes, num_edges, width):
    graph = partition(np.full((2, num_edges), -1), num_nodes, cpu_mesh(nodes=2))
    methods = type(graph)
    nodes = wrap(methods.shard_nodes)(graph, np.ones((num_nodes, width), np.float32))
    edges = wrap(methods.shard_edges)(graph, np.ones((num_edges, width), np.float32))
    assert (nodes.shape, edges.shape) == ((graph.num_rows, width), (graph.num_edges, width))
    assert (edges.size == 0) == (num_edges * width == 0)
    assert wrap(methods.unshard_nodes)(graph, nodes).tolist() == [[1] * width] * num_nodes
    assert wrap(methods.unshard_edges)(graph, edges).tolist() == [[0] * width] * num_edges
    out = wrap(jgs.gather_segment_reduce)(nodes, graph, edge_weight=edges)
    assert out.tolist() == [[0] * width] * graph.num_rows


@pytest.mark.parametrize("axis_name", [("b", "a"), ("c", "a"), ("b", "c", "a"), ("c", "b", "a")], ids="".join)
@pytest.mark.slow
def test_mesh_axes_in_any_order(axis_name):
    graph = partition(GRAPH.index, NODES, cpu_mesh(a=2, b=2, c=2), axis_name=axis_name)
    assert graph.node_ids.sharding.spec == jax.P(axis_name)
    check("sum", GRAPH, graph)


def test_reversed_axes_of_unequal_sizes_in_the_callers_shard_map():
    mesh, spec = cpu_mesh(jax.sharding.AxisType.Auto, a=2, b=3), jax.P(("b", "a"))
    graph = partition((np.arange(6), np.roll(np.arange(6), -1)), 6, mesh, axis_name=("b", "a"))
    mapped = jax.shard_map(jgs.gather_segment_reduce, mesh=mesh, in_specs=spec, out_specs=spec)
    out = jax.jit(mapped)(graph.shard_nodes(np.arange(6, dtype=np.float32)), graph)
    assert graph.unshard_nodes(out).tolist() == [5, 0, 1, 2, 3, 4]


@pytest.mark.parametrize("kind", ["users to items", "items to users", "star", "same remainder", "ring"])
@pytest.mark.slow
def test_the_default_holds_no_more_rows_than_round_robin(kind):
    random, nodes = np.random.default_rng(0), np.arange(1000)
    users, items = random.integers(900, size=5000), random.integers(900, 1000, size=5000)
    edges = {
        "users to items": (users, items),
        "items to users": (items, users),
        "star": (nodes, 0 * nodes),
        "same remainder": (users, items // 4 * 4 + users % 4),
        "ring": ring(1000).index,
    }[kind]
    default, round_robin = (
        graph.num_rows // 4 + graph.halo_rows
        for assignment in (None, nodes % 4)
        for graph in [partition(edges, 1000, cpu_mesh(nodes=4), assignment=assignment)]
    )
    assert default <= (252 if kind == "ring" else round_robin)


def test_a_half_gradient_is_summed_over_shards_before_it_is_rounded():
    """Node 0's gradient is 80,000 from one shard and -79,936 from the other."""
    graph = partition(([0, 0, 0, 0], [1, 1, 2, 2]), 3, cpu_mesh(nodes=2), assignment=[0, 0, 1])
    x, cotangent = (graph.shard_nodes(np.float16(rows)) for rows in ([3, 0, 0], [0, 40000, -39968]))
    (out, gradient), _ = run(with_gradients(jgs.gather_segment_reduce), x, graph, cotangent)
    assert out.dtype == gradient.dtype == np.float16
    assert graph.unshard_nodes(out).tolist() == [0, 6, 6]
    assert graph.unshard_nodes(gradient).tolist() == [64, 0, 0]
    [sent] = re.findall("collective_permute.*", jax.jit(jgs.gather_segment_reduce).lower(x, graph).as_text())
    assert sent.endswith("xf16>")


def test_features_split_over_another_mesh_axis():
    mesh = cpu_mesh(nodes=4, features=2)
    graph = partition(GRAPH.index, NODES, mesh, axis_name="nodes")
    arrays, _ = OPERATIONS["mean"].draw(GRAPH, H=2)
    x = put(graph.shard_nodes(arrays["x"]), mesh, "nodes", "features")
    out, compiled = run(lambda x, graph: jgs.gather_segment_reduce(x, graph, "mean"), x, graph)
    assert_close(graph.unshard_nodes(out), OPERATIONS["mean"].expected(arrays, GRAPH)[0])
    assert {one.kind for one in collectives(compiled)} == {"collective-permute"}


def test_inside_the_callers_shard_map_and_under_vmap():
    mesh = cpu_mesh(nodes=8)
    graph = partition(GRAPH.index, NODES, mesh)
    arrays, _ = OPERATIONS["sum"].draw(GRAPH)
    each_head = jax.vmap(jgs.gather_segment_reduce, (1, None), 1)
    mapped = jax.shard_map(each_head, mesh=mesh, in_specs=jax.P("nodes"), out_specs=jax.P("nodes"))
    for function in (each_head, mapped):
        out = jax.jit(function)(graph.shard_nodes(arrays["x"]), graph)
        assert_close(graph.unshard_nodes(out), OPERATIONS["sum"].expected(arrays, GRAPH)[0])


def test_masks_and_degrees_come_back_as_they_went():
    graph = partition(GRAPH.index, NODES, cpu_mesh(nodes=8))
    mask = ASSIGNMENT > 3
    for shard in (type(graph).shard_nodes, jax.jit(type(graph).shard_nodes)):
        np.testing.assert_array_equal(graph.unshard_nodes(shard(graph, mask)), mask, strict=True)
    np.testing.assert_array_equal(graph.unshard_nodes(graph.in_degree), GRAPH.in_degree)


def test_refusals():
    mesh = cpu_mesh(nodes=8)
    graph = partition(GRAPH.index, NODES, mesh)
    x = np.ones((NODES, 8), np.float32)
    for call, message in [
        (lambda: partition(GRAPH.index, NODES, 8), "mesh must be"),
        (lambda: partition(GRAPH.index, NODES, mesh, axis_name="data"), "axis_name must name"),
        (lambda: partition(GRAPH.index.T, NODES, mesh), r"edge_index\.T"),
        (lambda: partition(GRAPH.index, NODES, mesh, assignment=ASSIGNMENT + 1), "to shard 8"),
        (lambda: partition(GRAPH.index, NODES, mesh, assignment=ASSIGNMENT[1:]), "a shard for each node"),
        (lambda: jax.jit(lambda edges: partition(edges, NODES, mesh))(GRAPH.index), "outside jit"),
        (lambda: jgs.gather_segment_reduce(x[1:], graph), "x has 39 rows"),
        (lambda: jgs.gather_segment_reduce(x, graph, edge_weight=x), "edge_weight has 40 rows"),
        (lambda: jgs.gather_segment_reduce(x, graph, num_segments=3), "num_segments is 3"),
        (lambda: jgs.gather_segment_reduce(put(x, mesh, None, "nodes"), graph), "features split"),
        (lambda: jgs.segment_sum(x, graph), "only gather_segment_reduce"),
        (lambda: jgs.gather(x, graph), "only gather_segment_reduce"),
        (lambda: graph.shard_nodes(x[1:]), "each of 40 nodes"),
        (lambda: graph.unshard_nodes(x[1:]), "rows of shard order"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            call()


def bytes_on_a_device(function, x, graph):
    """All of the graph, read or not, and what the compiled program needs besides."""
    compiled = jax.jit(function, keep_unused=True).lower(x, graph).compile()
    memory = compiled.memory_analysis()
    held = sum(leaf.addressable_shards[0].data.nbytes for leaf in jax.tree.leaves((x, graph)))
    assert memory.argument_size_in_bytes == held
    return held + memory.temp_size_in_bytes + memory.output_size_in_bytes


@pytest.mark.skipif("JGS_DATA" not in os.environ, reason="needs road-fla: set JGS_DATA")
@pytest.mark.slow
def test_road_fla_needs_under_a_quarter_of_the_memory_on_each_of_eight_devices():
    """Run with -s to see the figures in docs/sharding.md."""
    data = jgs.datasets.load("road-fla")
    x = np.zeros((data.num_nodes, 128), np.float32)
    whole = jax.device_put((x, jgs.prepare(data.edge_index, data.num_nodes)), jax.devices("cpu")[0])
    graph = partition(data.edge_index, data.num_nodes, cpu_mesh(nodes=8))
    parts = graph.shard_nodes(x), graph
    print(
        f"\n{graph.num_rows // 8} rows, {graph.num_edges // 8} edges and {graph.halo_rows} halo rows a shard"
    )

    def with_gradient(x, graph):
        return jax.grad(lambda x: (jgs.gather_segment_reduce(x, graph) ** 2).sum())(x)

    for function in (jgs.gather_segment_reduce, with_gradient):
        one, each = bytes_on_a_device(function, *whole), bytes_on_a_device(function, *parts)
        print(f"{function.__name__}: {one / 1e6:.1f} MB on one device, {each / 1e6:.1f} MB on each of 8")
        assert each < one / 4
