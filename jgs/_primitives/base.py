"""A JAX primitive whose operands are a pytree, so that its rules can use names instead of positions."""

import abc
import functools
from collections.abc import Callable, Sequence
from typing import Any, Generic, TypeVar

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir, xla

from jgs import _backends
from jgs._backends.base import Backend
from jgs._sharding.mesh import batch_per_shard, lower_for_one_device, vary_alike
from jgs._structure import is_symbolic

Operands = TypeVar("Operands")
Shapes = list[tuple[tuple[int, ...], Any]]
# Each operand that the primitive is linear in, with its cotangent.
Cotangents = list[tuple[Any, Array]]


class TreePrimitive(abc.ABC, Generic[Operands]):
    """Subclasses give the rules. Each gets the operands as they were bound, and the keyword parameters."""

    # Whether `transpose` gets None for a cotangent that is known to be zero.
    skips_zero_cotangents = False

    def __init__(self, name: str) -> None:
        self.primitive = primitive = Primitive(name)
        primitive.multiple_results = True
        primitive.def_impl(functools.partial(xla.apply_primitive, primitive))
        primitive.def_abstract_eval(self._abstract_eval)
        ad.primitive_jvps[primitive] = self._jvp
        ad.primitive_transposes[primitive] = self._transpose
        batching.fancy_primitive_batchers[primitive] = self._batch
        for platform in ("cpu", "cuda", None):
            mlir.register_lowering(primitive, functools.partial(self._lower, platform), platform=platform)

    def bind(self, operands: Operands, **params: Any) -> list[Array]:
        leaves, tree = jax.tree.flatten(operands)
        return self.primitive.bind(*vary_alike(leaves), tree=tree, **params)

    @abc.abstractmethod
    def shapes(self, operands: Operands, **params: Any) -> Shapes:
        """The shape and type of each result."""

    @abc.abstractmethod
    def run(self, backend: Backend, operands: Operands, /, **params: Any) -> Sequence[Array]:
        """Computes the results with the back end that was chosen for the platform."""

    @abc.abstractmethod
    def batch(self, operands: Operands, size: int, batched: Operands, **params: Any) -> Sequence[Array]:
        """Results with a batch axis in front. So have the operands whose leaf in `batched` is True."""

    def jvp(
        self, operands: Operands, tangents: Operands, **params: Any
    ) -> tuple[Sequence[Array], Sequence[Any]]:
        """Results and their tangents. None stands for a zero tangent, on the way in and out."""
        raise NotImplementedError(f"{self.primitive} has no derivative.")

    def transpose(self, cotangents: Sequence[Array], operands: Operands, **params: Any) -> Cotangents:
        raise NotImplementedError(f"{self.primitive} is not linear.")

    def choose(self, platform: str, operands: Operands, **params: Any) -> Backend:
        """The back end to run on."""
        atomic = operands.edges.ordering is None  # type: ignore[attr-defined]
        return _backends.select(params["backend"], platform, atomic=atomic)

    def run_empty(self, operands: Operands, **params: Any) -> Sequence[Array]:
        """The results where an operand or a result has size zero, which no back end has to handle."""
        return [jnp.zeros(shape, dtype) for shape, dtype in self.shapes(operands, **params)]

    def _abstract_eval(self, *avals: Any, tree: Any, **params: Any) -> list[Any]:
        like = avals[0]
        whole = like.sharding.update(spec=jax.P())
        return [
            like.update(shape=shape, dtype=dtype, weak_type=False, sharding=whole)
            for shape, dtype in self.shapes(tree.unflatten(avals), **params)
        ]

    def _jvp(self, primals: Any, tangents: Any, *, tree: Any, **params: Any) -> tuple[list[Array], list[Any]]:
        tangents = [None if type(tangent) is ad.Zero else tangent for tangent in tangents]
        results, result_tangents = self.jvp(tree.unflatten(primals), tree.unflatten(tangents), **params)
        return list(results), [
            ad.Zero(jax.typeof(result).to_tangent_aval()) if tangent is None else tangent
            for result, tangent in zip(results, result_tangents, strict=True)
        ]

    def _transpose(self, cotangents: Any, *leaves: Any, tree: Any, **params: Any) -> list[Array | None]:
        if all(type(cotangent) is ad.Zero for cotangent in cotangents):
            return [None] * len(leaves)
        if self.skips_zero_cotangents:
            cotangents = [None if type(cotangent) is ad.Zero else cotangent for cotangent in cotangents]
        else:
            cotangents = [ad.instantiate_zeros(cotangent) for cotangent in cotangents]
        # A fresh marker for each operand, since one variable can be two operands.
        leaves = tuple(ad.UndefinedPrimal(leaf.aval) if is_linear(leaf) else leaf for leaf in leaves)
        found = {
            id(leaf): value for leaf, value in self.transpose(cotangents, tree.unflatten(leaves), **params)
        }
        return [found.get(id(leaf)) for leaf in leaves]

    def _batch(
        self, axis: Any, leaves: Any, axes: Any, /, *, tree: Any, **params: Any
    ) -> tuple[list[Array], list[Any]]:
        if all(dim is None for dim in axes):
            results = self.primitive.bind(*leaves, tree=tree, **params)
            return results, [None] * len(results)
        pairs = list(zip(leaves, axes, strict=True))
        fronted = [leaf if dim is None else jnp.moveaxis(leaf, dim, 0) for leaf, dim in pairs]
        batched = [dim is not None for dim in axes]

        def rule(leaves: list[Array], size: int) -> list[Array]:
            return list(self.batch(tree.unflatten(leaves), size, tree.unflatten(batched), **params))

        results = list(batch_per_shard(rule, fronted, batched, axis.size))
        return results, [0] * len(results)

    def _lower(self, platform: str | None, ctx: Any, *values: Any, tree: Any, **params: Any) -> Any:
        platform = platform or (ctx.platforms or ctx.module_context.platforms)[0]
        if any(is_symbolic(*aval.shape) for aval in (*ctx.avals_in, *ctx.avals_out)):
            backend = _backends.for_symbolic_shapes(params["backend"])
        else:
            backend = self.choose(platform, tree.unflatten(ctx.avals_in), **params)

        def run(*leaves: Array) -> Sequence[Array]:
            if any(aval.size == 0 for aval in (*ctx.avals_in, *ctx.avals_out)):
                return self.run_empty(tree.unflatten(leaves), **params)
            return self.run(backend, tree.unflatten(leaves), **params)

        with backend.while_lowering():
            return lower_for_one_device(run, ctx, *values)


