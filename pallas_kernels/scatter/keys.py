"""Floats as signed integers of the same order, since GPUs have no atomic max or min for floats.

A NaN of either sign gets the key that beats all others, and no float gets the key that loses to all others.
So a row that starts with that one, and still has it, had no edges. Integers are their own keys.
"""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax


def key_type(dtype: np.dtype) -> np.dtype:
    return np.dtype(f"i{dtype.itemsize}") if dtype.kind == "f" else dtype


def worst(dtype: np.dtype, which: str) -> np.ndarray:
    """The key that never wins a "max" or a "min"."""
    limits = np.iinfo(key_type(dtype))
    return np.asarray(limits.min if which == "max" else limits.max, limits.dtype)


def encode(values: Array, which: str) -> Array:
    if values.dtype.kind != "f":
        return values
    return jnp.where(values != values, ~worst(values.dtype, which), from_bits(values, key_type(values.dtype)))


def decode(keys: Array, dtype: np.dtype) -> Array:
    return to_bits(keys) if dtype.kind == "f" else keys


def to_bits(keys: Array) -> Array:
    """The floats that stand in the order of all bit patterns where `keys` stand among their type."""
    size = keys.dtype.itemsize
    signed = lax.bitcast_convert_type(keys, np.dtype(f"i{size}"))
    if keys.dtype.kind == "u":
        signed ^= worst(signed.dtype, "max")
    return lax.bitcast_convert_type(_mirror_negatives(signed), np.dtype(f"f{size}"))


def from_bits(floats: Array, dtype: np.dtype) -> Array:
    """Undoes `to_bits`."""
    signed = _mirror_negatives(lax.bitcast_convert_type(floats, key_type(floats.dtype)))
    if dtype.kind == "u":
        signed ^= worst(signed.dtype, "max")
    return lax.bitcast_convert_type(signed, dtype)


def _mirror_negatives(bits: Array) -> Array:
    """Negative floats grow in magnitude as their bits do. This is its own inverse."""
    return jnp.where(bits < 0, bits ^ np.asarray(np.iinfo(bits.dtype).max, bits.dtype), bits)
