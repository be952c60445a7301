"""`propagate` against plain JAX in float64: values, gradients and second derivatives, on every back end."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import programs
import pytest
import sample_graphs
from operations import assert_close
from plain_messages import assert_rows_close, draw, plain, random_message

import jgs
from jgs._compiler.plan import make_plan

SMALL = sample_graphs.small()
# Whole rows, an empty one, cut ones, and a hub of more than 32 pieces.
HUB = sample_graphs.with_rows([0, 1060, 3, 65, 32, 33], size=(41, 6, 1201))


def derivatives(run, message, reduce, order):
    """A function that gives the results, the gradient of a loss, and that of a loss on the gradient.

    Its second argument changes each term of those losses a little, as rounding would.
    """

    def results(operands, jitter):
        operands = dict(operands)
        return run(functools.partial(message, operands.pop("shared", None)), reduce=reduce, **operands)

    def term(leaf, jitter):
        terms = jnp.sin(leaf.astype(jnp.promote_types(leaf.dtype, "f4")) / 4)
        if jitter is not None:
            terms *= 1 + jitter * np.random.default_rng(0).normal(size=leaf.shape)
        return terms.sum()

    def loss(function):
        return lambda operands, jitter: sum(
            term(each, jitter) for each in jax.tree.leaves(function(operands, jitter))
        )

    functions = [results]
    for _ in range(order):
        functions.append(jax.grad(loss(functions[-1])))
    return jax.jit(lambda operands, jitter=None: [function(operands, jitter) for function in functions])


def check(
    shapes, message, reduce, backend, graph=SMALL, *, order=1, dtype=np.float32, slack=4, prepared=False
):
    operands = jax.tree.map(
        lambda array: array.astype(dtype), draw(graph, np.random.default_rng(0), **shapes)
    )
    with jax.enable_x64(), jax.default_device(jax.devices("cpu")[0]):
        wide = jax.tree.map(lambda array: array.astype(float), operands)
        reference = derivatives(functools.partial(plain, graph=graph), message, reduce, order)
        tolerance, rng = (
            32 * float(jnp.finfo(dtype).eps) if np.dtype(dtype).itemsize > 2 else 1e-2,
            np.random.default_rng(1),
        )
        moved = [
            jax.tree.map(lambda x: x * (1 + tolerance * rng.normal(size=x.shape)), wide) for _ in range(4)
        ]
        expected, *nearby = jax.device_get(
            list(map(reference, [wide, *moved], [0.0, *[tolerance] * len(moved)]))
        )
    with jax.enable_x64(dtype == np.float64):
        edges = jgs.prepare(graph.index, graph.counts) if prepared else graph.index
        run = functools.partial(
            jgs.propagate, edge_index=edges, num_segments=graph.num_destinations, backend=backend
        )
        lowered = derivatives(run, message, reduce, order).lower(operands)
        found = lowered.compile()(operands)
    assert_close(found, expected, dtype, slack=slack)
    assert_rows_close(found, expected, nearby, tolerance)
    return lowered.as_text(debug_info=True)


def gated(shared, source, destination, edge):
    return jax.nn.sigmoid(destination["k"] + source["q"]) * source["v"]


def painn(shared, source, destination, edge):
    a, b, c = jnp.split(source["h"] * (edge["radial"] @ shared["filter"]), 3)
    return a, b * edge["u"][:, None] / jnp.linalg.norm(edge["u"]) + c * source["v"]


def mesh(shared, source, destination, edge):
    hidden = jnp.concatenate([edge["e"], source["x"], destination["x"]]) @ shared["first"] / 7
    out = jax.nn.standardize(jax.nn.silu(hidden) @ shared["second"])
    return out, edge["e"] + out


def heads(shared, source, destination, edge):
    return jnp.tanh((source["k"] * destination["q"]).sum(-1, keepdims=True)) * source["k"]


def pair_potential(shared, source, destination, edge):
    apart = source["position"] - destination["position"] + 3
    return jnp.linalg.norm(apart) ** -3, apart * shared["strength"]


MESSAGES = {
    "gated": ({"source": {"q": (40,), "v": (40,)}, "destination": {"k": (40,)}}, gated, "mean"),
    "painn": (
        {
            "source": {"h": (48,), "v": (3, 16)},
            "edge": {"radial": (20,), "u": (3,)},
            "shared": {"filter": (20, 48)},
        },
        painn,
        "sum",
    ),
    "mesh": (
        {
            "source": {"x": (16,)},
            "destination": {"x": (16,)},
            "edge": {"e": (16,)},
            "shared": {"first": (48, 16), "second": (16, 16)},
        },
        mesh,
        ("sum", "none"),
    ),
    "heads": ({"source": {"k": (2, 12)}, "destination": {"q": (2, 12)}}, heads, "sum"),
    "pairs": (
        {"source": {"position": (3,)}, "destination": {"position": (3,)}, "shared": {"strength": ()}},
        pair_potential,
        ("sum", "max"),
    ),
}
thorough = functools.partial(pytest.param, marks=pytest.mark.thorough)


@pytest.mark.thorough_on_xla
@pytest.mark.parametrize("name", ["painn", "mesh", *map(thorough, ["gated", "heads", "pairs"])])
def test_values_and_gradients_come_from_the_named_back_end(name, backend):
    text = check(*MESSAGES[name], backend)
    programs.assert_ran_only(text, backend)
    assert backend == "xla" or "propagate" in programs.kernel_names(text, backend)


@pytest.mark.parametrize(("name", "graph"), [("heads", HUB), thorough("painn", HUB.T), thorough("mesh", HUB)])
@pytest.mark.slow
def test_hubs_on_a_prepared_graph(name, graph, backend):
    check(*MESSAGES[name], backend, graph, prepared=True, slack=40)


@pytest.mark.thorough
@pytest.mark.parametrize("name", ["painn", "mesh"])
@pytest.mark.slow
def test_more_edges_than_a_tile_or_than_a_product_divides_into(name, backend, monkeypatch):
    monkeypatch.setattr("jgs._backends.cpu.propagate._MOST_EDGES", 64)
    monkeypatch.setattr("jgs._backends.cpu.propagate._TRAFFIC_PER_HELD", 0)
    # Only a product that is left to XLA makes a CPU use tiles. No cached plan may stand in for that one.
    monkeypatch.setattr("jgs._compiler.products._MOST_CPU_BYTES", 0)
    monkeypatch.setattr("jgs._backends.cpu.backend.make_plan", make_plan.__wrapped__)
    text = check(*MESSAGES[name], backend, sample_graphs.small(size=(17, 16, 203)), slack=10)
    assert backend != "cpu" or "stablehlo.while" in text


@pytest.mark.parametrize(
    "seed",
    [
        *(pytest.param(seed, marks=[pytest.mark.thorough, pytest.mark.slow]) for seed in range(5)),
        *(pytest.param(seed, marks=pytest.mark.exhaustive) for seed in range(5, 60)),
    ],
)
def test_random_messages_to_the_second_derivative(seed, backend):
    check(*random_message(seed), backend, order=2, slack=30)


@pytest.mark.thorough
@pytest.mark.slow
def test_float64(backend):
    check(*random_message(100), backend, dtype=np.float64, slack=100)


@pytest.mark.thorough_on_xla
@pytest.mark.parametrize("dtype", [thorough(np.float16), jnp.bfloat16])
def test_a_half_type_is_rounded_once(dtype, backend):
    check(*MESSAGES["gated"], backend, HUB, order=0, dtype=dtype, slack=1)


@pytest.mark.thorough
def test_the_elementary_functions_over_their_whole_range(backend):
    functions = [
        jnp.exp,
        jnp.expm1,
        jnp.log,
        jnp.log1p,
        jnp.tanh,
        jnp.sqrt,
        jax.lax.rsqrt,
        jax.nn.sigmoid,
        jnp.sign,
        jnp.abs,
    ]
    functions += [
        lambda x: jnp.maximum(x, 1),
        lambda x: jnp.minimum(1, x),
        lambda x: x**-2,
        lambda x: jnp.where(~(x > 0) | (x >= 9), x, 1),
    ]
    sizes = np.concatenate(
        [np.geomspace(1e-18, 1e18, 41), np.linspace(0.3, 3, 16), [0, 50, 81, 88.5, 89, np.inf, np.nan]]
    )
    x = np.concatenate([sizes, -sizes]).astype(np.float32)[None]
    function = jax.jit(
        lambda x: jgs.propagate(
            lambda s, d, e: [each(s) for each in functions], ([0], [0]), source=x, backend=backend
        )
    )
    with jax.enable_x64():
        expected = [np.asarray(each(x.astype(float)).astype(np.float32)) for each in functions]
    for got, want in zip(function(x), expected, strict=True):
        np.testing.assert_allclose(got, want, rtol=1e-5, atol=2e-38)
    assert backend == "xla" or not jgs.fusion_report(function, x).left


@jax.custom_vjp
def doubles_its_gradient(x):
    return x


doubles_its_gradient.defvjp(lambda x: (x, None), lambda _, cotangent: (2 * cotangent,))
ODD_MESSAGES = {
    "sort": lambda p, s, d, e: jnp.sort(s["x"] * e["x"])[::2] * d["x"][:4],
    "scan": lambda p, s, d, e: jax.lax.scan(lambda total, x: (total * x + p["x"][0],) * 2, e["x"][0], s["x"])[
        1
    ],
    "cond": lambda p, s, d, e: jax.lax.cond(e["x"][0] > 0, jnp.sin, jnp.cos, s["x"] * p["x"]),
    "custom_vjp": lambda p, s, d, e: doubles_its_gradient(s["x"] * e["x"]) * p["x"],
    "checkpoint": lambda p, s, d, e: jax.checkpoint(lambda x: jnp.sin(x) * e["x"])(s["x"]),
    "look-up": lambda p, s, d, e: (
        p["table"][jnp.argmax(e["x"])] * s["x"],
        jnp.take(p["table"], jnp.argmin(d["x"]), 0),
    ),
    "complex": lambda p, s, d, e: jnp.fft.fft(s["x"] * e["x"]).real,
    "outer": lambda p, s, d, e: jnp.outer(jnp.tanh(s["x"]), jnp.sin(d["x"] + e["x"])),
    "softmax": lambda p, s, d, e: jax.nn.softmax(s["x"] * e["x"]),
    "gradient": lambda p, s, d, e: jax.grad(lambda x: jnp.linalg.norm(x * e["x"] - d["x"]))(s["x"]),
    "constant": lambda p, s, d, e: (1.0, p["x"], d["x"], e["x"], s["x"][:0]),
    "hoisted norm": lambda p, s, d, e: (s["x"] / jnp.linalg.norm(s["x"])) @ p["table"] * e["x"][0],
    "callback": lambda p, s, d, e: (
        jax.debug.callback(lambda: None),
        s["x"] / jnp.linalg.norm(e["x"] * p["x"]),
    )[1],
    "permuted features": lambda p, s, d, e: (
        jnp.concatenate([jnp.roll(s["x"] * e["x"], 3), d["x"]]),
        (s["x"] * d["x"])[::-1],
    ),
    "too many sums": lambda p, s, d, e: jnp.outer(jnp.tile(e["x"], 14), jnp.tanh(s["x"])),
}
ODD_SHAPES = {place: {"x": (8,)} for place in ("source", "destination", "edge")} | {
    "shared": {"x": (8,), "table": (8, 8)}
}


@pytest.mark.thorough
@pytest.mark.parametrize("name", ODD_MESSAGES)
@pytest.mark.slow
def test_whatever_vmap_accepts(name, backend):
    check(ODD_SHAPES, ODD_MESSAGES[name], "sum", backend)


@pytest.mark.parametrize("name", ["hoisted norm", "callback"])
@pytest.mark.parametrize(
    "graph", [SMALL, sample_graphs.with_rows([0], size=sample_graphs.SMALL)], ids=["some", "all"]
)
@pytest.mark.slow
def test_padding_and_unread_nodes_reach_no_gradient(name, graph):
    operands = jax.tree.map(np.float32, draw(graph, np.random.default_rng(0), **ODD_SHAPES))
    operands["source"]["x"][np.setdiff1d(range(graph.num_sources), graph.senders[graph.exists])] = np.nan
    run = functools.partial(jgs.propagate, edge_index=graph.index)
    assert all(
        np.isfinite(leaf).all()
        for leaf in jax.tree.leaves(derivatives(run, ODD_MESSAGES[name], "sum", 2)(operands))
    )


@pytest.mark.thorough
def test_other_types_of_operands_and_results(backend):
    def message(source, destination, edge):
        noise = jax.random.uniform(edge["key"]) < 2
        return {
            "count": source["n"] * 2,
            "mean": source["n"],
            "flag": source["flag"] & noise,
            "wave": source["z"] * 1j,
            "gate": jnp.where(source["flag"], 1.0, 3.0),
        }

    source = {"n": np.int8([100, 3]), "flag": np.array([True, False]), "z": np.complex64([1, 2j])}
    reduce = {"count": "sum", "mean": "mean", "flag": "none", "wave": "sum", "gate": "sum"}
    edge = {"key": jax.random.split(jax.random.key(0), 3)}
    out = jgs.propagate(message, ([0, 1, 0], [1, 1, -1]), reduce, source=source, edge=edge, backend=backend)
    assert {name: (each.dtype.name, each.tolist()) for name, each in out.items()} == {
        "count": ("int8", [0, -50]),
        "mean": ("float32", [0, 51.5]),
        "flag": ("bool", [True, False, False]),
        "wave": ("complex64", [0, -2 + 1j]),
        "gate": ("float32", [0, 4]),
    }


def test_a_false_promise_gives_nan_or_the_right_result(backend):
    @jax.jit
    def run(x, edges):
        return jgs.propagate(
            lambda s, d, e: [s * d] * 3,
            edges,
            ["sum", "mean", "none"],
            source=x,
            destination=x,
            sorted=True,
            backend=backend,
        )

    for got, want in zip(
        run(np.float32([1, 2, 4]), np.int32([[0, 1, 2], [1, 0, 1]])),
        ([2, 10, 0], [2, 5, 0], [2, 2, 8]),
        strict=True,
    ):
        assert np.all(np.isnan(got) | (got == np.array(want)))


@pytest.mark.parametrize(("nodes", "num_edges"), [(3, 0), (0, 0), (0, 2)])
def test_empty_graphs(nodes, num_edges):
    def total(x, matrix):
        outputs = jgs.propagate(
            lambda s, d, e: [jnp.sin(s @ matrix)] * 3,
            -np.ones((2, num_edges), int),
            ["sum", "max", "none"],
            source=x,
            empty_value=7,
        )
        return sum(each.sum() for each in outputs)

    value, gradient = jax.value_and_grad(total, 1)(jnp.ones((nodes, 2)), jnp.ones((2, 2)))
    assert value == 14 * nodes and not gradient.any()


@pytest.mark.parametrize("rows", [2, 8])
def test_a_broadcast_that_also_transposes(rows, backend):
    """JAX's own gradient of it leaves out the transposition, so only the values are compared."""

    def message(shared, source, destination, edge):
        return jax.lax.broadcast_in_dim(source["x"], (8, 3, rows), (2, 0)) * edge["x"]

    check({"source": {"x": (rows, 8)}, "edge": {"x": (rows,)}}, message, "sum", backend, order=0)


def _mixed(s, d, e):
    return jnp.tanh((s["x"] * e["x"] + d["x"]) / 8)


# XLA and the kernels each round `_mixed` in their own way, and both need it.
WITH_MAXIMA = {
    "over features": lambda p, s, d, e: _mixed(s, d, e).max() * s["x"],
    "before a product": lambda p, s, d, e: (
        lambda x: (
            (x @ p["x"]) * s["x"] / 17,
            jnp.sin(jnp.minimum(x, e["x"]) @ p["x"] / 17).cumsum(),
        )
    )(_mixed(s, d, e)),
    "after a sort": lambda p, s, d, e: (lambda x: s["x"] * (x == jnp.sort(x)[9]))(_mixed(s, d, e)),
}


@pytest.mark.thorough
@pytest.mark.parametrize("name", WITH_MAXIMA)
@pytest.mark.slow
def test_a_comparison_with_a_maximum_finds_it(name, backend):
    shapes = {place: {"x": (307,)} for place in ("source", "destination", "edge")} | {
        "shared": {"x": (307, 307)}
    }
    check(shapes, WITH_MAXIMA[name], "sum", backend, slack=30)
