"""The `backend` fixture of the functions that have no `cpu` kernel."""

import programs
import pytest


@pytest.fixture
def backend(backend):
    if backend == "cpu":
        pytest.skip("backend='cpu' has no scatter kernels")
    return backend


def assert_runs(kernel, backend, function, *arguments):
    """That `function` launches `backend`'s "scatter" or "take" kernel; on `xla`, none."""
    text = programs.lowered_text(function, *arguments)
    if backend == "xla":
        assert not programs.count_kernels(text, "xla")
    else:
        assert any(name.startswith(kernel) for name in programs.kernel_names(text, backend))
