"""What a user is told when the compiled library cannot be used."""

import pytest

from jgs._backends.cpu import library as cpu_library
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
        ("jgs._backends.cpu.library.ABI_VERSION", 0, "another version of jgs"),
    ],
)
def test_a_library_that_does_not_fit_is_refused(unloaded, target, value, message):
    unloaded.setattr(target, value)
    assert message in cpu.unavailable("cpu")


def test_other_platforms_are_refused():
    assert "CPU only" in cpu.unavailable("cuda")
