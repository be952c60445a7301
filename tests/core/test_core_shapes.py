"""Trailing shapes, weight alignment, default counts, sizes of zero, and the drop-ins for `jax.ops`."""

import jax
import numpy as np
import pytest
import reference
import sample_graphs
from numpy.testing import assert_array_equal
from operations import OPERATIONS, assert_close, check_gradients, each_operation, widen, with_gradients
from reference import EdgeList

import jgs

pytestmark = pytest.mark.usefixtures("strict_promotion")

GRAPH = sample_graphs.small()
NO_EDGES = np.int32([])


def normal(*shape):
    return np.random.default_rng(len(shape)).normal(size=shape).astype(np.float32)


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("trailing", "weight_trailing"),
    [((), ()), ((4,), (1,)), ((2, 3, 2), (2, 3)), ((2, 3), (1, 3))],
    ids=str,
)
def test_trailing_shapes_and_broadcast_weights(trailing, weight_trailing, backend):
    arrays = {"x": normal(7, *trailing), "edge_weight": normal(29, *weight_trailing)}
    cotangent = normal(6, *trailing)
    out, pullback = reference.gather_segment_reduce(GRAPH, **widen(arrays))
    actual = jax.jit(with_gradients(OPERATIONS["sum"].bind(GRAPH, backend)))(arrays, GRAPH.index, cotangent)
    assert_close(actual, (out, pullback(widen(cotangent))))


@pytest.mark.thorough
def test_ranks_of_the_other_operations(backend):
    @jax.jit
    def run(a, b, scores, kernel, edges):
        return (
            jgs.edge_dot(a, b, edges, backend=backend),
            jgs.edge_dot(a[:, 0, 0], b[:, 0, 0], edges, backend=backend),
            jgs.segment_softmax(scores, edges[1], 6, backend=backend),
            jgs.gather(b, edges[1, :28].reshape(4, 7), backend=backend),
            jgs.gather(b[:, 0, 0, 0], edges[1, 0], backend=backend),
            jgs.gather_segment_matmul(a, kernel, edges, num_segments=6, backend=backend),
        )

    arrays = normal(7, 2, 3, 4), normal(6, 2, 3, 4), normal(29, 2, 3), normal(4, 2)
    (a, b, scores, kernel), ids = widen(arrays), GRAPH.as_segment_ids()
    expected = (
        reference.edge_dot(GRAPH, a, b)[0],
        reference.edge_dot(GRAPH, a[:, 0, 0], b[:, 0, 0])[0],
        reference.segment_softmax(ids, scores)[0],
        reference.gather(ids, b)[0][:28].reshape(4, 7, 2, 3, 4),
        reference.gather(ids, b)[0][0, 0, 0, 0],
        reference.gather_segment_matmul(GRAPH, a, kernel)[0],
    )
    assert_close(run(*arrays, GRAPH.index), expected)


@pytest.mark.parametrize(
    ("graph", "sizes"),
    [
        (EdgeList(NO_EDGES, NO_EDGES, 3, 2), {}),
        (EdgeList(np.int32([0, -1]), np.int32([0, 1]), 0, 2), {}),
        (EdgeList(np.int32([0, 1]), np.int32([0, -1]), 2, 0), {}),
        (GRAPH, {"D": 0}),
        pytest.param(EdgeList(NO_EDGES, NO_EDGES, 0, 0), {}, marks=pytest.mark.exhaustive),
        pytest.param(GRAPH, {"H": 0, "K": 0}, marks=pytest.mark.exhaustive),
    ],
    ids=["no edges", "no sources", "no destinations", "no width", "nothing", "no heads"],
)
@each_operation("max-EH", thorough="gatv2-all", exhaustive=True)
def test_sizes_of_zero(op, graph, sizes, backend):
    check_gradients(op, {"": graph}, backend, sizes=sizes)


def test_default_numbers_of_segments():
    x, edges = np.float32([1, 2, 4]), np.int32([[0, 1, 2], [1, 0, 0]])
    graph = jgs.prepare(edges, (3, 5))
    assert_array_equal(jgs.gather_segment_reduce(x, edges, "add"), [6, 1, 0])
    assert_array_equal(jgs.gather_segment_reduce(x, graph), [6, 1, 0, 0, 0])
    assert_array_equal(jgs.segment_sum(x, graph), [6, 1, 0, 0, 0])
    assert_array_equal(jgs.segment_sum(x, graph.T), x)
    assert_array_equal(jgs.segment_sum(x, edges[1]), [6, 1])
    assert_array_equal(jax.jit(lambda x: jgs.segment_sum(x, edges[1]))(x), [6, 1])
    assert jgs.segment_sum(x, [-1, -1, -1]).shape == jgs.segment_sum(x[:0], []).shape == (0,)


@pytest.mark.thorough
@pytest.mark.parametrize(("reduce", "empty_value"), [("max", -7.5), ("min", np.nan), ("mean", 3)])
def test_empty_value_fills_empty_rows_of_extrema_only(reduce, empty_value, backend):
    op = OPERATIONS[f"{reduce}-E"]
    arrays, _ = op.draw(GRAPH)
    out = op.bind(GRAPH, backend, empty_value=empty_value)(arrays, GRAPH.index)
    assert_close(out, op.expected(arrays, GRAPH, empty_value=empty_value)[0])
    assert_array_equal(np.asarray(out)[GRAPH.in_degree == 0], 0 if reduce == "mean" else empty_value)


@pytest.mark.parametrize("dtype", [np.int32, pytest.param(np.float32, marks=pytest.mark.thorough)])
def test_drop_ins_keep_the_identities_of_jax_ops(dtype, backend):
    @jax.jit
    def run(data, ids):
        functions = jgs.segment_sum, jgs.segment_mean, jgs.segment_max, jgs.segment_min
        return [function(data, ids, 3, False, False, backend=backend) for function in functions]

    lowest, highest = (-np.inf, np.inf) if dtype is np.float32 else (-(2**31), 2**31 - 1)
    total, mean, largest, smallest = run(dtype([1, 5, 2, 9]), np.int32([2, 0, 2, 3]))
    assert_array_equal(total, dtype([5, 0, 3]), strict=True)
    assert_array_equal(mean, np.float32([5, 0, 1.5]), strict=True)
    assert_array_equal(largest, dtype([5, lowest, 2]), strict=True)
    assert_array_equal(smallest, dtype([5, highest, 1]), strict=True)
