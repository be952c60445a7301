"""Checks and conversions that the public functions share."""

import inspect
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jgs._graph.build import build
from jgs._primitives import tables
from jgs._primitives.sparse import Differentiable
from jgs._sharding import explicit
from jgs._sharding.layouts import Layout
from jgs._sharding.mesh import reshape
from jgs._structure import Edges, is_tall
from jgs._structure.dtypes import KERNEL_FLOATS, accumulator, is_float
from jgs._structure.reductions import Reduce
from jgs._structure.tensors import from_torch

_REDUCTIONS: dict[str, Reduce] = {"sum": "sum", "add": "sum", "mean": "mean", "max": "max", "min": "min"}


def on_edges(function: Callable[..., Array], layout: Callable[..., Layout]) -> Callable[..., Array]:
    """Compiles `function(edges, *arrays, **static)` together with the sorting of raw edges.

    Even outside `jit`, an ordering that the call does not read is then never built. `layout` names the
    arrays' axes, for when they are split between devices.
    """
    parameters = inspect.signature(function).parameters.values()

    def on_one_device(edges: Any, *arrays: Any, **static: Any) -> Array:
        result = function(edges := build(edges), *arrays, **static)
        return edges.voided(result) if edges.num_edges == 0 else result

    def run(edges: Any, *arrays: Any, **static: Any) -> Array:
        if explicit.is_split(edges, arrays):
            return explicit.call(on_one_device, layout, edges, arrays, static)
        return on_one_device(edges, *arrays, **static)

    run.__name__ = run.__qualname__ = f"jgs_{function.__name__.lstrip('_')}"
    return jax.jit(run, static_argnames=[p.name for p in parameters if p.kind is p.KEYWORD_ONLY])


def as_reduce(reduce: Any, *others: str) -> Reduce:
    """The error also lists the `others` that the caller takes."""
    if not isinstance(reduce, str) or reduce not in _REDUCTIONS:
        raise ValueError(
            f"Unknown reduce {reduce!r}. Use one of {', '.join(map(repr, (*_REDUCTIONS, *others)))}."
        )
    return _REDUCTIONS[reduce]


def as_data(value: Any, name: str) -> Array:
    """An array with at least one axis. NumPy arrays are left for `jit` to move."""
    value = from_torch(value)
    try:
        array: Any = value if isinstance(value, (jax.Array, np.ndarray)) else jnp.asarray(value)
    except (TypeError, ValueError) as error:
        raise TypeError(f"{name} must be an array, got {type(value).__name__}.") from error
    if array.ndim == 0:
        raise ValueError(f"{name} must have a row for each node or edge, got a scalar.")
    return array


def common_type(**arrays: Array | None) -> np.dtype:
    """The type of the arrays' product, if the kernels take it."""
    given = {name: array for name, array in arrays.items() if array is not None}
    described = " and ".join(f"{name} ({array.dtype})" for name, array in given.items())
    try:
        dtype = jnp.result_type(*given.values())
    except (TypeError, ValueError) as error:
        raise type(error)(f"No common type for {described}: {error}") from None
    if dtype.name not in KERNEL_FLOATS and not np.issubdtype(dtype, np.integer):
        raise TypeError(
            f"{described} must be of an integer type or {', '.join(KERNEL_FLOATS)}. Convert booleans with "
            ".astype, and give complex numbers a last axis of real and imaginary parts."
        )
    return dtype


def floating(dtype: np.dtype) -> np.dtype:
    """The type of a mean or a softmax."""
    return dtype if is_float(dtype) else np.dtype(np.float32)


def as_constant(value: Any, name: str) -> int | float:
    """A number that is known while tracing."""
    if isinstance(value, jax.core.Tracer):
        raise TypeError(f"{name} is traced. Pass a Python number, static under jit.")
    array = np.asarray(value)
    if array.ndim or not (array.dtype.kind in "biu" or is_float(array.dtype) or isinstance(value, int)):
        raise TypeError(f"{name} must be a real number, got {value!r}.")
    number = float(array) if is_float(array.dtype) else int(array)
    return math.nan if number != number else number  # one NaN object, so that caches recognise it


