"""How a message is divided between kernels and XLA, and the kernels around XLA's matrix products."""

import functools
import os
import re
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import programs
import pytest
import sample_graphs
from test_propagate_values import MESSAGES, check

import jgs
from jgs._backends import products
from jgs._backends.gpu import propagate as gpu_propagate
from jgs._compiler import cuda

TARGETS = ["cpu", "host", *["cuda"] * (jax.default_backend() == "gpu")]


@pytest.fixture(params=TARGETS)
def target(request):
    with jax.default_device(jax.devices("gpu" if request.param == "cuda" else "cpu")[0]):
        yield request.param


@pytest.fixture
def printed(monkeypatch):
    """Each GPU kernel that is printed, with its source."""
    found, original = [], cuda.print_kernel
    monkeypatch.setattr(
        cuda, "print_kernel", lambda kernel: found.append((kernel, original(kernel))) or found[-1][1]
    )
    return found


@pytest.mark.parametrize(
    ("left", "right", "dtype"),
    [
        ((700, 1, 130), 72, np.float32),
        *(
            pytest.param(*each, marks=pytest.mark.slow)
            for each in [((301, 3, 7), 33, np.float32), ((9, 1, 64), 32, jnp.bfloat16)]
        ),
    ],
)
def test_a_matrix_gradient_skips_padding_and_rounds_to_nearest(left, right, dtype, target):
    rng = np.random.default_rng(0)
    sides = [rng.uniform(1, 2, (*left[:2], width)).astype(dtype) for width in (left[2], right)]
    destinations = np.int32(rng.integers(-1, 3, left[0]))
    wanted = np.einsum("ekm,ekn->mn", *(side[destinations >= 0].astype(float) for side in sides))
    for side in sides:
        side[destinations < 0] = np.nan
    sides[0][destinations.argmax(), 0, 1], wanted[1] = np.uint32(0x7FFFFFFF).view("f4"), np.nan
    found = jax.jit(functools.partial(products.add_outer, target, precision=None))(destinations, *sides)
    np.testing.assert_allclose(found, wanted, 1e-6 if target == "cpu" else 1e-4)


@pytest.mark.parametrize(("shape", "dtype"), [((1100, 2, 66), np.float32), ((40, 3), np.float16)])
def test_clearing_the_padding_leaves_the_other_rows(shape, dtype, target):
    rng = np.random.default_rng(0)
    rows, destinations = rng.normal(size=shape).astype(dtype), np.int32(rng.integers(-1, 2, shape[0]))
    found = jax.jit(functools.partial(products.clear_padding, target))(destinations, rows)
    np.testing.assert_array_equal(found, np.where(destinations >= 0, rows.T, 0).T)


def test_clearing_works_from_a_slice_and_into_one(target):
    """XLA makes such slices when it merges two products with one matrix."""
    rows, destinations = np.arange(64 * 64, dtype="f4").reshape(64, 64), np.arange(32, dtype="i4") % 3 - 1

    def run(rows, destinations):
        return (-rows).at[:32].set(products.clear_padding(target, destinations, (2 * rows)[32:]))

    cleared = np.where(destinations[:, None] >= 0, 2 * rows[32:], 0)
    np.testing.assert_array_equal(jax.jit(run)(rows, destinations), np.concatenate([cleared, -rows[32:]]))
    given = jax.jit(lambda rows, ids: products.clear_padding(target, ids, rows[32:]))(2 * rows, destinations)
    np.testing.assert_array_equal(given, cleared)


def mlp(shared, source, destination, edge):
    hidden = jax.nn.silu(edge["e"] @ shared["first"] / 8 + source["x"] * destination["x"])
    out = jax.nn.standardize(hidden @ shared["second"])
    return out, edge["e"] + out


ROW, SQUARE = {"x": (72,)}, (72, 72)
MLP = {"source": ROW, "destination": ROW, "edge": {"e": (72,)}, "shared": {"first": SQUARE, "second": SQUARE}}


@pytest.mark.slow
@pytest.mark.thorough
def test_saved_products_give_the_same_derivatives(backend):
    check(MLP, mlp, ("sum", "none"), backend, order=2, slack=100)


