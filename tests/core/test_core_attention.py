"""The three attentions: results, gradients, optional inputs and extreme scores."""

import jax
import numpy as np
import pytest
import reference
import sample_graphs
from operations import (
    OPERATIONS,
    assert_close,
    check_gradients,
    each_operation,
    expected_with_gradients,
    widen,
    with_gradients,
)

import jgs

pytestmark = pytest.mark.usefixtures("strict_promotion")

SMALL = {f"seed {seed}": sample_graphs.small(seed) for seed in range(3)}
# The gradient of a score is a difference of large sums, which costs accuracy in a long row.
CANCELLATION = 10


@each_operation("gatv2", thorough="gat gat-all gatv2-all dot dot-all")
def test_results_and_gradients_on_hubs(op, backend):
    prepared = "edge_bias" in op.axes  # half of the cases, as a Graph brings a work split of its own
    graphs = sample_graphs.large_family(backend)
    check_gradients(op, graphs, backend, prepared=prepared, sizes={"H": 3, "D": 3}, slack=CANCELLATION)


@each_operation("dot-all", thorough="gat-features gatv2-scale dot-features dot-scale")
def test_optional_inputs_and_another_constant(op, backend):
    constant = {"scale": 0.7} if "query" in op.axes else {"negative_slope": -0.5}
    check_gradients(op, SMALL, backend, **constant)


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("name", "heads", "width"),
    [("gat", 1, 1), ("gat", 8, 8), ("gat", 2, 67), ("gatv2", 19, 2), ("gatv2", 4, 32), ("dot", 1, 131)],
)
def test_head_counts_and_widths(name, heads, width, backend):
    graph = sample_graphs.with_rows([0, 700, 3, 65, 0, 1], size=(7, 6, 801))
    check_gradients(
        OPERATIONS[name], {"": graph}, backend, sizes={"H": heads, "D": width}, slack=CANCELLATION
    )


@each_operation("gat-all", thorough="gatv2-bias dot-bias")
def test_extreme_scores(op, backend):
    """Each case is tried in a short row and in one that the kernels cut."""
    if backend == "triton" and jax.default_backend() == "cpu":
        pytest.skip("Triton's interpreter takes minutes here, and Pallas' runs the same kernels")
    graph = sample_graphs.with_rows([3, 600, 0, 4, 2, 5], size=(7, 6, 620))
    function = jax.jit(with_gradients(op.bind(graph, backend)))
    arrays, cotangent = op.draw(graph)
    chosen = graph.exists & (graph.receivers < 2)
    last = np.zeros_like(chosen)
    last[[np.flatnonzero(chosen & (graph.receivers == row))[-1] for row in (0, 1)]] = True

    def run(edges, bias):
        changed = arrays | {"edge_bias": np.where(edges[:, None], np.float32(bias), arrays["edge_bias"])}
        return function(changed, graph.index, cotangent), expected_with_gradients(
            op, changed, graph, cotangent
        )

    assert_close(*run(last, 0.5), slack=CANCELLATION, note="ordinary scores")
    assert_close(*run(chosen & ~last, -np.inf), note="all edges but one are masked")
    # Float32 scores of this size are good to 1e-5 only, and exp of them overflows.
    for bias in (200, -200):
        assert_close(*run(chosen, bias), slack=CANCELLATION, note=f"scores near {bias}")

    (out, gradients), expected = run(chosen, -np.inf)
    assert_close((out, gradients), expected, note="whole rows are masked")
    assert not np.asarray(out)[:2].any() and not np.asarray(gradients["edge_bias"])[chosen].any()

    for bias in (np.nan, np.inf):
        with np.errstate(invalid="ignore"):
            (out, gradients), (expected, _) = run(last, bias)
        assert np.isnan(np.asarray(out)[:2]).all()
        assert_close(out, expected, note=f"a score of {bias}")
        assert not np.asarray(gradients["edge_bias"])[~graph.exists].any()


@pytest.mark.thorough
def test_the_dot_product_scale_may_be_traced(backend):
    op, graph = OPERATIONS["dot"], sample_graphs.small()
    arrays, cotangent = op.draw(graph)

    def loss(scale, arrays, edges):
        return (
            jgs.dot_product_attention(**arrays, edge_index=edges, scale=scale, backend=backend) * cotangent
        ).sum()

    def expected(scalars):
        return (reference.dot_product_attention(graph, **widen(arrays), **scalars)[0] * cotangent).sum()

    slope = reference.derivative(expected, {"scale": 0.5}, {"scale": 1})
    actual = jax.jit(jax.value_and_grad(loss))(np.float32(0.5), arrays, graph.index)
    assert_close(actual, (expected({"scale": 0.5}), slope))


def test_a_large_finite_mask_on_a_whole_row_keeps_its_gradient(backend):
    # In float32, -1e9 + log(4) is -1e9, so a saved log-sum-exp would give each edge a probability of 1.
    def total(values, scores, edges, bias):
        return jgs.gat_attention(scores, scores[:1], values, edges, edge_bias=bias, backend=backend).sum()

    values, scores = np.ones((4, 1, 2), np.float32), np.zeros((4, 1), np.float32)
    edges = np.array([[0, 1, 2, 3], [0, 0, 0, 0]], np.int32)
    assert_close(jax.jit(jax.grad(total))(values, scores, edges, scores - 1e9), np.full((4, 1, 2), 0.25))
