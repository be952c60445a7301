"""Inputs on which a rewrite could easily change a value, a gradient or a function's behaviour."""

import gc
import weakref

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
    assert_close,
    kernels,
    layer,
    normal,
)
from jax.experimental import checkify, jet

import jgs

# Below and above the range, and negative ones that count from the end.
WILD = np.where(np.arange(EDGES) % 5 == 0, np.resize([NODES, -1, -NODES - 4], EDGES), SENDERS).astype(
    np.int32
)
MATRIX = normal(3, WIDTH, WIDTH) / 4


def test_padding_at_both_ends_leaves_the_forces_finite():
    padded = [np.append(ends, [NODES] * 3) for ends in (SENDERS, (SENDERS + 1 + RECEIVERS) % NODES)]

    def energy(positions, x, senders, receivers):
        distance = jnp.linalg.norm(positions[senders] - positions[receivers], axis=1, keepdims=True)
        return (jax.ops.segment_sum(x[senders] * (jnp.sin(distance) / distance), receivers, NODES) ** 2).sum()

    args = normal(4, NODES, WIDTH), X, *padded
    expected = jax.jit(jax.grad(energy, (0, 1)))(*args)
    assert all(np.isfinite(each).all() for each in expected) and kernels(energy, *args)
    assert_close(jax.jit(jax.grad(jgs.fuse(energy), (0, 1)))(*args), expected)


@pytest.mark.thorough
@pytest.mark.parametrize(
    "program",
    [
        lambda x, w, s, d: layer(x, s, d),
        lambda x, w, s, d: layer(x[:, :4], s, d),
        lambda x, w, s, d: jax.ops.segment_sum(x[s] * w[:, None], d, NODES),
        lambda x, w, s, d: jnp.zeros_like(x).at[s].add(jnp.sin(x[d]) * x[s], mode="promise_in_bounds"),
        lambda x, w, s, d: jnp.zeros_like(x).at[s].add(w[:, None] ** 2 * x[0], mode="promise_in_bounds"),
        lambda x, w, s, d: jnp.sin(x[s]),
        lambda x, w, s, d: jnp.cumsum(x[s] @ x[:, :, None].repeat(2, 2)[0].repeat(8, 1), 0),
    ],
    ids=["sum", "narrow sum", "weighted", "region", "scatter", "gather", "product"],
)
@pytest.mark.slow
def test_every_derivative_is_the_originals_out_of_range(program, backend):
    def derivatives(fn, *ends):
        def loss(x, w):
            return jnp.sin(fn(x, w, *ends) / 8).sum()

        second = jax.grad(lambda *args: (jax.grad(loss)(*args) ** 2).sum(), (0, 1))
        return jax.jvp(loss, (X, WEIGHT), (X, WEIGHT)), jax.grad(loss, (0, 1))(X, WEIGHT), second(X, WEIGHT)

    fused = jgs.fuse(program, backend=backend)
    jitted = jax.jit(derivatives, static_argnums=0)
    assert_close(jitted(fused, WILD, RECEIVERS), jitted(program, WILD, RECEIVERS))


def test_constant_indices_out_of_range_keep_their_gradient():
    def total(x):
        return jnp.sin(layer(x, WILD)).sum()

    assert_close(jax.jit(jax.grad(jgs.fuse(total)))(X), jax.jit(jax.grad(total))(X))


@pytest.mark.slow
def test_a_row_that_no_edge_reads_reaches_no_gradient():
    def loss(matrix, x):
        return jnp.tanh(x[RECEIVERS] @ matrix).sum()

    x = np.concatenate([X[:-1], np.full((1, WIDTH), np.nan, np.float32)])
    assert jgs.fusion_report(loss, MATRIX, x).moved
    assert_close(jax.jit(jax.grad(jgs.fuse(loss)))(MATRIX, x), jax.jit(jax.grad(loss))(MATRIX, x))


@pytest.mark.parametrize("width", [2, WIDTH])
def test_no_cast_moves_across_a_sum(width):
    def total(x):
        rows = x[jnp.zeros(100, int)].astype("float16")
        return 1024 * jax.ops.segment_sum(rows, jnp.arange(100), 100).astype("float32").sum()

    assert jax.jit(jax.grad(jgs.fuse(total)))(jnp.ones((1, width))).tolist() == [[102400] * width]


