"""Tensor products that are written with constant indices, on edges and on nodes."""

import jax
import jax.numpy as jnp
import numpy as np
import programs
import pytest
from operations import assert_close

import jgs

RNG = np.random.default_rng(0)
TERMS, GIVEN, MADE = 12, 4, 5
COORDINATES = RNG.integers([MADE, GIVEN, GIVEN], size=(TERMS, 3), dtype=np.int32)
COEFFICIENTS = RNG.normal(size=TERMS).astype(np.float32)


def channels_last(x, y):
    i, j, k = jnp.asarray(COORDINATES).T
    return jnp.zeros((len(x), MADE, x.shape[2])).at[:, i].add(x[:, j] * y[:, k] * COEFFICIENTS[:, None])


def channels_first(x, y):
    i, j, k = COORDINATES.T
    x, y = x.swapaxes(1, 2), y.swapaxes(1, 2)
    return jnp.zeros((*x.shape[:2], MADE)).at[..., i].add(x[..., j] * y[..., k] * COEFFICIENTS).swapaxes(1, 2)


@pytest.mark.thorough
@pytest.mark.parametrize("product", [channels_last, channels_first])
@pytest.mark.parametrize(
    ("nodes", "edges", "width"), [(7, 40, 16), (TERMS, TERMS, TERMS)], ids=["apart", "equal"]
)
@pytest.mark.slow
def test_a_feature_index_is_not_taken_for_the_graph(product, nodes, edges, width, backend):
    if backend == "xla":
        pytest.skip("it has no kernels for messages")
    rng = np.random.default_rng(1)
    x, y = (rng.normal(size=shape).astype("f4") for shape in ((nodes, GIVEN, width), (edges, GIVEN, 1)))
    senders, receivers = rng.integers(nodes, size=(2, edges), dtype=np.int32)

    def model(x, y, senders, receivers):
        h = jax.ops.segment_sum(product(x[senders], y), receivers, nodes)
        return jnp.sin(product(h[:, :GIVEN] / 9, x)).sum()

    fused, arguments = jgs.fuse(model, backend=backend), (x, y, senders, receivers)
    report = jgs.fusion_report(fused, *arguments)
    assert [site.kernel for site in report.fused] == ["propagate"] * 2
    assert not report.left
    lowered = jax.jit(jax.value_and_grad(fused, (0, 1))).lower(*arguments)
    assert "propagate" in programs.kernel_names(lowered.as_text(debug_info=True), backend)
    expected = jax.device_get(jax.jit(jax.value_and_grad(model, (0, 1)))(*arguments))
    assert_close(lowered.compile()(*arguments), expected, slack=10)


def test_a_small_constant_graph_is_no_feature_index():
    def model(x):
        return jax.ops.segment_sum(x[COORDINATES[:, 1]], COORDINATES[:, 0], MADE)

    report = jgs.fusion_report(jgs.fuse(model, backend="cpu"), np.ones((GIVEN, 32), "f4"))
    assert [site.kernel for site in report.sites] == ["gather_segment_reduce"]


def test_an_index_that_repeats_weights_makes_no_message_of_the_nodes():
    def loss(weights, x):
        return jnp.sin(jnp.einsum("nmf,mfg->nmg", x, weights[np.array([0, 1, 1, 1])])).sum()

    arguments = np.ones((2, 32, 32), "f4"), np.ones((500, 4, 32), "f4")
    report = jgs.fusion_report(jgs.fuse(jax.grad(loss, (0, 1)), backend="cpu"), *arguments)
    assert "propagate" not in [site.kernel for site in report.fused]
