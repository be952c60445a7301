"""Random operands as a hash of each element's position.

The device fills whole arrays and the reference computes just the rows that it reads, so no operand ever
travels between them.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

# Odd and far from a power of two, so that two seeds give far-apart stretches of the sequence.
_SEED_STRIDE = np.uint32(0x9E3779B9)


def _mix(bits: Any) -> Any:
    """MurmurHash3's finaliser, a bijection of uint32, for NumPy and JAX arrays alike."""
    bits = (bits ^ (bits >> np.uint32(16))) * np.uint32(0x85EBCA6B)
    bits = (bits ^ (bits >> np.uint32(13))) * np.uint32(0xC2B2AE35)
    return bits ^ (bits >> np.uint32(16))


def _uniform(position: Any, seed: Any) -> Any:
    """Multiples of 2^-23 in [-1, 1): exact in float32, so host and device agree to the bit."""
    bits = _mix(position + seed * _SEED_STRIDE) >> np.uint32(8)
    return bits.astype(np.float32) * np.float32(2**-23) - np.float32(1)


def _positions(shape: tuple[int, ...]) -> Array:
    width = math.prod(shape[1:])
    rows = jnp.arange(shape[0], dtype=jnp.uint32).reshape(-1, *[1] * len(shape[1:]))
    return rows * np.uint32(width) + jnp.arange(width, dtype=jnp.uint32).reshape(shape[1:])


def fill(shape: tuple[int, ...], dtype: str, seed: Array, keep_rows: Array, keep_columns: Array) -> Array:
    """The operand numbered `seed`, with zeros outside the kept positions of its first two axes."""
    keep = keep_rows if len(shape) == 1 else keep_rows[:, None] & keep_columns
    keep = keep.reshape(*keep.shape, *[1] * len(shape[2:]))
    return jnp.where(keep, _uniform(_positions(shape), seed), 0).astype(dtype)


def rows_on_host(
    rows: np.ndarray, trailing: tuple[int, ...], columns: np.ndarray | None, dtype: str, seed: int
) -> np.ndarray:
    """`fill(...)[rows][:, columns]` in float64."""
    width = math.prod(trailing)
    offsets = np.arange(width, dtype=np.uint32).reshape(trailing)
    if trailing and columns is not None:
        offsets = offsets[columns]
    position = np.add.outer(rows.astype(np.uint32) * np.uint32(width), offsets)
    return _uniform(position, np.array([seed], np.uint32)).astype(jnp.dtype(dtype)).astype(np.float64)


def read_rows(array: Array, rows: Array) -> tuple[Array, Array]:
    """Some rows of a result, and a checksum of all its bits."""
    bits = jax.lax.bitcast_convert_type(array.astype(jnp.float32), jnp.uint32)
    return array[rows], _mix(bits + _positions(array.shape)).sum(dtype=jnp.uint32)


def shuffle(sources: Array, destinations: Array) -> Array:
    """An `edge_index` of the same edges in random order."""
    places = jnp.arange(len(sources), dtype=jnp.int32)
    _, order = jax.lax.sort_key_val(_mix(places.astype(jnp.uint32)), places)
    return jnp.stack([sources[order], destinations[order]])
