"""Seeded random programs give the same values and gradients with and without `fuse`."""

import os
import random

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from fuse_support import EDGES, NODES, assert_close, kernels, normal

import jgs

HEADS = DEPTH = 4  # equal, so that a weight on the wrong axis still broadcasts
PROGRAMS = int(os.environ.get("JGS_FUSE_PROGRAMS", 24))

GATHERS = {
    "index": lambda x, ids: x[ids],
    "take": lambda x, ids: jnp.take(x, ids, axis=0),
    "take clip": lambda x, ids: jnp.take(x, ids, axis=0, mode="clip"),
    "take wrap": lambda x, ids: jnp.take(x, ids, axis=0, mode="wrap"),
    "fill 0": lambda x, ids: x.at[ids].get(mode="fill", fill_value=0),
    "fill 3": lambda x, ids: x.at[ids].get(mode="fill", fill_value=3, wrap_negative_indices=False),
    "flat": lambda x, ids: x.reshape(NODES, -1)[ids].reshape(EDGES, HEADS, DEPTH),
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
    "unknown": lambda rows, w, other: jnp.sin(rows + w),
}
SCATTERS = {
    "sum": lambda data, ids, x: jax.ops.segment_sum(data, ids, NODES),
    "max": lambda data, ids, x: jax.ops.segment_max(data, ids, NODES),
    "min": lambda data, ids, x: jax.ops.segment_min(data, ids, NODES),
    "add": lambda data, ids, x: jnp.zeros_like(x).at[ids].add(data),
    "add onto": lambda data, ids, x: x.at[ids].add(data),
    "add clip": lambda data, ids, x: jnp.zeros_like(x).at[ids].add(data, mode="clip"),
    "flat": lambda data, ids, x: jax.ops.segment_sum(data.reshape(EDGES, -1), ids, NODES).reshape(x.shape),
}
WRAPPERS = {
    "bare": lambda f, x: f(x),
    "jit": lambda f, x: jax.jit(f)(x),
    "checkpoint": lambda f, x: jax.checkpoint(f)(x),
    "scan": lambda f, x: jax.lax.scan(lambda _, x: (None, f(x)), None, x[None])[1][0],
    "cond": lambda f, x: jax.lax.cond(x[0, 0, 0] < 100, f, jnp.cos, x),
}


def pick(table, seed):
    """Goes through the table in a new order each time round, so that every entry has its turn."""
    names = list(table)
    random.Random(f"{names} {seed // len(names)}").shuffle(names)
    return names[seed % len(names)]


def choices(seed):
    return [pick(table, seed) for table in (GATHERS, MESSAGES, SCATTERS, WRAPPERS)]


@pytest.mark.parametrize("seed", range(PROGRAMS), ids=lambda seed: "-".join(choices(seed)))
def test_generated_program(seed):
    gather, message, scatter, wrapper = choices(seed)

    def program(x, weight, senders, receivers):
        def layer(x):
            other = jnp.take(jnp.cos(x), receivers, axis=0, fill_value=2)
            data = MESSAGES[message](GATHERS[gather](x, senders), weight, other)
            return SCATTERS[scatter](data, receivers, x)

        return WRAPPERS[wrapper](layer, x)

    def with_gradients(fn):
        def run(x, weight, *ends):
            out, pull_back = jax.vjp(lambda x, weight: fn(x, weight, *ends), x, weight)
            return out, pull_back(normal(2, *out.shape))

        return run

    rng = np.random.default_rng(seed)
    x, weight = normal(seed, NODES, HEADS, DEPTH), normal(seed + 1, EDGES, HEADS, DEPTH)
    valid = rng.integers(0, [[NODES], [NODES - 2]], (2, EDGES), np.int32)
    strays = rng.choice([-NODES - 1, -NODES, -3, -1, NODES, 2**31 - 1, -(2**31)], valid.shape)
    wild = np.where(rng.random(valid.shape) < 0.15, strays, valid).astype(np.int32)
    spoilt = weight.copy()
    spoilt[rng.integers(0, EDGES, 3), 0, 0] = np.nan, np.inf, 0

    inexact = message in ("constant", "divided") and scatter in ("max", "min")
    expected_kernel = (
        "segment_reduce" if inexact or message in ("dot", "unknown") else "gather_segment_reduce"
    )
    assert kernels(program, x, weight, *valid)[-1] == expected_kernel
    original = jax.jit(with_gradients(program))
    # Every other program is differentiated first and fused afterwards.
    fused = jax.jit(jgs.fuse(with_gradients(program)) if seed % 2 else with_gradients(jgs.fuse(program)))
    assert_close(fused(x, weight, *valid), original(x, weight, *valid))
    for weights in (weight, spoilt):
        assert_close(fused(x, weights, *wild)[0], original(x, weights, *wild)[0])
