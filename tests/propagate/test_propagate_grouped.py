"""Messages with a matrix for each kind of edge, whose rows are grouped by kind."""

import functools
import math
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import sample_graphs
from operations import assert_close
from plain_messages import plain

import jgs

GRAPH = sample_graphs.small()
NODES, EDGES, KINDS = GRAPH.num_sources, len(GRAPH.senders), 6
PRIMITIVE = "jgs_grouped_product"
slow, exhaustive = pytest.mark.slow, pytest.mark.exhaustive


@jax.custom_vjp
def squashed(x):
    return x


squashed.defvjp(lambda x: (x, None), lambda _, cotangent: (jnp.tanh(cotangent),))

# The table's shape, the reduction, and a message of the table, the source's 16 features and its integer, and
# the edge's number and its integer.
CASES = {
    "weighted": ((6, 16, 12), "mean", lambda w, x, z, e, k: e * (x @ w[k])),
    "between steps": ((6, 16, 12), "sum", lambda w, x, z, e, k: jnp.tanh(jnp.sin(x * e) @ w[k])),
    "plain": ((6, 16, 12), "sum", lambda w, x, z, e, k: x @ w[k]),
    "on the left": ((6, 12, 16), "none", lambda w, x, z, e, k: w[k] @ x),
    "transposed": ((6, 12, 16), "max", lambda w, x, z, e, k: x @ w[k].T + e),
    "blocks": (
        (6, 2, 8, 9),
        "sum",
        lambda w, x, z, e, k: (jnp.einsum("bi,bio->ob", x.reshape(2, 8), w[k]) * e).ravel(),
    ),
    "several rows": ((6, 8, 20), "sum", lambda w, x, z, e, k: x.reshape(8, 2).T @ w[k]),
    "flat rows": ((6, 192), "sum", lambda w, x, z, e, k: x @ (3 * w[k].reshape(16, 12) / jnp.sqrt(4.0))),
    "filled": ((6, 16, 12), "sum", lambda w, x, z, e, k: x @ jnp.take(w, k, axis=0, fill_value=0.5)),
    "clipped": ((16, 6, 12), "sum", lambda w, x, z, e, k: x @ jnp.take(w, k, axis=1, mode="clip")),
    "a gather": ((6, 16, 12), "sum", lambda w, x, z, e, k: (x @ w[k[None]])[0]),
    "two indices": ((3, 6, 16, 12), "sum", lambda w, x, z, e, k: x @ w[z, k]),
    "one after another": ((3, 6, 16, 12), "sum", lambda w, x, z, e, k: x @ w[z][k]),
    "a window": ((2, 6, 20, 12), "sum", lambda w, x, z, e, k: x @ w[1, k, 2:18]),
    "by the source": ((6, 16, 12), "sum", lambda w, x, z, e, k: jnp.sin(x @ w[z] * e)),
    "a shared row": ((6, 16, 12), "sum", lambda w, x, z, e, k: e * (w[0, :, 0] @ w[k]) * 2),
    "two layers": ((6, 16, 16), "sum", lambda w, x, z, e, k: jnp.tanh(x @ w[k]) @ w[k + 1]),
    "attention": ((6, 16, 12), "softmax", lambda w, x, z, e, k: ((h := x @ w[k]).sum() * e, h)),
    "read twice": ((6, 16, 12), ("sum", "mean"), lambda w, x, z, e, k: (h := x @ w[k], h * h.sum())),
    "a rule": ((6, 16, 16), "sum", lambda w, x, z, e, k: (h := squashed(x * e)) + jnp.sin(h) @ w[k]),
}


def draw(name, dtype=np.float32, edges=EDGES):
    """The floats, and the integers. Some of those are negative or too large, and none is 3."""
    rng = np.random.default_rng(0)
    floats = rng.normal(size=CASES[name][0]) / 4, rng.normal(size=(NODES, 16)), rng.normal(size=edges)
    ids = np.int32([-9, -2, 0, 1, 1, 1, 2, 5, 7])
    return [each.astype(dtype) for each in floats], [rng.choice(ids, NODES), rng.choice(ids, edges)]


