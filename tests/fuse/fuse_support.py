"""Inputs and checks that the tests of `jgs.fuse` share."""

import jax
import numpy as np

import jgs

NODES, EDGES, WIDTH = 12, 40, 16


def normal(seed, *shape):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


X, WEIGHT = normal(0, NODES, WIDTH), normal(1, EDGES)
# The last two nodes receive nothing.
SENDERS, RECEIVERS = np.random.default_rng(2).integers(0, [[NODES], [NODES - 2]], (2, EDGES), np.int32)


def layer(x, senders=SENDERS, receivers=RECEIVERS):
    return jax.ops.segment_sum(jax.numpy.asarray(x)[senders], receivers, NODES)


def adjacency(weight=1.0):
    """The matrix that `layer` multiplies by, in float64."""
    matrix = np.zeros((NODES, NODES))
    np.add.at(matrix, (RECEIVERS, SENDERS), weight)
    return matrix


def kernels(fn, *args):
    return [site.kernel for site in jgs.fusion_report(fn, *args).fused]


def assert_close(actual, expected, tolerance=2e-5, least=1):
    """Leaf by leaf, relative to the largest finite value or `least`. NaN and infinities must be the same."""
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for got, wanted in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        got, wanted = np.asarray(got, np.float64), np.asarray(wanted, np.float64)
        assert got.shape == wanted.shape
        scale = np.abs(wanted[np.isfinite(wanted)]).max(initial=least)
        np.testing.assert_allclose(got, wanted, rtol=0, atol=tolerance * scale)


def run_without_scatters(fn, *args):
    """Compiles and runs `fn`, having checked that jgs's kernels do all the scattering of rows."""
    jitted = jax.jit(fn)
    report = jgs.hlo.inspect(jitted, *args)
    assert report.kernels
    assert not [scatter for scatter in report.scatters if WIDTH in scatter.shape], report
    return jitted(*args)