def test_a_large_product_is_computed_once_and_the_steps_between_two_are_one_kernel():
    with jax.default_matmul_precision("default"):
        graph, matrix = jgs.prepare(sample_graphs.small(size=(7, 7, 29)).index, 7), np.ones(SQUARE, "f4")

        def both(shared, x, e):
            def run(shared, x, e):
                message = functools.partial(mlp, shared)
                return jgs.propagate(
                    message,
                    graph,
                    ("sum", "none"),
                    source=x,
                    destination=x,
                    edge=e,
                    backend="pallas_interpret",
                )

            out, pullback = jax.vjp(run, shared, x, e)
            return out, pullback(out)

        operands = {"first": matrix, "second": matrix}, {"x": matrix[:7]}, {"e": matrix[:29]}
        text = programs.lowered_text(both, *operands, platform="cpu")
    names = programs.kernel_names(text, "pallas_interpret")
    assert text.count("stablehlo.dot_general") == 4, "two forward, and one for each operand's gradient"
    assert names.count("propagate_outer_sum") == 2
    assert names.count("propagate") == 5, "two forward, two backward, and the sum at the sources"
    assert not re.search(r"stablehlo\.(select|pad).*tensor<29x72xf32>", text), "an array on edges is copied"


@pytest.mark.parametrize(("source", "result", "end"), [(512, 16, "source"), (16, 512, "destination")])
def test_a_gradient_walks_by_the_end_with_the_wider_rows(source, result, end, printed):
    def run(x, w):
        def message(s, d, e):
            return jnp.tile(jnp.tanh(s.reshape(-1, 16) * e).sum(0), result // 16) * jnp.arange(result)

        return jgs.propagate(message, ([0, 1], [1, 0]), source=x, edge=w, backend="pallas_interpret")

    operands = np.ones((2, source), "f4"), np.ones((2, 16), "f4"), np.ones((2, result), "f4")
    programs.lowered_text(lambda x, w, cotangent: jax.vjp(run, x, w)[1](cotangent), *operands, platform="cpu")
    assert next(kernel.end for kernel, _ in printed if kernel.stores) == end


@pytest.mark.slow
@pytest.mark.thorough
def test_sums_that_would_spill_are_split(backend, printed):
    if backend in ("cpu", "xla"):
        pytest.skip("only the GPU's kernels are split")
    shapes = {"source": {"x": (2, 128)}, "edge": {"y": (90,)}}
    check(
        shapes,
        lambda p, s, d, e: jnp.tanh(e["y"][:, None, None] * s["x"]).transpose(1, 0, 2)[:, :, :64],
        "sum",
        backend,
        slack=20,
    )
    assert max(source.parts for _, source in printed) > 1


@pytest.mark.thorough
@pytest.mark.parametrize("longest", [0, 100])
@pytest.mark.slow
def test_wide_sums_on_rows_that_the_schedule_cuts(longest, backend, monkeypatch):
    graph = sample_graphs.with_rows([0, 200, 3, 65, 32, 33], size=(11, 6, 350))
    monkeypatch.setattr("jgs._backends.gpu.propagate._WIDE_SUMS", 1 if longest else 10**9)
    monkeypatch.setattr("jgs._backends.gpu.propagate._REGISTERS_PER_WHOLE_ROW", 350 * 8 * 60 // 100)
    monkeypatch.setattr("jgs._compiler.cuda_layout._FEWEST_TO_PREFETCH", 0)
    check(*MESSAGES["painn"], backend, graph, slack=40)


@pytest.mark.parametrize("width", [24, pytest.param(600, marks=pytest.mark.slow)])
def test_groups_share_the_runs_of_a_small_graph_if_nothing_is_summed(width, monkeypatch):
    launches, original = [], gpu_propagate.launch
    monkeypatch.setattr(gpu_propagate, "launch", lambda *args: launches.append(args) or original(*args))
    graph = sample_graphs.with_rows([0, 200, 1, 65, 7, 33], size=(11, 6, 350))
    shapes = {"source": {"x": (width,)}, "destination": {"x": (width,)}, "edge": {"e": ()}}

    def message(shared, source, destination, edge):
        return jnp.tanh(source["x"] * edge["e"]) - destination["x"], source["x"] @ destination["x"]

    backend = "pallas" if jax.default_backend() == "gpu" else "pallas_interpret"
    check(shapes, message, "none", backend, graph, order=0, slack=40)
    [(_, _, grids, _, _, (*_, halvings, _, _))] = launches
    assert len(grids) == 1 and halvings == 3


@pytest.mark.parametrize(("shape", "axis", "is_stored"), [((8, 64), 0, False), ((32, 64), 1, True)])
def test_only_sums_over_channels_are_stored_for_a_later_stage(shape, axis, is_stored, printed):
    def run(x, matrix):
        def message(source, destination, edge):
            sums = (source * destination).sum(axis)
            return jnp.tanh(jnp.tile(jnp.sin(sums), 4) @ matrix)[: len(sums)] * sums

        return jgs.propagate(message, ([0, 1], [1, 0]), source=x, destination=x, backend="pallas_interpret")

    matrix = np.ones((4 * shape[1 - axis], 256), "f4")
    programs.lowered_text(run, np.ones((2, *shape), "f4"), matrix, platform="cpu")
    first, _ = printed[0]
    assert any(each.value.made_by("reduce_sum") for each in first.stores) == is_stored


def test_a_cpu_sums_the_gradient_of_a_small_matrix_for_each_channel_in_its_kernel():
    def message(shared, source, destination, edge):
        return jnp.tanh(jnp.einsum("cij,ci->cj", shared["w"], source["x"] * edge["e"]))

    shapes = {"source": {"x": (16, 3)}, "edge": {"e": ()}, "shared": {"w": (16, 3, 2)}}
    text = check(shapes, message, "sum", "cpu", order=1, slack=40)
    assert "propagate" in programs.kernel_names(text, "cpu") and "dot_general" not in text


BITS = """
import hashlib, os, sys
os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[: int(sys.argv[1])])
import jax, jax.numpy as jnp, numpy as np, jgs
rng = np.random.default_rng(0)
edges, x, e = rng.integers(50, size=(2, 30_000)), rng.normal(size=(50, 48)), rng.normal(size=(30_000, 40))
def loss(matrix, bias):
    return jgs.propagate(lambda s, d, e: jnp.tanh(e @ matrix + bias) * s, edges, source=x, edge=e)[0].sum()
found = jax.jit(jax.grad(loss, (0, 1)))(rng.normal(size=(40, 48)), rng.normal(size=48))
print(hashlib.sha256(b"".join(np.asarray(each).tobytes() for each in found)).hexdigest())
"""


@pytest.mark.slow
@pytest.mark.skipif(not hasattr(os, "sched_getaffinity") or os.cpu_count() < 2, reason="needs two cores")
def test_a_matrix_gradient_has_the_same_bits_on_one_core_and_on_two():
    environment = os.environ | {
        "JAX_PLATFORMS": "cpu",
        "XLA_FLAGS": "",
        "JAX_DISABLE_MOST_OPTIMIZATIONS": "0",
    }
    assert (
        len({subprocess.check_output([sys.executable, "-c", BITS, cores], env=environment) for cores in "12"})
        == 1
    )


def attention(shared, source, destination, edge):
    score = jnp.tanh((source["k"] * destination["q"]).sum(-1) + edge["bias"]) * edge["cutoff"]
    return score[:, None] * source["k"], score, score - score.max()


@pytest.mark.parametrize("shape", [(3, 8), (8, 32), (20, 16)], ids=str)
@pytest.mark.slow
def test_a_gpu_takes_all_heads_in_one_vector(shape, printed):
    shapes = {"source": {"k": shape}, "destination": {"q": shape}, "edge": {"bias": shape[:1], "cutoff": ()}}
    backend = "pallas" if jax.default_backend() == "gpu" else "pallas_interpret"
    check(
        shapes,
        attention,
        ("sum", "sum", "none"),
        backend,
        sample_graphs.with_rows([0, 70, 3], size=(9, 3, 80)),
        slack=20,
    )
    assert all(f"Width{shape[1]} " not in each.source for _, each in printed)
    assert sum("::Within<" in each.source for _, each in printed) >= 2


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [np.float32, jnp.bfloat16])
def test_a_gpu_assembles_a_stored_row_of_interleaved_components(dtype, backend):
    def message(shared, source, destination, edge):
        return jnp.concatenate([source["x"][:, None] * edge["u"], jnp.tanh(edge["u"])[None]])

    shapes = {"source": {"x": (33,)}, "edge": {"u": (3,)}}
    text = check(shapes, message, "none", backend, order=0, dtype=dtype)
    assert ("Threads::Copy" in text) == (backend not in ("cpu", "xla"))


@pytest.mark.parametrize("backend", ["cpu", "pallas_interpret"])
@pytest.mark.parametrize(("num_nodes", "rows"), [(11, 11), (900, 203)])
def test_the_gradient_of_a_shared_vector_passes_through_the_fewer_of_nodes_and_edges(
    num_nodes, rows, backend
):
    def loss(vector, x, edges):
        message = lambda source, destination, edge: (jnp.tanh(source + destination) * vector).sum()  # noqa: E731
        return jgs.propagate(message, edges, "none", source=x, destination=x, backend=backend).sum()

    operands = np.ones(48, "f4"), np.ones((num_nodes, 48), "f4"), np.zeros((2, 203), "i4")
    text = programs.lowered_text(jax.grad(loss), *operands, platform="cpu")
    assert set(re.findall(r"stablehlo.reduce.*\(tensor<(\d+)x48xf32>", text)) == {str(rows)}
