"""The module or function that a layer wraps, such as GIN's MLP, and the mask of its padded rows."""

import inspect
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array


class Network(NamedTuple):
    """What a formula knows of the module or function, in NNX and in Linen."""

    call: Callable[[Array, Array | None], Any]  # takes the rows, and None or a mask for them
    parameters: Callable[[], list[Array]]  # Linen has them only after the first call
    is_row_wise: bool  # whether it is known to treat each row alone, with no state and no randomness


def is_made_of(network: Any, sequential: type, modules: Collection[type]) -> bool:
    """Whether `network` consists of those modules, on their default axes, and of functions of `jax.nn`.

    It then has no user's code, which may close over values whose changes a cached compilation would not see.
    """
    if type(network) is sequential:
        return all(is_made_of(part, sequential, modules) for part in network.layers)  # type: ignore[attr-defined]
    if type(network) in modules:
        return all(getattr(network, axes, -1) == -1 for axes in ("reduction_axes", "feature_axes"))
    return getattr(jax.nn, getattr(network, "__name__", ""), None) is network


def takes_mask(network: Any) -> bool:
    """Whether `network` is a user's code with an argument `mask`. Flax's own `mask`s mean other things."""
    function = network if inspect.isroutine(network) or hasattr(network, "func") else network.__call__
    is_flax = (getattr(function, "__module__", None) or "").startswith("flax.")
    return not is_flax and "mask" in inspect.signature(function).parameters


def with_mask(function: Callable[..., Any], mask: Array, args: Any, kwargs: Any) -> tuple[Any, Any]:
    """Adds `mask` to the arguments for a function that `takes_mask`, unless they already have one."""
    bound = inspect.signature(function).bind_partial(*args, **kwargs)
    if bound.arguments.get("mask") is None:
        bound.arguments["mask"] = mask
    return bound.args, bound.kwargs


def call_batch_norm(
    normalize: Callable[..., Array],
    row_mask: Array,
    /,
    x: Array,
    use_running_average: Any = None,
    mask: Any = None,
) -> Array:
    """Calls a Flax `BatchNorm` so that it counts only the rows in `row_mask`, and in its caller's `mask`."""
    if x.shape[0] != row_mask.shape[0]:
        raise ValueError(
            f"mask has {row_mask.shape[0]} entries, but a BatchNorm in nn gets an array of shape {x.shape}. "
            "Keep the rows on the first axis."
        )
    # With no row counted, Flax's statistics and their gradients would be NaN. So all rows count in that case,
    # and `unless_empty` then restores the running statistics.
    counted = jax.lax.expand_dims(row_mask | ~row_mask.any(), range(1, x.ndim))
    if mask is not None and mask is not row_mask:
        counted = counted & mask
    return normalize(x, True if x.shape[0] == 0 else use_running_average, mask=counted)


def unless_empty(norm: Any, row_mask: Array, new: Array, old: Array) -> Array:
    """A running statistic stays as it was if no row counted, unless other devices contribute to it."""
    return new if norm.axis_name is not None else jnp.where(row_mask.any(), new, old)
