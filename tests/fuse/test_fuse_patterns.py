"""What `fuse` replaces, what it leaves, and the values at the edges of each pattern."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from fuse_support import (
    EDGES,
    NODES,
    RECEIVERS,
    SENDERS,
    WEIGHT,
    WIDTH,
    X,
    adjacency,
    assert_close,
    kernels,
    layer,
    normal,
    run_without_scatters,
)

import jgs

NAN, INF = np.nan, np.inf


def weighted(x, weight):
    return jax.ops.segment_sum(x[SENDERS] * weight[:, None], RECEIVERS, NODES)


@pytest.mark.parametrize("order", ["grad of fuse", "fuse of grad"])
def test_weighted_sum_and_gradients_match_numpy(order):
    cotangent = normal(3, NODES, WIDTH)

    def loss(x, weight):
        out = weighted(x, weight)
        return (out * cotangent).sum(), out

    def gradient(fn):
        return jax.grad(fn, (0, 1), has_aux=True)

    fn = gradient(jgs.fuse(loss)) if order == "grad of fuse" else jgs.fuse(gradient(loss))
    matrix, by_weight = adjacency(WEIGHT), (X[SENDERS].astype(float) * cotangent[RECEIVERS]).sum(1)
    assert_close(run_without_scatters(fn, X, WEIGHT), ((matrix.T @ cotangent, by_weight), matrix @ X))
    assert all(np.prod(each.shape) < EDGES * WIDTH for each in jgs.hlo.inspect(fn, X, WEIGHT).intermediates)


@pytest.mark.parametrize(
    "program, expected",
    [
        (lambda x, s, d: jax.ops.segment_sum(x[s], d, 4), [30, 30, 10, 0]),
        (lambda x, s, d: jax.ops.segment_sum(jnp.take(x, s, axis=0), d, 4), [30, NAN, NAN, 0]),
        (lambda x, s, d: jax.ops.segment_max(jnp.take(x, s, axis=0), d, 4), [30, NAN, NAN, -INF]),
        (lambda x, s, d: jax.ops.segment_min(jnp.take(x, s, 0, fill_value=7), d, 4), [30, 7, 7, INF]),
        (lambda x, s, d: jnp.zeros((4, 2)).at[d].add(x[s]), [30, 30, 10, 20]),
        (lambda x, s, d: jnp.zeros((4, 2)).at[d].add(x[s], mode="clip"), [30, 30, 10, 30]),
    ],
)
def test_indices_out_of_range_keep_their_meaning(program, expected):
    x = np.repeat(np.float32([[10], [20], [30]]), 2, axis=1)
    ends = np.int32([-1, 9, -9, 1, 0]), np.int32([0, 1, 2, -1, 4])
    assert kernels(program, x, *ends) == ["gather_segment_reduce"]
    np.testing.assert_array_equal(jax.jit(jgs.fuse(program))(x, *ends)[:, 0], expected)


def test_dot_of_filled_rows():
    def program(x, senders, receivers):
        return (jnp.take(x, senders, 0, fill_value=2) * jnp.take(x, receivers, 0, fill_value=3)).sum(1)

    x, ends = np.ones((2, WIDTH), np.float32) * np.float32([[5], [7]]), np.int32([[0, 9, 0, 9], [1, 1, 9, 9]])
    assert kernels(program, x, *ends) == ["propagate"]
    assert jax.jit(jgs.fuse(program))(x, *ends).tolist() == [WIDTH * each for each in (35, 14, 15, 6)]


def test_tied_maxima_share_the_gradient():
    def total(x):
        return jax.ops.segment_max(x[jnp.arange(3)], jnp.zeros(3, int), 1).sum()

    gradient = jax.jit(jax.grad(jgs.fuse(total)))(np.float32([[4, 1], [4, 2], [1, 3]]))
    assert gradient.tolist() == [[0.5, 0], [0.5, 0], [0, 1]]


@pytest.mark.parametrize(
    "factor",
    [
        lambda rows: rows * WEIGHT[:, None] / WEIGHT[::-1, None],
        lambda rows: rows * (WEIGHT**2 - 0.3)[:, None],
    ],
)
def test_a_max_that_is_already_differentiated_keeps_its_winners(factor):
    def total(x):
        return jax.ops.segment_max(factor(x[SENDERS]), RECEIVERS, NODES - 2).sum()

    sites = jgs.fusion_report(jax.grad(total), X).fused
    assert [site.kernel for site in sites if site.operation == "scatter-max"] == ["segment_reduce"]
    assert_close(jax.jit(jgs.fuse(jax.grad(total)))(X), jax.jit(jax.grad(total))(X))


def test_lone_gather_gets_a_kernel_for_its_gradient():
    def total(x):
        return jnp.sin(x[SENDERS]).ravel().sum()

    assert kernels(total, X) == ["gather"]
    expected = np.bincount(SENDERS, minlength=NODES)[:, None] * np.cos(X.astype(float))
    assert_close(run_without_scatters(jax.grad(jgs.fuse(total)), X), expected)


@pytest.mark.parametrize(
    "dtype, index_type, tolerance",
    [("bfloat16", "uint8", 1e-2), ("int32", "int16", 0), ("int8", "uint32", 0), ("float64", "int64", 1e-12)],
)
def test_types(dtype, index_type, tolerance):
    with jax.enable_x64(dtype == "float64"), jax.numpy_dtype_promotion("strict"):
        x = jnp.asarray(X * 3).astype(dtype)
        receivers = RECEIVERS.astype(index_type)
        expected = adjacency() @ np.asarray(x, float)
        out = run_without_scatters(jgs.fuse(layer), x, SENDERS.astype(index_type), receivers)
    assert out.dtype == dtype
    assert_close(out, expected, tolerance)


def test_gathered_rows_may_be_widened():
    def program(x):
        return jax.ops.segment_sum(x[SENDERS].astype("float32") * WEIGHT[:, None], RECEIVERS, NODES)

    x = jnp.asarray(X, "bfloat16")
    assert kernels(program, x) == ["propagate"]
    assert_close(jax.jit(jgs.fuse(program))(x), adjacency(WEIGHT) @ np.asarray(x, float))


def test_nodes_on_another_axis():
    def program(x, senders, receivers):
        return jnp.zeros_like(x).at[:, receivers].add(x[:, senders] * WEIGHT)

    assert_close(run_without_scatters(jgs.fuse(program), X.T, SENDERS, RECEIVERS), (adjacency(WEIGHT) @ X).T)


def test_a_sum_across_the_gathered_axis_is_not_taken_for_messages():
    def program(x, ids):
        return jax.ops.segment_sum(x[:, ids], ids, WIDTH)

    x, ids = normal(4, WIDTH, WIDTH), np.arange(WIDTH)[::-1] // 2
    assert "gather_segment_reduce" not in kernels(program, x, ids)
    assert_close(jax.jit(jgs.fuse(program))(x, ids), np.eye(WIDTH)[ids].T @ x[:, ids])


def test_a_promise_of_sorted_indices_is_passed_on():
    def program(x, senders, receivers):
        return jax.ops.segment_sum(x[senders], receivers, NODES, indices_are_sorted=True)

    order = np.argsort(RECEIVERS)
    args = X, SENDERS[order], RECEIVERS[order]
    assert_close(run_without_scatters(jgs.fuse(program), *args), adjacency() @ X)
    report = jgs.hlo.inspect(jgs.fuse(program, backend="xla"), *args, platform="cpu")
    assert [scatter.sorted for scatter in report.scatters] == [True]


@pytest.mark.parametrize(
    "program, reason",
    [
        (lambda x: layer(x[:, 0]), "width 1"),
        (lambda x: x[SENDERS[:3]], "fewer indices than rows"),
        (lambda x: x.astype(int)[SENDERS], "integers have none"),
        (lambda x: x.at[RECEIVERS].set(jnp.ones(WIDTH)), "only scatters that add"),
        (lambda x: x.at[RECEIVERS].max(jnp.ones((EDGES, WIDTH))), "starts from other values"),
        (lambda x: x.at[RECEIVERS[:3]].add(x[SENDERS[:3]]), "more rows than there are indices"),
        (lambda x: layer(x * 1j), "complex64"),
        (lambda x: x[SENDERS, RECEIVERS], "one 1-D array"),
        (lambda x: x.at[RECEIVERS, :3].add(1), "one 1-D array"),
        (lambda x: jax.vmap(layer)(x[None], SENDERS[None], RECEIVERS[None]), "put vmap outside"),
        (lambda x: jax.lax.custom_linear_solve(layer, x, lambda _, b: b), "inside custom_linear_solve"),
        (lambda x: jax.random.split(jax.random.key(0), NODES)[SENDERS], "do not take key"),
    ],
)
def test_what_is_left_is_untouched_and_explained(program, reason):
    report = jgs.fusion_report(program, X)
    assert not report.fused
    assert reason in report.left[-1].reason and reason in str(report)
    text = str(jax.make_jaxpr(jgs.fuse(program))(X))
    assert "jgs_" not in text and report.left[-1].operation in text


def test_no_edges():
    empty = np.zeros(0, np.int32)
    assert not jgs.fuse(layer)(X, empty, empty).any()


def test_report_names_the_line_and_the_place():
    def program(x):
        return jax.lax.scan(lambda x, _: (jax.checkpoint(layer)(x), jnp.take(x, SENDERS, 0)), x, length=2)

    report = jgs.fusion_report(jgs.fuse(program), jax.ShapeDtypeStruct(X.shape, X.dtype))
    scatter, take = report.sites
    assert (scatter.operation, scatter.shape, scatter.inside) == (
        "scatter-add",
        X.shape,
        ("scan", "checkpoint"),
    )
    assert f"fuse_support.py:{layer.__code__.co_firstlineno + 1}:" in scatter.source
    assert f"test_fuse_patterns.py:{program.__code__.co_firstlineno + 1}:" in take.source
    assert "\n2 fused, 0 left\n" in str(report)


def test_the_report_starts_with_the_bytes_on_edges_and_what_keeps_them():
    def program(x, matrix, senders, receivers):
        hidden = jax.nn.silu(x[senders] - x[receivers])
        return jnp.sort(jnp.dot(hidden, matrix, precision="F32_F32_F32"), axis=0)  # No kernel takes that.

    report = jgs.fusion_report(program, X, normal(3, WIDTH, 2 * WIDTH), SENDERS, RECEIVERS)
    row, first = 4 * EDGES * WIDTH, program.__code__.co_firstlineno
    assert 7 * row <= report.bytes_before < 8 * row, "two gathers, three steps and the product, and indices"
    product, operand, *narrow = report.remaining
    assert (product.shape, product.nbytes, operand.nbytes) == ((EDGES, 2 * WIDTH), 2 * row, row)
    assert f"patterns.py:{first + 2}:" in product.source and product.reason.startswith("sort at ")
    assert f"patterns.py:{first + 1}:" in operand.source
    assert report.bytes_after == 3 * row + sum(each.nbytes for each in narrow)
    assert str(report).startswith("On edges: 1") and product.reason in str(report).splitlines()[3]
