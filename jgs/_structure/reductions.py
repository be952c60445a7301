"""What each reduction starts from and how it ends. The C++ kernels have their own copy of both."""

from typing import Literal

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from jgs._structure.dtypes import is_float

Reduce = Literal["sum", "mean", "max", "min"]


def identity(reduce: str, dtype: DTypeLike) -> np.ndarray:
    """The value that changes nothing in a sum, a max or a min."""
    if reduce not in ("max", "min"):
        return np.zeros((), dtype)
    lowest, highest = (-np.inf, np.inf) if is_float(dtype) else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    return np.asarray(lowest if reduce == "max" else highest, dtype)


def finish(reduce: Reduce, total: Array, degree: Array, empty_value: ArrayLike) -> Array:
    """The result of a row, from the sum, the max or the min of its `degree` terms."""
    if reduce == "sum":
        return total
    if reduce == "mean":
        return total / jnp.maximum(degree, 1).astype(total.dtype)
    return jnp.where(degree == 0, empty_value, total)
