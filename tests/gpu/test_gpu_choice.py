"""When `auto` takes the Triton kernels, and what is said when they cannot run."""

import os
import subprocess
import sys
import types
import warnings

import jax
import programs
import pytest
import sample_graphs
from operations import OPERATIONS, assert_close, expected_with_gradients, with_gradients

import jgs
from jgs import _backends
from jgs._backends.gpu import pallas, triton

backend = _backends.load("triton")
CUT = sample_graphs.with_rows([0, 70, 3, 0, 33, 1], size=(7, 6, 121))
OP = OPERATIONS["sum-E"]
ARRAYS, COTANGENT = OP.draw(CUT, H=1, D=2)
KERNELS = ("spmm_sum", "spmm_sum_merge", "propagate", "row_bounds")


def forget_choices():
    triton._installation_problem.cache_clear()
    pallas._try_lowering.cache_clear()
    _backends._warn_once.cache_clear()
    jax.clear_caches()


@pytest.fixture
def without_pallas(monkeypatch):
    """As on a JAX that has dropped Pallas' Triton lowering."""
    monkeypatch.setitem(sys.modules, "jax.experimental.pallas.triton", None)
    forget_choices()
    yield
    forget_choices()


def lower_for_cuda(name):
    function = with_gradients(OP.bind(CUT, name))
    return programs.lowered_text(function, ARRAYS, CUT.index, COTANGENT, platform="cuda")


def assert_only_triton(text):
    assert set(KERNELS) <= set(programs.kernel_names(text, "triton"))
    assert "pallas_call" not in text and "custom_call @triton_kernel_call" in text


def test_auto_lowers_to_triton_without_pallas(without_pallas):
    if reason := backend.unavailable("cuda"):
        pytest.skip(reason)
    with warnings.catch_warnings(action="error", category=RuntimeWarning):
        text = lower_for_cuda("auto")
    assert_only_triton(text)
    programs.assert_ran(text, "triton")


@pytest.mark.skipif(jax.default_backend() != "gpu", reason="needs an NVIDIA GPU")
def test_auto_runs_triton_on_the_gpu_without_pallas(without_pallas):
    pytest.importorskip("jax_triton")
    lowered = jax.jit(with_gradients(OP.bind(CUT, "auto"))).lower(ARRAYS, CUT.index, COTANGENT)
    assert_only_triton(lowered.as_text(debug_info=True))
    assert_close(
        lowered.compile()(ARRAYS, CUT.index, COTANGENT), expected_with_gradients(OP, ARRAYS, CUT, COTANGENT)
    )


@programs.needs_pallas
def test_auto_picks_triton_after_pallas(monkeypatch):
    """The choice alone, which needs neither jax-triton nor a CUDA plugin."""
    monkeypatch.setattr(triton, "_installation_problem", lambda: None)
    assert _backends.select("auto", "cuda") is _backends.load("pallas")
    monkeypatch.setitem(sys.modules, "jax.experimental.pallas.triton", None)
    assert _backends.select("auto", "cuda") is backend


@programs.needs_pallas
def test_auto_passes_over_pallas_on_a_gpu_that_it_cannot_lower_for(monkeypatch):
    """JAX 0.11.0 and 0.11.1 raise this on most RTX cards."""

    def refuse(*arguments):
        raise RuntimeError("No supported GPU devices found")

    monkeypatch.setattr(triton, "_installation_problem", lambda: None)
    monkeypatch.setattr("pallas_kernels.routes.pallas.Pallas.run", refuse)
    pallas._try_lowering.cache_clear()
    try:
        assert _backends.select("auto", "cuda") is backend
        with pytest.raises(RuntimeError, match=r"cannot lower for this GPU \(No supported GPU.*'triton'"):
            _backends.select("pallas", "cuda")
    finally:
        pallas._try_lowering.cache_clear()


def test_without_either_auto_warns_of_both(without_pallas, monkeypatch):
    monkeypatch.setitem(sys.modules, "triton", None)
    with pytest.warns(RuntimeWarning, match="pallas: .*no Pallas Triton lowering.*triton: Triton cannot be"):
        programs.assert_ran(lower_for_cuda("auto"), "xla")


