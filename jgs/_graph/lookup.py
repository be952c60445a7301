"""Reads, searches and finds repeats in int32 arrays, with few GPU kernel launches."""

import jax.numpy as jnp
from jax import Array, lax

from jgs._primitives import arrays

# A GPU waits for the host after each iteration of a loop, so one iteration makes several steps of a search.
_HALVINGS = 4
# Up to this length, comparing all pairs of a list is one small kernel, where a sort is several.
_ALL_PAIRS = 32
# Filling a table with this many entries takes a CPU about as long as sorting one element.
_ENTRIES_PER_SORTED = 256


def take(values: Array, indices: Array) -> Array:
    """`values[..., indices]` along the last axis. The result for an index out of range is undefined."""
    if not values.size:
        return jnp.zeros_like(indices)
    inside = jnp.clip(indices, 0, values.shape[-1] - 1).astype(jnp.uint32)
    if values.ndim == 1:
        return values.at[inside].get(mode="promise_in_bounds")
    return jnp.take_along_axis(values, inside, -1, mode="promise_in_bounds")


def search(values: Array, low: Array, high: Array, wanted: Array) -> Array:
    """The first position from `low` to `high` whose value is at least `wanted`, or else `high`.

    `values` must ascend in that range. The number of steps is the logarithm of the longest range.
    """

    def halve(bounds: tuple[Array, Array], times: int = _HALVINGS) -> tuple[Array, Array]:
        low, high = bounds
        for _ in range(times):
            middle = low + ((high - low) >> 1)
            is_above = (low < high) & (take(values, middle) < wanted)
            low, high = jnp.where(is_above, middle + 1, low), jnp.where(is_above, high, middle)
        return low, high

    # The first step gives the bounds their final shape, and under `shard_map` their final type.
    return lax.while_loop(lambda bounds: jnp.any(bounds[0] < bounds[1]), halve, halve((low, high), 1))[0]


def is_repeat(lists: Array) -> Array:
    """Whether each element of `[rows, length]` also occurs earlier in its row."""
    position = lax.broadcasted_iota(jnp.int32, lists.shape, 1)
    if lists.shape[1] > _ALL_PAIRS:
        return _first_by_sorting(lists) != position
    return jnp.any((lists[:, :, None] == lists[:, None]) & (position[:, None] < position[:, :, None]), axis=2)


def first_positions(ids: Array, count: int) -> Array:
    """The position at which each of the `ids`, all below `count`, first occurs. It is undefined for -1."""
    if count > _ENTRIES_PER_SORTED * len(ids):
        return _first_by_sorting(ids)
    last = arrays.last_writer(jnp.where(ids < 0, count, ids)[::-1], count, axis=0, backend="xla")
    return len(ids) - 1 - take(last, ids)


def _first_by_sorting(lists: Array) -> Array:
    axis = lists.ndim - 1
    position = lax.broadcasted_iota(jnp.int32, lists.shape, axis)
    ascending, origin = lax.sort((lists, position), num_keys=1, is_stable=True)
    first_equal = lax.cummax(jnp.where(ascending != jnp.roll(ascending, 1, axis), position, 0), axis)
    return arrays.add(jnp.zeros_like(lists), origin, take(origin, first_equal), axis=axis, backend="xla")