def layer(name, backend, floats, integers, edge_index=GRAPH.index):
    """Without a back end, this is plain JAX."""
    (_, reduce, message), (w, x, e), (z, k) = CASES[name], map(jnp.asarray, floats), integers
    run = functools.partial(plain, graph=GRAPH)
    if backend:
        options = {"num_segments": GRAPH.num_destinations, "backend": backend}
        run = functools.partial(jgs.propagate, edge_index=edge_index, **options)
    return run(lambda s, _, edge: message(w, *s, *edge), reduce=reduce, source=(x, z), edge=(e, k))


def loss(*arguments):
    return sum(jnp.sin(each).sum() for each in jax.tree.leaves(layer(*arguments)))


def compare(function, backend, *operands, dtype=np.float32, slack=10):
    """`function(backend, *operands)` against plain JAX in float64."""
    traced = jax.jit(functools.partial(function, backend)).trace(*operands)
    assert PRIMITIVE in str(traced.jaxpr)
    found = traced.lower().compile()(*operands)
    wide = jax.tree.map(lambda each: each if each.dtype.kind in "iu" else np.float64(each), operands)
    with jax.enable_x64(), jax.default_device(jax.devices("cpu")[0]):
        expected = jax.device_get(jax.jit(functools.partial(function, None))(*wide))
    assert_close(found, expected, dtype, slack=slack)


def with_gradients(name, backend, floats, integers):
    return layer(name, backend, floats, integers), jax.grad(loss, 2)(name, backend, floats, integers)


def check_with_nans(backend, monkeypatch):
    """In several rounds. Those in an unused matrix, an unused row and padding reach nothing, and one does."""
    monkeypatch.setattr("jgs._backends.grouped._CPU_ROUND", 2000)
    monkeypatch.setattr("jgs._backends.grouped._GPU_ROUND", 2000)
    (w, x, e), (z, k) = draw("weighted")
    [unused] = np.setdiff1d(np.arange(NODES), GRAPH.senders[GRAPH.exists])[:1]
    w[3], x[unused], e[~GRAPH.exists], k[~GRAPH.exists] = np.nan, np.nan, np.nan, 3
    k[k == 2] = 1
    k[np.flatnonzero(GRAPH.exists)[0]], w[2, 0, 0] = 2, np.nan
    compare(functools.partial(with_gradients, "weighted"), backend, [w, x, e], [z, k])


@pytest.mark.thorough
def test_values_and_gradients_with_nans_where_plain_jax_has_them(backend, monkeypatch):
    check_with_nans(backend, monkeypatch)


@slow
@pytest.mark.parametrize("name", ["xla", "pallas_interpret"])
def test_the_same_without_kernels_and_by_the_plan_of_a_gpu(name, monkeypatch):
    with jax.default_device(jax.devices("cpu")[0]):
        check_with_nans(name, monkeypatch)


def cases(default, longer):
    return [
        pytest.param(name, marks=() if name in default else slow if name in longer else exhaustive)
        for name in CASES
    ]


@pytest.mark.thorough
@pytest.mark.parametrize("name", cases([], ["filled", "a gather", "a rule"]))
def test_each_spelling_with_bad_indices(name, backend):
    compare(functools.partial(with_gradients, name), backend, *draw(name))


@pytest.mark.parametrize("name", cases(["blocks", "transposed", "two indices", "by the source"], []))
def test_no_derivative_has_a_matrix_for_each_edge(name):
    """Nor a loop over batches of them, which is what a product that is not grouped becomes."""
    count = 100_003
    floats, integers = draw(name, edges=count)
    edge_index = jax.ShapeDtypeStruct((2, count), np.int32)
    gradient = jax.jit(jax.grad(functools.partial(loss, name, "xla")))
    traced = gradient.trace(floats, integers, edge_index)
    shapes = set(re.findall(r"tensor<([\dx]+)xf32>", traced.lower().as_text()))
    assert max(math.prod(map(int, shape.split("x"))) for shape in shapes) < 64 * count
    assert PRIMITIVE in str(traced.jaxpr)


