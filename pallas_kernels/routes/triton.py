"""Runs a kernel as Triton source: `emitter` prints it, and `triton_call` compiles and launches it."""

import hashlib
import linecache
from collections.abc import Sequence
from typing import Any

from jax import Array

from pallas_kernels import cache
from pallas_kernels.routes import emitter, triton_call
from pallas_kernels.routes.base import Extreme, Kernel, Launch, Route, select_extreme


class Triton(Route):
    def run(self, kernel: Kernel, launch: Launch) -> Sequence[Array]:
        name = launch.name.replace("jgs_", "jgs_triton_", 1)
        source = emitter.source_of(kernel, name, launch.arrays)
        return triton_call.call(_define(name, source), launch._replace(name=name))

    def extreme(self, held: Array, new: Array, which: Extreme) -> Array:
        return (
            select_extreme(held, new, which) if new.dtype == "float64" else super().extreme(held, new, which)
        )


def _define(name: str, source: str) -> Any:
    """The `triton.jit` function that `source` defines. A copy goes into the cache, for people to read."""
    file_name = f"{name}-{hashlib.sha256(source.encode()).hexdigest()[:16]}.py"
    cache.write(file_name, source.encode())
    path = str(cache.path_of(file_name) or file_name)
    # Triton reads a function's source through `inspect`, which looks here before it looks for a file.
    linecache.cache[path] = len(source), None, source.splitlines(keepends=True), path
    module: dict[str, Any] = {"__name__": __name__}
    exec(compile(source, path, "exec"), module)
    return module[name]
