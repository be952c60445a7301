"""The matrix products that a CPU's kernels run themselves."""

import functools
import re
import shutil

import jax
import jax.numpy as jnp
import numpy as np
import programs
import pytest
import sample_graphs
from jax import lax
from test_propagate_plans import MLP, mlp
from test_propagate_values import HUB, check

import jgs
from jgs._backends import library
from jgs._compiler import build

pytestmark = pytest.mark.usefixtures("on_cpu")
slow = functools.partial(pytest.param, marks=pytest.mark.slow)
SHORT_ROWS = sample_graphs.small(size=(90, 70, 203))


def products_on_edges(text, num_edges):
    return len(re.findall(rf"stablehlo.dot_general.*tensor<{num_edges}x", text))


def radial_mlp(shared, source, destination, edge):
    hidden = jax.nn.silu(edge["r"] @ shared["first"] / 4)
    return source["x"] * (shared["second"] @ hidden), hidden[:3] * edge["r"][0]


def permuted(shared, source, destination, edge):
    """Two axes are contracted in another order than the matrix has them, and the row needs an end."""
    row = jnp.tanh(source["x"] * edge["r"]) / 4
    return lax.dot_general(row, shared["first"], (((1, 0), (0, 2)), ((), ())))


def attention(shared, source, destination, edge):
    key = source["x"] + (edge["r"] @ shared["first"]).reshape(2, 16) / 4
    return (key * destination["x"]).sum(-1) / 8, key


def shapes(x, r, **shared):
    return {"source": {"x": x}, "edge": {"r": r}, "shared": shared}


CASES = {
    "mlp": (shapes((70,), (17,), first=(17, 33), second=(70, 33)), radial_mlp, ("sum", "none")),
    "permuted": (shapes((3, 8), (3, 8), first=(8, 5, 3, 4)), permuted, "mean"),
    "attention": (
        shapes((2, 16), (13,), first=(13, 32)) | {"destination": {"x": (2, 16)}},
        attention,
        "softmax",
    ),
}


@pytest.mark.parametrize(
    ("name", "graph", "order"),
    [
        ("mlp", SHORT_ROWS, 1),
        slow("mlp", HUB.T, 2),
        slow("permuted", HUB, 2),
        slow("attention", sample_graphs.with_rows([0, 20, 9, 65, 12, 33], size=(41, 6, 150)), 2),
    ],
)
def test_xla_multiplies_nothing_for_an_edge(name, graph, order):
    text = check(*CASES[name], "cpu", graph, order=order, slack=60)
    assert not products_on_edges(text, graph.index.shape[1])
    assert "propagate_outer_sum" not in text and "multiply_cpu.h" in text


@pytest.mark.slow
@pytest.mark.parametrize("isa", library.INSTRUCTION_SETS)
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_every_width_of_vector(isa, dtype, monkeypatch):
    if library.INSTRUCTION_SETS.index(isa) > library.INSTRUCTION_SETS.index(library.instruction_set()):
        pytest.skip(f"this CPU has no {isa}")
    monkeypatch.setattr(library, "instruction_set", lambda: isa)
    width = 70 + library.INSTRUCTION_SETS.index(isa)  # An equal kernel would not be built again.
    given = shapes((width,), (17,), first=(17, 16), second=(width, 16))
    check(given, radial_mlp, ("sum", "none"), "cpu", SHORT_ROWS, dtype=dtype, slack=100)


@pytest.mark.slow
def test_half_types_are_multiplied_in_float32():
    given = shapes((64,), (32,), first=(32, 64))
    text = check(
        given,
        lambda p, s, d, e: s["x"] * (e["r"] @ p["first"]),
        "sum",
        "cpu",
        HUB,
        order=0,
        dtype=jnp.bfloat16,
    )
    assert "multiply_cpu.h" in text


@pytest.mark.slow
def test_a_product_before_a_step_of_xlas_runs_in_tiles(monkeypatch):
    monkeypatch.setattr("jgs._backends.cpu.propagate._MOST_EDGES", 64)
    monkeypatch.setattr("jgs._backends.cpu.propagate._TRAFFIC_PER_HELD", 0)

    def message(shared, source, destination, edge):
        return source["x"] * jnp.cumsum(jnp.tanh(edge["r"] @ shared["first"] / 4))

    text = check(shapes((40,), (17,), first=(17, 40)), message, "sum", "cpu", SHORT_ROWS, slack=60)
    assert "stablehlo.while" in text and "AddOuter<17, 40>" in text


