"""Reads PyTorch tensors without importing PyTorch."""

from typing import Any

import jax.numpy as jnp


def from_torch(value: Any) -> Any:
    """Returns a tensor on any device as a NumPy array of the same type, and anything else as it is."""
    if not hasattr(value, "detach"):
        return value
    tensor = value.detach().cpu()
    name = str(tensor.dtype).removeprefix("torch.")
    if name.startswith(("bfloat", "float8")):  # PyTorch cannot export these, but float32 holds them exactly.
        return tensor.float().numpy().astype(jnp.dtype(name))
    return tensor.numpy()
