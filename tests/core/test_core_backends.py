"""Which back end runs, what happens when one cannot, and what importing jgs costs."""

import inspect
import os
import subprocess
import sys
import warnings

import jax
import programs
import pytest
import sample_graphs
from operations import OPERATIONS, assert_close, each_operation, expected_with_gradients, with_gradients

import jgs
from jgs import _backends
from jgs._backends import library as cpu_library
from jgs._backends.base import Backend
from jgs._backends.xla import Xla

GRAPH = sample_graphs.small()
CUT = sample_graphs.with_rows([0, 700, 3, 65, 0, 1], size=(7, 6, 801))
SUM = OPERATIONS["sum"]


def lower_sum(backend, platform=None):
    return programs.lowered_text(SUM.bind(GRAPH, backend), SUM.draw(GRAPH)[0], GRAPH.index, platform=platform)


@each_operation("max-E", thorough="sum segment-mean softmax gather edge_dot gat gatv2 dot fused-sum")
def test_the_named_back_end_runs(op, backend):
    arrays, cotangent = op.draw(GRAPH)
    text = programs.lowered_text(with_gradients(op.bind(GRAPH, backend)), arrays, GRAPH.index, cotangent)
    programs.assert_ran_only(text, backend)
    if backend != "xla":
        assert backend == "pallas_interpret" or "stablehlo.scatter" not in text
        if "attention" in op.function:
            names = programs.kernel_names(text, backend)
            assert "propagate" in names and not [each for each in names if "softmax" in each]


@pytest.mark.parametrize(
    ("name", "dtype", "kernels"),
    [
        ("mean-EH", "bfloat16", ["spmm_mean", "propagate", "row_bounds"]),
        ("softmax", "float32", ["softmax", "softmax_derivative", "softmax_open"]),
        ("max-E", "float32", ["spmm_max", "propagate"]),
        ("segment-min", "float16", ["spmm_min"]),
        ("edge_dot", "float32", ["sddmm", "spmm_sum"]),
        ("dot-all", "bfloat16", ["propagate"]),
        ("fused-sum-E", "float32", ["spmm_sum_matmul"]),
    ],
)
@programs.needs_pallas
def test_pallas_kernels_lower_for_cuda_without_a_gpu_or_a_warning(name, dtype, kernels):
    op = OPERATIONS[name]
    arrays, cotangent = op.draw(CUT, dtype=jax.numpy.dtype(dtype))
    function, arguments = op.bind(CUT, "pallas"), (arrays, CUT.index)
    if "kernel" not in arrays:
        function, arguments = with_gradients(function), (*arguments, cotangent)
    with warnings.catch_warnings(record=True, action="always") as caught:
        text = programs.lowered_text(function, *arguments, platform="cuda")
    assert [str(warning.message) for warning in caught] == []
    programs.assert_ran(text, "pallas")
    assert set(kernels) <= set(programs.kernel_names(text, "pallas"))


@pytest.mark.parametrize(("platform", "chosen"), [("cpu", "cpu"), ("cuda", "pallas"), ("tpu", "xla")])
def test_auto_chooses_by_the_target_platform_in_silence(platform, chosen):
    with warnings.catch_warnings(action="error"):
        programs.assert_ran(lower_sum("auto", platform), chosen)


@each_operation("max-E softmax gat-all gatv2-all dot-all fused-sum-E")
@pytest.mark.slow
def test_a_back_end_of_two_kernels_has_every_operation(op, monkeypatch):
    class Minimal(Backend):
        aggregate, edge_dot = Xla.aggregate, Xla.edge_dot

    monkeypatch.setattr(_backends, "select", lambda *arguments, **options: Minimal())
    jax.clear_caches()
    arrays, cotangent = op.draw(GRAPH)
    function = jax.jit(with_gradients(op.bind(GRAPH, "auto")))
    assert not programs.count_kernels(function.lower(arrays, GRAPH.index, cotangent).as_text(), "xla")
    assert_close(
        function(arrays, GRAPH.index, cotangent), expected_with_gradients(op, arrays, GRAPH, cotangent)
    )
    jax.clear_caches()