@pytest.mark.slow
def test_a_wide_product_between_both_ends_is_not_repeated():
    text = check(MLP, mlp, ("sum", "none"), "cpu", SHORT_ROWS, slack=100)
    assert not products_on_edges(text, 203) and text.count("AddOuter<72, 72>") == 2


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("clang++"), reason="Clang is not installed")
def test_clang_compiles_a_kernel_with_batches_and_one_without(monkeypatch):
    monkeypatch.setenv("CXX", "clang++")
    monkeypatch.setattr("jgs._compiler.build._builds", {})
    monkeypatch.setattr("jgs._compiler.build._COMMON_FLAGS", f"{build._COMMON_FLAGS} {build._FAST_FLAGS}")
    check(shapes((21,), (14,), first=(14, 15), second=(21, 15)), radial_mlp, ("sum", "none"), "cpu", slack=60)
    check(shapes((21,), (21,)), lambda p, s, d, e: jnp.tanh(s["x"] * e["r"]), "sum", "cpu")


@functools.partial(jax.jit, static_argnames="sorted")
def matrix_gradient(edges, x, radial, matrix, sorted=False):
    def loss(matrix):
        message = lambda source, destination, edge: destination * (edge @ matrix)  # noqa: E731
        return jgs.propagate(message, edges, destination=x, edge=radial, sorted=sorted, backend="cpu").sum()

    return jax.grad(loss)(matrix)


def test_a_nan_reaches_only_its_row_of_the_gradient_and_none_from_padding():
    radial, matrix = np.ones((3, 13), "f4"), np.ones((13, 20), "f4")
    radial[0, 5] = radial[2] = np.nan
    found = matrix_gradient(np.int32([[0, 1, -1], [0, 1, 1]]), np.ones((2, 20), "f4"), radial, matrix)
    np.testing.assert_array_equal(found, np.where(np.arange(13)[:, None] == 5, np.nan, 2 * matrix))


def test_a_false_promise_of_sorted_edges_gives_no_wrong_gradient():
    operands = np.ones((2, 20), "f4"), np.ones((3, 13), "f4"), np.ones((13, 20), "f4")
    found = matrix_gradient(np.int32([[0, 1, 0], [1, 0, 1]]), *operands, sorted=True)
    assert np.all(np.isnan(found) | (found == 3))


def test_the_report_says_which_products_stay_in_xla():
    def run(x, r, narrow, wide):
        return jgs.propagate(
            lambda s, d, e: s * (e @ narrow) @ wide, SHORT_ROWS.index, source=x, edge=r, backend="cpu"
        )

    operands = (np.ones(shape, "f4") for shape in [(90, 600), (203, 16), (16, 600), (600, 500)])
    [left] = jgs.fusion_report(run, *operands).left
    assert left.shape == (500,) and "matrix product" in left.reason


def test_the_gradient_of_a_bias_before_a_matrix_does_not_repeat_the_matrix(backend):
    def loss(bias, x, r, matrix):
        message = lambda s, d, e: jnp.tanh((e + bias) @ matrix) * s  # noqa: E731
        return jgs.propagate(message, SHORT_ROWS.index, source=x, edge=r, backend=backend).sum()

    operands = (np.ones(shape, "f4") for shape in [(66,), (90, 72), (203, 66), (66, 72)])
    assert not re.search(r"x(66x72|72x66)xf32", programs.lowered_text(jax.grad(loss), *operands))


def test_a_wide_product_that_two_kernels_need_is_left_to_xla():
    def run(x, r, matrix):
        def message(source, destination, edge):
            return jnp.cumsum(jnp.tanh(wide := edge @ matrix)) * wide * source

        return jgs.propagate(message, SHORT_ROWS.index, source=x, edge=r, backend="cpu")

    operands = (np.ones(shape, "f4") for shape in [(90, 256), (203, 256), (256, 256)])
    assert "several kernels" in jgs.fusion_report(run, *operands).left[0].reason
