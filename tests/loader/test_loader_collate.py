"""`collate`, `Batch` and `to_dense`."""

import collections
import pickle
import types

import jax
import jax.numpy as jnp
import numpy as np
import programs
import pytest
import small_graphs
from numpy.testing import assert_allclose, assert_array_equal

import jgs
from jgs.datasets import Dataset
from jgs.loader import collate, from_dense, to_dense

PAIR = {"x": np.ones((2, 3), np.float32), "edge_index": np.array([[0], [1]]), "y": 1}


def assert_same(got, wanted):
    assert jax.tree.structure(got) == jax.tree.structure(wanted)
    for a, b in zip(jax.tree.leaves(got), jax.tree.leaves(wanted), strict=True):
        assert type(a) is np.ndarray
        assert_array_equal(a, np.asarray(b), strict=True)


@pytest.mark.parametrize(
    ("nodes", "edges", "symmetric"),
    [
        (0, 0, False),
        (4, 0, False),
        (9, 20, False),
        (255, 3000, False),
        (256, 900, True),
        (70_000, 9000, False),
    ],
)
def test_the_graph_is_that_of_prepare(nodes, edges, symmetric):
    for seed in range(3):
        random = np.random.default_rng(seed)
        # The power makes rows of every length, up to hubs of more than 32 pieces.
        edge_index = (nodes * random.random((2, edges)) ** (1 + 7 * seed)).astype(np.int32)
        edge_index[seed % 2, random.random(edges) < 0.1] = -1
        edge_index = np.hstack([edge_index, edge_index[::-1]]) if symmetric else edge_index
        batch = collate([{"edge_index": edge_index, "num_nodes": nodes}])
        assert_same(batch.graph, jgs.prepare(edge_index, nodes))


def test_values_and_padding():
    graphs = small_graphs.make(12)
    batch = collate(graphs, num_nodes=90, num_edges=200, num_graphs=14)
    node = edge = 0
    for position, graph in enumerate(graphs):
        nodes, edges = slice(node, node + len(graph["x"])), slice(edge, edge + len(graph["edge_attr"]))
        assert_array_equal(batch.x[nodes], graph["x"], strict=True)
        assert_array_equal(batch.edge_attr[edges], graph["edge_attr"], strict=True)
        assert_array_equal(batch.edge_index[:, edges], graph["edge_index"] + node)
        assert (batch.batch[nodes] == position).all()
        node, edge = nodes.stop, edges.stop
    assert batch.y.tolist() == [*range(12), 0, 0] and batch.num_graphs == 14
    assert not batch.x[node:].any() and not batch.edge_attr[edge:].any()
    assert (batch.batch[node:] == -1).all() and (batch.edge_index[:, edge:] == -1).all()
    for mask, real, size in (
        (batch.node_mask, node, 90),
        (batch.edge_mask, edge, 200),
        (batch.graph_mask, 12, 14),
    ):
        assert_array_equal(mask, np.arange(size) < real, strict=True)
    assert collate(graphs).x.shape == (node, 3) and collate(graphs).edge_index.shape == (2, edge)


def test_a_batch_runs_on_every_back_end(backend):
    graphs = small_graphs.make(6)
    batch = collate(graphs, num_nodes=50, num_edges=100)
    got = jax.jit(lambda b: jgs.gather_segment_reduce(b.x, b.graph, backend=backend) * b.x)(batch)
    pooled = [np.asarray(got)[batch.batch == position].sum(0) for position in range(6)]
    assert_allclose(pooled, list(map(small_graphs.pooled_messages, graphs)), atol=1e-4)


def test_a_step_has_no_sort():
    def loss(x, batch, edges):
        x = jgs.gather_segment_reduce(x, edges)
        return jgs.segment_sum(x, batch.batch, batch.num_graphs, indices_are_sorted=True).sum()

    def sorts(edges_of):
        step = jax.jit(lambda batch: jax.value_and_grad(loss)(batch.x, batch, edges_of(batch)))
        text = step.lower(collate(small_graphs.make(6), num_nodes=50)).as_text()
        return any(mark in text for mark in ("stablehlo.sort", "_order", "jgs_sort"))

    assert not sorts(lambda batch: batch.graph.with_self_loops())
    assert sorts(lambda batch: batch.edge_index)