class Composite(TreePrimitive[Operands]):
    """A primitive that is other primitives put together, and has a name so that one rule can do better."""

    @abc.abstractmethod
    def compose(self, operands: Operands, **params: Any) -> list[Array]:
        """The results from other primitives, through which every rule goes unless it is overridden."""

    def jvp(
        self, operands: Operands, tangents: Operands, **params: Any
    ) -> tuple[Sequence[Array], Sequence[Any]]:
        return partial_jvp(functools.partial(self.compose, **params), operands, tangents)

    def transpose(self, cotangents: Sequence[Array], operands: Operands, **params: Any) -> Cotangents:
        leaves = jax.tree.leaves(operands, is_leaf=is_linear)
        types = {index: leaf.aval for index, leaf in enumerate(leaves) if is_linear(leaf)}
        function = _of_some_leaves(functools.partial(self.compose, **params), operands)
        [found] = jax.linear_transpose(function, types)(list(cotangents))
        return [(leaves[index], cotangent) for index, cotangent in found.items()]

    def batch(self, operands: Operands, size: int, batched: Operands, **params: Any) -> Sequence[Array]:
        return map_members(functools.partial(self.compose, **params), operands, batched)


def _of_some_leaves(function: Callable[[Any], Any], tree: Any) -> Callable[[dict[int, Array]], Any]:
    """`function(tree)` as a function of new values for some leaves, which are given by their positions."""
    leaves, structure = jax.tree.flatten(tree, is_leaf=is_linear)
    return lambda new: function(jax.tree.unflatten(structure, [new.get(*pair) for pair in enumerate(leaves)]))


def partial_jvp(function: Callable[[Any], Any], primals: Any, tangents: Any) -> tuple[Any, Any]:
    """`jax.jvp` of a function of one pytree, in which a tangent of None is zero."""
    structure: Any
    leaves, structure = jax.tree.flatten(primals)
    moving = {index: leaf for index, leaf in enumerate(structure.flatten_up_to(tangents)) if leaf is not None}
    return jax.jvp(
        _of_some_leaves(function, primals), ({index: leaves[index] for index in moving},), (moving,)
    )


def broadcast(tree: Any, batched: Any, size: int) -> Any:
    """In a batching rule, gives every leaf the batch axis."""
    return jax.tree.map(
        lambda leaf, has: leaf if has else jnp.broadcast_to(leaf, (size, *leaf.shape)), tree, batched
    )


def map_members(function: Callable[[Any], Any], tree: Any, batched: Any, mapper: Any = None) -> Any:
    """In a batching rule, applies `function` to each member, by `vmap` or by `mapper(function, leaves)`."""
    pairs = enumerate(zip(jax.tree.leaves(tree), jax.tree.leaves(batched), strict=True))
    mapped = {index: leaf for index, (leaf, has) in pairs if has}
    on_member = _of_some_leaves(function, tree)
    return mapper(on_member, mapped) if mapper else jax.vmap(on_member)(mapped)


def is_linear(operand: Any) -> bool:
    """In a transpose rule, whether a cotangent is wanted for this operand."""
    return ad.is_undefined_primal(operand)
