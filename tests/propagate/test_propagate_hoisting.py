"""Moving steps from the edges to the nodes changes no comparison, no custom gradient and no type."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from operations import assert_close

import jgs
from jgs._compiler import capture
from jgs._compiler.hoisting import hoist
from jgs._compiler.program import flatten
from jgs._fuse.matching import Settings, make_plan

NODES, EDGES, WIDTH = 12, 100, 32
RNG = np.random.default_rng(0)
SOURCES, DESTINATIONS = INDEX = jnp.asarray(RNG.integers(NODES, size=(2, EDGES), dtype=np.int32))
X, MATRIX = (RNG.normal(size=(rows, WIDTH)).astype(np.float32) for rows in (NODES, WIDTH))
SCALE = MATRIX[0]


def ours(message, x, backend="auto"):
    return jgs.propagate(message, INDEX, "none", source=x, destination=x, backend=backend)


def by_vmap(message, x):
    return jax.vmap(message)(x[SOURCES], x[DESTINATIONS], None)


def hoisted(function):
    """The message that is left for the edges, and its operands."""
    places, rows = ["source", "destination"], [jax.typeof(X[0])] * 2
    message, shared, _ = capture.trace(lambda rows: [function(*rows, None)], rows, places)
    return hoist(message, [X, X, *shared], dict.fromkeys(places, jnp.ones(NODES, int)))


def once(activation, compare):
    return lambda row: (lambda h: compare(h, h.max(-1, keepdims=True)))(activation(row))


# Each is true for just one feature of a row: the largest.
WINNERS = {
    "equal": once(jnp.tanh, jnp.equal),
    "at least": once(jax.nn.softplus, jnp.greater_equal),
    "difference": once(jnp.exp, lambda h, top: h - top == 0),
    "multiply and add": once(lambda row: row * 1.1 + 0.3, jnp.equal),
    "with a parameter": once(lambda row: jnp.tanh(row * jnp.tanh(SCALE) / 2), jnp.equal),
    "written twice": lambda row: jnp.tanh(row / 2) == jnp.tanh(row / 2).max(-1, keepdims=True),
}


@pytest.mark.thorough
@pytest.mark.parametrize("name", WINNERS)
def test_each_edge_finds_the_maximum_of_its_source(name, backend):
    # Without optimisations, XLA's CPU code fuses a multiply and an add in some of its loops only.
    jit = functools.partial(jax.jit, compiler_options={"xla_backend_optimization_level": 2})
    found = jit(lambda x: ours(lambda s, d, e: jnp.where(WINNERS[name](s), d, 0), x, backend))(X)
    np.testing.assert_array_equal(found, np.where(WINNERS[name](X)[SOURCES], X[DESTINATIONS], 0))
    assert (np.count_nonzero(found, 1) == 1).all()


@pytest.mark.parametrize("name", WINNERS)
@pytest.mark.usefixtures("small_graphs_are_fused")
def test_fuse_finds_the_maximum_too(name):
    def layer(x):
        chosen = jnp.where(WINNERS[name](x[SOURCES]), x[DESTINATIONS], 0)
        return jax.ops.segment_sum(chosen, DESTINATIONS, NODES)

    assert [site.kernel for site in jgs.fusion_report(layer, X).fused] == ["propagate"]
    assert_close(jax.jit(jgs.fuse(layer))(X), np.asarray(layer(X)))


def test_fuse_computes_a_compared_value_once_though_it_is_written_in_two_places():
    def layer(x):
        x = jnp.asarray(x)
        top = jax.ops.segment_max(jnp.tanh(x[SOURCES] / 2), DESTINATIONS, NODES)
        is_top = jnp.tanh(x[SOURCES] / 2) == top[DESTINATIONS]
        return jax.ops.segment_sum(jnp.where(is_top, x[DESTINATIONS], 0), DESTINATIONS, NODES)

    assert_close(jax.jit(jgs.fuse(layer))(X), np.asarray(layer(X)))


def test_a_tie_that_only_the_derivative_sees():
    def message(source, destination, edge):
        h = jnp.tanh(source)
        return jnp.minimum(h, lax.stop_gradient(h.max())) * destination

    got, want = (jax.grad(lambda x, run=run: run(message, x).sum()) for run in (ours, by_vmap))
    assert_close(jax.jit(got)(X), np.asarray(want(X)), slack=4)


def test_only_steps_that_round_follow_a_costly_one_to_the_nodes():
    def message(source, destination, edge):
        first, second = jnp.split(source, 2)
        return jnp.tanh(first).max() * jnp.tanh(first) * first * jnp.exp(second) * destination[0]

    rest, _ = hoisted(message)
    names = {step.name for step in rest.program.steps}
    assert {"split", "exp"} <= names and not {"tanh", "reduce_max"} & names


@jax.custom_vjp
def clip_gradient(x):
    return x


clip_gradient.defvjp(lambda x: (x, None), lambda _, cotangent: (jnp.clip(cotangent, -1, 1),))


def with_shared_clip(s, d, w):
    w = clip_gradient(w)
    return s @ w + d @ w + (s * d) @ w


CLIPPED = {
    "source": lambda s, d, w: clip_gradient(s) @ w,
    "after the product": lambda s, d, w: clip_gradient(s @ w).sum() * d,
    "part of a concatenation": lambda s, d, w: jnp.concatenate([clip_gradient(s), d]) @ jnp.tile(w, (2, 1)),
    "checkpoint": lambda s, d, w: jax.checkpoint(jax.jit(clip_gradient))(s) @ w,
    "scan": lambda s, d, w: lax.scan(lambda h, _: (clip_gradient(h) * 2, None), d, length=2)[0] * s,
    "cond": lambda s, d, w: lax.cond(w[0, 0] > 0, clip_gradient, lambda h: 2 * clip_gradient(h), s) @ w,
    "shared": with_shared_clip,
    "shared in a checkpoint": jax.checkpoint(with_shared_clip),
}


@pytest.mark.parametrize("name", CLIPPED)
@pytest.mark.slow
def test_a_custom_vjp_gets_the_cotangents_that_vmap_gives_it(name):
    def loss(run, x, w):
        return run(lambda s, d, e: CLIPPED[name](s, d, w), x).sum() / 8

    got, want = (
        jax.jit(jax.grad(functools.partial(loss, run), (0, 1)))(X, MATRIX) for run in (ours, by_vmap)
    )
    assert_close(got, jax.device_get(want), slack=10)


def test_a_product_before_a_custom_vjp_still_moves():
    rest, _ = hoisted(lambda s, d, e: clip_gradient(s @ clip_gradient(MATRIX)) * d)
    assert [step.name for step in rest.program.steps] == ["custom_vjp_call", "mul"]


def test_fuse_keeps_a_custom_vjp_on_the_edges():
    def loss(x, w):
        messages = jnp.tanh(clip_gradient(x[SOURCES]) @ w + x[DESTINATIONS] @ clip_gradient(w))
        return jax.ops.segment_sum(messages, DESTINATIONS, NODES).sum()

    got, want = (jax.jit(jax.grad(each, (0, 1)))(X, MATRIX / 4) for each in (jgs.fuse(loss), loss))
    assert_close(got, jax.device_get(want), slack=10)


def test_small_indices_and_their_coefficients_stay_constants():
    rows, columns, coefficients = np.array([0, 1, 1, 2]), jnp.array([3, 0, 0, 1]), np.array([1, 2, -3, 0.5])
    is_kept, bias = np.array([True, True, False, True]), jnp.ones(4)

    def message(source, destination, edge):
        terms = source[rows] * destination[rows + 1] * jnp.exp(coefficients)
        return jnp.where(is_kept, jnp.zeros(4).at[columns].add(terms), 0) + bias

    rest, operands = hoisted(message)
    assert sorted(rest.inputs.values()) == ["destination", "shared", "source"]
    assert any(each is bias for each in operands)
    assert_close(ours(message, X), np.asarray(by_vmap(message, X)))


def test_a_transposing_broadcast_is_not_taken_for_a_weight():
    def message(rows):
        return [rows[0] * lax.broadcast_in_dim(rows[1], (3, 3, 2), order)]

    x, weights = jnp.ones((NODES, 3, 3, 2)), jnp.ones((EDGES, 3, 3))
    for order in ((0, 1), (1, 0)):
        traced, *_ = capture.trace(message, [jax.typeof(x[0]), jax.typeof(weights[0])], ["source", "edge"])
        assert (capture.weighted_source(traced, 0, [x, weights]) is None) == (order == (1, 0))


def test_a_product_with_its_own_result_type():
    x, weights = np.full((NODES, WIDTH), 100, np.int8), np.full((EDGES, WIDTH), 3, np.int8)
    multiply = functools.partial(lax.mul, out_dtype=np.int32)

    def layer(x, weights):
        return jax.ops.segment_sum(multiply(x[SOURCES], weights), DESTINATIONS, NODES)

    expected = np.repeat(300 * np.bincount(DESTINATIONS, minlength=NODES)[:, None], WIDTH, 1)
    for found in (
        jgs.propagate(lambda s, d, e: multiply(s, e), INDEX, source=x, edge=weights),
        jax.jit(jgs.fuse(layer))(x, weights),
    ):
        np.testing.assert_array_equal(np.asarray(found), expected.astype(np.int32), strict=True)


@pytest.mark.parametrize("name", ["gather", "concatenate", "dot_general", "mul", "scatter-add"])
def test_fuse_leaves_a_step_with_a_parameter_from_a_later_jax(name):
    def layer(x, w):
        rows = jnp.concatenate([x[SOURCES], x[DESTINATIONS]], 1) @ jnp.tile(w, (2, 1))
        return jax.ops.segment_sum(rows * x[SOURCES], DESTINATIONS, NODES)

    def left(**new):
        program = flatten(jax.make_jaxpr(layer)(X, MATRIX))
        marked = [step for step in program.steps if step.name == name]
        for step in marked:
            step.equation = step.equation.replace(params=step.params | new)
        kept = [getattr(item, "equation", None) for item in make_plan(program, Settings("cpu")).items]
        return {any(step.equation is each for each in kept) for step in marked}

    assert left() == {False} and left(later=1) == {True}
