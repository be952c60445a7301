"""`fuse` inside and around JAX's transforms, and how it passes arguments."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from fuse_support import (
    NODES,
    RECEIVERS,
    SENDERS,
    WEIGHT,
    X,
    adjacency,
    assert_close,
    kernels,
    layer,
    normal,
    run_without_scatters,
)
from jax.sharding import AxisType

import jgs

A = adjacency()


def cpu_mesh(axis_type):
    return jax.make_mesh((2,), ("i",), (axis_type,), devices=jax.devices("cpu")[:2])


@pytest.mark.parametrize(
    "program",
    [
        lambda x: jax.lax.while_loop(lambda s: s[0] < 2, lambda s: (s[0] + 1, layer(s[1])), (0, x))[1],
        lambda x: jax.lax.switch(1 + (x[0, 0] > 99), [layer, lambda x: layer(layer(x)), jnp.sin], x),
        lambda x: jax.lax.scan(lambda x, _: (jax.checkpoint(jax.jit(layer))(x), None), x, length=2)[0],
        lambda x: jgs.fuse(layer)(jgs.gather_segment_reduce(x, (SENDERS, RECEIVERS))),
    ],
    ids=["while", "switch", "constants in nested bodies", "already fused"],
)
def test_reaches_inside(program):
    assert_close(run_without_scatters(jgs.fuse(program), X), A @ A @ X)


def test_a_weakly_typed_carry_stays_weak():
    def program(x):
        return jax.lax.scan(
            lambda x, _: (jnp.full(X.shape, 0.0).at[RECEIVERS].add(x[SENDERS]), None), x, length=2
        )

    x = jnp.full(X.shape, 1.0)
    assert jax.eval_shape(jgs.fuse(program), x)[0].weak_type == jax.eval_shape(program, x)[0].weak_type
    assert_close(jax.jit(jgs.fuse(program))(x)[0], A @ A @ np.ones(X.shape))


def test_vmap_inside_and_outside():
    batch = normal(5, 3, *X.shape)
    assert_close(run_without_scatters(jgs.fuse(jax.vmap(layer)), batch), A @ batch)
    ends = np.stack([SENDERS, RECEIVERS])
    out = run_without_scatters(jax.vmap(jgs.fuse(layer), (None, 0, 0)), X, ends, ends[::-1])
    assert_close(out, np.stack([A @ X, A.T @ X]))


def test_second_derivative():
    def energy(x):
        return (layer(x) ** 2).sum() / 2 + (x[SENDERS] ** 2).sum() / 2

    def along(x, direction):
        return jax.jvp(jax.grad(jgs.fuse(energy)), (x,), (direction,))[1]

    direction = normal(6, *X.shape)
    assert_close(run_without_scatters(along, X, direction), (A.T @ A + np.diag(A.sum(0))) @ direction)


@pytest.mark.parametrize("kind", ["jvp", "vjp"])
def test_custom_derivative_rules_are_kept(kind):
    if kind == "jvp":
        custom = jax.custom_jvp(lambda x: layer(x))
        custom.defjvp(lambda primals, tangents: (custom(*primals), 7 * tangents[0]))
    else:
        custom = jax.custom_vjp(lambda x: layer(x))
        custom.defvjp(lambda x: (custom(x), None), lambda _, cotangent: (7 * cotangent,))
    fused = jgs.fuse(lambda x: custom(layer(x)))
    assert_close(run_without_scatters(fused, X), A @ A @ X)
    assert_close(jax.jit(jax.grad(lambda x: fused(x).sum()))(X), 7 * A.T @ np.ones(X.shape))


def test_shardings_of_a_jit_are_kept(on_cpu):
    sharding = jax.NamedSharding(cpu_mesh(AxisType.Auto), jax.P("i"))
    program = jax.jit(layer, out_shardings=sharding)
    out = jgs.fuse(program)(X)
    assert kernels(program, X) == ["gather_segment_reduce"] and out.sharding == sharding
    assert_close(out, A @ X)


def test_automatically_sharded_operands_stay_apart(on_cpu):
    x = jax.device_put(X, jax.NamedSharding(cpu_mesh(AxisType.Auto), jax.P(None, "i")))
    assert "sharded automatically" in jgs.fusion_report(layer, x).left[-1].reason
    out = jax.jit(jgs.fuse(layer))(x)
    assert out.sharding == x.sharding
    assert_close(out, A @ X)


def test_inside_shard_map(on_cpu):
    @jax.shard_map(
        mesh=cpu_mesh(AxisType.Auto), in_specs=(jax.P(), jax.P("i"), jax.P("i")), out_specs=jax.P()
    )
    def program(x, senders, receivers):
        step = lambda x, _: (jax.lax.psum(layer(x, senders, receivers), "i"), None)  # noqa: E731
        return jax.lax.scan(step, x, length=1)[0]

    def with_gradient(x, *ends):
        out, pull_back = jax.vjp(lambda x: jgs.fuse(program)(x, *ends), x)
        return out, *pull_back(out)

    assert kernels(program, X, SENDERS, RECEIVERS) == ["gather_segment_reduce"]
    assert_close(run_without_scatters(with_gradient, X, SENDERS, RECEIVERS), (A @ X, A.T @ A @ X))


def test_explicit_sharding(on_cpu):
    def program(x):
        return jnp.zeros_like(x).at[RECEIVERS].add(x[SENDERS])

    with jax.set_mesh(cpu_mesh(AxisType.Explicit)):
        assert_close(run_without_scatters(jgs.fuse(program), jax.device_put(X, jax.P())), A @ X)
        x = jax.device_put(X, jax.P(None, "i"))
        assert "sharded explicitly" in jgs.fusion_report(program, x).left[0].reason
        out = jax.jit(jgs.fuse(program))(x)
    assert out.sharding == x.sharding
    assert_close(out, A @ X)


def test_pytrees_and_static_arguments():
    def program(graph, count, *, how, scale=None):
        reduce = {"sum": jax.ops.segment_sum}[how]
        messages = graph["x"][graph["ends"][0]] * scale[:, None]
        return {"out": reduce(messages, graph["ends"][1], count), "how": how, "none": None}

    result = jgs.fuse(program)({"x": X, "ends": (SENDERS, RECEIVERS)}, NODES, how="sum", scale=WEIGHT)
    assert (result["how"], result["none"]) == ("sum", None)
    assert_close(result["out"], adjacency(WEIGHT) @ X)
    jitted = jax.jit(jgs.fuse(lambda x, count: layer(x)[:count]), static_argnames="count")
    assert_close(jitted(X, 3), (A @ X)[:3])


def test_a_jitted_function_stays_one_call_and_is_traced_once():
    fused = jgs.fuse(jax.jit(lambda x, scale: jnp.tanh(layer(x)) * scale))
    [first], [second] = (jax.make_jaxpr(functools.partial(fused, scale=each))(X).eqns for each in (2.0, 3.0))
    assert first.params["jaxpr"] is second.params["jaxpr"] and "jgs_aggregate" in str(first)


def test_a_donated_argument_is_still_donated():
    x = jnp.array(X)
    assert_close(jgs.fuse(jax.jit(layer, donate_argnums=0))(x), A @ X)
    assert x.is_deleted()


def test_effects_are_kept():
    seen = []

    def program(x):
        jax.debug.callback(lambda rows: seen.append(np.asarray(rows)), x[SENDERS])
        total = jax.new_ref(jnp.zeros_like(x))
        jax.lax.fori_loop(0, 2, lambda _, __: total.__setitem__(..., total[...] + layer(x)), None)
        return total[...]

    assert_close(jax.jit(jgs.fuse(program))(X), 2 * A @ X)
    jax.effects_barrier()
    np.testing.assert_array_equal(seen, [X[SENDERS]])


def test_the_back_end_can_be_named():
    report = jgs.hlo.inspect(jgs.fuse(layer, backend="xla"), X)
    assert report.scatters and not report.kernels


def test_refusals():
    with pytest.raises(TypeError, match="fn must be a function"):
        jgs.fuse(X)
    with pytest.raises(ValueError, match="Unknown backend 'fast'"):
        jgs.fuse(layer, backend="fast")