def as_empty_value(value: Any, reduce: Reduce, dtype: np.dtype) -> int | float:
    """What a row without edges gets."""
    number = as_constant(value, "empty_value")
    finite = isinstance(number, int) or math.isfinite(number)
    if is_float(dtype):
        fits = not finite or abs(number) <= float(jnp.finfo(dtype).max)
    else:
        fits = finite and number == int(number) and np.iinfo(dtype).min <= number <= np.iinfo(dtype).max
    if not fits:
        raise ValueError(
            f"empty_value={value!r} does not fit {dtype}, the result's type. Choose one that does."
        )
    if reduce in ("sum", "mean"):
        return 0
    return number if is_float(dtype) else int(number)


def check_weight(weight: Array, x_shape: tuple[int, ...], num_edges: int) -> None:
    message_shape = (num_edges, *x_shape[1:])
    trailing = zip(weight.shape[1:], x_shape[1:], strict=False)
    if (
        weight.shape[0] != num_edges
        or weight.ndim > len(x_shape)
        or any(size not in (1, full) for size, full in trailing)
    ):
        choices = " or ".join(str(message_shape[:rank]) for rank in range(1, len(x_shape) + 1))
        raise ValueError(
            f"edge_weight has shape {weight.shape}, which does not align with the leading axes of the "
            f"messages, {message_shape}. Pass shape {choices}."
        )


def weighted_axes_first(x: Array, weight: Array) -> list[int] | None:
    """The order of axes in which a weight such as `[E, 1, F]` for `[N, 3, F]` need not be expanded.

    None if they have that order already.
    """
    repeats = [axis >= weight.ndim or (axis > 0 and weight.shape[axis] == 1) for axis in range(x.ndim)]
    longer = [repeats[axis] for axis in range(1, x.ndim) if x.shape[axis] != 1]
    return None if longer == sorted(longer) else sorted(range(x.ndim), key=repeats.__getitem__)


def split_heads(x: Array, weight: Array | None) -> tuple[Array, Array | None]:
    """`x` as `[N, H, D]` and `weight` as `[E, H]`, where H covers the axes on which the weight varies."""
    shape = () if weight is None else weight.shape
    rank = 1 + max((axis for axis, size in enumerate(shape) if size != 1), default=0)
    heads = math.prod(x.shape[1:rank])
    if weight is not None:
        weight, whole = weight.reshape(weight.shape[:rank]), (weight.shape[0], *x.shape[1:rank])
        if weight.shape != whole:  # the gradient is then a sum, which a half type must not round twice
            weight = jnp.broadcast_to(weight.astype(accumulator(weight.dtype)), whole)
        weight = reshape(weight, weight.shape[0], heads)
    return reshape(x, x.shape[0], heads, math.prod(x.shape[rank:])), weight


def flatten_rows(array: Array) -> Array:
    return reshape(array, array.shape[0], math.prod(array.shape[1:]))


def as_operand(array: Array, dtype: np.dtype) -> Array:
    """`array` in a type that the kernels take for a result of `dtype`. They widen half types themselves."""
    return array if _is_operand(array, dtype) else array.astype(dtype)


def _is_operand(array: Array, dtype: np.dtype) -> bool:
    return array.dtype == dtype or (is_float(array.dtype) and accumulator(array.dtype) == dtype)


def only_touched(edges: Edges, sources: Any, dtype: np.dtype, backend: str) -> tuple[Edges, Any]:
    """Cuts a pytree of source tables down to the rows that are read, if that saves converting the others."""
    is_narrow = not is_float(dtype) and dtype != accumulator(dtype)
    if not is_narrow and all(_is_operand(table, dtype) for table in jax.tree.leaves(sources)):
        return edges, sources
    if not is_tall(edges.num_sources, edges.num_edges):
        return edges, sources
    return tables.touched_rows(Differentiable(backend), edges, sources)


class Widening:
    """Carries integers of 8 and 16 bits through the kernels, which take 32 and 64.

    One factor of each product is moved to the top bits, where it wraps and compares as the narrow type does.
    Other types pass through `as_operand`.
    """

    def __init__(self, dtype: np.dtype) -> None:
        self.narrow = dtype
        self.wide = dtype if is_float(dtype) else accumulator(dtype)
        self.shift = 8 * (self.wide.itemsize - dtype.itemsize)

    def factor(self, array: Array | None) -> Any:
        return None if array is None else as_operand(as_operand(array, self.narrow), self.wide)

    def lift(self, array: Array) -> Array:
        return self.factor(array) << self.shift if self.shift else self.factor(array)

    def lift_constant(self, number: float) -> float:
        return int(number) << self.shift if self.shift else number

    def lower(self, array: Array) -> Array:
        return (array >> self.shift).astype(self.narrow) if self.shift else array
