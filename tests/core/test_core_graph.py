"""`prepare`, `Graph` and `check_edges`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import sample_graphs
import scipy.sparse
from jax.experimental import sparse
from numpy.testing import assert_array_equal
from operations import assert_close, each_operation, expected_with_gradients, with_gradients
from reference import EdgeList

import jgs

pytestmark = pytest.mark.usefixtures("strict_promotion")

GRAPH = sample_graphs.small()
SQUARE = sample_graphs.with_rows([4, 0, 700, 1, 70, 9], size=(6, 6, 801))


def assert_describes(graph, expected):
    assert (graph.num_sources, graph.num_destinations) == expected.counts
    assert graph.num_edges == len(expected.senders)
    assert_array_equal(graph.senders, np.where(expected.exists, expected.senders, -1))
    assert_array_equal(graph.receivers, np.where(expected.exists, expected.receivers, -1))
    assert_array_equal(graph.in_degree, expected.in_degree)
    assert_array_equal(graph.out_degree, expected.T.in_degree)
    assert graph.in_degree.dtype == graph.out_degree.dtype == np.int32


@pytest.mark.parametrize("is_sorted", [False, True])
@pytest.mark.parametrize(
    "expected",
    [
        GRAPH,
        sample_graphs.skewed(),
        sample_graphs.small(size=(65_535, 65_534, 200)),  # around the widest 16-bit sort key
        EdgeList(np.int32([0, -1]), np.int32([0, 0]), 0, 2),
        EdgeList(np.int32([]), np.int32([]), 3, 2),
    ],
    ids=["small", "skewed", "many nodes", "no sources", "no edges"],
)
@pytest.mark.slow
def test_attributes(expected, is_sorted):
    expected = sample_graphs.sorted_by_destination(expected) if is_sorted else expected
    graph = jgs.prepare(expected.index, expected.counts, sorted=is_sorted)
    assert_describes(graph, expected)
    assert_describes(graph.T, expected.T)


def test_a_graph_is_a_pytree_that_jit_builds_takes_and_returns():
    graph = jax.jit(lambda edges: jgs.prepare(edges, GRAPH.counts))(GRAPH.index)
    assert_describes(jax.jit(lambda graph: graph.T)(graph), GRAPH.T)
    assert_describes(jgs.prepare(graph, GRAPH.counts), GRAPH)
    assert repr(graph) == "Graph(7 sources, 6 destinations, 29 edges)"
    assert repr(jax.tree.map(lambda _: None, graph)).startswith("Graph(7 sources")


@pytest.mark.parametrize(
    "form",
    [
        np.asarray,
        jnp.asarray,
        tuple,
        list,
        np.ndarray.tolist,
        np.asfortranarray,
        lambda e: (e[0], jnp.asarray(e[1])),
    ],
    ids=["numpy", "jax", "pair", "list", "nested lists", "column-major", "mixed pair"],
)
def test_forms_of_edge_index(form):
    assert_describes(jgs.prepare(form(GRAPH.index), GRAPH.counts), GRAPH)


def test_a_torch_tensor_is_taken_as_it_is():
    torch = pytest.importorskip("torch")
    edges = torch.from_numpy(GRAPH.index).long()
    assert_describes(jgs.prepare(edges, GRAPH.counts), GRAPH)
    assert_describes(jgs.prepare((edges[0], edges[1]), GRAPH.counts), GRAPH)


DENSE = np.float32([[0, 2, 0], [3, 0, 4]])


@pytest.mark.parametrize(
    "make",
    [
        scipy.sparse.coo_array,
        scipy.sparse.csr_matrix,
        scipy.sparse.csc_array,
        sparse.BCOO.fromdense,
        sparse.BCSR.fromdense,
        lambda dense: sparse.BCOO.fromdense(dense, nse=5),
        lambda dense: sparse.BCSR.fromdense(dense, nse=5),
    ],
    ids=["coo", "csr", "csc", "BCOO", "BCSR", "padded BCOO", "padded BCSR"],
)
@pytest.mark.slow
def test_a_sparse_matrix_has_edges_from_rows_to_columns(make):
    graph = jgs.prepare(make(DENSE))
    assert (graph.num_sources, graph.num_destinations) == (2, 3)
    pairs = zip(graph.senders.tolist(), graph.receivers.tolist(), strict=True)
    assert sorted(pair for pair in pairs if pair != (-1, -1)) == [(0, 1), (1, 0), (1, 2)]


def test_a_traced_bcoo_gives_its_data_as_weights():
    @jax.jit
    def product(matrix, x):
        return jgs.gather_segment_reduce(x, jgs.prepare(matrix), edge_weight=matrix.data)

    assert_array_equal(product(sparse.BCOO.fromdense(DENSE), np.float32([1, 10])), [1, 10] @ DENSE)


def test_sparse_matrices_that_are_refused():
    with pytest.raises(ValueError, match=r"num_nodes is 3.*\(2, 3\)"):
        jgs.prepare(scipy.sparse.coo_array(DENSE), 3)
    with pytest.raises(ValueError, match="two sparse axes"):
        jgs.prepare(sparse.BCOO.fromdense(DENSE, n_batch=1))
    with pytest.raises(TypeError, match=r"jgs\.prepare\(matrix\)"):
        jgs.gather_segment_reduce(np.ones(2), scipy.sparse.coo_array(DENSE))


def check_prepared(op, backend, given, change, expected, **options):
    """Checks `op` on `change(prepare(given))`, which should be the edges of `expected`."""
    function = with_gradients(op.bind(expected, backend))
    arrays, cotangent = op.draw(expected, prepared=True)

    @jax.jit
    def run(arrays, edges, cotangent):
        graph = change(jgs.prepare(edges, given.counts, **options))
        return graph, function(arrays, graph, cotangent)

    graph, actual = run(arrays, given.index, cotangent)
    assert_describes(graph, expected)
    assert_close(actual, expected_with_gradients(op, arrays, expected, cotangent, prepared=True), slack=10)


@each_operation("gather", thorough="mean-E segment-mean edge_dot", exhaustive=True)
def test_operations_on_the_transpose(op, backend):
    check_prepared(op, backend, GRAPH, lambda graph: graph.T, GRAPH.T)


@each_operation("mean-E", thorough="max softmax gat-all", exhaustive=True)
def test_operations_with_self_loops(op, backend):
    check_prepared(op, backend, SQUARE, jgs.Graph.with_self_loops, SQUARE.with_self_loops())


@each_operation(thorough="mean-E segment-min", exhaustive=True)
def test_self_loops_twice_on_a_sorted_graph_and_its_transpose(op, backend):
    given = sample_graphs.sorted_by_destination(SQUARE)
    expected = given.with_self_loops().T.with_self_loops()
    check_prepared(
        op, backend, given, lambda graph: graph.with_self_loops().T.with_self_loops(), expected, sorted=True
    )


@pytest.mark.parametrize("count", [0, 3])
def test_self_loops_on_no_edges(count):
    empty = EdgeList(np.int32([]), np.int32([]), count, count)
    assert_describes(jgs.prepare(empty.index, count).with_self_loops(), empty.with_self_loops())


def test_check_edges_names_the_first_edge_out_of_range():
    edges = np.array([[0, 1, -1, 2, 0], [1, 3, 0, 0, 4]])
    jgs.check_edges(edges[:, :2], (2, 4))
    jgs.check_edges(edges[:, :4], (2, 3), allow_padding=True)
    jgs.check_edges(edges[:, :0], 0)
    for form in (np.asarray, jnp.asarray, tuple):
        with pytest.raises(ValueError, match=r"Edge 1 \(1 -> 3\) has a destination out of range for 3 nodes"):
            jgs.check_edges(form(edges), (2, 3))
    with pytest.raises(ValueError, match=r"Edge 2 \(-1 -> 0\) has a source"):
        jgs.check_edges(edges, 5)
    with pytest.raises(ValueError, match=r"Edge 4 \(0 -> 4\)"):
        jgs.check_edges(edges, (2, 3), allow_padding=True)
    with pytest.raises(ValueError, match="4294967297"):
        jgs.check_edges(np.int64([[0], [2**32 + 1]]), 2)
    with pytest.raises(ValueError, match="Edge 0"):
        jgs.check_edges(np.uint8([[0], [255]]), (300, 200), allow_padding=True)
    with pytest.raises(TypeError, match="outside jit"):
        jax.jit(lambda edges: jgs.check_edges(edges, 5))(edges)


@pytest.mark.parametrize("form", ["bsr", "dia", "bool"])
def test_the_padding_of_a_matrix_is_no_edge(form):
    dense = np.float32([[0, 2, 0, 0], [0, 0, 3, 0], [0, 0, 0, 0], [5, 0, 0, 0]])
    diagonals = scipy.sparse.dia_array(([[0, 2, 3, 0], [5, 0, 0, 0]], [1, -3]), shape=(4, 4))
    blocks = scipy.sparse.bsr_array(dense, blocksize=(2, 2))
    matrix = {"bsr": blocks, "dia": diagonals, "bool": blocks.tocoo()}[form]
    if form == "bool":
        matrix.data = matrix.data != 0
    stored, graph = matrix.data.size, jgs.prepare(matrix)
    assert sorted(zip(graph.senders.tolist(), graph.receivers.tolist(), strict=True)) == [
        (0, 1),
        (1, 2),
        (3, 0),
    ]
    assert matrix.data.size == stored > 3


def test_graphs_prepared_alike_can_be_chosen_stacked_and_scanned():
    promised = jgs.prepare(np.int32([[0, 1, 2], [0, 0, 1]]), 3, sorted=True)
    first = jgs.prepare((promised.senders, promised.receivers), 3)
    second = jax.jit(lambda edges: jgs.prepare(edges, 3))(np.int32([[2, 0, 1], [2, 1, -1]])).T
    x = np.float32([1, 2, 4])
    choose = jax.jit(
        lambda flag: jgs.gather_segment_reduce(x, jax.lax.cond(flag, lambda: first, lambda: second))
    )
    stacked = jax.tree.map(lambda *leaves: jnp.stack(leaves), first, second)
    assert_array_equal([choose(True), choose(False)], [[3, 4, 0], [2, 0, 4]])
    assert_array_equal(
        jax.lax.map(lambda graph: jgs.gather_segment_reduce(x, graph), stacked), [[3, 4, 0], [2, 0, 4]]
    )


@pytest.mark.slow
def test_a_graph_has_few_leaves():
    edges = np.sort(np.random.default_rng(0).integers(50, size=(2, 900)))
    graphs = [jgs.prepare(edges, 50), jax.jit(lambda edges: jgs.prepare(edges, 50, sorted=True))(edges)]
    graphs += [graphs[0].T, graphs[1].with_self_loops()]
    graphs.append(jgs.loader.collate([{"edge_index": edges, "num_nodes": 50}]).graph)
    assert max(len(jax.tree.leaves(graph)) for graph in graphs) <= 8


def test_a_graph_that_is_closed_over_stays_concrete():
    def function(x):
        graph = graphs.pop()
        assert np.asarray(graph.senders).tolist() == [0, 1] and np.asarray(graph.receivers).tolist() == [1, 1]
        return jgs.gather_segment_reduce(x, graph)

    with jax.default_device(jax.devices("cpu")[0]):
        graphs = [jgs.prepare(np.array([[0, 1], [1, 1]]), 2) for _ in range(2)]
        mesh = jax.make_mesh((2,), ("features",), devices=jax.devices("cpu")[:2])
        spec, x = jax.P(None, "features"), np.ones((2, 2), np.float32)
        mapped = jax.shard_map(function, mesh=mesh, in_specs=spec, out_specs=spec)
        for form, given in ((function, x), (mapped, jax.device_put(x, jax.NamedSharding(mesh, spec)))):
            assert jax.jit(form)(given).tolist() == [[0, 0], [2, 2]]
