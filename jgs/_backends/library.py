"""Finds the C++ library, checks that it fits this jaxlib, and registers its handlers with XLA.

It has the fixed CPU kernels, and the launchers of printed kernels on every platform.
"""

import ctypes
import importlib.metadata
import os
import threading
from pathlib import Path
from typing import Any

import jax
import jaxlib.version

from jgs._backends.requirements import release
from jgs._compiler import build

FILE_NAME = "libjgs_cpu.so"
ABI_VERSION = 6  # jgs_abi_version in csrc/library.cc
TARGETS = (
    "jgs_cpu_aggregate",
    "jgs_cpu_edge_dot",
    "jgs_cpu_softmax",
    "jgs_cpu_sum_unsorted",
    "jgs_cpu_bucket_count",
    "jgs_cpu_bucket_fill",
    "jgs_cpu_order",
    "jgs_cpu_row_bounds",
)
# These run printed kernels. Each has its platform, and its handlers for the stages before it runs.
PRINTED_TARGETS = {
    "jgs_cpu_propagate": ("cpu", {"instantiate": "jgs_instantiate_for_host"}),
    "jgs_cpu_launch": ("cpu", {"instantiate": "jgs_instantiate_for_host"}),
    "jgs_host_launch": ("cpu", {"instantiate": "jgs_instantiate_for_host"}),
    "jgs_cuda_launch": (
        "CUDA",
        {"instantiate": "jgs_instantiate_for_gpu", "initialize": "jgs_cuda_initialize"},
    ),
}
INSTRUCTION_SETS = ("portable", "avx2", "avx512")
# Up to this release, jaxlib accepts the FFI version of every earlier one that jgs supports.
_NEWEST_KNOWN_JAXLIB = (0, 12, 2)

_REINSTALL = "run `pip install --force-reinstall --no-deps --no-cache-dir .` in a checkout of jgs"
_lock = threading.Lock()
_outcome: ctypes.CDLL | str | None = None


class _Unusable(Exception):
    """Carries the reason why the library cannot be used, with the remedy."""


def problem() -> str | None:
    """Why the kernels cannot run, with the remedy; None once they are registered."""
    outcome = _load_once()
    return outcome if isinstance(outcome, str) else None


def load() -> ctypes.CDLL:
    """The library, with its handlers registered."""
    outcome = _load_once()
    if isinstance(outcome, str):
        raise RuntimeError(outcome)
    return outcome


def register_early() -> None:
    """Lets a saved program run after `import jgs`. It starts no JAX back end, and keeps no failure."""
    global _outcome
    if release(jaxlib.version.__version__) <= _NEWEST_KNOWN_JAXLIB and problem():
        _outcome = None


def instruction_set() -> str:
    """Which of `INSTRUCTION_SETS` the kernels use: the best on this machine, up to `JGS_CPU_ISA`."""
    return _text(load(), "jgs_instruction_set")


def _load_once() -> ctypes.CDLL | str:
    global _outcome
    with _lock:
        if _outcome is None:
            try:
                _outcome = _register(_open(_find()))
            except _Unusable as reason:
                _outcome = str(reason)
        return _outcome


def _register(library: ctypes.CDLL) -> ctypes.CDLL:
    """XLA accepts an FFI version for at least 12 months, and its headers do not say which are left.

    So an unknown jaxlib has to be asked. JAX holds back what is registered before its CPU back end starts,
    and a refusal would then stop that back end. Once it runs, a refusal is an exception here.
    """
    built, installed = _text(library, "jgs_jaxlib_version"), jaxlib.version.__version__
    try:
        if release(installed) > max(release(built), _NEWEST_KNOWN_JAXLIB):
            jax.devices("cpu")
        for target in TARGETS:
            jax.ffi.register_ffi_target(target, jax.ffi.pycapsule(getattr(library, target)), platform="cpu")
        for target, (platform, stages) in PRINTED_TARGETS.items():
            handlers = {
                stage: jax.ffi.pycapsule(getattr(library, name))
                for stage, name in (stages | {"execute": target}).items()
            }
            jax.ffi.register_ffi_target(target, handlers, platform=platform)
    except RuntimeError as error:
        raise _Unusable(
            f"The kernels were built against jaxlib {built}, and {installed} does not take them ({error}). "
            "Upgrade jgs, or build them against this jaxlib: in a checkout of jgs, run `pip install "
            "scikit-build-core cmake ninja && pip install --no-build-isolation --force-reinstall --no-deps .`"
        ) from error
    library.jgs_set_builder(_build_printed)
    return library


# C++ reads a failure's text after the call has returned.
_failures: dict[bytes, bytes] = {}


@ctypes.CFUNCTYPE(
    ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.POINTER(ctypes.c_char_p)
)
def _build_printed(source: int, size: int, target: int, message: Any) -> int | None:
    """`Builder` in csrc/printed.cc. XLA calls it, on any thread."""
    try:
        return build.machine_code(ctypes.string_at(source, size).decode(), target, instruction_set())
    except BaseException as error:  # Nothing can be raised through C++, not even an interrupt.
        text = f"jgs cannot build a printed kernel: {error!r}".encode()
        message[0] = _failures.setdefault(text, text)
        return None


def _find() -> Path:
    if override := os.environ.get("JGS_CPU_LIBRARY"):
        if not Path(override).is_file():
            raise _Unusable(f"JGS_CPU_LIBRARY is {override!r}, which is not a file. Correct it or unset it.")
        return Path(override).resolve()
    if (beside := Path(__file__).parents[1] / FILE_NAME).is_file():
        return beside.resolve()
    # In an editable install, or when a checkout shadows an install, the library is elsewhere.
    for distribution in importlib.metadata.distributions(name="jgs"):
        if (installed := Path(str(distribution.locate_file(f"jgs/{FILE_NAME}")))).is_file():
            return installed.resolve()
    raise _Unusable(
        "The C++ kernels were not built: jgs was installed without a working C++ compiler, or is run from a "
        f"checkout that was never installed. On Linux or macOS, install GCC or Clang and {_REINSTALL}."
    )


def _open(path: Path) -> ctypes.CDLL:
    if (cap := os.environ.get("JGS_CPU_ISA")) and cap not in INSTRUCTION_SETS:
        raise _Unusable(f"JGS_CPU_ISA is {cap!r}. Set it to one of {INSTRUCTION_SETS}, or unset it.")
    try:
        library = ctypes.CDLL(str(path))
        abi_version = library.jgs_abi_version()
    except (OSError, AttributeError) as error:
        raise _Unusable(f"{path} cannot be loaded ({error}). To rebuild it, {_REINSTALL}.") from error
    if abi_version != ABI_VERSION:
        raise _Unusable(f"{path} was built for another version of jgs. To rebuild it, {_REINSTALL}.")
    # Registering a handler that was built on newer headers would stop JAX's whole CPU back end.
    built, installed = _text(library, "jgs_jaxlib_version"), jaxlib.version.__version__
    if release(installed) < release(built):
        raise _Unusable(
            f"{path} was built against jaxlib {built}, but the older {installed} is installed. "
            f"Upgrade jaxlib, or {_REINSTALL}."
        )
    return library


def _text(library: ctypes.CDLL, name: str) -> str:
    function = getattr(library, name)
    function.restype = ctypes.c_char_p
    return str(function().decode())
