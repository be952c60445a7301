"""The generated Triton kernels: their values in Triton's interpreter, and their machine code.

The core suite runs on them as well, on a GPU or in that interpreter.
"""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import sample_graphs
from operations import OPERATIONS, check_gradients, with_gradients
from triton_rig import compiled, interpreted, needs_interpreter

import jgs
from jgs import _backends
from pallas_kernels import tiling

backend = _backends.load("triton")

SMALL = sample_graphs.small()
# Whole rows, an empty one, cut ones, and a hub of more than 32 pieces.
HUB = sample_graphs.with_rows([0, 1060, 3, 65, 32, 33], size=(41, 6, 1201))
CUT = sample_graphs.with_rows([0, 70, 3, 0, 33, 1], size=(7, 6, 121))
NARROW = {"H": 1, "D": 2}  # many rows to a program, which keeps the interpreter quick


@pytest.fixture
def ran():
    with interpreted() as names:
        yield names


def reduce(x, graph, how, **options):
    return jgs.gather_segment_reduce(
        x, graph.index, how, num_segments=graph.num_destinations, backend="triton", **options
    )


@needs_interpreter
@pytest.mark.parametrize(
    ("name", "graph", "options", "kernels"),
    [
        ("max-E", HUB, {"sizes": NARROW, "prepared": True}, "spmm_max spmm_max_merge"),
        ("mean", HUB.T, {"sizes": NARROW, "dtype": jnp.bfloat16}, "spmm_mean spmm_sum_merge"),
        ("min-EH", SMALL, {"sizes": {"H": 3, "D": 3}, "dtype": np.float64}, "spmm_min"),
        ("sum-EHD", CUT, {"sizes": NARROW, "dtype": np.float16}, "spmm_sum_merge sddmm"),
        ("segment-min", CUT, {"sizes": NARROW}, "spmm_min_merge"),
        ("edge_dot", SMALL, {"sizes": {"H": 2, "D": 136}}, "sddmm spmm_sum"),
        ("softmax", HUB, {"sizes": NARROW}, "softmax_merge softmax_derivative_open"),
    ],
    ids=lambda value: value if isinstance(value, str) and " " not in value else "",
)
def test_values_and_gradients(ran, name, graph, options, kernels):
    with jax.enable_x64(options.get("dtype") == np.float64):
        check_gradients(OPERATIONS[name], {name: graph}, "triton", **options)
    assert {f"jgs_triton_{kernel}" for kernel in kernels.split()} <= set(ran)


@needs_interpreter
@pytest.mark.parametrize(("how", "dtype"), [("sum", "int64"), ("max", "uint32"), ("min", "uint64")])
def test_integers_keep_every_bit(ran, how, dtype):
    limits = np.iinfo(dtype)
    x = np.random.default_rng(0).integers(limits.min, limits.max, (7, 2), dtype)
    rows = [x[CUT.senders[CUT.exists & (CUT.receivers == row)]] for row in range(6)]
    expected = [getattr(row, how)(0).tolist() if len(row) else [0, 0] for row in rows]
    with jax.enable_x64():
        assert reduce(x, CUT, how).tolist() == expected
    assert f"jgs_triton_spmm_{how}_merge" in ran


@needs_interpreter
@pytest.mark.parametrize(("how", "dtype"), [("max", "float32"), ("min", "float64")])
def test_nan_wins_in_whole_rows_cut_rows_and_hubs(ran, how, dtype):
    lengths = [3, 40, 1030, 0]
    data = np.full((sum(lengths), 2), np.inf, dtype)
    data[[1, 20, 500], 0] = np.nan
    with jax.enable_x64(dtype == "float64"):
        ids = np.repeat(np.arange(4), lengths)
        out = jgs.segment_reduce(data, ids, 4, how, empty_value=-7, backend="triton")
    np.testing.assert_array_equal(out, [[np.nan, np.inf]] * 3 + [[-7, -7]])
    assert f"jgs_triton_spmm_{how}_merge" in ran


@needs_interpreter
@pytest.mark.parametrize(
    ("lowered", "edges", "turns", "looks_ahead"),
    [("_MANY_PROGRAMS", 75, 2, True), ("_MANY_ROWS", 35, 1, False)],
)
def test_the_tiles_of_larger_graphs(ran, monkeypatch, lowered, edges, turns, looks_ahead):
    monkeypatch.setattr(tiling, lowered, 0)
    graph = sample_graphs.with_rows([0, 25, 3, 0, 1, 1, 2, 0, 1], size=(7, 9, edges))
    x = np.random.default_rng(0).integers(-9, 9, (7, 32)).astype(np.float32)
    csr = backend.csr(jgs.prepare(graph.index, (7, 9))._edges)
    tiles = tiling.for_spmm(csr, 1, 32, 4, gathers=True, heavy=False)
    assert (tiles.turns, tiles.looks_ahead) == (turns, looks_ahead)
    expected = [x[graph.senders[graph.exists & (graph.receivers == row)]].sum(0) for row in range(9)]
    np.testing.assert_array_equal(reduce(x, graph, "sum"), expected)
    assert "jgs_triton_spmm_sum" in ran


@needs_interpreter
def test_a_false_promise_gives_nan(ran):
    function = jax.jit(lambda x, edges: jgs.gather_segment_reduce(x, edges, sorted=True, backend="triton"))
    x = np.float32([10, 20, 30])
    assert function(x, np.array([[0, 1, 2], [0, 1, 1]])).tolist() == [10, 50, 0]
    assert np.isnan(function(x, np.array([[0, 1, 2], [1, 0, 1]]))).all()
    assert ran == ["jgs_triton_schedule", "jgs_triton_spmm_sum"] * 2


