"""A layer's parameters, by path, and the dense products that use them."""

import math

import jax
from jax import Array

# Both are keyed by the path in the parameter tree, such as "root/kernel". The paths are a stored format.
Shapes = dict[str, tuple[int, ...]]
Parameters = dict[str, Array]


def check_parameter(path: str, shape: tuple[int, ...], expected: tuple[int, ...]) -> None:
    """Refuses a parameter of another shape, which might otherwise broadcast."""
    mesh = jax.sharding.get_abstract_mesh()
    devices = math.prod(mesh.shape[axis] for axis in mesh.manual_axes)
    # Inside `shard_map`, a device may hold only its share of the output features.
    shares = [
        (*expected[:-1], expected[-1] / n) for n in range(2, devices + 1) if expected and devices % n == 0
    ]
    if shape != expected and shape not in shares:
        raise ValueError(
            f"The parameter {path} must have shape {expected}, got {shape}. If it comes from PyG, "
            "transpose a weight, and drop the leading axis of an attention vector or of eps."
        )


def dense_shapes(name: str, width_in: int, width_out: int, *, bias: bool = False) -> Shapes:
    return {f"{name}/kernel": (width_in, width_out)} | ({f"{name}/bias": (width_out,)} if bias else {})


def dense(parameters: Parameters, name: str, x: Array) -> Array:
    return add_bias(x @ parameters[f"{name}/kernel"], parameters.get(f"{name}/bias"))


def add_bias(x: Array, bias: Array | None) -> Array:
    return x if bias is None else x + jax.lax.expand_dims(bias, range(x.ndim - bias.ndim))
