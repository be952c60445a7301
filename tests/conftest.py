"""Settings and fixtures for the whole suite."""

import contextlib
import os

# Eight virtual CPU devices for the sharding tests; several test processes can share one GPU.
os.environ["XLA_FLAGS"] = f"--xla_force_host_platform_device_count=8 {os.environ.get('XLA_FLAGS', '')}"
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
os.environ.setdefault("JGS_KERNEL_CACHE", "")

import jax
import programs
import pytest

from jgs import _backends
from jgs._fuse import costs

ON_GPU = jax.default_backend() == "gpu"
if not ON_GPU:
    # Compiling is nearly all of the suite's time, in the processes that tests start too.
    jax.config.update("jax_disable_most_optimizations", True)
    os.environ["JAX_DISABLE_MOST_OPTIMIZATIONS"] = "1"
jax.config.update("jax_default_matmul_precision", "highest")


def pytest_addoption(parser):
    parser.addoption("--backends", help="comma-separated back ends for the tests that run on each one")
    parser.addoption("--thorough", action="store_true", help="run tests marked thorough on every back end")
    parser.addoption("--slow", action="store_true", help="run the tests that take the longest")
    parser.addoption("--exhaustive", action="store_true", help="run every transform on every operation")


def pytest_configure(config):
    for marker in (
        "thorough: runs on the compiled kernels, and in the interpreters and on xla only with --thorough",
        "thorough_on_xla: always runs on xla, which has code of its own for what is tested",
        "slow: runs only with --slow, as in CI",
        "exhaustive: runs only with --exhaustive",
    ):
        config.addinivalue_line("markers", marker)


def pytest_collection_modifyitems(config, items):
    def is_left_out(item):
        if any(
            item.get_closest_marker(name) and not config.getoption(name) for name in ("slow", "exhaustive")
        ):
            return True
        backend = item.callspec.params.get("backend") if hasattr(item, "callspec") else None
        # In tests/core, Pallas' interpreter would take a third of the time.
        is_asked_for = any(config.getoption(name) for name in ("backends", "slow", "thorough"))
        if backend == "pallas_interpret" and item.path.parent.name == "core" and not is_asked_for:
            return True
        if config.getoption("thorough") or not item.get_closest_marker("thorough"):
            return False
        return (
            backend == "pallas_interpret"
            or (backend == "triton" and not ON_GPU)
            or (backend == "xla" and not item.get_closest_marker("thorough_on_xla"))
        )

    for item in items:
        values = item.callspec.params.values() if hasattr(item, "callspec") else ()
        if any(isinstance(value, str) and value == "pallas" for value in values):
            item.add_marker(programs.needs_pallas)
    config.hook.pytest_deselected(items=[item for item in items if is_left_out(item)])
    items[:] = [item for item in items if not is_left_out(item)]


def pytest_generate_tests(metafunc):
    if "backend" in metafunc.fixturenames and not any(
        "backend" in marker.args[0] for marker in metafunc.definition.iter_markers("parametrize")
    ):
        chosen = metafunc.config.getoption("backends")
        metafunc.parametrize("backend", chosen.split(",") if chosen else _backends.names(), indirect=True)


@pytest.fixture
def backend(request):
    """Each registered back end, with its device as the default. Without a GPU, Triton is interpreted."""
    name = request.param
    platform = "cpu" if name in ("cpu", "pallas_interpret") else _backends.default_platform()
    with contextlib.ExitStack() as stack:
        stack.enter_context(jax.default_device(jax.devices(platform)[0]))
        if platform == "cpu" and name == "pallas":
            pytest.skip("backend='pallas' needs an NVIDIA GPU")
        if platform == "cpu" and name == "triton":
            import triton_rig

            if not triton_rig.CAN_INTERPRET:
                pytest.skip("backend='triton' needs an NVIDIA GPU, or the interpreter of Triton 3.9")
            stack.enter_context(triton_rig.interpreted())
        yield name


@pytest.fixture
def on_cpu():
    with jax.default_device(jax.devices("cpu")[0]):
        yield


@pytest.fixture
def small_graphs_are_fused(monkeypatch):
    """On a GPU, `fuse` would leave a test's graph alone."""
    monkeypatch.delitem(costs.COSTS, "cuda")


@pytest.fixture
def strict_promotion():
    with jax.numpy_dtype_promotion("strict"):
        yield
