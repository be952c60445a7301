"""Compiles printed source in the background, with NVRTC for a GPU and the system's compiler for the host.

Lowering only starts a kernel's build, so all kernels of a program compile at once, and beside XLA. The
program holds the source. When XLA loads it, in any process, `csrc/printed.cc` asks `machine_code`.
"""

import concurrent.futures
import ctypes
import functools
import hashlib
import os
import platform
import re
import shlex
import shutil
import subprocess
import tempfile
import threading
from pathlib import Path
from typing import Any, NamedTuple

import jax

INCLUDE = Path(__file__).with_name("include")
HOST, FIRST_GPU = 0, 1  # csrc/printed.h has the same. Any other target is a compute capability, such as 90.

_COMMON_FLAGS = "-std=c++17 -shared -fPIC -w -ffp-contract=off -fwrapv -fno-strict-aliasing"
_FAST_FLAGS = "-O2 -fopenmp-simd -fno-math-errno -fno-trapping-math"
# These passes turn a chain of selections, as in `softplus`, into a form that GCC cannot vectorise.
_GCC_FLAGS = "-fno-tree-pre -fno-thread-jumps"
_AVX2 = "-mavx2 -mfma -mf16c"
_INSTRUCTION_SETS = {
    "portable": "",
    "avx2": _AVX2,
    "avx512": f"{_AVX2} -mavx512f -mavx512vl -mavx512bw -mavx512dq -mprefer-vector-width=512",
}
_CUDA_FLAGS = ["-std=c++17", "-fmad=false", "-default-device", "-w"]

_lock = threading.Lock()
_builds: dict[tuple[str, int], concurrent.futures.Future[Any]] = {}
_pool = concurrent.futures.ThreadPoolExecutor(os.cpu_count(), "jgs_compile")


class Unavailable(RuntimeError):
    """Says what is missing for a build, with the remedy."""


class Source(NamedTuple):
    """What a program holds of a kernel. It has no comments, so equal kernels from other lines are one."""

    key: str
    source: str

    @staticmethod
    def of(text: str) -> "Source":
        code = re.sub(r"(?m)^ *(//.*\n)?", "", text)
        return Source(_digest(code), code)


def _digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:32]


def start(text: str, target: int, instruction_set: str) -> Source:
    """Begins to build `text`, unless that has been done, and leaves it in the cache for people to read."""
    from pallas_kernels import cache

    code = Source.of(text)
    cache.write(f"jgs_message-{code.key}.{'cc' if 'cpu.h' in code.source else 'cu'}", text.encode())
    for each in gpu_targets() if target == FIRST_GPU else [target]:
        _build(code.source, each, instruction_set)
    return code


def machine_code(source: str, target: int, instruction_set: str) -> int:
    """The address of `jgs_entry` for the host, and of a cubin for a GPU. Either is never freed."""
    if target == FIRST_GPU and not gpu_targets():  # A program is being compiled for another machine.
        return ctypes.addressof(_NOTHING)
    built = _build(source, gpu_targets()[0] if target == FIRST_GPU else target, instruction_set).result()
    return ctypes.addressof(built)


_NOTHING = ctypes.c_char()


def gpu_targets() -> list[int]:
    capabilities = (getattr(device, "compute_capability", None) for device in jax.local_devices())
    return list(dict.fromkeys(int(each.replace(".", "")) for each in capabilities if each))


def _build(source: str, target: int, instruction_set: str) -> concurrent.futures.Future[Any]:
    with _lock:
        known = _builds.get((source, target))
        if known is None or (known.done() and known.exception()):
            if target == HOST:
                optimizes = not jax.config.read("jax_disable_most_optimizations")
                flags = f"{_COMMON_FLAGS} {_FAST_FLAGS * optimizes} {_INSTRUCTION_SETS[instruction_set]}"
                known = _pool.submit(_load_library, source, flags.split())
            else:
                known = _pool.submit(lambda: ctypes.create_string_buffer(cubin(source, target)))
            _builds[source, target] = known
        return known


@functools.cache
def _headers() -> str:
    return _digest(*(path.read_bytes() for path in sorted(INCLUDE.glob("*.h"))))


def _cached(suffix: str, identity: tuple[object, ...], make: Any) -> bytes:
    """A file starts with the digest of the rest, since loading damaged machine code could crash."""
    from pallas_kernels import cache

    name = f"jgs_message-{_digest(_headers(), *identity)}.{suffix}"
    held = cache.read(name)
    if hashlib.sha256(held[32:]).digest() == held[:32]:
        return held[32:]
    built = make()
    cache.write(name, hashlib.sha256(built).digest() + built)
    return built