@pytest.mark.parametrize("reduce", ["sum", "mean", "max"])
def test_the_pools_leave_out_padding(reduce):
    pytest.importorskip("flax.nnx", exc_type=ImportError)
    graphs, pool = small_graphs.make(12), getattr(jgs.nn, f"global_{reduce}_pool")
    batch = collate(graphs, num_nodes=90, num_graphs=13)
    batch.x = np.where(batch.node_mask[:, None], batch.x, np.nan)
    wanted = [getattr(np, reduce)(g["x"].astype(float), 0) if len(g["x"]) else [0] * 3 for g in graphs]
    assert_allclose(jax.jit(lambda b: pool(b.x, b.batch, b.num_graphs))(batch), [*wanted, [0] * 3], atol=1e-5)


def test_objects_and_jraph_are_read_like_dictionaries():
    jraph = pytest.importorskip("jraph")
    graphs = small_graphs.make(5)

    def as_tuple(g):
        sources, destinations = g["edge_index"]
        counts = np.array([len(g["x"])]), np.array([len(sources)])
        return jraph.GraphsTuple(g["x"], g["edge_attr"], destinations, sources, g["y"], *counts)

    for convert in (
        as_tuple,
        lambda g: types.SimpleNamespace(**g),
        lambda g: Dataset(num_nodes=len(g["x"]), **g),
    ):
        assert_same(collate(list(map(convert, graphs))), collate(graphs))
    nested = [as_tuple(g)._replace(nodes={"h": g["x"], "none": None}) for g in graphs]
    assert_same(collate(nested).x, {"h": collate(graphs).x})
    with pytest.raises(ValueError, match="graph 0: this GraphsTuple holds 2 graphs"):
        collate([jraph.batch_np([as_tuple(graphs[0])] * 2)])


Parts = collections.namedtuple("Parts", "scalars vectors")


@pytest.mark.parametrize(
    "pack",
    [lambda *arrays: arrays, Parts, lambda a, b: {"p": (a, {"q": b}, None)}, lambda a, b: [{"p": a}, b]],
)
def test_a_pytree_is_batched_leaf_by_leaf(pack):
    a, b = np.float32([[1], [2]]), np.int8([[3], [4]])  # as many leaves as nodes
    batch = collate([PAIR | {"x": pack(a, b)}, PAIR | {"x": pack(-a, -b)}], num_nodes=5)
    assert_same(batch.x, pack(np.float32([[1], [2], [-1], [-2], [0]]), np.int8([[3], [4], [-3], [-4], [0]])))
    with pytest.raises(ValueError, match=r"graph 1: its x is .* but that of earlier graphs"):
        collate([PAIR | {"x": pack(a, b)}, PAIR | {"x": (a, b, b)}])


def test_numbers_and_lists_of_rows_are_one_array():
    ends = np.array([0]), np.array([1])
    graph = {"x": [np.ones(3), np.zeros(3)], "edge_index": ends, "pairs": ends, "y": (1, np.float32(2))}
    batch = collate([graph, graph], index_fields="pairs")
    assert batch.x.shape == (4, 3) and batch.y.tolist() == [[1, 2]] * 2
    assert batch.pairs.tolist() == batch.edge_index.tolist() == [[0, 2], [1, 3]]


def test_a_list_in_a_graphs_tuple_is_a_pytree():
    jraph = pytest.importorskip("jraph")
    nodes, one = [np.array([1, 2]), np.array([3, 4])], np.array([1])
    graph = jraph.GraphsTuple(nodes, None, one, one - 1, None, 2 * one, one)
    assert_same(collate([graph, graph]).x, [np.array([1, 2, 1, 2]), np.array([3, 4, 3, 4])])
    with pytest.raises(ValueError, match="n_edge is 0, but there are 1 senders"):
        collate([graph._replace(n_edge=one - 1)])


