"""What is computed with a model, and the places where `jgs.fuse` can go."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

Function = Callable[..., Any]


class Model(NamedTuple):
    # `apply(parameters, *inputs)`. A potential's first input is the positions, and its result is the energy.
    apply: Function
    init: Function  # `init(key, *inputs)` draws the parameters.
    inputs: tuple[Any, ...]
    target: np.ndarray  # made-up forces or accelerations, with no rows for padding
    receivers: np.ndarray  # without padding
    precision: str | None = None  # of matrix products, if its library sets one

    def draw(self) -> Any:
        """The model's own first parameters. Noise replaces zeros, which would hide gradients."""
        random = np.random.default_rng(0)
        drawn = jax.device_get(jax.jit(self.init)(new_key(), *self.inputs))
        return jax.tree.map(
            lambda x: x if x.any() else 0.05 * random.standard_normal(x.shape, x.dtype), drawn
        )


def new_key() -> Array:
    """Of the kind that compiles the fastest."""
    return jax.random.key(0, impl="unsafe_rbg")


def forces(model: Model, fuse: Callable[[str, Function], Function]) -> Function:
    """Returns `(parameters, target, *inputs) -> (energy, forces)`.

    Each job calls `fuse(place, function)` on its "model", its "forces" and its "step", where it has those.
    """

    def predict(parameters: Any, target: Array, *inputs: Any) -> tuple[Array, Array]:
        energy, gradient = jax.value_and_grad(fuse("model", model.apply), 1)(parameters, *inputs)
        return energy, -gradient[: len(target)]

    return fuse("forces", predict)


def training_on_forces(model: Model, fuse: Callable[[str, Function], Function]) -> Function:
    """The same arguments give a loss on the energy and the forces, and its gradient by the parameters."""

    def loss(parameters: Any, target: Array, *inputs: Any) -> Array:
        energy, found = forces(model, fuse)(parameters, target, *inputs)
        return (energy / len(target) + 1) ** 2 + ((found - target) ** 2).sum(1).mean()

    return fuse("step", jax.value_and_grad(loss))


def training(model: Model, fuse: Callable[[str, Function], Function]) -> Function:
    """The same for a simulator, whose loss is on its result."""

    def loss(parameters: Any, target: Array, *inputs: Any) -> Array:
        return jnp.mean((fuse("model", model.apply)(parameters, *inputs) - target) ** 2)

    return fuse("step", jax.value_and_grad(loss))


PLACES = {
    forces: ("model", "forces"),
    training_on_forces: ("model", "forces", "step"),
    training: ("model", "step"),
}
