"""`fuse` makes one message of a score, its softmax and the weighted sum, and of the steps behind a max."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from fuse_support import EDGES, NODES, RECEIVERS, SENDERS, WIDTH, X, assert_close, kernels, normal
from jax import lax

import jgs

total = functools.partial(jax.ops.segment_sum, num_segments=NODES)
greatest = functools.partial(jax.ops.segment_max, num_segments=NODES)
KEPT = normal(3, EDGES, 2) > -1
slow = functools.partial(pytest.param, marks=pytest.mark.slow)


def weigh(weights, values, d):
    return total((weights[..., None] * values).reshape(EDGES, -1), d)


def as_jraph(score, values, d):
    powers = jnp.exp(score - greatest(score, d)[d])
    return weigh(powers / total(powers, d)[d], values, d)


def as_pyg(score, values, d, epsilon=1e-16):
    powers = jnp.exp(score - lax.stop_gradient(greatest(score, d))[d])
    return weigh(powers / (jnp.take(total(powers, d), d, 0, mode="clip") + epsilon), values, d)


def guarded(score, values, d):
    top = jnp.where(total(jnp.ones(EDGES), d)[:, None] > 0, greatest(score, d), 0)
    powers = jnp.exp(score - jnp.where(jnp.isinf(top), 0, top)[d])
    sums = total(powers, d)
    weights = powers * (1 / jnp.where(sums > 0, sums, 1))[d]
    return weigh(jnp.where(KEPT, weights / 0.8, 0), values, d)


def on_nodes(score, values, d, guard=lambda sums: jnp.maximum(sums, 1e-9)):
    powers = jnp.exp(score - jnp.nan_to_num(greatest(score, d))[d])
    return total(powers[..., None] * values, d) / guard(total(powers, d))[..., None]


def unshifted(score, values, d):
    powers = jnp.exp(score)
    return weigh(powers / total(powers, d)[d], values, d)


def off_by_one(score, values, d):
    return as_pyg(score, values, d, epsilon=1)


def by_the_other_end(score, values, d):
    powers = jnp.exp(score - greatest(score, SENDERS)[SENDERS])
    return weigh(powers / total(powers, SENDERS)[SENDERS], values, d)


def with_a_fixed_total(score, values, d):
    powers = jnp.exp(score - greatest(score, d)[d])
    return weigh(powers / lax.stop_gradient(total(powers, d))[d], values, d)


def with_swapped_heads(score, values, d):
    powers = jnp.exp(score - greatest(score, d)[d])
    return weigh(powers / total(powers, d)[d][:, ::-1], values, d)


def attention(softmax, x, bias, s, d):
    rows = x.reshape(NODES, 2, -1)
    return softmax((rows[s] * jnp.tanh(rows)[d]).sum(-1) + bias, rows[s], d)


def with_gradients(function):
    def loss(*arguments):
        out = function(*arguments)
        return jnp.sin(jnp.where(jnp.isnan(out), 0, out)).sum(), out

    return jax.jit(jax.grad(loss, (0, 1), has_aux=True))


@pytest.mark.parametrize(
    "softmax",
    [
        as_jraph,
        guarded,
        slow(as_pyg),
        slow(on_nodes),
        slow(unshifted),
        slow(functools.partial(on_nodes, guard=lambda sums: sums)),
    ],
)
def test_a_softmax_is_one_message(softmax):
    model, bias = functools.partial(attention, softmax), normal(4, EDGES, 2)
    report = jgs.fusion_report(model, X, bias, SENDERS, RECEIVERS)
    assert [site.kernel for site in report.fused] == ["propagate"] and not report.left
    assert not [each for each in report.remaining if each.nbytes > 4 * EDGES]
    fused, plain = with_gradients(jgs.fuse(model)), with_gradients(model)

    # Edges out of range at either end are dropped or clipped. Two nodes have no edge.
    first, second = np.argsort(-np.bincount(RECEIVERS))[:2]
    senders, receivers = SENDERS.copy(), RECEIVERS.copy()
    senders[:2], receivers[2:4] = (-1, NODES), first - NODES
    assert_close(fused(X, bias, senders, receivers), plain(X, bias, senders, receivers))
    bias[first == RECEIVERS] = bias[np.argmax(second == RECEIVERS)] = -np.inf
    assert_close(*(each(X, bias, SENDERS, RECEIVERS)[1] for each in (fused, plain)))


@pytest.mark.parametrize("other", [off_by_one, by_the_other_end, with_a_fixed_total, with_swapped_heads])
def test_what_only_resembles_a_softmax_is_not_taken_for_one(other):
    arguments = X, normal(4, EDGES, 2), SENDERS, RECEIVERS
    text = str(jax.make_jaxpr(jgs.fuse(functools.partial(attention, other)))(*arguments))
    assert "jgs_region" in text and "-> softmax(" not in text


def test_weights_that_are_returned_keep_their_softmax():
    def with_weights(score, values, d):
        powers = jnp.exp(score - greatest(score, d)[d])
        weights = powers / total(powers, d)[d]
        return weigh(weights, values, d), weights

    arguments = X, normal(4, EDGES, 2), SENDERS, RECEIVERS
    for softmax, is_found in (with_weights, False), (lambda *given: with_weights(*given)[0], True):
        text = str(jax.make_jaxpr(jgs.fuse(functools.partial(attention, softmax)))(*arguments))
        assert ("-> softmax(" in text) == is_found


def edge_conv(x, kernel, s, d):
    return jnp.maximum(greatest(jnp.tanh(jnp.concatenate([x[d], x[s] - x[d]], 1) @ kernel), d), -2)


@pytest.mark.parametrize("is_outside", [False, slow(True)])
def test_a_max_ends_a_message(is_outside):
    arguments = X, normal(5, 2 * WIDTH, WIDTH) / 6, SENDERS, RECEIVERS
    report = jgs.fusion_report(edge_conv, *arguments)
    assert kernels(edge_conv, *arguments) == ["propagate"] and not report.remaining
    fused = (
        jax.jit(jgs.fuse(with_gradients(edge_conv))) if is_outside else with_gradients(jgs.fuse(edge_conv))
    )
    assert_close(fused(*arguments), with_gradients(edge_conv)(*arguments))