def test_factors_keep_their_order():
    def program(x, p, z, ids):
        return jax.ops.segment_sum(x[ids] * p[:, None] / z[:, None], ids, 1)

    fused, power = jax.jit(jgs.fuse(program)), np.exp(87)
    for x, p, z, expected in [
        (1, power, 2 * power, 1),
        (1e-30, 1e30, 1e-30, 2e30),
        (1e30, 1e-30, 1e30, 2e-30),
        (1e30, 1e10, 1e10, np.inf),
        (3, 2, 4, 3),
    ]:
        out = fused(jnp.full((1, 2), x, float), *jnp.float32([[p, p], [z, z]]), jnp.zeros(2, int))
        np.testing.assert_allclose(out, [[expected] * 2], 1e-6)


@pytest.mark.parametrize("width", [2, WIDTH])
def test_a_fill_is_converted_as_xla_converts_it(width):
    def total(x, ids):
        return jax.ops.segment_sum(jnp.take(x, ids, axis=0).astype("int32"), jnp.zeros(2, int), 1)

    assert jax.jit(jgs.fuse(total))(jnp.ones((2, width)), jnp.array([0, 9])).tolist() == [[1] * width]


def test_a_long_table_is_not_converted_or_copied():
    def program(x, senders, receivers):
        rows = x[senders].astype("float32")
        return jax.ops.segment_sum(rows * jnp.tanh(rows @ np.eye(64, dtype="f4")), receivers, 100)

    args = jax.ShapeDtypeStruct((10**6, 64), "bfloat16"), *[jax.ShapeDtypeStruct((1000,), "int32")] * 2
    assert (
        jgs.hlo.inspect(jgs.fuse(program), *args).temp_bytes
        <= jgs.hlo.inspect(program, *args).temp_bytes + 10**6
    )


@pytest.mark.parametrize("steps", [40, 1500])
def test_a_long_chain_is_traced_without_recursion(steps):
    def program(x):
        y = x[SENDERS]
        for _ in range(steps):
            y = y * y
        return (y * x[RECEIVERS]).sum(-1)

    assert "jgs_propagate" in str(jax.make_jaxpr(jgs.fuse(program))(X))


def test_a_weight_for_each_feature_is_not_expanded():
    def program(x, weight):
        return jax.ops.segment_sum(x[SENDERS] * weight, RECEIVERS, NODES)

    args = normal(5, NODES, 3, WIDTH), normal(6, EDGES, 1, WIDTH)
    assert_close(jax.jit(jgs.fuse(program))(*args), program(*args))
    sizes = [np.prod(each.shape) for each in jgs.hlo.inspect(jgs.fuse(program), *args).intermediates]
    assert max(sizes) < EDGES * 3 * WIDTH


def test_an_object_that_fuses_its_own_method_is_freed():
    class Model:
        def __init__(self):
            self.x, self.step = jnp.asarray(X), jgs.fuse(self._step)

        def _step(self, scale):
            return jax.ops.segment_sum(jax.nn.relu(self.x[SENDERS] * scale), RECEIVERS, NODES)

    model = Model()
    assert kernels(model.step, jnp.ones(())) == ["propagate"]
    model.step(jnp.ones(()))
    references = weakref.ref(model), weakref.ref(model.x)
    del model
    gc.collect()
    assert [each() for each in references] == [None, None]


@pytest.mark.parametrize("message", [lambda rows: rows, jnp.tanh, lambda rows: rows @ MATRIX])
def test_clean_input_passes_jax_s_checks(message):
    def program(x, senders):
        return jax.ops.segment_sum(message(jnp.take(x, senders, axis=0)), RECEIVERS, NODES)

    with jax.debug_nans():
        assert_close(jgs.fuse(program)(X, SENDERS), program(X, SENDERS))
    error, _ = jax.jit(checkify.checkify(jgs.fuse(program), checkify.all_checks))(X, SENDERS)
    assert error.get() is None


def test_linen_can_make_parameters_inside():
    linen = pytest.importorskip("flax.linen", exc_type=ImportError)

    class Model(linen.Module):
        @linen.compact
        def __call__(self, x):
            return jgs.fuse(lambda x: layer(linen.Dense(WIDTH)(x)))(x)

    variables = Model().init(jax.random.key(0), X)
    assert "jgs_region" in str(jax.make_jaxpr(Model().apply)(variables, X))
    dense = variables["params"]["Dense_0"]
    assert_close(jax.jit(Model().apply)(variables, X), layer(jnp.matmul(X, dense["kernel"])))


