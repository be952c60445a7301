"""NaN and infinities go where they belong and nowhere else, in short rows, cut rows and hubs."""

import jax
import numpy as np
import pytest
import sample_graphs
from numpy.testing import assert_array_equal
from operations import assert_close, each_operation, expected_with_gradients, with_gradients
from reference import EdgeList

pytestmark = [pytest.mark.usefixtures("strict_promotion"), pytest.mark.thorough_on_xla]

GRAPH = sample_graphs.with_rows([3, 600, 34_000, 0, 2, 70], size=(7, 6, 34_700))
CHOSEN = GRAPH.as_segment_ids().exists & (GRAPH.receivers < 3)
# One edge from the middle of each of the first three rows.
MIDDLES = [np.flatnonzero(GRAPH.receivers == row)[GRAPH.in_degree[row] // 2] for row in range(3)]


@each_operation(thorough="segment-sum segment-max segment-min softmax")
def test_per_edge_data(op, backend):
    function = jax.jit(with_gradients(op.bind(GRAPH, backend)))
    arrays, cotangent = op.draw(GRAPH, H=2, D=1)
    for value in (np.nan, np.inf, -np.inf):
        for where, edges in (("one edge", MIDDLES), ("whole rows", CHOSEN)):
            data = arrays["data"].copy()
            data[edges, 0] = value
            out, gradients = jax.device_get(function({"data": data}, GRAPH.index, cotangent))
            with np.errstate(invalid="ignore"):
                expected = expected_with_gradients(op, {"data": data}, GRAPH, cotangent)
            assert_close((out, gradients), expected, slack=10, note=f"{value} in {where}")


@each_operation("sum-E", thorough="max edge_dot gatv2 dot fused-mean")
def test_nodes_that_only_padding_touches_may_be_nan(op, backend):
    """Among them are the first and the last, which a clamped or a wrapped index would read."""
    inner = sample_graphs.small(size=(5, 4, 29))
    ends = [
        np.where((end < 0) | (end == count), 2 * np.sign(end) * count, end + 1)
        for end, count in zip(inner[:2], inner.counts, strict=True)
    ]
    ends[0][(ends[1] < 0)], ends[1][ends[0] < 0] = 0, 5
    graph = EdgeList(*ends, 7, 6)
    arrays, cotangent = op.draw(graph)
    expected = expected_with_gradients(op, arrays, graph, cotangent)
    for array, axes in [*((arrays[name], op.axes[name]) for name in arrays), (cotangent, op.result)]:
        if axes[0] in "SN" and axes != "NK":
            array[(graph.T if axes[0] == "S" else graph).in_degree == 0] = np.nan
            assert np.isnan(array[[0, -1]]).all()
    assert_close(jax.jit(with_gradients(op.bind(graph, backend)))(arrays, graph.index, cotangent), expected)


@each_operation(thorough="max-E")
def test_a_message_that_loses_gets_no_gradient_even_if_infinite(op, backend):
    graph = EdgeList(np.int32([0, 1]), np.int32([0, 0]), 2, 1)
    arrays = {"x": np.float32([3, -np.inf]), "edge_weight": np.float32([2, 1])}
    out, gradients = jax.jit(with_gradients(op.bind(graph, backend)))(arrays, graph.index, np.float32([1]))
    assert_array_equal(out, [6])
    assert_array_equal(gradients["x"], [2, 0])
    assert_array_equal(gradients["edge_weight"], [3, 0])


def _values_of(op):
    return {"gat_attention": "values", "gatv2_attention": "x_src"}.get(op.function, "value")


@each_operation("gat-bias", thorough="gatv2-bias dot-bias")
def test_a_mask_is_a_weight_of_zero_and_hides_no_nan(op, backend):
    """Rows 0 and 1 read a NaN and an infinity, and row 2 neither. Every edge is masked."""
    graph = EdgeList(np.int32([0, 2, 1, 2]), np.int32([0, 0, 1, 2]), 3, 3)
    arrays, _ = op.draw(graph, H=1, D=1)
    arrays["edge_bias"][:] = -np.inf
    arrays[_values_of(op)][:2, 0, 0] = np.nan, np.inf
    assert_array_equal(jax.jit(op.bind(graph, backend))(arrays, graph.index).ravel(), [np.nan, np.nan, 0])


@each_operation("gat", thorough="gatv2 dot")
@pytest.mark.parametrize("value", [2e38, 1e-30])
def test_attention_holds_a_mean_whose_sum_would_overflow(op, backend, value):
    graph = sample_graphs.with_rows([2, 600, 0, 1, 9000], size=(3, 5, 9610))
    arrays = jax.tree.map(np.zeros_like, op.draw(graph, H=1, D=1)[0])
    arrays[_values_of(op)][:] = value
    out = jax.jit(op.bind(graph, backend))(arrays, graph.index)
    np.testing.assert_allclose(out.ravel(), np.where(graph.in_degree, value, 0), rtol=5e-4)


@each_operation(thorough="mean segment-mean")
def test_a_mean_is_a_sum_first_and_overflows_with_it(op, backend):
    graph = EdgeList(np.int32([0, 1, 1]), np.int32([0, 0, 1]), 2, 2)
    arrays = jax.tree.map(lambda array: np.full_like(array, 2e38), op.draw(graph, H=1, D=1)[0])
    assert_array_equal(
        jax.jit(op.bind(graph, backend))(arrays, graph.index).ravel(), np.float32([np.inf, 2e38])
    )
