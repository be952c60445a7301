"""What a kernel needs beyond `jax.numpy` and `lax`: masked access to memory, and a launch."""

import abc
import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

Extreme = Literal["max", "min"]
Combine = Literal["add", "max", "min"]
# One int32 array for each axis. Together they broadcast to the shape of the mask that goes with them.
Indices = tuple[Array, ...]


@dataclasses.dataclass(frozen=True)
class Ref(abc.ABC):
    """An array in the GPU's memory, as a kernel sees it. Where a mask is False, memory is not touched."""

    memory: Any  # The route's own handle.
    shape: tuple[int, ...]
    dtype: np.dtype

    @abc.abstractmethod
    def load(self, indices: Indices, mask: Array, other: Array) -> Array:
        """The indexed elements, with those of `other` where the mask is False."""

    @abc.abstractmethod
    def store(self, indices: Indices, value: Array, mask: Array, *, reread: bool) -> None:
        """Unless the next launch will `reread` it, the value is the first to leave the cache."""

    @abc.abstractmethod
    def update(self, indices: Indices, value: Array, mask: Array, combine: Combine) -> None:
        """Combines `value` into the indexed elements atomically."""


# A kernel gets a function from a grid axis to the program's index on it, and a ref for each array.
Kernel = Callable[[Callable[[int], Array], Sequence[Ref]], None]


class Launch(NamedTuple):
    """One call of a kernel, whose refs are the inputs, and then either updated arrays or outputs."""

    name: str
    grid: tuple[int, ...]
    warps: int
    inputs: Sequence[Array]
    updated: Sequence[Array] = ()  # These are changed in place.
    outputs: Sequence[jax.ShapeDtypeStruct] = ()  # These start undefined.

    @property
    def arrays(self) -> list[jax.ShapeDtypeStruct]:
        """The shape and type of each ref."""
        every: list[Any] = [*self.inputs, *self.updated, *self.outputs]
        return [jax.ShapeDtypeStruct(array.shape, array.dtype) for array in every]


class Route(abc.ABC):
    # Whether it pays to issue several loads before the first is used.
    unrolls = True
    # Whether `Ref.update` can take the max and the min of integers. If not, it takes those of floats instead.
    orders_integers = True

    def __eq__(self, other: object) -> bool:
        return type(self) is type(other)

    def __hash__(self) -> int:
        return hash(type(self))

    @abc.abstractmethod
    def run(self, kernel: Kernel, launch: Launch) -> Sequence[Array]:
        """The updated arrays, or the outputs."""

    def extreme(self, held: Array, new: Array, which: Extreme) -> Array:
        """The elementwise max or min, in which NaN wins."""
        return getattr(lax, which)(held, new)


def select_extreme(held: Array, new: Array, which: Extreme) -> Array:
    """`Route.extreme` by comparisons, since a GPU has an instruction for it only in float32."""
    return jnp.where((new > held if which == "max" else new < held) | (new != new), new, held)
