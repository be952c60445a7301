"""What a user is told when the compiled library cannot be used."""

import os
import subprocess
import sys

import pytest

from jgs._backends import library as cpu_library
from jgs._backends.cpu.backend import Cpu

cpu = Cpu()


@pytest.fixture
def unloaded(monkeypatch):
    monkeypatch.setattr(cpu_library, "_outcome", None)
    return monkeypatch


def test_a_missing_library_is_explained(unloaded):
    unloaded.delenv("JGS_CPU_LIBRARY", raising=False)
    unloaded.setattr(cpu_library, "FILE_NAME", "never_built.so")
    assert "without a working C++ compiler" in cpu.unavailable("cpu")
    with pytest.raises(RuntimeError, match="install GCC or Clang"):
        cpu_library.instruction_set()


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("JGS_CPU_LIBRARY", "no/such/file", "not a file"),
        ("JGS_CPU_LIBRARY", __file__, "cannot be loaded"),
        ("JGS_CPU_ISA", "sse", "JGS_CPU_ISA is 'sse'"),
    ],
    ids=["absent", "not a library", "unknown instruction set"],
)
def test_bad_settings_are_explained(unloaded, name, value, message):
    unloaded.setenv(name, value)
    assert message in cpu.unavailable("cpu")


@pytest.mark.parametrize(
    ("target", "value", "message"),
    [
        ("jaxlib.version.__version__", "0.9.9", "Upgrade jaxlib"),
        ("jgs._backends.library.ABI_VERSION", 0, "another version of jgs"),
    ],
)
def test_a_library_that_does_not_fit_is_refused(unloaded, target, value, message):
    unloaded.setattr(target, value)
    assert message in cpu.unavailable("cpu")


# The handlers report an FFI version that jaxlib refuses, as a later one will refuse theirs.
OUTDATED = """
import ctypes, jax, jaxlib.version, numpy as np
jaxlib.version.__version__ = "9.0.0"
import jgs
from jgs._backends import library

real = library._open(library._find()).jgs_cpu_aggregate
real.argtypes, real.restype = [ctypes.c_void_p], ctypes.c_void_p

@ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p)
def handler(frame):
    error = real(frame)
    extension = ctypes.c_void_p.from_address(frame + 8).value
    metadata = ctypes.c_void_p.from_address(extension + 24).value
    ctypes.c_int.from_address(metadata + 28).value = 0  # api_version.minor_version
    return error

capsule = jax.ffi.pycapsule(handler)
jax.ffi.pycapsule = lambda function: capsule
assert "cpu" not in jgs.available_backends("cpu")
print(jgs.segment_sum(np.float32([1, 2, 4]), np.int32([0, 0, 1]), 2).tolist())
"""


@pytest.mark.slow
def test_a_later_jaxlib_that_refuses_the_handlers_still_runs():
    environment = os.environ | {"JAX_PLATFORMS": "cpu"}
    done = subprocess.run([sys.executable, "-c", OUTDATED], env=environment, capture_output=True, text=True)
    assert done.stdout.strip() == "[3.0, 4.0]", done.stderr
    assert "9.0.0 does not take them" in done.stderr and "API version" in done.stderr


def test_other_platforms_are_refused():
    assert "CPU only" in cpu.unavailable("cuda")
