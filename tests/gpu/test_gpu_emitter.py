"""The emitter's table and its refusals, the cache of compiled kernels, and the PTX that is asked for."""

import os
import re
import subprocess
import sys
import zlib

import jax
import jax.numpy as jnp
import numpy as np
import programs
import pytest
from jax import lax

import jgs
from jgs import _backends
from pallas_kernels.routes import emitter
from pallas_kernels.routes.base import Launch

X = np.float32([3, -1, 4, -1.5])


def elementwise(function, count=4):
    """A kernel that stores `function` of its input."""

    def kernel(program_id, refs):
        at, everywhere = lax.iota(jnp.int32, 4) * (count // 4), jnp.ones(4, bool)
        refs[1].store((at,), function(refs[0].load((at,), everywhere, jnp.zeros(4))), everywhere, reread=True)

    return kernel


def run(function, count=4):
    route = _backends.load("triton").route
    launch = Launch("jgs_example", (1,), 1, [X], outputs=[jax.ShapeDtypeStruct(X.shape, X.dtype)])
    return jax.block_until_ready(route.run(elementwise(function, count), launch)[0])


@pytest.mark.parametrize("backend", ["triton"], indirect=True)
@pytest.mark.parametrize(
    "function",
    [
        lambda x: lax.fori_loop(0, 3, lambda step, total: total * 2 + step, x),
        lambda x: lax.fori_loop(1, x.max().astype(jnp.int32), lambda step, total: total + step * x, x),
        lambda x: (
            lax.cond(x.sum() > 0, lambda: -x, lambda: x) + lax.cond(x.min() > 0, lambda: x, lambda: 2 * x)
        ),
        lambda x: (lax.div(x.astype(jnp.int32) * 3, 2) + 10 * lax.rem(x.astype(jnp.int32) * 3, 2)).astype(
            x.dtype
        ),
        lambda x: jnp.where(~(x > 0), -jnp.inf, jnp.maximum(x, jnp.where(x > 3, jnp.nan, 0))),
        lambda x: (x.reshape(2, 2) * x.reshape(2, 2).sum(0)[None]).reshape(4),
    ],
    ids=["scan", "while", "cond", "rounding", "non-finite", "shapes"],
)
def test_printed_source_computes_what_jax_does(function, backend):
    np.testing.assert_array_equal(run(function), function(jnp.asarray(X)))


@pytest.mark.parametrize("backend", ["triton"], indirect=True)
def test_a_product_in_tf32_rounds_both_operands_to_nearest(backend):
    step = 2.0**-10  # between neighbours in TF32, from 1 to 2
    given = np.float32([1 + 0.75 * step, 1 + 0.25 * step, -1 - 0.75 * step, 2 - 0.25 * step, np.inf, 0])
    given.view(np.int32)[-1] = 0x7FFFFFFF  # the NaN that a GPU makes
    x, kernel = np.zeros((6, 16), np.float32), np.zeros((16, 16), np.float32)
    x[:, 0], kernel[0, 0] = given, 1 + 0.75 * step
    with jax.default_matmul_precision("default"):
        loops = np.tile(np.arange(6), (2, 1))
        found = jgs.gather_segment_matmul(x, kernel, loops, strategy="fused", backend=backend)
    rounded = np.array([1 + step, 1, -1 - step, 2, np.inf, np.nan])
    np.testing.assert_array_equal(found[:, 0], rounded * (1 + step))


@pytest.mark.skipif(jax.default_backend() == "gpu", reason="only the interpreter checks addresses")
@pytest.mark.parametrize("backend", ["triton"], indirect=True)
def test_the_interpreter_notices_an_access_out_of_bounds(backend):
    with pytest.raises(Exception, match="outside its arrays"):
        run(lambda x: x, count=4000)


@pytest.mark.parametrize(
    ("function", "named"),
    [
        (jnp.sort, "the primitive 'sort'"),
        (lambda x: lax.while_loop(lambda x: x.sum() < 9, lambda x: x + 1, x), "a while_loop other than"),
        (lambda x: lax.scan(lambda total, one: (total + one, total), 0.0, x)[1], "a scan over arrays"),
        (lambda x: x + X, r"a constant of shape \(4,\)"),
    ],
)
def test_what_the_table_lacks_is_named(function, named):
    with pytest.raises(NotImplementedError, match=named):
        emitter.source_of(elementwise(function), "example", [jax.ShapeDtypeStruct((4,), np.float32)] * 2)


@pytest.fixture
def lower_sum():
    if reason := _backends.load("triton").unavailable("cuda"):
        pytest.skip(reason)

    def lower():
        jax.clear_caches()
        edges = np.zeros((2, 3), np.int32)
        return programs.lowered_text(
            lambda x: jgs.gather_scatter(x, edges, backend="triton"), X, platform="cuda"
        )

    return lower


def test_another_process_takes_the_compiled_kernel_from_the_cache(lower_sum, tmp_path, monkeypatch):
    monkeypatch.setenv("JGS_KERNEL_CACHE", str(tmp_path / "new"))
    lower_sum()
    [source] = tmp_path.glob("new/*.py")
    assert "def jgs_triton_scatter_add(" in source.read_text() and "tl.atomic_add(" in source.read_text()
    script = """if True:
        import jax, jax_triton, jgs, numpy as np
        del jax_triton.triton_call
        function = jax.jit(lambda x: jgs.gather_scatter(x, np.zeros((2, 3), np.int32), backend="triton"))
        lowered = function.trace(np.ones(4, "f4")).lower(lowering_platforms=("cuda",))
        assert "triton_kernel_call" in lowered.as_text()
    """
    subprocess.run([sys.executable, "-c", script], check=True, env=os.environ)


def test_a_damaged_or_unusable_cache_only_costs_time(lower_sum, tmp_path, monkeypatch):
    monkeypatch.setenv("JGS_KERNEL_CACHE", str(tmp_path))
    lower_sum()
    [built] = (path for path in tmp_path.iterdir() if path.suffix != ".py")
    whole = built.read_bytes()
    built.write_bytes(whole[: len(whole) // 2])
    programs.assert_ran(lower_sum(), "triton")
    assert len(built.read_bytes()) > len(whole) // 2
    monkeypatch.setenv("JGS_KERNEL_CACHE", str(built))  # This is a file, so nothing can be written under it.
    programs.assert_ran(lower_sum(), "triton")


def test_the_ptx_is_old_enough_for_cuda_12(lower_sum, tmp_path, monkeypatch):
    monkeypatch.setenv("JGS_KERNEL_CACHE", str(tmp_path))
    monkeypatch.setattr("pallas_kernels.routes.triton_call.compute_capability", lambda: 90)
    lower_sum()
    [built] = (path for path in tmp_path.iterdir() if path.suffix != ".py")
    assert re.search(rb"\.version (\S+)\s+\.target (\w+)", zlib.decompress(built.read_bytes())).groups() == (
        b"8.5",
        b"sm_90a",
    )
