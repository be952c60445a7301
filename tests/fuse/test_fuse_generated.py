"""Seeded random programs give the same values and gradients with and without `fuse`."""

import functools
import os
import random

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from fuse_support import EDGES, NODES, assert_close, kernels, normal

import jgs

HEADS = DEPTH = 4  # equal, so that a weight on the wrong axis still broadcasts
PROGRAMS = int(os.environ.get("JGS_FUSE_PROGRAMS", 20))

GATHERS = {
    "index": lambda x, ids: x[ids],
    "take": lambda x, ids: jnp.take(x, ids, axis=0),
    "take clip": lambda x, ids: jnp.take(x, ids, axis=0, mode="clip"),
    "take wrap": lambda x, ids: jnp.take(x, ids, axis=0, mode="wrap"),
    "fill 0": lambda x, ids: x.at[ids].get(mode="fill", fill_value=0),
    "fill 3": lambda x, ids: x.at[ids].get(mode="fill", fill_value=3, wrap_negative_indices=False),
    "flat": lambda x, ids: x.reshape(NODES, -1)[ids].reshape(EDGES, HEADS, DEPTH),
    "vmap": lambda x, ids: jax.vmap(lambda i: x[i])(ids),
    "part": lambda x, ids: jnp.concatenate([x**2, x], 1)[ids, HEADS:],
    "second axis": lambda x, ids: x.swapaxes(0, 1)[:, ids].swapaxes(0, 1),
}
MESSAGES = {
    "plain": lambda rows, w, other: rows,
    "per edge": lambda rows, w, other: rows * w[:, :1, :1],
    "per head": lambda rows, w, other: w[:, :, 0][:, :, None] * rows,
    "per depth": lambda rows, w, other: rows * w[:, 0][:, None, :],
    "whole": lambda rows, w, other: rows * w,
    "broadcast": lambda rows, w, other: rows * jnp.broadcast_to(w[:, 0, 0][:, None, None], rows.shape),
    "constant": lambda rows, w, other: 0.5 * rows * w[:1],
    "divided": lambda rows, w, other: rows * w[:, :, :1] / (1 + w[:, :1, :1] ** 2),
    "jitted": lambda rows, w, other: jax.jit(lambda a, b: a * b)(rows, w[:, :1, :1]),
    "two gathers": lambda rows, w, other: rows * other,
    "dot": lambda rows, w, other: w * (rows * other).sum(-1, keepdims=True),
    "sine": lambda rows, w, other: jnp.sin(rows + w),
    "masked": lambda rows, w, other: jnp.where(w[:, :1] > 0, jax.nn.relu(rows - other), 0),
    "gated": lambda rows, w, other: jax.nn.softplus(other + w) * rows,
    "normalised": lambda rows, w, other: jax.nn.softmax(rows + other, axis=1) * w,
    "split": lambda rows, w, other: jnp.concatenate(jnp.split(rows * w, 2, axis=2)[::-1], 2) + other,
    "outer": lambda rows, w, other: jnp.einsum("eh,ed->ehd", rows[:, 0], other[:, :, 1]),
    "across edges": lambda rows, w, other: (rows * w - (rows * w).mean(0)) * other,
    "no gather": lambda rows, w, other: jnp.tanh(w[:, :, :1]) * w[:, :1],
    "mlp": lambda rows, w, other: mlp(rows, w, other),
}
SCATTERS = {
    "sum": lambda data, ids, x: jax.ops.segment_sum(data, ids, NODES),
    "max": lambda data, ids, x: jax.ops.segment_max(data, ids, NODES),
    "min": lambda data, ids, x: jax.ops.segment_min(data, ids, NODES),
    "add": lambda data, ids, x: jnp.zeros_like(x).at[ids].add(data),
    "add onto": lambda data, ids, x: x.at[ids].add(data),
    "add clip": lambda data, ids, x: jnp.zeros_like(x).at[ids].add(data, mode="clip"),
    "subtract": lambda data, ids, x: x.at[ids].subtract(data),
    "promised": lambda data, ids, x: jnp.zeros_like(x).at[ids].add(data, mode="promise_in_bounds"),
    "flat": lambda data, ids, x: jax.ops.segment_sum(data.reshape(EDGES, -1), ids, NODES).reshape(x.shape),
    "softmax": lambda data, ids, x: attend(
        jnp.tanh(data[:, :, :1].astype("float32") / abs(x).max()), data, ids
    ),
}
WRAPPERS = {
    "bare": lambda f, x: f(x),
    "jit": lambda f, x: jax.jit(f)(x),
    "checkpoint": lambda f, x: jax.checkpoint(f)(x),
    "scan": lambda f, x: jax.tree.map(
        lambda stack: stack[0], jax.lax.scan(lambda _, x: (None, f(x)), None, x[None])[1]
    ),
    "cond": lambda f, x: jax.lax.cond(
        x[0, 0, 0] < jnp.inf, f, lambda x: jax.tree.map(jnp.zeros_like, f(x)), x
    ),
}
# What else becomes of the messages.
USES = {
    "nothing": lambda data, senders: (),
    "returned": lambda data, senders: data,
    "summed at sources": lambda data, senders: jax.ops.segment_sum(data, senders, NODES),
    "nothing more": lambda data, senders: (),
}
# The type, the features' magnitude and the tolerance.
NUMBERS = {
    "float32": ("float32", 1, 3e-5),
    "also float32": ("float32", 1, 3e-5),
    "huge": ("float32", 1e12, 3e-5),
    "tiny": ("float32", 1e-12, 3e-5),
    "bfloat16": ("bfloat16", 1, 6e-2),
    "float16": ("float16", 8, 2e-2),
}
# Far from 1, the rounding of an argument changes these functions too much to compare them.
SENSITIVE = ("sine", "normalised", "mlp")


