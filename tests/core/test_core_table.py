"""Inputs that other libraries get wrong. Gradients are those of the summed result.

Rows are padded to three nodes and three edges, so that they share compilations.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import jgs

pytestmark = pytest.mark.usefixtures("strict_promotion")

X = np.float32([10, 20, 30])


def padded(values, filler, dtype):
    return np.array([*values, *[filler] * (3 - len(values))], dtype)


def edges_of(senders, receivers=None):
    receivers = [0] * len(senders) if receivers is None else receivers
    return np.stack([padded(senders, -1, np.int32), padded(receivers, -1, np.int32)])


def with_gradient(function):
    def both(x, *rest):
        out, pullback = jax.vjp(lambda x: function(x, *rest), x)
        return out, *pullback(jnp.ones_like(out))

    return jax.jit(both)


@functools.cache
def two_rows(reduce, backend):
    return with_gradient(
        functools.partial(jgs.gather_segment_reduce, reduce=reduce, num_segments=2, backend=backend)
    )


def test_extrema(backend):
    for reduce, x, out, gradient in [
        ("max", [-3, -5], [-3, 0], [1, 0]),
        ("max", [4, 4, 1], [4, 0], [0.5, 0.5, 0]),
        ("max", [1, np.nan, 2], [np.nan, 0], [0, 0, 0]),
        ("max", [-np.inf, -np.inf], [-np.inf, 0], [0.5, 0.5]),
        ("min", [np.inf], [np.inf, 0], [1]),
        ("min", [np.nan, 1, 2], [np.nan, 0], [0, 0, 0]),
    ]:
        actual = two_rows(reduce, backend)(padded(x, 7, np.float32), edges_of(range(len(x))))
        assert_array_equal(actual[0], out, err_msg=f"{reduce} of {x}")
        assert_array_equal(actual[1], padded(gradient, 0, np.float32), err_msg=f"gradient, {reduce} of {x}")


def test_a_plain_max_keeps_nan_and_an_empty_row_keeps_gradients_finite(backend):
    @jax.jit
    def run(x, edges):
        out = jgs.gather_segment_reduce(x, edges, "max", num_segments=2, backend=backend)
        return out, jax.grad(lambda w: jnp.tanh(w * out).sum())(0.5)

    out, gradient = run(np.float32([-3, -5, 7]), edges_of([0, 1]))
    assert_array_equal(out, [-3, 0])
    np.testing.assert_allclose(gradient, -3 / np.cosh(1.5) ** 2, rtol=1e-5)
    for place in range(3):
        assert_array_equal(
            run(np.roll(np.float32([np.nan, 1, 2]), place), edges_of(range(3)))[0], [np.nan, 0]
        )


def test_mean_of_no_edges(backend):
    out, gradient = two_rows("mean", backend)(X, np.zeros((2, 0), np.int32))
    assert_array_equal(out, [0, 0])
    assert_array_equal(gradient, [0, 0, 0])


@pytest.mark.parametrize(
    ("dtype", "reduce", "x", "expected"),
    [
        (jnp.bfloat16, "sum", [1] * 3000, 3008),
        (jnp.bfloat16, "mean", [1, 3] * 1500, 2),
        (np.float16, "mean", [40000, 40000], 40000),
    ],
    ids=["bfloat16-sum", "bfloat16-mean", "float16-mean"],
)
def test_half_types_accumulate_in_float32(dtype, reduce, x, expected, backend):
    edges = np.arange(len(x)), np.zeros(len(x), int)
    out = jgs.gather_segment_reduce(np.array(x, dtype), edges, reduce, num_segments=1, backend=backend)
    assert out.dtype == dtype
    assert out.tolist() == [expected]


def test_a_source_out_of_range_is_neither_clamped_nor_wrapped(backend):
    @jax.jit
    def forward_mode(x, edges):
        return jax.jacfwd(
            lambda x: jgs.gather_segment_reduce(x, edges, num_segments=2, backend=backend).sum()
        )(x)

    for source in (9, -1, 3, -3, 2**31 - 1, -(2**31)):
        edges = edges_of([0, source], [0, 1])
        out, gradient = two_rows("sum", backend)(X, edges)
        assert_array_equal(out, [10, 0])
        assert_array_equal(gradient, [1, 0, 0])
        assert_array_equal(forward_mode(X, edges), [1, 0, 0])


def test_a_nan_weight_on_padding(backend):
    @with_gradient
    def run(arrays, edges):
        return jgs.gather_segment_reduce(
            arrays[0], edges, edge_weight=arrays[1], num_segments=1, backend=backend
        )

    out, (in_x, in_weights) = run((X, np.float32([2, np.nan])), np.int32([[1, 0], [0, -1]]))
    assert_array_equal(out, [40])
    assert_array_equal(in_x, [0, 2, 0])
    assert_array_equal(in_weights, [20, 0])


def test_a_false_promise_of_order(backend):
    run = functools.partial(jgs.gather_segment_reduce, num_segments=2, sorted=True, backend=backend)
    edges = edges_of([0, 1, 2], [1, 0, 1])
    with pytest.raises(ValueError, match="said to be sorted"):
        run(X, edges)
    out = np.asarray(jax.jit(run)(X, edges))
    assert (np.isnan(out) | (out == [20, 40])).all()


def test_an_int64_destination_is_not_truncated(backend):
    with pytest.raises(ValueError, match=r"edge_index holds 4294967297.*int32"):
        jgs.gather_segment_reduce(X, np.int64([[0], [2**32 + 1]]), backend=backend)


def test_softmax_of_only_minus_infinity(backend):
    run = with_gradient(functools.partial(jgs.segment_softmax, num_segments=1, backend=backend))
    out, gradient = run(np.float32([-np.inf, -np.inf]), np.int32([0, 0]))
    assert_array_equal(out, [0, 0])
    assert_array_equal(gradient, [0, 0])


def test_hessian_of_the_squared_sum(backend):
    def squared(x, edges):
        return jgs.gather_segment_reduce(x, edges, num_segments=1, backend=backend)[0] ** 2

    hessian = jax.jit(jax.hessian(squared))(np.float32([1, 2]), np.int32([[0, 1], [0, 0]]))
    assert_array_equal(hessian, [[2, 2], [2, 2]])


def test_weights_go_by_head_when_heads_and_width_are_equal(backend):
    x, weight = np.ones((1, 2, 2), np.float32), np.float32([[2, 3]])
    out = jgs.gather_segment_reduce(x, ([0], [0]), edge_weight=weight, backend=backend)
    assert_array_equal(out, [[[2, 2], [3, 3]]])