@pytest.mark.parametrize(("count", "sizes"), [(2, {}), (1, {"num_nodes": 3}), (1, {"num_graphs": 2})])
def test_a_batch_is_not_taken_for_a_graph(count, sizes):
    with pytest.raises(ValueError, match="graph 1: it is a batch already"):
        collate([PAIR, collate([PAIR] * count, **sizes)])


def test_a_field_that_was_left_out_names_the_remedy():
    batch = pickle.loads(pickle.dumps(collate([PAIR | {"forces": np.ones((2, 3))}])))
    with pytest.raises(AttributeError, match=r"node_fields=\('forces',\)"):
        _ = batch.forces


@pytest.mark.parametrize("dtype", ["bfloat16", "float8_e4m3fn", "float16"])
def test_tensors_keep_their_type(dtype):
    torch = pytest.importorskip("torch")
    x = torch.tensor([[1.5], [-3]], dtype=getattr(torch, dtype), requires_grad=True)
    wanted = np.array([[1.5], [-3]], jnp.dtype(dtype))
    assert_same(collate([PAIR | {"x": x, "pos": (x, x)}]).pos, (wanted, wanted))
    assert_array_equal(collate([PAIR | {"x": x}]).x, wanted, strict=True)
    assert_array_equal(to_dense(x, [0, 0], 1, 2)[0][0], wanted, strict=True)
    assert_array_equal(collate([PAIR | {"x": list(x)}]).x, wanted, strict=True)
    if dtype == "bfloat16":
        assert_array_equal(jgs.gather(x, [1, 0]), wanted[::-1], strict=True)


def test_named_fields():
    graph = {
        "num_nodes": 2,
        "edge_index": [[0], [1]],
        "y": [7, 8],
        "parent": [-1, 0],
        "root": 1,
        "face": [[0], [1], [1]],
        "color_index": [1],
        "unnamed": "text",
    }
    single = graph | {
        "num_nodes": 1,
        "edge_index": [[0], [0]],
        "y": [9],
        "parent": [0],
        "root": 0,
        "face": [],
    }
    batch = collate(
        [single, graph, graph],
        num_nodes=6,
        num_graphs=4,
        node_fields=("y", "parent"),
        edge_fields="color_index",
        graph_fields=("root",),
        index_fields={"parent": None, "root": None, "face": 3},
    )
    assert batch.y.tolist() == [9, 7, 8, 7, 8, 0]
    assert batch.parent.tolist() == [0, -1, 1, -1, 3, -1]
    assert batch.root.tolist() == [0, 2, 4, -1]
    assert batch.face.tolist() == [[1, 3, -1], [2, 4, -1], [2, 4, -1]]
    assert batch.color_index.tolist() == [1, 1, 1]
    assert not hasattr(batch, "unnamed") and not hasattr(batch, "x")


@pytest.mark.parametrize(
    ("given", "wanted"), [((), ()), ((1,), ()), ((4,), (4,)), ((1, 4), (4,)), ((1, 1), (1,))]
)
def test_a_graph_field_loses_a_leading_one(given, wanted):
    assert collate([PAIR | {"y": np.ones(given)}] * 2).y.shape == (2, *wanted)


def test_empty_arrays_change_no_type():
    full = PAIR | {"x": np.ones((2, 3), jnp.bfloat16), "edge_attr": np.ones((1, 2), np.int8)}
    empty = {"x": [], "edge_index": np.zeros((0, 2)), "edge_attr": np.zeros((0, 7)), "y": 0}
    batch = collate([empty, full, empty])
    assert (batch.x.dtype, batch.edge_attr.dtype, batch.edge_index.dtype) == (jnp.bfloat16, np.int8, np.int32)
    assert (
        batch.edge_attr.shape == (1, 2) and batch.batch.tolist() == [1, 1] and batch.y.tolist() == [0, 1, 0]
    )


