"""The registry of back ends, and the rule by which `auto` picks one."""

import functools
import importlib
import warnings
from typing import Any

import jax

from jgs._backends.base import Backend

# Each name's module in this package, and its class. Modules are imported on first use.
_REGISTRY = {
    "xla": "xla:Xla",
    "cpu": "cpu.backend:Cpu",
    "pallas": "gpu.pallas:Pallas",
    "pallas_interpret": "gpu.backend:Interpreted",
    "triton": "gpu.triton:Triton",
}

PLATFORMS = ("cpu", "cuda", "rocm", "tpu")

# What `auto` tries on each platform, in order, before it settles for XLA.
_PREFERRED = {"cpu": ("cpu",), "cuda": ("pallas", "triton")}

# The same on "cuda" for the operations that need no ordering of edges. Name a back end here only where
# `bench/run.py --suite scatter arrays` measures it faster than XLA. Elsewhere XLA runs them, in silence.
_PREFERRED_UNORDERED: dict[str, tuple[str, ...]] = {
    "gather_scatter": (),
    "scatter_add": (),
    "scatter": (),  # finds each element's last update, which is then read by "take_along_axis"
    "take_along_axis": ("triton",),  # on the shapes that `along_axis.take_pays` names
}


def names() -> tuple[str, ...]:
    return tuple(_REGISTRY)


@functools.cache
def load(name: str) -> Backend:
    module, _, class_name = _REGISTRY[name].partition(":")
    return getattr(importlib.import_module(f"{__name__}.{module}"), class_name)()


def check_name(name: object, *, atomic: bool = False) -> None:
    """Refuses what can be refused before the platform is known. `atomic` means the scatter family."""
    if not isinstance(name, str) or (name != "auto" and name not in _REGISTRY):
        raise ValueError(
            f"Unknown backend {name!r}. Use one of {', '.join(map(repr, ('auto', *_REGISTRY)))}."
        )
    if atomic and name == "cpu":
        raise ValueError(
            "backend='cpu' has no scatter kernels. Use backend='auto' or 'xla', or gather_segment_reduce."
        )


def select(name: str, platform: str, *, atomic: bool = False, operation: str = "gather_scatter") -> Backend:
    """The back end that runs on `platform`, which is known only once the program is lowered."""
    if name != "auto":
        if reason := load(name).unavailable(platform):
            raise RuntimeError(f"backend={name!r} cannot run on {platform}: {reason}")
        return load(name)
    if atomic:
        return _first_available(_PREFERRED_UNORDERED[operation] if platform == "cuda" else (), platform)
    backend = preferred(platform)
    if backend is load("xla") and platform in _PREFERRED:
        reasons = " ".join(f"{each}: {load(each).unavailable(platform)}" for each in _PREFERRED[platform])
        _warn_once(f"jgs falls back to backend='xla' on {platform}, which is slower. {reasons}")
    return backend


def select_for_messages(name: str, platform: str, caller: str = "jgs.propagate") -> Backend:
    """The same for `propagate` and the neighbour searches, whose kernels also need a compiler."""
    backend = select(name, platform)
    if name == "pallas_interpret" and platform != "cpu":  # Only a CPU has the stand-in for a GPU.
        return load("xla")
    if not (reason := backend.cannot_print()):
        return backend
    if name != "auto":
        raise RuntimeError(f"backend={name!r} cannot run a message on {platform}: {reason}")
    _warn_once(f"{caller} falls back to backend='xla' on {platform}, which is slower: {reason}")
    return load("xla")


def has_kernels(name: str) -> bool:
    """False for "xla", and for "auto" if that takes it on JAX's default platform."""
    return name != "xla" and (name != "auto" or preferred(default_platform()) is not load("xla"))


def for_symbolic_shapes(name: str) -> Backend:
    """The back end for shapes that `jax.export` leaves open. A kernel is built for known sizes."""
    if name not in ("auto", "xla"):
        raise ValueError(
            f"backend={name!r} needs known sizes, but a shape is symbolic. Use backend='xla' or 'auto', "
            "or export one program for each size."
        )
    return load("xla")


def preferred(platform: str) -> Backend:
    """What `auto` takes for edges with an ordering, without the warning."""
    return _first_available(_PREFERRED.get(platform, ()), platform)


def _first_available(candidates: tuple[str, ...], platform: str) -> Backend:
    return load(next((name for name in candidates if not load(name).unavailable(platform)), "xla"))


@functools.cache
def _warn_once(message: str) -> None:
    warnings.warn(message, RuntimeWarning, stacklevel=2)


def default_platform() -> str:
    """The platform of JAX's default back end, by the name that lowering uses for it."""
    platform = jax.default_backend()
    if platform != "gpu":
        return platform
    return "rocm" if "rocm" in jax.devices()[0].client.platform_version.lower() else "cuda"


def as_platform(platform: Any) -> str:
    """A user's name for a platform, as lowering knows it."""
    if platform == "gpu":
        return "rocm" if default_platform() == "rocm" else "cuda"
    if platform not in PLATFORMS:
        raise ValueError(f"Unknown platform {platform!r}. Use one of {', '.join(map(repr, PLATFORMS))}.")
    return platform


def available_backends(platform: str | None = None) -> tuple[str, ...]:
    """The values of `backend=`, besides "auto", that can run on a platform.

    Args:
        platform: "cpu", "cuda" (or "gpu"), "rocm" or "tpu"; by default that of JAX's default back end.

    >>> "xla" in jgs.available_backends()
    True
    """
    platform = default_platform() if platform is None else as_platform(platform)
    return tuple(name for name in _REGISTRY if load(name).unavailable(platform) is None)
