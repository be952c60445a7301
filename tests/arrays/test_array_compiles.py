"""The atomic and the array kernels as a GPU gets them, with no GPU."""

import re

import jax
import numpy as np
import programs
import pytest

import jgs

EDGES = jax.ShapeDtypeStruct((2, 50_000), np.int32)


def features(*shape, dtype=np.float32):
    return jax.ShapeDtypeStruct((1000, *shape), dtype)


def everything(x, weight, edges, backend):
    def loss(x, weight):
        greatest = jgs.gather_scatter(x, edges, "max", edge_weight=weight, backend=backend)
        return jgs.gather_scatter(greatest[..., :7], edges, edge_weight=weight, backend=backend).sum()

    counts = jgs.gather_scatter(x[:, 0, 0].astype(np.uint32), edges, "min", backend=backend)
    counts = jgs.scatter_add(counts, edges[0], 1, backend=backend)
    return jax.grad(loss)(x, weight), jgs.take_along_axis(counts, edges[1], 0, backend=backend)


ARGUMENTS = features(3, 8, dtype=np.float16), jax.ShapeDtypeStruct((50_000, 3), np.float16), EDGES


@programs.needs_pallas
def test_pallas_lowers_for_a_gpu():
    text = programs.lowered_text(lambda *arrays: everything(*arrays, "pallas"), *ARGUMENTS, platform="cuda")
    assert all(f"jgs_{name}" in text for name in ("scatter_add", "scatter_max", "scatter_min", "take"))


def triton_code(function, *arguments, stage="ptx"):
    pytest.importorskip("triton")
    import triton_rig

    return [kernel.asm[stage] for kernel in triton_rig.compiled(function, *arguments)]


def atomics(ptx):
    return set(re.findall(r"(?:atom|red)\.global\.gpu\.([\w.]+)", ptx))


def test_triton_compiles_for_sm_90_with_relaxed_atomics():
    found = atomics("".join(triton_code(lambda *arrays: everything(*arrays, "triton"), *ARGUMENTS)))
    assert found == {"relaxed.add.f32", "relaxed.add.u32", "relaxed.max.s32", "relaxed.min.u32"}


def test_a_sum_in_triton_adds_four_floats_at_a_time():
    [ptx] = triton_code(lambda x, edges: jgs.gather_scatter(x, edges, backend="triton"), features(100), EDGES)
    assert atomics(ptx) == {"relaxed.add.v4.f32"} and "st.shared" not in ptx


@pytest.mark.parametrize(("length", "is_local"), [(32, True), (1000, False)])
def test_triton_gathers_within_a_tile_where_the_axis_fits(length, is_local):
    def take(x, indices):
        return jgs.take_along_axis(x, indices, 1, backend="triton")

    [code] = triton_code(take, features(length), features(32, dtype=np.int32), stage="ttgir")
    assert ("tt.gather" in code) == is_local


@pytest.mark.parametrize("shape", [(3, 5, 2), (3, 11, 2), (1, 9, 1), (2, 13, 17)])
def test_triton_takes_from_arrays_smaller_than_a_tile(shape):
    def take(x, indices):
        return jgs.take_along_axis(x, indices, 1, backend="triton")

    [ptx] = triton_code(take, jax.ShapeDtypeStruct(shape, np.float32), jax.ShapeDtypeStruct(shape, np.int32))
    assert "jgs_triton_take" in ptx
