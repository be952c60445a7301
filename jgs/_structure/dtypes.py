"""Which types are computed in which."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

KERNEL_FLOATS = ("float16", "bfloat16", "float32", "float64")


def is_float(dtype: DTypeLike) -> bool:
    return bool(jnp.issubdtype(dtype, jnp.floating))


def accumulator(dtype: DTypeLike) -> np.dtype:
    """The type that sums of `dtype` are kept in: at least 32 bits of the same kind."""
    dtype = np.dtype(dtype)
    if dtype.itemsize >= 4:
        return dtype
    return np.dtype("f4" if is_float(dtype) else f"{dtype.kind}4")


def is_half(dtype: Any) -> bool:
    return dtype.name in ("float16", "bfloat16")
