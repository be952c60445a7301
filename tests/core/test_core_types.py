"""Types of data and of indices, and the types of results."""

import jax
import jax.numpy as jnp
import numpy as np
import programs
import pytest
import sample_graphs
from numpy.testing import assert_array_equal
from operations import (
    OPERATIONS,
    assert_close,
    check_gradients,
    each_operation,
    expected_with_gradients,
    with_gradients,
)
from reference import EdgeList

import jgs

GRAPH = sample_graphs.with_rows([0, 3000, 3, 65, 0, 1], size=(7, 6, 3100))
SMALL = sample_graphs.small()
thorough = pytest.mark.thorough


@pytest.mark.usefixtures("strict_promotion")
@each_operation("mean-E", thorough="max-E gather softmax gatv2-all")
def test_bfloat16_is_rounded_once_forward_and_backward(op, backend):
    check_gradients(op, {"": GRAPH}, backend, dtype=jnp.bfloat16, slack=1.1)


@pytest.mark.usefixtures("strict_promotion")
@each_operation(thorough="sum-EHD min segment-mean edge_dot dot")
def test_float16_is_rounded_once_forward_and_backward(op, backend):
    check_gradients(op, {"": GRAPH}, backend, dtype=np.float16, slack=1.1)


@thorough
def test_a_half_max_finds_winners_among_products_that_round_alike(backend):
    arrays = {"x": np.array([129, 130], jnp.bfloat16), "edge_weight": np.array([129, 128], jnp.bfloat16)}
    graph = EdgeList(np.int32([0, 1]), np.int32([0, 0]), 2, 1)
    function = jax.jit(with_gradients(OPERATIONS["max-E"].bind(graph, backend)))
    out, gradients = function(arrays, graph.index, np.ones(1, jnp.bfloat16))
    assert out.tolist() == [16640] and gradients["x"].tolist() == [129, 0]


@pytest.mark.usefixtures("strict_promotion")
@each_operation("segment-mean", thorough="sum-EH max-E softmax gat-all fused-mean-E", exhaustive=True)
def test_float64(op, backend):
    with jax.enable_x64():
        check_gradients(op, {"": GRAPH}, backend, dtype=np.float64, slack=10)


@pytest.mark.usefixtures("strict_promotion")
@each_operation(thorough="mean-E gatv2", exhaustive=True)
def test_float32_stays_float32_with_x64_and_int64_indices(op, backend):
    """A traced index that does not fit int32 is padding."""
    edges = SMALL.index.astype(np.int64)
    edges = np.where(edges < 0, 2**32 + 1, edges)
    arrays, cotangent = op.draw(SMALL)
    with jax.enable_x64():
        actual = jax.jit(with_gradients(op.bind(SMALL, backend)))(arrays, edges, cotangent)
    assert_close(actual, expected_with_gradients(op, arrays, SMALL, cotangent))


@pytest.mark.parametrize(
    "dtype",
    [
        "uint8",
        *(
            pytest.param(name, marks=thorough)
            for name in ("int8", "int16", "int32", "uint32", "int64", "uint64")
        ),
    ],
)
def test_integers_wrap_and_compare_in_their_own_type(dtype, backend):
    limits, rng = np.iinfo(dtype), np.random.default_rng(0)
    graph = SMALL if backend == "pallas_interpret" else GRAPH
    x, weight = (
        rng.integers(limits.min, limits.max, shape, dtype, True) for shape in ((7, 3), len(graph.senders))
    )

    @jax.jit
    def run(x, weight, edges):
        options = {"num_segments": 6, "backend": backend}
        return (
            jgs.gather_segment_reduce(x, edges, "sum", edge_weight=weight, **options),
            jgs.gather_segment_reduce(x, edges, "max", edge_weight=weight, empty_value=limits.max, **options),
            jgs.segment_min(weight, edges[1], **options),
            jgs.edge_dot(x, x[:6], edges, backend=backend),
            jgs.gather(x, edges[0], backend=backend),
        )

    # Float64 cannot hold these, so the reference is NumPy's own integer arithmetic.
    rows = [graph.exists & (graph.receivers == row) for row in range(6)]
    sources = np.where((graph.senders < 7)[:, None] & (graph.senders >= 0)[:, None], x[graph.senders % 7], 0)
    messages = sources * weight[:, None]
    expected = (
        [messages[row].sum(0, dtype) for row in rows],
        [messages[row].max(0) if row.any() else np.full(3, limits.max, dtype) for row in rows],
        [weight[graph.receivers == row].min(initial=limits.max) for row in range(6)],
        np.where(graph.exists, (sources * x[graph.receivers % 6]).sum(1, dtype), 0),
        sources,
    )
    with jax.enable_x64(limits.bits == 64), jax.numpy_dtype_promotion("strict"):
        for actual, wanted in zip(run(x, weight, graph.index), expected, strict=True):
            assert_array_equal(actual, np.array(wanted, dtype), strict=True)