def test_available_backends():
    assert set(jgs.available_backends("cpu")) == {"xla", "cpu", "pallas_interpret"}
    assert ("pallas" in jgs.available_backends("cuda")) == programs.HAS_PALLAS
    assert "cpu" not in jgs.available_backends("cuda")
    assert ("pallas" in jgs.available_backends()) == (programs.HAS_PALLAS and jax.default_backend() == "gpu")


@pytest.mark.parametrize(
    ("name", "platform", "reason"),
    [
        ("triton", "rocm", "needs an NVIDIA GPU"),
        ("pallas", "cpu", "needs an NVIDIA GPU"),
        ("cpu", "cuda", "CPU only"),
    ],
)
def test_a_named_back_end_that_cannot_run_raises(name, platform, reason):
    with pytest.raises(RuntimeError, match=f"backend='{name}' cannot run on {platform}.*{reason}.*'auto'"):
        lower_sum(name, platform)


def test_without_the_library_auto_warns_once_and_is_right(monkeypatch):
    monkeypatch.setattr(cpu_library, "problem", lambda: "The library is hidden by this test.")
    _backends._warn_once.cache_clear()
    with (
        jax.default_device(jax.devices("cpu")[0]),
        warnings.catch_warnings(record=True, action="always") as caught,
    ):
        for name in ("max-E", "gatv2"):
            op = OPERATIONS[name]
            arrays, cotangent = op.draw(GRAPH)
            function = jax.jit(with_gradients(op.bind(GRAPH, "auto")))
            assert "jgs_cpu" not in function.lower(arrays, GRAPH.index, cotangent).as_text()
            assert_close(
                function(arrays, GRAPH.index, cotangent),
                expected_with_gradients(op, arrays, GRAPH, cotangent),
            )
    [warning] = caught
    assert "falls back to backend='xla'" in str(warning.message) and "hidden by this test" in str(
        warning.message
    )
    assert "cpu" not in jgs.available_backends("cpu")
    with pytest.raises(RuntimeError, match="hidden by this test"):
        lower_sum("cpu", "cpu")


def test_importing_jgs_loads_nothing_heavy_and_starts_no_back_end():
    script = """if True:
        import sys, jax, jgs
        heavy = ("flax", "triton", "jax_triton", "jax.experimental.pallas", "pallas_kernels", "pandas")
        assert not [name for name in heavy if name in sys.modules]
        jax.config.update("jax_num_cpu_devices", 3)  # raises once a back end has started
        assert len(jax.devices("cpu")) == 3
    """
    environment = os.environ | {"XLA_FLAGS": "", "JAX_PLATFORMS": "cpu"}
    subprocess.run([sys.executable, "-c", script], check=True, env=environment)


def test_the_package_exports_exactly_what_is_public():
    public = {
        name for name, value in vars(jgs).items() if not name.startswith("_") and not inspect.ismodule(value)
    }
    assert public == set(jgs.__all__)
    with pytest.raises(AttributeError, match="no_such_name"):
        jgs.no_such_name  # noqa: B018


@programs.needs_pallas
def test_the_largest_uint64_lowers_for_cuda():
    with jax.enable_x64():
        text = programs.lowered_text(
            lambda data, ids: jgs.segment_min(data, ids, 3, backend="pallas"),
            jax.ShapeDtypeStruct((99, 2), "uint64"),
            jax.ShapeDtypeStruct((99,), "int32"),
            platform="cuda",
        )
    assert "jgs_spmm_min_merge" in text


def test_available_backends_knows_its_platforms():
    assert jgs.available_backends("gpu") == jgs.available_backends("cuda")
    with pytest.raises(ValueError, match="Unknown platform 'cdua'"):
        jgs.available_backends("cdua")
