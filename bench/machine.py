"""The machine: what it is, how much fits, and how fast it copies."""

import concurrent.futures
import contextlib
import importlib.metadata
import os
import platform
import re
import sys
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jgs
from bench import timing

_PACKAGES = (
    *("jax", "jaxlib", "numpy", "scipy", "flax"),
    *("torch", "torch_geometric", "triton", "jax-triton", "e3j"),
    *("mlip", "nequix", "pet-jax", "e3x", "lagrangebench"),
)
# Far beyond any cache.
_COPY_BYTES = {"cpu": 1 << 28, "gpu": 1 << 30}
# The share of the host's memory that one contender may plan on. The system kills a process that takes all.
_HOST_SHARE = 0.65
# The share of what JAX may still take from the card that is reserved in one block.
_RESERVED_SHARE = 0.95


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _processor() -> str:
    with contextlib.suppress(OSError):
        if match := re.search(r"model name\s*: (.+)", Path("/proc/cpuinfo").read_text()):
            return match[1]
    return platform.processor() or platform.machine()


def describe() -> dict[str, Any]:
    device = jax.devices()[0]
    name = _processor() if device.platform == "cpu" else device.device_kind
    return {"platform": device.platform, "device": name, "cores": cores()}


def versions() -> dict[str, str]:
    found = {"python": platform.python_version(), "jgs": jgs.__version__}
    for package in _PACKAGES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            found[package] = importlib.metadata.version(package)
    return found


def copy_bandwidth() -> float:
    """Bytes read and written in a second."""
    if jax.default_backend() != "cpu":
        array = jax.device_put(np.zeros(_COPY_BYTES["gpu"] // 4, np.float32))
        negate = jax.jit(jnp.negative).lower(array).compile()
        measured = timing.measure(lambda: negate(array), on_gpu=True)
        return 2 * array.nbytes / (measured["device_s"] or measured["wall_s"])["median"]
    source, copy = (np.array_split(np.ones(_COPY_BYTES["cpu"], np.uint8), cores()) for _ in range(2))
    with concurrent.futures.ThreadPoolExecutor(cores()) as threads:
        measured = timing.measure(lambda: list(threads.map(np.copyto, copy, source)), on_gpu=False)
    return 2 * _COPY_BYTES["cpu"] / measured["wall_s"]["median"]


class Memory:
    """Shares the device between JAX, which never gives memory back, and PyTorch."""

    def __init__(self) -> None:
        self._device = jax.devices()[0]
        self._reserved = 0

    def room(self, for_torch: bool = False) -> float:
        """The bytes that one contender may hold."""
        if self._device.platform == "cpu":
            return _HOST_SHARE * os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        if for_torch:
            self.release_torch()
            return sys.modules["torch"].cuda.mem_get_info()[0]
        return self._reserved or (self._device.memory_stats() or {}).get("bytes_limit") or float("inf")

    def release_torch(self) -> None:
        if self._device.platform != "cpu" and "torch" in sys.modules:
            sys.modules["torch"].cuda.empty_cache()

    def reserve(self) -> None:
        """Gives JAX the rest of the card in one block: a pool that grows by steps is too fragmented."""
        statistics = self._device.memory_stats() or {}
        if self._reserved or not {"bytes_limit", "pool_bytes"} <= statistics.keys():
            return
        self.release_torch()
        mebibytes = int(_RESERVED_SHARE * (statistics["bytes_limit"] - statistics["pool_bytes"])) >> 20
        self._reserved = statistics["pool_bytes"]
        with contextlib.suppress(jax.errors.JaxRuntimeError):  # Another process holds part of the card.
            jax.jit(lambda: jnp.zeros((mebibytes, 1 << 18), jnp.float32))().block_until_ready().delete()
            self._reserved = max(self._reserved, mebibytes << 20)