@pytest.fixture
def install(monkeypatch):
    """Stands in for the packages, in given versions. None is a package that is missing."""

    def install(jax_version, jax_triton, triton_version, has_plugin=True):
        for module, version in {"jax_triton": jax_triton, "triton": triton_version}.items():
            monkeypatch.setitem(sys.modules, module, version and types.SimpleNamespace(__version__=version))
        plugin = types.SimpleNamespace(**{"TritonKernel": object} if has_plugin else {})
        monkeypatch.setitem(sys.modules, "jaxlib.gpu_triton", plugin)
        monkeypatch.setattr(jax, "__version__", jax_version)
        triton._installation_problem.cache_clear()

    yield install
    triton._installation_problem.cache_clear()


@pytest.mark.parametrize(
    ("versions", "reason"),
    [
        (("0.11.2", "0.3.1", None), "Triton cannot be imported"),
        (("0.11.2", None, "3.6.0"), "jax-triton cannot be imported"),
        (("0.11.2", "0.3.0", "3.6.0"), "jgs needs jax-triton 0.3.1 or later, not 0.3.0"),
        (("0.11.2", "0.3.1", "3.5.1"), "jgs needs Triton 3.6 or later, not 3.5.1"),
        (("0.11.2", "0.4.1", "3.6.0"), "jax-triton 0.4.1 needs Triton 3.7 or later, not 3.6.0"),
        (("0.10.2", "0.4.1", "3.9.0"), "jax-triton 0.4.1 needs JAX 0.11 or later, not 0.10.2"),
        (("0.12.1", "0.4.1", "3.9.0", False), "needs JAX's CUDA plugin"),
    ],
)
def test_a_combination_that_cannot_work_names_one_that_does(install, versions, reason):
    install(*versions)
    with pytest.raises(RuntimeError, match=f"{reason}.*JAX 0.11.2.*jax-triton 0.3.1 and Triton 3.6.0"):
        lower_for_cuda("triton")
    assert "triton" not in jgs.available_backends("cuda")


@pytest.mark.parametrize("versions", [("0.11.2", "0.3.1", "3.6.0"), ("0.12.1", "0.4.1", "3.10.0+git1a2b")])
def test_working_combinations_are_available_for_nvidia_gpus_only(install, versions):
    install(*versions)
    assert "triton" in jgs.available_backends("cuda")
    assert "needs an NVIDIA GPU" in backend.unavailable("cpu")


def test_the_kernels_import_nothing_of_pallas():
    pytest.importorskip("triton")
    script = """if True:
        import sys, jgs._backends.gpu.triton, pallas_kernels.routes.triton
        assert not [name for name in sys.modules if name.startswith("jax.experimental.pallas")]
    """
    subprocess.run([sys.executable, "-c", script], check=True, env=os.environ | {"JAX_PLATFORMS": "cpu"})


@pytest.mark.parametrize("before", [None, "/cache"])
def test_importing_jax_triton_leaves_the_cache_setting_alone(before, install, monkeypatch, tmp_path):
    install("0.11.2", "0.3.1", "3.6.0")
    source = "import os\nos.environ['TRITON_CACHE_DIR'] = ''\n__version__ = '0.3.1'\n"
    (tmp_path / "jax_triton.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "jax_triton")
    monkeypatch.setenv("TRITON_CACHE_DIR", before or "")
    if before is None:
        monkeypatch.delenv("TRITON_CACHE_DIR")
    assert backend.unavailable("cuda") is None
    assert sys.modules["jax_triton"].__file__ == str(tmp_path / "jax_triton.py")
    assert os.environ.get("TRITON_CACHE_DIR") == before


@programs.needs_pallas
@pytest.mark.skipif(jax.default_backend() != "gpu", reason="needs an NVIDIA GPU")
def test_pallas_is_available_while_the_default_device_is_a_cpu():
    pallas._try_lowering.cache_clear()
    with jax.default_device(jax.devices("cpu")[0]):
        assert "pallas" in jgs.available_backends("cuda")
