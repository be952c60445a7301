"""Checks of versions and devices that several back ends make."""

import re
from typing import Any

import jax

_OLDEST_COMPUTE_CAPABILITY = 8.0


def release(version: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", version)[:3]))


def gpus() -> list[Any]:
    return [device for device in jax.local_devices() if device.platform == "gpu"]


def folding_constants() -> str | None:
    """In this context JAX would evaluate the steps of a kernel while it traces them."""
    if jax.config.eager_constant_folding:  # type: ignore[attr-defined]
        return "its kernels cannot be compiled inside jax.ensure_compile_time_eval. Move the call out of jit."
    return None


def outdated_gpu() -> str | None:
    """Why Triton cannot compile for this machine's GPUs, with the remedy; None if it can."""
    for gpu in gpus():
        if float(gpu.compute_capability) < _OLDEST_COMPUTE_CAPABILITY:
            return f"it needs an Ampere GPU or a newer one, not a {gpu.device_kind}. Use backend='xla'."
    return None
