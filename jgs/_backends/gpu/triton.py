"""The GPU kernels as generated Triton source, where Triton and jax-triton are installed and fit this JAX."""

import functools
import importlib
import os
from types import ModuleType

import jax
from jax import Array

from jgs._backends.gpu.backend import Gpu
from jgs._backends.requirements import folding_constants, outdated_gpu, release
from pallas_kernels.routes.base import Route
from pallas_kernels.scatter.tiling import for_take_in_tile

# From which release of jax-triton on, which package must be at least which version.
_OLDEST = (
    ("0", "jax-triton", "0.3.1"),
    ("0", "Triton", "3.6"),
    ("0.4", "Triton", "3.7"),
    ("0.4", "JAX", "0.11"),
)
_CACHE_VARIABLE = "TRITON_CACHE_DIR"
_REMEDY = (
    "Install jgs with its extra cuda13 or cuda12. A combination that works is JAX 0.11.2 with its CUDA "
    "plugin, jax-triton 0.3.1 and Triton 3.6.0."
)


class Triton(Gpu):
    @property
    def route(self) -> Route:
        from pallas_kernels.routes.triton import Triton

        return Triton()

    def unavailable(self, platform: str) -> str | None:
        if platform != "cuda":
            return "it needs an NVIDIA GPU. Use backend='auto'."
        if reason := outdated_gpu() or folding_constants():
            return reason
        problem = _installation_problem()
        return problem and f"{problem} {_REMEDY}"

    def _take_along_middle(self, x: Array, indices: Array) -> Array:
        from pallas_kernels.scatter import take_in_tile

        # An index that stands for a whole row gives wide loads as it is.
        tile = indices.shape[2] >= x.shape[2] and for_take_in_tile(x.shape[1], *indices.shape[1:])
        return take_in_tile.take(x, indices, tile) if tile else super()._take_along_middle(x, indices)


@functools.cache
def _installation_problem() -> str | None:
    versions = {"JAX": jax.__version__}
    for package, module in (("Triton", "triton"), ("jax-triton", "jax_triton")):
        try:
            versions[package] = _import(module).__version__
        except Exception as error:  # a release for another JAX or Python can fail in any way
            return f"{package} cannot be imported ({type(error).__name__}: {error})."
    for since, package, oldest in _OLDEST:
        applies = release(versions["jax-triton"]) >= release(since)
        if applies and release(versions[package]) < release(oldest):
            who = "jgs" if since == "0" else f"jax-triton {versions['jax-triton']}"
            return f"{who} needs {package} {oldest} or later, not {versions[package]}."
    if not hasattr(importlib.import_module("jaxlib.gpu_triton"), "TritonKernel"):
        return "jax-triton needs JAX's CUDA plugin, which is not installed."
    return None


def _import(name: str) -> ModuleType:
    """jax-triton 0.3 empties `TRITON_CACHE_DIR` when it is imported, which breaks `torch.compile`."""
    before = os.environ.get(_CACHE_VARIABLE)
    try:
        return importlib.import_module(name)
    finally:
        os.environ.pop(_CACHE_VARIABLE, None)
        if before is not None:
            os.environ[_CACHE_VARIABLE] = before
