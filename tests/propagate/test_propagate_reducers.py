"""A message's softmax, max and min: their values, their derivatives, and what they store."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import programs
import pytest
from test_propagate_values import HUB, SMALL, check, thorough

import jgs

INF, NAN = np.inf, np.nan
HEADS, MIXED = (3, 8), ("softmax", "max", "min", "softmax")
ATTENTION = {
    "source": {"k": HEADS, "v": HEADS},
    "destination": {"q": HEADS},
    "edge": {"e": (5,)},
    "shared": {"w": (5, 3)},
}
WIDE = {"source": {"x": (1024,)}, "destination": {"x": (1024,)}, "shared": {"w": (1024, 1024)}}
EDGE_CONV = {"source": {"x": (16,)}, "destination": {"x": (16,)}, "shared": {"w": (32, 24)}}


def attention(shared, source, destination, edge):
    score = (destination["q"] * source["k"]).sum(-1) + edge["e"] @ shared["w"]
    return score, {"v": source["v"], "score": score}


def mixed(shared, source, destination, edge):
    terms = source["k"] * jnp.tanh(destination["q"]) + edge["e"][0]
    return (terms, terms), terms, terms / (1 + jnp.linalg.norm(terms)), (edge["e"][1], source["v"])


def through_a_matrix(shared, source, destination, edge):
    """On a CPU, its edges go through XLA in tiles."""
    hidden = jnp.tanh((source["x"] * destination["x"]) @ shared["w"] / 16)
    return hidden[:4], (hidden.reshape(4, -1), source["x"][:32].reshape(4, 8))


def edge_conv(shared, source, destination, edge):
    return jnp.tanh(jnp.concatenate([destination["x"], source["x"] - destination["x"]]) @ shared["w"] / 9)


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("shapes", "message", "reduce", "graph", "order"),
    [
        pytest.param(ATTENTION, attention, "softmax", HUB, 1, id="attention"),
        pytest.param(EDGE_CONV, edge_conv, "max", SMALL, 1, id="edge_conv"),
        pytest.param(WIDE, through_a_matrix, "softmax", HUB, 1, marks=pytest.mark.slow, id="in tiles"),
        pytest.param(ATTENTION, mixed, MIXED, HUB, 1, marks=pytest.mark.slow, id="mixed on hubs"),
        pytest.param(ATTENTION, mixed, MIXED, SMALL, 2, marks=pytest.mark.slow, id="mixed twice"),
    ],
)
def test_values_and_derivatives(shapes, message, reduce, graph, order, backend):
    text = check(shapes, message, reduce, backend, graph, order=order, slack=40)
    names = ["propagate"] if backend == "xla" else programs.kernel_names(text, backend)
    assert "propagate" in names and not [each for each in names if "spmm" in each or "softmax" in each]


@pytest.mark.parametrize(
    ("shapes", "message", "reduce"),
    [(ATTENTION, attention, "softmax"), (EDGE_CONV, edge_conv, "max")],
    ids=["softmax", "max"],
)
def test_no_derivative_stores_a_message(shapes, message, reduce):
    nodes, edges = 50, 3001
    counts = {"source": (nodes,), "destination": (nodes,), "edge": (edges,), "shared": ()}
    operands = {
        place: {name: np.ones((*counts[place], *shape), "f4") for name, shape in named.items()}
        for place, named in shapes.items()
    }

    def loss(operands, ends):
        shared, rest = (
            operands["shared"],
            {place: named for place, named in operands.items() if place != "shared"},
        )
        out = jgs.propagate(functools.partial(message, shared), ends, reduce, backend="cpu", **rest)
        return sum(jnp.sin(leaf).sum() for leaf in jax.tree.leaves(out))

    def twice(*arguments):
        return sum((leaf**2).sum() for leaf in jax.tree.leaves(jax.grad(loss)(*arguments)))

    report = jgs.hlo.inspect(jax.grad(twice), operands, np.zeros((2, edges), "i4"), platform="cpu")
    assert report.kernels and max(np.prod(each.shape) for each in report.intermediates) <= 5 * edges


def softmax_of(scores, values, backend, receivers=(0, 0, 0, 1, 1)):
    ends = np.zeros(len(receivers), "i4"), np.int32(receivers)
    return jgs.propagate(
        lambda s, d, e: e, ends, "softmax", edge=(scores, values), num_segments=3, backend=backend
    )


@pytest.mark.thorough
def test_a_score_of_minus_infinity_masks_an_edge_and_huge_ones_stay_finite(backend):
    values = np.float32([1, 3, 100, 7, 9])
    run = jax.jit(jax.jacrev(lambda scores: (softmax_of(scores, values, backend),) * 2, has_aux=True))
    gradient, out = run(np.float32([5, 5, -INF, -INF, -INF]))
    assert out.tolist() == [2, 0, 0]
    assert gradient.tolist() == [[-0.5, 0.5, 0, 0, 0], [0] * 5, [0] * 5]
    gradient, out = run(np.float32([3e38, -3e38, 2e38, -1e30, -1e30]))
    assert out.tolist() == [1, 8, 0] and np.isfinite(gradient).all()
    np.testing.assert_array_equal(run(np.float32([0, NAN, 0, 0, 0]))[1], [NAN, 8, 0])


@pytest.mark.thorough
def test_extreme_scores_and_values_in_the_pieces_of_a_hub(backend):
    count = 9000  # A CPU cuts a row into pieces of 4,096 edges, and a GPU into shorter ones.
    scores, values = np.zeros((count, 6), "f4"), np.arange(count * 6 * 8, dtype="f4").reshape(count, 6, 8)
    scores[:, 0] = scores[:-1, 1] = -INF
    scores[4100, 2:5], values[:, 5] = (1e30, INF, NAN), 3e38
    out = softmax_of(scores, values, backend, np.zeros(count))[0]
    expected = [np.zeros(8), values[-1, 1], values[4100, 2], *np.full((2, 8), NAN), values[0, 5]]
    np.testing.assert_allclose(out, expected, 1e-4)


@pytest.mark.parametrize("reduce", ["max", thorough("min")])
@pytest.mark.thorough
@pytest.mark.thorough_on_xla
def test_every_channel_has_a_winner_and_ties_share_the_gradient(reduce, backend):
    """Each edge is listed twice. A term that is rounded otherwise in the gradient would lose it."""
    rng = np.random.default_rng(0)
    x, ends = rng.normal(size=(9, 40)).astype("f4"), np.tile(rng.integers(9, size=(2, 60), dtype="i4"), 2)

    def total(offsets):
        def message(s, d, e):
            return jax.nn.gelu(s * d + s * s) * jnp.linalg.norm(s - 2 * d) + s[:3] @ x[:3] + e

        return jgs.propagate(
            message, ends, reduce, source=x, destination=x, edge=offsets, backend=backend
        ).sum()

    gradient = np.asarray(jax.jit(jax.grad(total))(np.zeros((120, 40), "f4")))
    np.testing.assert_array_equal(gradient[:60], gradient[60:])
    np.testing.assert_allclose(jax.ops.segment_sum(gradient, ends[1], 9), 1, 1e-6)


@pytest.mark.parametrize("dtype", ["int8", thorough("uint32"), thorough("bfloat16")])
@pytest.mark.thorough
def test_the_extremes_of_other_types(dtype, backend):
    x, ends = jnp.array([0, 3, 127], dtype), np.int32([[0, 1, 2, 2], [0, 0, 1, -1]])
    found = jgs.propagate(
        lambda s, d, e: (s - d, s - d),
        ends,
        ("max", "min"),
        source=x,
        destination=0 * x,
        empty_value=5,
        backend=backend,
    )
    assert [(each.dtype.name, each.tolist()) for each in found] == [
        (dtype, [3, 127, 5]),
        (dtype, [0, 127, 5]),
    ]


@pytest.mark.thorough
def test_batches_and_tangents(backend):
    rng = np.random.default_rng(0)
    scores, values, tangent = rng.normal(size=(3, 2, 5)).astype("f4")

    def plain(scores, values):
        return jnp.stack([jax.nn.softmax(scores[row]) @ values[row] for row in (slice(3), slice(3, 5))] + [0])

    def both(function):
        return jax.jit(lambda *given: jax.jvp(jax.vmap(function), given, (tangent, tangent)))(scores, values)

    np.testing.assert_allclose(both(functools.partial(softmax_of, backend=backend)), both(plain), atol=1e-6)


@pytest.mark.parametrize(
    ("message", "match"),
    [
        (lambda s, d, e: s, r"must be a pair \(score, value\)"),
        (lambda s, d, e: ({"a": s}, s), "must be a pair"),
        (lambda s, d, e: (s[0], s), r"score has the shape \(3,\) and a value \(2, 3\)"),
    ],
)
def test_a_softmax_needs_a_score_and_values_that_fit_it(message, match):
    with pytest.raises(ValueError, match=match):
        jgs.propagate(message, ([0], [0]), "softmax", source=np.ones((1, 2, 3), "f4"))


# Its rule is neither linear nor its derivative.
squashed = jax.custom_vjp(lambda x: x)
squashed.defvjp(lambda x: (x, None), lambda _, cotangent: (jnp.tanh(8 * cotangent),))


@pytest.mark.parametrize("other", ["max", "softmax"])
@pytest.mark.slow
def test_a_custom_vjp_that_leads_to_two_reductions_gets_one_cotangent(other, backend):
    def message(shared, source, destination, edge):
        h = squashed(source["x"] * edge["e"])
        return h, (h[0], h) if other == "softmax" else h

    check({"source": {"x": (8,)}, "edge": {"e": (8,)}}, message, ("sum", other), backend)


@pytest.mark.thorough
@pytest.mark.parametrize("reduce", ["softmax", "max"])
@pytest.mark.slow
def test_a_second_derivative_follows_a_custom_vjps_own_code(reduce, backend):
    def message(shared, source, destination, edge):
        h = squashed(source["x"] * edge["e"])
        return (h[0], h) if reduce == "softmax" else h

    check({"source": {"x": (8,)}, "edge": {"e": (8,)}}, message, reduce, backend, order=2, slack=30)
