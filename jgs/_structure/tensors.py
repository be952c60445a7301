"""Reads PyTorch tensors without importing PyTorch."""

from typing import Any

import jax.numpy as jnp


def from_torch(value: Any) -> Any:
    """Turns a tensor on any device, or each of a list's, into a NumPy array of the same type."""
    if isinstance(value, (list, tuple)) and value and hasattr(value[0], "detach"):
        return [from_torch(row) for row in value]
    if not hasattr(value, "detach"):
        return value
    tensor = value.detach().cpu()
    name = str(tensor.dtype).removeprefix("torch.")
    if name.startswith(("bfloat", "float8")):  # PyTorch cannot export these, but float32 holds them exactly.
        return tensor.float().numpy().astype(jnp.dtype(name))
    return tensor.numpy()
