"""`python -m jgs`: versions, devices, and which back ends can run here."""

import argparse
import collections
import contextlib
import importlib.metadata
import platform
from collections.abc import Iterator, Sequence

import jax

import jgs
from jgs import _backends
from jgs._backends import library

_PACKAGES = (
    "jax",
    "jaxlib",
    "jax-cuda12-plugin",
    "jax-cuda13-plugin",
    "flax",
    "jax-triton",
    "triton",
    "cuda-bindings",
)


def main(argv: Sequence[str] | None = None) -> None:
    description = "Prints versions, devices, and which of jgs's back ends can run here."
    argparse.ArgumentParser(prog="python -m jgs", description=description).parse_args(argv)
    for label, text in _facts():
        print(f"{label:<22}{text}".rstrip())


def _facts() -> Iterator[tuple[str, str]]:
    yield "jgs", jgs.__version__
    yield "Python", f"{platform.python_version()} on {platform.system()} {platform.machine()}"
    for package in _PACKAGES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            yield package, importlib.metadata.version(package)
    try:
        kinds = collections.Counter(device.device_kind for device in jax.devices())
    except RuntimeError as error:
        raise SystemExit(f"JAX cannot start its back end: {error}") from None
    yield "devices", ", ".join(f"{count} x {kind}" for kind, count in kinds.items())
    yield "CPU instruction set", "none" if library.problem() else library.instruction_set()
    target = _backends.default_platform()
    yield f"back ends on {target}", ""
    for name in _backends.names():
        reason = _backends.load(name).unavailable(target)
        yield f"  {name}", f"unavailable: {reason}" if reason else "available"
    backend = _backends.preferred(target)
    reason = backend.cannot_print() if backend.target else "the back end is xla"
    yield "printed kernels", f"unavailable: {reason}" if reason else "available"


if __name__ == "__main__":
    main()
