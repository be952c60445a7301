"""The `backend` fixture of the functions that have no `cpu` kernel, with Triton interpreted if need be."""

import contextlib

import jax
import programs
import pytest

from jgs import _backends

_launched = []  # for each open Triton interpreter, the names of the kernels that it ran


@pytest.fixture
def backend(request):
    name, on_cpu = request.param, _backends.default_platform() == "cpu"
    if name == "cpu":
        pytest.skip("backend='cpu' has no scatter kernels")
    if name == "pallas" and on_cpu:
        pytest.skip("backend='pallas' needs an NVIDIA GPU")
    with contextlib.ExitStack() as stack:
        if name == "pallas_interpret":
            stack.enter_context(jax.default_device(jax.devices("cpu")[0]))
        elif name == "triton" and on_cpu:
            import triton_rig

            if not triton_rig.CAN_INTERPRET:
                pytest.skip("backend='triton' needs an NVIDIA GPU, or the interpreter of Triton 3.9")
            _launched.append(stack.enter_context(triton_rig.interpreted()))
            stack.callback(_launched.pop)
        yield name


def triton_is_interpreted():
    return bool(_launched)


def assert_runs(kernel, backend, function, *arguments):
    """That `function` launches `backend`'s "scatter" or "take" kernel; on `xla`, none."""
    text = programs.lowered_text(function, *arguments)
    if backend == "xla":
        assert not programs.count_kernels(text, "xla") and f"jgs_{kernel}/pallas_call" not in text
    elif triton_is_interpreted():
        _launched[-1].clear()
        jax.block_until_ready(jax.jit(function)(*arguments))
        assert any(name.startswith(f"jgs_triton_{kernel}") for name in _launched[-1])
    else:
        name = {"scatter": "scatter_add"}.get(kernel, kernel)
        assert (f"jgs_triton_{name}" if backend == "triton" else f"jgs_{name}/pallas_call") in text