def mlp(rows, w, other):
    """Its matrices are made of `w`, so that their gradients are compared too."""
    w = jnp.where(jnp.isfinite(w), w, 0)
    flat = [each.reshape(EDGES, -1) for each in (w, rows, other)]
    first, second = jnp.concatenate([flat[0], flat[0][:8]]) / 8, flat[0][-16:] / 4
    return jnp.tanh(jax.nn.silu(jnp.concatenate(flat, 1) @ first) @ second).reshape(rows.shape)


def attend(scores, values, ids):
    top = jnp.nan_to_num(jax.ops.segment_max(scores, ids, NODES))
    powers = jnp.exp(scores - top[ids])
    weights = powers / (jax.ops.segment_sum(powers, ids, NODES) + 1e-16)[ids]
    return jax.ops.segment_sum(weights * values, ids, NODES).astype(values.dtype)


def pick(table, seed):
    """Goes through the table in a new order each time round, so that every entry has its turn."""
    names = list(table)
    random.Random(f"{names} {seed // len(names)}").shuffle(names)
    return names[seed % len(names)]


def choices(seed):
    return [pick(table, seed) for table in (GATHERS, MESSAGES, SCATTERS, WRAPPERS, USES, NUMBERS)]


def assert_close_where_finite(actual, expected, tolerance):
    """Plain JAX multiplies a dropped edge's cotangent of 0 by its NaN. `fuse` may leave the edge out."""
    for got, wanted in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        is_finite = np.isfinite(np.asarray(wanted, float))
        assert_close(
            np.asarray(got, float)[is_finite], np.asarray(wanted, float)[is_finite], tolerance, least=0
        )


@pytest.mark.thorough
@pytest.mark.parametrize(
    "seed",
    [pytest.param(seed, marks=[pytest.mark.slow] * (seed >= 6)) for seed in range(PROGRAMS)],
    ids=lambda seed: "-".join(choices(seed)),
)
@pytest.mark.slow
def test_generated_program(seed, backend):
    gather, message, scatter, wrapper, use, numbers = choices(seed)
    dtype, magnitude, tolerance = NUMBERS[numbers]
    magnitude = 1 if message in SENSITIVE else magnitude
    if scatter in ("max", "min") and dtype != "float32":  # Another rounding would make other ties.
        dtype, magnitude, tolerance = NUMBERS["float32"]

    def program(x, weight, senders, receivers):
        def layer(x):
            other = (
                jnp.take(x[:, ::-1] / 2, receivers, axis=0, fill_value=2) if seed % 3 else (x / 2)[receivers]
            )
            data = MESSAGES[message](GATHERS[gather](x, senders), weight, other)
            return SCATTERS[scatter](data, receivers, x), USES[use](data, senders)

        return WRAPPERS[wrapper](layer, x)

    def with_gradients(fn):
        def run(x, weight, *ends):
            out, pull_back = jax.vjp(lambda x, weight: fn(x, weight, *ends), x, weight)
            return out, pull_back(jax.tree.map(lambda each: normal(2, *each.shape).astype(each.dtype), out))

        return run

    rng = np.random.default_rng(seed)
    x = (normal(seed, NODES, HEADS, DEPTH) * magnitude).astype(jnp.dtype(dtype))
    weight = normal(seed + 1, EDGES, HEADS, DEPTH).astype(x.dtype)
    valid = rng.integers(0, [[NODES], [NODES - 2]], (2, EDGES), np.int32)
    strays = rng.choice([-NODES - 1, -NODES, -3, -1, NODES, 2**31 - 1, -(2**31)], valid.shape)
    wild = np.where(rng.random(valid.shape) < 0.15, strays, valid).astype(np.int32)
    spoilt = weight.copy()
    spoilt[rng.integers(0, EDGES, 3), 0, 0] = np.nan, np.inf, 0

    found = kernels(program, x, weight, *valid)
    assert found
    if message in ("gated", "masked", "normalised", "split") and scatter not in ("max", "min"):
        assert "propagate" in found
    original = jax.jit(with_gradients(program))
    # Every other program is differentiated first and fused afterwards.
    fuse = functools.partial(jgs.fuse, backend=backend)
    fused = jax.jit(fuse(with_gradients(program)) if seed % 2 else with_gradients(fuse(program)))
    for arguments in ((x, weight, *valid), (x, weight, *wild), (x, spoilt, *wild)):
        (out, gradients), (expected, expected_gradients) = fused(*arguments), original(*arguments)
        assert_close(out, expected, tolerance, least=0)
        if arguments[1] is weight:
            assert_close_where_finite(gradients, expected_gradients, tolerance)