def test_a_linen_variable_that_is_set_inside_is_refused():
    linen = pytest.importorskip("flax.linen", exc_type=ImportError)

    class Model(linen.Module):
        @linen.compact
        def __call__(self, x):
            return jgs.fuse(linen.BatchNorm(use_running_average=False))(x)

    variables = jax.jit(Model().init)(jax.random.key(0), X)
    with pytest.raises(ValueError, match="Put fuse around the module's apply"):
        Model().apply(variables, X, mutable="batch_stats")


def test_jet_runs_the_original():
    def program(x):
        return (jnp.exp(x[SENDERS]) * x[RECEIVERS]).sum(1)

    assert kernels(program, X)
    args = (jnp.asarray(X),), ((jnp.asarray(X),) * 2,)
    assert_close(jet.jet(jgs.fuse(program), *args), jet.jet(program, *args))


def test_constant_results_are_arrays():
    results = jgs.fuse(lambda x: (jnp.float32(2), jnp.asarray(WEIGHT), x))(X)
    assert all(isinstance(each, jax.Array) for each in results)


def test_a_plan_for_a_gpu_is_right_on_a_cpu(monkeypatch):
    """Such a plan replaces narrow gathers, whose gradients a CPU could sum without the edges' orderings."""
    monkeypatch.setattr("jgs._fuse.replacements._MIN_LONE_WIDTH", 2)

    def loss(x, senders):
        return jnp.sin(x[senders]).sum()

    args = np.stack([X[:, :3]] * 2), np.stack([WILD, WILD[::-1]])
    fused = jgs.fuse(loss, backend="cpu")
    assert kernels(fused, X[:, :3], WILD) == ["gather"]
    with jax.default_device(jax.devices("cpu")[0]):
        assert_close(*(jax.jit(jax.vmap(jax.grad(each)))(*args) for each in (fused, loss)))


@pytest.mark.slow
def test_the_gradient_of_a_max_that_stays_in_xla_finds_its_feature():
    rng = np.random.default_rng(0)
    s, d = rng.integers(0, 200, (2, 3000))
    s, d, x = s[s != d], d[s != d], rng.standard_normal((200, 3)).astype(np.float32) / 2

    def model(x, b):
        z = x[s] - x[d] + b
        terms = (-z * z - 1).max(1, keepdims=True) * x[d], (z * z + 1).min(1)
        return sum(jnp.sin(0.03 * jax.ops.segment_sum(each, d, 200)).sum() for each in terms)

    lowered = jax.jit(jax.grad(jgs.fuse(model), (0, 1))).lower(x, np.float32(0.7))
    assert lowered.as_text().count("optimization_barrier") >= 2
    found = lowered.compile({"xla_backend_optimization_level": 2})(x, np.float32(0.7))
    np.testing.assert_allclose(found[0], jax.grad(model)(x, np.float32(0.7)), atol=1e-4)


def test_a_product_of_gathered_rows_in_a_shard_map_on_the_current_mesh():
    mesh, rng = jax.make_mesh((2,), ("d",), devices=jax.devices("cpu")[:2]), np.random.default_rng(0)
    x, matrix = (rng.normal(size=(rows, 16)).astype(np.float32) / 4 for rows in (9, 32))

    @jax.shard_map(mesh=mesh, in_specs=(jax.P(), jax.P(), jax.P(None, "d")), out_specs=jax.P())
    def layer(x, matrix, edges):
        messages = jnp.tanh(jnp.concatenate([x[edges[0]], x[edges[1]]], 1) @ matrix)
        return jax.lax.psum(jax.ops.segment_sum(messages, edges[1], 9), "d")

    with jax.set_mesh(mesh):
        arguments = x, matrix, jax.device_put(rng.integers(9, size=(2, 80), dtype=np.int32), jax.P(None, "d"))
        fused = jgs.fuse(layer, backend="cpu")
        assert jgs.fusion_report(fused, *arguments).moved
        np.testing.assert_allclose(jax.jit(fused)(*arguments), jax.jit(layer)(*arguments), atol=1e-5)
