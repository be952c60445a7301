"""The matrix products that a GPU's kernels run themselves. Without a GPU, the stand-in runs them."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import sample_graphs
from test_propagate_products import attention, permuted, products_on_edges, radial_mlp, shapes
from test_propagate_values import check

import jgs
from jgs._compiler import build, cuda

BACKEND = "pallas" if jax.default_backend() == "gpu" else "pallas_interpret"
slow = functools.partial(pytest.param, marks=pytest.mark.slow)
# More runs than a block takes at once, with an empty row, a cut one and padding.
GRAPH = sample_graphs.with_rows([0, 70, 9, 3, 12, 23, 4, 5, 5, 2], size=(11, 10, 141))


def filtered(shared, source, destination, edge):
    return source["x"] * (edge["r"] @ shared["first"])


def with_scalars(shared, source, destination, edge):
    """A sum over channels goes into the product, and single elements of its result go on."""
    row = jnp.append(edge["r"], (source["x"] * destination["x"]).mean())
    found = row @ shared["first"] / 4
    return jnp.tanh(found[0]) * found[2:] * source["x"], found[1] * edge["r"][0]


def many_sums(shared, source, destination, edge):
    """So many registers take a group of several warps, which also add up the channels together."""
    weights = edge["r"] @ shared["first"] / 4
    return jax.nn.standardize(weights) * source["x"] * edge["r"][:14, None]


BOTH_ENDS = {"destination": {"x": (32,)}}
CASES = {
    "filter": (shapes((32,), (16,), first=(16, 32)), filtered, "sum"),
    "mlp": (shapes((70,), (17,), first=(17, 31), second=(70, 31)), radial_mlp, ("sum", "none")),
    "permuted": (shapes((3, 8), (3, 8), first=(8, 5, 3, 4)), permuted, "mean"),
    "attention": (
        shapes((2, 16), (13,), first=(13, 32)) | {"destination": {"x": (2, 16)}},
        attention,
        "softmax",
    ),
    "scalars": (shapes((32,), (15,), first=(16, 34)) | BOTH_ENDS, with_scalars, ("sum", "none")),
    "warps": (shapes((14, 256), (16,), first=(16, 256)), many_sums, "sum"),
}


@pytest.mark.parametrize(
    ("name", "order"),
    [
        ("filter", 1),
        *(slow(name, 2) for name in ("mlp", "permuted", "attention", "scalars")),
        slow("warps", 1),
    ],
)
def test_values_and_derivatives_in_true_float32(name, order):
    text = check(*CASES[name], BACKEND, GRAPH, order=order, slack=100)
    assert "Batch::Multiply" in text and "Batch::OuterSum" in text
    assert name != "filter" or not products_on_edges(text, 141)
    assert name != "warps" or re.search(r"Group<(64|128), false>", text)


@functools.partial(jax.jit, static_argnames="sorted")
def with_gradients(edges, x, radial, matrix, sorted=False):
    def run(radial, matrix):
        message = lambda source, destination, edge: destination * (edge @ matrix)  # noqa: E731
        return jgs.propagate(message, edges, destination=x, edge=radial, sorted=sorted, backend=BACKEND)

    out, pull_back = jax.vjp(run, radial, matrix)
    return out, *pull_back(jnp.ones_like(out))


def operands(fill=1.0, dtype=np.float32):
    """Two nodes with 9 edges each, and then one of padding."""
    edges = np.int32([[0] * 18 + [-1], np.arange(19) // 9])
    return edges, np.ones((2, 128), dtype), np.full((19, 16), fill, dtype), np.full((16, 128), fill, dtype)


@pytest.mark.slow
def test_the_default_precision_rounds_to_the_nearest_tf32():
    below, above = 1 + 2.0**-11 - 2.0**-20, 1 + 2.0**-11 + 2.0**-20
    for given, precision, expected in (
        (below, "default", 1),
        (above, "default", 1 + 2.0**-10),
        (above, "highest", above),
    ):
        with jax.default_matmul_precision(precision):
            assert not products_on_edges(with_gradients.lower(*operands()).as_text(), 19)
            out, of_radial, of_matrix = with_gradients(*operands(given))
        np.testing.assert_allclose(out, 9 * 16 * expected**2, rtol=5e-6)
        np.testing.assert_allclose(of_radial[:18], 128 * expected, rtol=5e-6)
        np.testing.assert_allclose(of_matrix, 18 * expected, rtol=5e-6)


@pytest.mark.slow
@pytest.mark.parametrize("kb", [99, 227])
def test_tensor_cores_with_any_cards_shared_memory(kb, monkeypatch):
    monkeypatch.setattr(build, "_COMMON_FLAGS", f"{build._COMMON_FLAGS} -DJGS_SHARED_KB={kb}")
    rng, width = np.random.default_rng(0), 496 + 16 * (kb == 99)  # An equal kernel would not be built again.
    x, radial, matrix = (
        rng.integers(-4, 5, shape).astype("f4") for shape in [(11, width), (141, 32), (32, width)]
    )

    def both(backend):
        def run(x, radial, matrix):
            message = lambda source, destination, edge: source * (edge @ matrix)  # noqa: E731
            return jgs.propagate(
                message, GRAPH.index, source=x, edge=radial, num_segments=10, backend=backend
            )

        out, pull_back = jax.vjp(run, x, radial, matrix)
        return out, *pull_back(jnp.sign(out))

    with jax.default_matmul_precision("default"):  # It holds small integers exactly.
        lowered = jax.jit(functools.partial(both, BACKEND)).lower()
    assert not products_on_edges(lowered.as_text(), 141)
    jax.tree.map(np.testing.assert_array_equal, lowered.compile()(), both("xla"))


@pytest.mark.slow
def test_half_types_take_the_tensor_cores_at_any_precision():
    text = check(
        shapes((64,), (32,), first=(32, 64)), filtered, "sum", BACKEND, GRAPH, order=0, dtype=jnp.bfloat16
    )
    assert re.search(r"Batches<\d+, \d+, \d+, 0,", text)


def test_a_nan_reaches_only_what_it_would_in_plain_jax():
    edges, x, radial, matrix = operands()
    radial[0, 5] = radial[18] = np.nan
    out, of_radial, of_matrix = with_gradients(edges, x, radial, matrix)
    np.testing.assert_array_equal(out, x * [[np.nan], [9 * 16]])
    np.testing.assert_array_equal(of_radial[:, 0], [128] * 18 + [0])
    np.testing.assert_array_equal(of_matrix, np.where(np.arange(16)[:, None] == 5, np.nan, 18 * matrix))


@pytest.mark.slow
def test_a_false_promise_of_sorted_edges_gives_no_wrong_gradient():
    edges, *others = operands()
    out, _, of_matrix = with_gradients(edges[:, ::-1], *others, sorted=True)
    assert np.isnan(out).all() and np.all(np.isnan(of_matrix) | (of_matrix == 18))


@pytest.mark.parametrize(
    ("matrix", "num_edges", "reduce", "reason"),
    [
        ((32, 128), 80, "sum", None),
        ((32, 128), 20, "sum", "too few edges"),
        ((128, 128), 80, "sum", "faster in XLA"),
        ((32, 128), 80, "softmax", "faster in XLA"),
    ],
)
def test_the_report_says_where_a_product_runs(matrix, num_edges, reduce, reason):
    def run(edges, x, r, matrix):
        def message(source, destination, edge):
            return (edge @ matrix, source) if reduce == "softmax" else source * (edge @ matrix)

        return jgs.propagate(message, edges, reduce, source=x, edge=r, backend=BACKEND)

    given = (np.ones(shape, "f4") for shape in [(8, 128), (num_edges, matrix[0]), matrix])
    with jax.default_matmul_precision("default"):
        report = jgs.fusion_report(run, np.zeros((2, num_edges), np.int32), *given)
    assert len(report.fused[0].products) == (reason is None)
    assert (reason or "with the matrix product at") in str(report)


@pytest.mark.slow
def test_the_kernels_compile_within_each_cards_shared_memory(monkeypatch):
    pytest.importorskip("cuda.bindings.nvrtc")
    printed, print_kernel = [], cuda.print_kernel
    monkeypatch.setattr(
        cuda, "print_kernel", lambda kernel: printed.append(print_kernel(kernel)) or printed[-1]
    )
    with jax.default_matmul_precision("default"):
        with_gradients.lower(
            operands()[0], *(np.ones(each, "f4") for each in [(2, 512), (19, 32), (32, 512)])
        )
    assert len(printed) == 2 and all("Batch::Multiply" in each.source for each in printed)
    for each in printed:
        assert all(build.cubin(each.source, card).startswith(b"\x7fELF") for card in (80, 86, 90, 120))