@needs_interpreter
@pytest.mark.parametrize(
    ("dtype", "lowest", "size"), [("uint8", 0, 256), ("int32", -1, 333), ("int32", 0, 1)]
)
def test_row_bounds(ran, dtype, lowest, size):
    rows = np.sort(np.random.default_rng(0).integers(lowest, 141, size)).astype(dtype)
    start, stop = backend.row_bounds(jnp.asarray(rows), 140)
    assert start.tolist() == np.searchsorted(rows, np.arange(140), "left").tolist()
    assert stop.tolist() == np.searchsorted(rows, np.arange(140), "right").tolist()


def build(name, graph, dtype, capability=90, **sizes):
    op = OPERATIONS[name]
    with jax.enable_x64(dtype == "float64"):
        arrays, cotangent = op.draw(graph, dtype=jnp.dtype(dtype), **sizes)
        return compiled(
            with_gradients(op.bind(graph, "triton")), arrays, graph.index, cotangent, capability=capability
        )


def loop_of(ptx):
    """The first loop that loads."""
    loops = re.finditer(r"^(\$L__BB\w+):(?=(.*?)bra(?:\.uni)?\s+\1;)", ptx, re.MULTILINE | re.DOTALL)
    return next(loop[2] for loop in loops if "ld.global" in loop[2])


def test_the_walk_loads_16_bytes_at_once_and_shares_no_memory():
    kernels = build("max-E", CUT, "float32", H=1, D=128)
    walks = [loop_of(kernel.asm["ptx"]) for kernel in kernels if re.search("spmm_(max|sum)$", kernel.name)]
    for loop in walks:
        assert len(re.findall(r"ld\.global\S*\.v4\.b32", loop)) >= 4
        assert not re.search(r"\.shared|bar\.sync|atom\.", loop)
    assert any("max.NaN.f32" in loop for loop in walks)


def with_merges(names):
    return " ".join(f"{name} {name}_merge" for name in names.split())


# An operation with its gradient, its type, and the kernels that it is there for.
EVERY_KERNEL = [
    ("max-E", "float32", with_merges("spmm_max") + " row_bounds schedule"),
    ("edge_dot", "float32", with_merges("spmm_sum") + " sddmm"),
    ("mean-EH", "bfloat16", with_merges("spmm_mean")),
    ("segment-min", "float64", with_merges("spmm_min")),
    ("softmax", "float32", with_merges("softmax softmax_derivative") + " softmax_open"),
    ("scatter-max-E", "float32", "scatter_max"),
    ("scatter-sum", "float32", "scatter_add"),
    ("scatter-min", "float64", "scatter_min"),
]
each_gpu = pytest.mark.parametrize("capability", [80, 90, 120])


def assert_built(kernels, names, capability):
    assert {f"jgs_triton_{name}" for name in names.split()} <= {kernel.name for kernel in kernels}
    assert all(f".target sm_{capability}" in each.asm["ptx"] and each.asm["cubin"] for each in kernels)


@each_gpu
@pytest.mark.parametrize(("name", "dtype", "names"), EVERY_KERNEL, ids=[case[0] for case in EVERY_KERNEL])
def test_every_kernel_with_a_gradient_compiles(name, dtype, names, capability):
    assert_built(build(name, CUT, dtype, capability), names, capability)


@each_gpu
def test_the_other_kernels_compile(capability):
    def others(x, matrix, counts, indices):
        options = {"num_segments": 6, "strategy": "fused", "backend": "triton"}
        return (
            jgs.gather_segment_matmul(x, matrix, CUT.index, **options),
            jgs.gather_segment_matmul(
                x.astype("bfloat16"), matrix.astype("bfloat16"), CUT.index, "max", **options
            ),
            reduce(counts, CUT, "max"),
            jgs.take_along_axis(x, indices, 1, backend="triton"),
            jgs.take_along_axis(x, indices, 0, backend="triton"),
        )

    x, matrix = np.ones((7, 32), np.float32), np.ones((32, 20), np.float32)
    kernels = compiled(others, x, matrix, x.astype(np.uint32), x.astype(np.int32), capability=capability)
    assert_built(kernels, with_merges("spmm_sum_matmul spmm_max_matmul") + " take take_in_tile", capability)
    assert any("max.u32" in kernel.asm["ptx"] for kernel in kernels if kernel.name == "jgs_triton_spmm_max")


@each_gpu
def test_shared_sources_go_through_the_tensor_cores(capability, monkeypatch):
    monkeypatch.setattr("jgs._backends.gpu.backend._FEWEST_SHARED", 0)
    graph = jgs.optimize(jgs.prepare(np.indices((64, 64)).reshape(2, -1), 64), backend="triton")
    function = jax.tree_util.Partial(
        lambda graph, x: jgs.gather_segment_reduce(x, graph, backend="triton"), graph
    )
    kernels = compiled(function, np.ones((64, 48), np.float32), capability=capability)
    assert_built(kernels, "shared_sources", capability)
    assert any(re.search(r"mma\S*bf16", kernel.asm["ptx"]) for kernel in kernels)


def test_offsets_have_64_bits_only_where_an_array_needs_them():
    def offset_types(rows):
        x, edges = jax.ShapeDtypeStruct((rows, 128), np.float16), jax.ShapeDtypeStruct((2, 9), np.int32)
        *_, kernel = compiled(lambda x, edges: jgs.edge_dot(x, x, edges, backend="triton"), x, edges)
        return set(re.findall(r"tt\.addptr.*ptr<f16>>, tensor<\S*x(i\d+)>", kernel.asm["ttir"]))

    assert offset_types(2**24 - 1) == {"i32"}
    assert "i64" in offset_types(2**24)