def test_input_padding_stays_padding():
    graph = PAIR | {"edge_index": np.array([[-1, 0, 1], [1, 1, -1]]), "edge_weight": np.array([np.nan, 2, 3])}
    batch = collate([graph, graph])
    assert batch.edge_index.tolist() == [[-1, 0, -1, -1, 2, -1], [-1, 1, -1, -1, 3, -1]]
    assert (
        batch.edge_mask.tolist() == [False, True, False] * 2 and batch.edge_weight.tolist() == [0, 2, 0] * 2
    )
    assert graph["edge_index"][1, 0] == 1 and graph["edge_weight"][2] == 3


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"y": None}, "it has no y, but graph 0 has"),
        ({"x": None}, "it has neither x nor num_nodes"),
        ({"x": np.ones((2, 4))}, r"its x has rows of shape \(4,\), but that of graph 0 has \(3,\)"),
        ({"y": [1, 2]}, "its y .* pass node_fields"),
        ({"num_nodes": 3}, "x has 2 rows, but there are 3 nodes"),
        ({"edge_attr": np.ones(2)}, "edge_attr has 2 rows, but there are 1 edges"),
        ({"edge_index": [[0], [2]]}, "its edge_index holds 2, out of range for 2 nodes"),
        ({"edge_index": [[-2], [0]]}, "its edge_index holds -2"),
        ({"edge_index": [[2**32], [0]]}, "its edge_index holds 4294967296"),
        ({"edge_index": [[0, 1]]}, r"edge_index must have shape \[2, E\]"),
        ({"edge_index": [[0.0], [1.0]]}, "edge_index must hold integers"),
        ({"y": "active"}, "y must be an array of numbers"),
    ],
)
def test_a_faulty_graph_is_named(change, message):
    graphs = [PAIR, PAIR | {"edge_index": []}, PAIR | change, PAIR]
    for function in (collate, lambda graphs: jgs.loader.DataLoader(graphs, 2, shuffle=True)):
        with pytest.raises((ValueError, TypeError), match=f"graph 2: {message}"):
            function(graphs)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (
            {"num_nodes": 3, "num_edges": 1},
            "num_nodes is 3, but they need 4; num_edges is 1, but they need 2",
        ),
        ({"num_graphs": 1}, "num_graphs is 1, but they need 2"),
        ({"node_fields": ["charge"]}, "graph 0: this dict has no charge"),
        ({"node_fields": ["batch"]}, "keeps the name 'batch'"),
        ({"node_fields": ["y"], "edge_fields": ["y"]}, "'y' is in two"),
    ],
)
def test_faulty_options(options, message):
    with pytest.raises(ValueError, match=message):
        collate([PAIR, PAIR], **options)


def test_concatenated_batches_have_no_graph():
    with pytest.raises(ValueError, match="Stack batches"):
        _ = jax.tree.map(lambda leaf: np.concatenate([leaf, leaf]), collate([PAIR])).graph


def test_to_dense():
    x, ids = np.arange(1.0, 8.0)[:, None], np.array([2, 0, -1, 0, 0, 2, 4])
    dense, mask = to_dense(x, ids, 4, 3)
    assert dense[..., 0].tolist() == [[2, 4, 5], [0, 0, 0], [1, 6, 0], [0, 0, 0]]
    assert_array_equal(mask, dense[..., 0] > 0)
    with pytest.raises(ValueError, match="Graph 0 has 3 nodes, but max_nodes is 2"):
        to_dense(x, ids, 4, 2)
    assert jax.grad(lambda x: to_dense(x, ids, 4, 3)[0].sum())(x)[:, 0].tolist() == [1, 1, 0, 1, 1, 1, 0]
    assert not to_dense(x[:0], ids[:0], 2, 2)[1].any()