# The host.


def _run(command: list[str], text: str = "") -> str:
    done = subprocess.run(command, input=text, capture_output=True, text=True, errors="replace", check=False)
    if done.returncode:
        raise RuntimeError(f"`{shlex.join(command)}` failed: {done.stderr[:4000]}")
    return done.stdout


def _compiler() -> list[str]:
    named = shlex.split(os.environ.get("CXX", ""))
    for command in [named] if named else [["c++"], ["g++"], ["clang++"]]:
        if path := shutil.which(command[0]):
            return [path, *command[1:]]
    cause = f"CXX is {os.environ['CXX']!r}, which was not found" if named else "none was found"
    raise Unavailable(
        f"messages need a C++ compiler at run time, and {cause}. Install GCC or Clang, or set CXX to one."
    )


@functools.cache
def _version(*command: str) -> str:
    return _run([*command, "--version"])


def _load_library(source: str, flags: list[str]) -> Any:
    compiler = _compiler()
    flags = flags + _GCC_FLAGS.split() * ("Free Software Foundation" in _version(*compiler))
    with tempfile.TemporaryDirectory(prefix="jgs-") as folder:
        # Its name is new each time, since the loader takes a path that it has seen for the same library.
        path = Path(folder, f"{_digest(source, folder)}.so")

        def make() -> bytes:
            _run([*compiler, *flags, "-I", str(INCLUDE), "-x", "c++", "-", "-o", str(path)], source)
            return path.read_bytes()

        path.write_bytes(
            _cached("host", (source, flags, compiler, _version(*compiler), platform.platform()), make)
        )
        return ctypes.c_char.in_dll(ctypes.CDLL(str(path)), "jgs_entry")


@functools.cache
def host_problem() -> str | None:
    """Why nothing can be built for the host, with the remedy; None if it can."""
    try:
        _load_library('extern "C" { int jgs_entry = 1; }', _COMMON_FLAGS.split())
    except Unavailable as error:
        return str(error)
    except (RuntimeError, OSError) as error:
        return (
            f"messages need a C++ compiler at run time, and building a trial failed ({error}). "
            "Set CXX to a working GCC or Clang, and TMPDIR to a folder from which programs may run."
        )
    return None


# The GPU.


def _nvrtc(function: str, *arguments: Any) -> Any:
    try:
        from cuda.bindings import nvrtc

        status, *results = getattr(nvrtc, f"nvrtc{function}")(*arguments)
    except (ImportError, RuntimeError, OSError) as error:
        raise Unavailable(
            f"messages need NVRTC, which cannot be loaded ({error}). "
            "Install jgs with its extra cuda13 or cuda12."
        ) from error
    if status:
        raise RuntimeError(f"nvrtc{function} failed with {status.name}.")
    return results


def gpu_problem() -> str | None:
    """Why nothing can be built for this machine's GPUs, with the remedy; None if it can."""
    try:
        [known] = _nvrtc("GetSupportedArchs")
    except Unavailable as error:
        return str(error)
    if unknown := [each for each in gpu_targets() if each not in known]:
        return f"this NVRTC cannot compile for sm_{unknown[0]}. Upgrade it, or use jgs's extra cuda13."
    return None


def cubin(source: str, capability: int) -> bytes:
    flags = [*_CUDA_FLAGS, f"-arch=sm_{capability}"]

    def fetch(program: Any, what: str) -> bytes:
        [size] = _nvrtc(f"Get{what}Size", program)
        _nvrtc(f"Get{what}", program, found := bytearray(size))
        return bytes(found)

    def make() -> bytes:
        [program] = _nvrtc("CreateProgram", source.encode(), b"message.cu", 0, [], [])
        options = [os.fsencode(each) for each in (*flags, f"-I{INCLUDE}")]
        try:
            _nvrtc("CompileProgram", program, len(options), options)
            return fetch(program, "CUBIN")
        except RuntimeError as error:
            raise RuntimeError(
                f"{error} {fetch(program, 'ProgramLog').decode(errors='replace')[:4000]}"
            ) from None
        finally:
            _nvrtc("DestroyProgram", program)

    return _cached("cubin", (source, flags, _nvrtc("Version")), make)