@slow
@pytest.mark.thorough
@pytest.mark.parametrize("name", ["weighted", pytest.param("between steps", marks=exhaustive)])
def test_forward_mode_and_second_order(name, backend):
    def derivatives(backend, floats, integers):
        first = jax.grad(lambda floats: loss(name, backend, floats, integers))
        second = jax.grad(lambda floats: sum(jnp.sin(each).sum() for each in first(floats)))
        return jax.jvp(first, [floats], [floats])[1], second(floats)

    compare(derivatives, backend, *draw(name), slack=50)


@pytest.mark.thorough
@pytest.mark.parametrize(
    "batched",
    [
        pytest.param(names, marks=slow if names == "wx" else exhaustive)
        for names in ("w", "x", "wx", "e", "k")
    ],
)
@pytest.mark.parametrize("name", ["weighted", pytest.param("between steps", marks=exhaustive)])
def test_vmap(name, batched, backend):
    def mapped(backend, w, x, e, z, k):
        def member(w, x, k, e):
            return jax.value_and_grad(lambda w, x: loss(name, backend, (w, x, e), (z, k)), (0, 1))(w, x)

        given = {"w": w, "x": x, "k": k, "e": e}
        stacked = [jnp.stack([each, each[::-1]]) if key in batched else each for key, each in given.items()]
        return jax.vmap(member, [0 if key in batched else None for key in given])(*stacked)

    floats, integers = draw(name)
    compare(mapped, backend, *floats, *integers)


@slow
@pytest.mark.thorough
@pytest.mark.parametrize("dtype", [jnp.bfloat16, pytest.param(np.float16, marks=exhaustive)])
def test_half_types(dtype, backend):
    compare(
        functools.partial(with_gradients, "weighted"), backend, *draw("weighted", dtype), dtype=dtype, slack=4
    )


@pytest.mark.parametrize("precision", ["default", "highest"])
def test_the_products_follow_the_matmul_precision(precision):
    with jax.default_matmul_precision(precision):
        text = jax.jit(jax.grad(functools.partial(loss, "plain", "xla"))).lower(*draw("plain")).as_text()
    assert re.findall(r"dot_general.*precision = \[(\w+)", text) == [precision.upper()] * 3


@slow
def test_edges_that_are_split_between_devices():
    floats, integers = draw("weighted")
    expected = jax.jit(functools.partial(with_gradients, "weighted", None))(floats, integers)
    with jax.set_mesh(jax.make_mesh((2,), ("edges",), devices=jax.devices("cpu")[:2])):
        floats[2], integers[1] = (np.pad(each, (0, EDGES % 2)) for each in (floats[2], integers[1]))
        edge_index = np.pad(GRAPH.index, [(0, 0), (0, EDGES % 2)], constant_values=-1)
        edge_index = jax.device_put(edge_index, jax.P(None, "edges"))
        found = jax.jit(jax.grad(functools.partial(loss, "weighted", "auto")))(floats, integers, edge_index)
    assert_close([*found[:2], np.asarray(found[2])[:EDGES]], expected[1], slack=10)


@exhaustive
def test_an_export_for_any_number_of_edges():
    (w, x, e), (z, k) = draw("weighted")
    function = jax.jit(lambda e, k, edge_index: layer("weighted", "auto", (w, x, e), (z, k), edge_index))
    types = jax.export.symbolic_args_specs((e, k, GRAPH.index), ("n", "n", "2, n"))
    found = jax.export.export(function)(*types).call(e, k, GRAPH.index)
    assert_close(found, layer("weighted", None, (w, x, e), (z, k)), slack=10)


def test_no_edges():
    floats, integers = draw("plain", edges=0)
    out = layer("plain", "xla", floats, integers, np.zeros((2, 0), np.int32))
    assert_close(out, np.zeros((GRAPH.num_destinations, 12)))