def test_from_dense():
    dense, ids = np.arange(1.0, 13.0).reshape(4, 3, 1), np.array([2, 0, -1, 0, 0, 2, 4])
    assert from_dense(dense, ids)[:, 0].tolist() == [7, 1, 0, 2, 3, 8, 0]
    gradient = jax.grad(lambda dense: from_dense(dense, ids).sum())(dense)
    assert gradient[..., 0].tolist() == [[1, 1, 1], [0, 0, 0], [1, 1, 0], [0, 0, 0]]
    assert from_dense(dense, ids[:0]).shape == (0, 1)
    with pytest.raises(ValueError, match="Graph 0 has 3 nodes, but max_nodes is 2"):
        from_dense(dense[:, :2], ids)


@pytest.mark.parametrize("is_sorted", [False, True])
def test_under_jit_a_graph_that_is_too_large_is_not_cut_off(is_sorted):
    @jax.jit
    def both_ways(x, ids):
        dense, mask = to_dense(x, ids, 3, 2, sorted=is_sorted)
        return dense, mask, from_dense(jnp.ones_like(dense), ids, sorted=is_sorted)

    x, ids, nan = np.arange(1, 6), np.array([0, 2, 2, 2, -1]), np.nan
    dense, mask, back = both_ways(np.float32(x), ids)
    assert_array_equal(dense, [[1, 0], [0, 0], [nan, nan]])
    assert_array_equal(back, [1, nan, nan, nan, 0])
    assert mask.sum(1).tolist() == [1, 0, 2]  # A masked mean must not hide the NaN.
    dense, mask, back = both_ways(x, ids)
    assert mask.sum(1).tolist() == [1, 0, 0] and not dense[2].any() and back.tolist() == [1, 0, 0, 0, 0]


def test_to_dense_of_a_sorted_batch_sorts_nothing():
    def dense(x, ids):
        return to_dense(x, ids, 4, 3, sorted=True)

    x, ids = np.arange(1.0, 7.0), np.array([0, 0, 0, 2, -1, -1])
    assert jax.jit(dense)(x, ids)[0].tolist() == [[1, 2, 3], [0, 0, 0], [4, 0, 0], [0, 0, 0]]
    assert programs.count_edge_sorts(dense, x, ids, num_edges=6) == 0
    with pytest.raises(ValueError, match="batch is said to be sorted"):
        dense(x, ids[::-1])
    values, mask = jax.jit(dense)(x, ids[::-1])
    assert np.isnan(values).all() and not mask.any()


def test_a_saved_export_takes_a_batch():
    pytest.importorskip("flatbuffers")
    step = jax.jit(lambda batch: jgs.gather_segment_reduce(batch.x, batch.graph)[:, 0])
    one, two = (collate([PAIR] * count, num_nodes=4, num_edges=40, num_graphs=2) for count in (1, 2))
    saved = jax.export.export(step, disabled_checks=jgs.export_safety_checks())(one).serialize()
    assert jax.export.deserialize(saved).call(two).tolist() == [0, 1, 0, 1]


def test_against_pyg():
    torch, pyg = pytest.importorskip("torch"), pytest.importorskip("torch_geometric")
    graphs = [pyg.data.Data(**{k: torch.tensor(v) for k, v in g.items()}) for g in small_graphs.make(12)]
    batch, wanted = collate(graphs), pyg.data.Batch.from_data_list(graphs)
    for name in ("x", "edge_index", "edge_attr", "y", "batch"):
        assert_array_equal(getattr(batch, name), wanted[name].numpy())
    with pytest.raises(ValueError, match="graph 0: it is a batch already"):
        collate([wanted])
    dense = pyg.utils.to_dense_batch(wanted.x, wanted.batch, max_num_nodes=9, batch_size=12)
    for got, expected in zip(to_dense(batch.x, batch.batch, 12, 9), dense, strict=True):
        assert_array_equal(got, expected.numpy())
