"""Reads mesh axes from the types of arrays, and maps functions over them."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

import jax
from jax import Array, lax
from jax.interpreters import mlir
from jax.sharding import AbstractMesh, AxisType, NamedSharding

Axes = tuple[Hashable, ...]

_KERNEL_AXIS = "jgs_kernel"


def as_axes(names: Any) -> Axes:
    """One entry of a `PartitionSpec`, or an `axis_name`, as a tuple."""
    return () if names is None else tuple(names) if isinstance(names, (tuple, list)) else (names,)


def split_axes(array: Any) -> list[Axes]:
    """The explicit mesh axes that each axis of `array` is split over."""
    spec = jax.typeof(array).sharding.spec
    entries = [as_axes(entry) for entry in getattr(spec, "partitions", spec)]
    return entries + [()] * (array.ndim - len(entries))


def is_split(tree: Any) -> bool:
    return any(any(split_axes(leaf)) for leaf in jax.tree.leaves(tree))


def is_mapped(axis: Hashable) -> bool:
    """Whether the caller is inside a `shard_map`, or a `vmap`, that names `axis`."""
    try:
        lax.axis_size(axis)
    except NameError:
        return False
    return True


def mapped_axes(axis_name: Any) -> Axes:
    """Checks an `axis_name` argument."""
    if not all(map(is_mapped, as_axes(axis_name))):
        raise ValueError(
            f"axis_name={axis_name!r} is not an axis of an enclosing shard_map. Outside shard_map, "
            "leave it out and shard edge_index explicitly."
        )
    return as_axes(axis_name)


def mesh_of(tree: Any) -> AbstractMesh:
    """The mesh in context, else the one that the arrays are on. It is empty if there is none."""
    current = jax.sharding.get_abstract_mesh()
    meshes = (jax.typeof(leaf).sharding.mesh for leaf in jax.tree.leaves(tree))
    return next((mesh for mesh in (current, *meshes) if not mesh.empty), current)


def spec(entries: Iterable[Axes]) -> jax.P:
    return jax.P(*(axes or None for axes in entries))


def reshape(array: Array, *shape: int) -> Array:
    """`array.reshape(shape)`. Under `vmap` over a split batch, JAX 0.10 needs the sharding spelt out."""
    sharding = jax.typeof(array).sharding
    if not sharding.mesh.explicit_axes or is_split(array):
        return array.reshape(shape)
    return lax.reshape(array, shape, out_sharding=sharding.update(spec=jax.P()))


def vary_alike(leaves: Sequence[Any]) -> list[Any]:
    """Under `shard_map`, marks every operand as varying over all axes that any of them varies over."""
    varying = [jax.typeof(leaf).manual_axis_type.varying for leaf in leaves]
    union = frozenset().union(*varying)
    return [
        lax.pcast(leaf, tuple(sorted(union - axes, key=str)), to="varying") if axes != union else leaf
        for leaf, axes in zip(leaves, varying, strict=True)
    ]


def per_shard(
    function: Callable[..., Any],
    arguments: Sequence[Any],
    in_specs: Sequence[Any],
    out_specs: Any,
) -> Any:
    """`shard_map` over the axes in `in_specs`, which has a spec for each leaf. Leaves are resharded to it."""
    mesh = mesh_of(arguments)
    axes = frozenset(axis for each in jax.tree.leaves(in_specs) for entry in each for axis in as_axes(entry))
    if not axes <= set(mesh.axis_names):
        raise ValueError(
            f"The graph is split over the mesh axes {tuple(axes)}, but this mesh has {mesh.axis_names}. "
            "Use it under the mesh that it was made on."
        )

    def reshard(leaf: Array, wanted: jax.P) -> Array:
        entries = [tuple(axis for axis in as_axes(entry) if axis in mesh.explicit_axes) for entry in wanted]
        entries += [()] * (leaf.ndim - len(entries))
        return leaf if entries == split_axes(leaf) else jax.reshard(leaf, NamedSharding(mesh, spec(entries)))

    mapped = jax.shard_map(
        function, mesh=mesh, in_specs=tuple(in_specs), out_specs=out_specs, axis_names=axes
    )
    return mapped(*jax.tree.map(reshard, tuple(arguments), tuple(in_specs)))


def batch_per_shard(
    rule: Callable[[list[Array], int], Sequence[Array]], leaves: list[Array], batched: list[bool], size: int
) -> Sequence[Array]:
    """Runs a batching `rule(leaves, size)` on each device's part of the batch, which is the front axis.

    `vmap` hides the sharding of its axis from the function that it maps, so only the rule can see it.
    """
    axes = max((split_axes(leaf)[0] for leaf, has in zip(leaves, batched, strict=True) if has), key=len)
    if not axes:
        return rule(leaves, size)
    return per_shard(
        lambda *local: rule(list(local), size // lax.axis_size(axes)),
        leaves,
        [jax.P(axes) if has else jax.P() for has in batched],
        jax.P(axes),
    )


def lower_for_one_device(function: Callable[..., Sequence[Array]], ctx: Any, *values: Any) -> Any:
    """`mlir.lower_fun` for a kernel, which sees one device's arrays and need know nothing of a mesh.

    Inside `shard_map`, JAX checks over which mesh axes each value varies. The primitive's rules have already
    declared that for its results, but Pallas would need it declared for every value in the kernel. The only
    public way to turn the check off is another `shard_map`. So the kernel runs in one over a new axis of
    size 1, which lowers to nothing.
    """
    outer = jax.sharding.get_abstract_mesh()
    if not outer.manual_axes or _KERNEL_AXIS in outer.axis_names:
        return mlir.lower_fun(function, multiple_results=True)(ctx, *values)
    inner = outer.update(
        axis_sizes=(*outer.axis_sizes, 1),
        axis_names=(*outer.axis_names, _KERNEL_AXIS),
        axis_types=(*[AxisType.Manual] * len(outer.axis_names), AxisType.Auto),
    )
    unchecked = jax.shard_map(
        lambda *leaves: list(function(*leaves)),
        mesh=inner,
        in_specs=jax.P(),
        out_specs=jax.P(),
        axis_names={_KERNEL_AXIS},
        check_vma=False,
    )
    with jax.sharding.use_abstract_mesh(inner):
        plain = [jax.core.ShapedArray(aval.shape, aval.dtype, aval.weak_type) for aval in ctx.avals_in]
        return mlir.lower_fun(unchecked, multiple_results=True)(ctx.replace(avals_in=plain), *values)