@thorough
@pytest.mark.usefixtures("strict_promotion")
def test_the_mean_and_the_softmax_of_integers_are_float32(backend):
    data, ids = np.int8([100, 101, 100]), np.int32([0, 0, 1])
    assert_array_equal(jgs.segment_mean(data, ids, backend=backend), np.float32([100.5, 100]), strict=True)
    assert_close(jgs.segment_softmax(data, ids, backend=backend), np.array([1, np.e, 1 + np.e]) / (1 + np.e))


@thorough
@pytest.mark.parametrize(
    ("x_type", "weight_type", "result_type"),
    [("bfloat16", "float32", "float32"), ("int32", "float16", "float16"), ("uint8", "int8", "int16")],
)
def test_mixed_types_promote_as_their_product_does(x_type, weight_type, result_type, backend):
    x, weight = np.array([200, 3], jnp.dtype(x_type)), np.array([-2, 5], jnp.dtype(weight_type))

    def run(x):
        return jgs.gather_segment_reduce(x, ([0, 1], [0, 0]), edge_weight=weight, backend=backend)

    assert_array_equal(run(x), np.array([-385, 0], result_type), strict=True)
    if x_type == "bfloat16":
        gradient = jax.jit(jax.grad(lambda x: run(x).sum()))(x)
        assert (gradient.dtype, gradient.tolist()) == (x.dtype, [-2, 5])
    with (
        jax.numpy_dtype_promotion("strict"),
        pytest.raises(ValueError, match=f"x .{x_type}. and edge_weight"),
    ):
        run(x)


def test_a_weakly_typed_weight_keeps_the_type_of_x():
    x = np.ones(2, jnp.bfloat16)
    out = jax.jit(lambda x: jgs.gather_segment_reduce(x, ([0, 1], [0, 0]), edge_weight=jnp.full(2, 0.5)))(x)
    assert (out.dtype, out.tolist()) == (x.dtype, [1, 0])


@pytest.mark.usefixtures("strict_promotion")
@pytest.mark.parametrize("dtype", ["int8", "uint8", "int16", "uint16", "uint32", "int64", "uint64"])
def test_index_types(dtype):
    """There are more nodes than 8 bits can count. Indices are converted before any back end sees them."""
    limits = np.iinfo(dtype)
    edges = np.array([[0, 127, limits.min, 1], [127, 127, 5, limits.max]], dtype)
    graph = EdgeList(*edges.astype(float).clip(-1, 300).astype(int), 300, 300)
    x = np.arange(1, 301, dtype=np.float32)
    with jax.enable_x64(limits.bits == 64):
        assert_close(
            jax.jit(jgs.gather_segment_reduce)(x, edges), OPERATIONS["sum"].expected({"x": x}, graph)[0]
        )


def test_the_fused_product_uses_tf32_only_if_the_matmul_precision_allows():
    op = OPERATIONS["fused-sum"]
    arrays, _ = op.draw(SMALL, D=32, K=32)

    def products(precision):
        with jax.default_matmul_precision(precision):
            return programs.lowered_text(op.bind(SMALL, "pallas_interpret"), arrays, SMALL.index)

    assert "precision = [HIGHEST, HIGHEST]" in products("highest")
    assert "precision = [HIGHEST, HIGHEST]" not in products("default")


def test_a_traced_scale_acts_as_a_constant_one():
    op, dtype = OPERATIONS["dot"], jnp.bfloat16
    arrays, _ = op.draw(SMALL, dtype=dtype)
    out = jax.jit(lambda scale: op.bind(SMALL, "auto", scale=scale)(arrays, SMALL.index))(np.float32(7.3))
    assert_close(out, op.expected(arrays, SMALL, scale=7.3)[0], dtype)


@thorough
@pytest.mark.usefixtures("strict_promotion")
def test_the_gradient_of_a_broadcast_half_weight_is_rounded_once(backend):
    x = jnp.array([[[1 + 2.0**-7] * 2, [-1] * 2]], jnp.bfloat16)
    cotangent = jnp.array([[[1 + 2.0**-7] * 2, [1 + 2.0**-6] * 2]], jnp.bfloat16)
    _, pullback = jax.vjp(
        lambda w: jgs.gather_segment_reduce(x, jnp.zeros((2, 1), int), edge_weight=w, backend=backend),
        jnp.ones((1, 1, 2), jnp.bfloat16),
    )
    assert_array_equal(np.float32(pullback(cotangent)[0]), [[[2.0**-14] * 2]])


def test_auto_does_not_overflow_float16_by_transforming_first():
    x, kernel = jnp.array([[400, 400], [-400, -398]], jnp.float16), jnp.full((2, 1), 100, jnp.float16)
    assert jgs.gather_segment_matmul(x, kernel, jnp.array([[0, 1], [0, 0]])).tolist() == [[200], [0]]
