"""`fuse` around a derivative keeps as little on edges as a derivative of `fuse` does.

Seeded models are put together from the idioms of published ones, at sizes that coincide too.
"""

import functools
import random

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from fuse_support import assert_close, normal

import jgs
from jgs._fuse.whole_function import plan_function

TABLE = np.random.default_rng(0).integers(3, size=(3, 7), dtype=np.int32)
COEFFICIENTS = normal(0, 7)


def mesh(h, e, weights, ends, shared):
    """A block of a mesh model, whose edges keep a state."""
    joined = jnp.concatenate([h[ends[0]], h[ends[1]], e], 1)
    new = jax.nn.standardize(jax.nn.relu(joined @ weights["joined"]) @ weights["square"])
    return new, e + new


def filtered(h, e, weights, ends, shared):
    """PaiNN's, with one filter for all layers."""
    return h[ends[0]] * shared["filter"], e


def by_table(h, e, weights, ends, shared):
    i, j, k = TABLE
    terms = jnp.stack([h, -h, h**2], 1)[ends[0]][:, j] * shared["vector"][:, k, None] * COEFFICIENTS[:, None]
    return (jnp.zeros((len(e), 3, h.shape[1])).at[:, i].add(terms) * e[:, None]).sum(1), e


def path_weights(h, e, weights, ends, shared):
    """e3x's, with a learned weight for each path and channel."""
    outer = jnp.einsum(
        "eaf,ebf->eabf", jnp.stack([h, jnp.sin(h)], 1)[ends[0]], shared["vector"][..., None] * e[:, None]
    )
    return jnp.einsum("abcf,eabf->ecf", weights["paths"], outer), e


def rotated(h, e, weights, ends, shared):
    """eSEN's, with a small matrix for each edge and a lookup by species."""
    turn = shared["vector"][:, :, None] * shared["vector"][:, None]
    rows = jnp.einsum("eij,ejf->eif", turn, jnp.stack([h, -h, jnp.cos(h)], 1)[ends[0]])
    return jnp.einsum("eji,ejf->ef", turn, jnp.tanh(rows * weights["square"][ends[2]][:, None])), e


def heads(h, e, weights, ends, shared):
    keys = (h[ends[0]] * e).reshape(len(e), 2, -1)
    scores = jax.nn.silu((keys * h[ends[1]].reshape(keys.shape)).sum(-1))
    return (keys * (scores - scores.max(1, keepdims=True))[..., None]).reshape(e.shape), jnp.clip(e, -1, 1)


LAYERS = mesh, filtered, by_table, path_weights, rotated, heads


def energy(layers, params, positions, ends):
    vector = jnp.tanh(positions[ends[0]] - positions[ends[1]])
    radial = jnp.sin(jnp.cos(vector).sum(1, keepdims=True) * jnp.arange(1, 21) / 5)
    filters = jnp.split((radial @ params["filter"] + 1) * vector[:, :1], len(layers), 1)
    h, e = params["h"], radial @ params["edge"]
    for layer, weights, part in zip(layers, params["layers"], filters, strict=True):
        messages, e = layer(h, e, weights, ends, {"vector": vector, "filter": part})
        sums = jax.ops.segment_sum(messages, ends[1], len(h))
        h = jnp.tanh(h + sums.reshape(len(h), -1, h.shape[1]).mean(1) / 4)
    return (h**2).sum()


def draw(layers, nodes, edges, width, seed=0):
    rng = np.random.default_rng(seed)

    def matrix(*shape):
        return (rng.normal(size=shape) / np.sqrt(shape[0])).astype(np.float32)

    def draw_weights():
        return {
            "joined": matrix(3 * width, width),
            "square": matrix(width, width),
            "paths": matrix(2, 3, 3, width),
        }

    params = {
        "h": normal(seed, nodes, width),
        "edge": matrix(20, width),
        "filter": matrix(20, len(layers) * width),
    }
    # Some indices are padding, and some count from the end.
    ends = rng.integers([[-1], [-1], [0]], [[nodes + 1], [nodes + 1], [3]], (3, edges), np.int32)
    return params | {"layers": [draw_weights() for _ in layers]}, normal(seed + 1, nodes, 3), ends


def training(apply):
    return jax.value_and_grad(apply, (0, 1))


def training_on_forces(apply):
    return jax.grad(lambda *arguments: (jax.grad(apply, 1)(*arguments) ** 2).mean())


@pytest.mark.thorough
@pytest.mark.parametrize(
    "seed",
    [
        0,
        *(
            pytest.param(seed, marks=pytest.mark.slow if seed < 3 else pytest.mark.exhaustive)
            for seed in range(1, 24)
        ),
    ],
)
@pytest.mark.slow
def test_a_random_model_is_the_same_wherever_fuse_stands(seed, backend):
    rng = random.Random(seed)
    layers = [LAYERS[seed % 6], LAYERS[(seed + 3) % 6] if seed < 6 else rng.choice(LAYERS)]
    arguments = draw(layers, *[(16, 16, 16), (9, 40, 16), (20, 20, 32)][seed % 3], seed)
    job, fuse = (
        training_on_forces if seed % 4 == 2 else training,
        functools.partial(jgs.fuse, backend=backend),
    )
    model = functools.partial(energy, layers)
    assert backend == "xla" or "propagate" in [
        site.kernel for site in jgs.fusion_report(fuse(job(model)), *arguments).fused
    ]
    with jax.default_matmul_precision("highest"):
        expected = jax.jit(job(model))(*arguments)
        for fused in (fuse(job(model)), *[job(fuse(model))] * (seed > 0)):
            assert_close(jax.jit(fused)(*arguments), expected, 2e-4, least=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("layer", "rows"), [(mesh, 11), (filtered, 4), (by_table, 2), (path_weights, 2), (rotated, 5), (heads, 3)]
)
def test_a_gradient_stores_a_few_rows_for_each_layer(layer, rows):
    """Without `fuse`, each of these layers computes from 10 to 70 rows for each edge."""

    def stored(count):
        layers = [layer] * count
        fused = jgs.fuse(training(functools.partial(energy, layers)), backend="cpu")
        return jgs.fusion_report(fused, *draw(layers, 20, 200, 128)).bytes_after / (4 * 200 * 128)

    assert (stored(5) - stored(2)) / 3 <= rows


def test_no_value_is_made_both_by_a_kernel_and_by_xla():
    """The two could round it differently, and the derivative of a max would then miss its winner."""
    layers = [by_table, heads]
    jaxpr = jax.make_jaxpr(training_on_forces(functools.partial(energy, layers)))(*draw(layers, 20, 20, 32))
    made = [value for item in plan_function(jaxpr, "cpu").items for value in item.outputs]
    assert len(made) == len(set(made))
