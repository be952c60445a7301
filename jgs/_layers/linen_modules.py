"""The Linen side of a layer: its parameters, its dropout and the module that it wraps."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
from flax import linen
from jax import Array
from jax.typing import ArrayLike

from jgs._graph import EdgeIndex
from jgs._layers import base, networks
from jgs._layers.base import NodeFeatures
from jgs._layers.evaluation import DropoutKeys, Operands, Settings, evaluate, is_eager

# These modules treat each row alone, and have neither state nor randomness.
_ROW_WISE = (linen.Dense, linen.LayerNorm, linen.RMSNorm, linen.PReLU)
# Outside `jit`, a network of these modules is compiled with its layer. Dropout is not among them, since
# `linen.jit` would give it other random keys than it gets under `jax.jit`.
_COMPILED = (*_ROW_WISE, linen.BatchNorm)


class _Group(linen.Module):
    """One level of the parameter tree."""

    @linen.compact
    def __call__(self, name: str, initializer: Callable[..., Any], shape: tuple[int, ...]) -> Array:
        return self.param(name, initializer, shape)


class Module(base.Layer, linen.Module):
    def __post_init__(self) -> None:
        if isinstance(self.parent, int):  # Linen takes a second positional argument as the parent module
            raise TypeError(
                f"jgs.linen.{type(self).__name__} got an extra positional argument, {self.parent}. "
                "Linen reads the input width from x: leave in_features out, and name the options."
            )
        for name in self._collections:
            object.__setattr__(self, name, base.as_static(getattr(self, name)))
        self._check_options()
        super().__post_init__()

    @linen.nowrap
    def _call(
        self, x: NodeFeatures, edge_index: EdgeIndex, edge_data: ArrayLike | None = None, **options: Any
    ) -> Any:
        """`options` are the keywords of `_run`."""
        source, destination, widths = self._read_nodes(x)
        options["is_initializing"] = self.is_mutable_collection("params")
        return self._run(self._parameters(widths), source, destination, edge_index, edge_data, **options)

    @linen.nowrap
    def _parameters(self, widths: Any) -> dict[str, Array]:
        group_named = functools.cache(lambda name: _Group(name=name))
        parameters = {}
        for path, shape in self._shapes(widths).items():
            group, _, name = path.rpartition("/")
            declare = group_named(group) if group else self.param
            parameters[path] = declare(name, functools.partial(self._initial_value, path), shape)
        return parameters

    @linen.nowrap
    def _with_network(self, settings: Settings, operands: Operands) -> Any:
        is_known = networks.is_made_of(self._network, linen.Sequential, _COMPILED)
        if is_known and is_eager() and not settings.is_initializing:
            return _evaluate_compiled(self, settings, operands)
        return _evaluate(self, settings, operands)


@dataclasses.dataclass(kw_only=True, eq=False, repr=False)
class _Mode:
    deterministic: bool | None = None


class ModuleWithDropout(_Mode, Module):
    @linen.nowrap
    def _active_dropout(self, deterministic: bool | None) -> DropoutKeys | None:
        if not self.dropout or linen.merge_param("deterministic", self.deterministic, deterministic):
            return None
        stream = _Group(name="edge_dropout")
        keys = [stream.make_rng("dropout") for _ in range(self._num_dropouts)]
        return DropoutKeys(keys, float(self.dropout))


def _parameters(module: Any) -> list[Array]:
    if not isinstance(module, linen.Module) or module.scope is None:
        return []
    parts = module.layers if isinstance(module, linen.Sequential) else ()
    return jax.tree.leaves([module.variables.get("params", {}), *map(_parameters, parts)])


def _evaluate(layer: Any, settings: Settings, operands: Operands) -> Any:
    module = layer._network

    def call(x: Array, mask: Array | None) -> Any:
        if mask is None:
            return module(x)
        with linen.intercept_methods(functools.partial(_with_mask, mask)):
            is_function = not isinstance(module, linen.Module)
            return module(x, mask=mask) if is_function and networks.takes_mask(module) else module(x)

    is_row_wise = networks.is_made_of(module, linen.Sequential, _ROW_WISE)
    return evaluate(settings, operands, networks.Network(call, lambda: _parameters(module), is_row_wise))


# Linen shifts `static_argnums` past arguments of its own, which JAX accepts only for a signature with `*`.
@functools.partial(linen.jit, static_argnums=1)
def _evaluate_compiled(layer: Any, *arguments: Any) -> Any:
    return _evaluate(layer, *arguments)


def _with_mask(row_mask: Array, method: Callable[..., Any], args: Any, kwargs: Any, context: Any) -> Any:
    """A Linen interceptor that passes `row_mask` to batch norms and to modules that take a mask."""
    module = context.module
    if context.method_name != "__call__":
        return method(*args, **kwargs)
    if not isinstance(module, linen.BatchNorm):
        if networks.takes_mask(module):
            args, kwargs = networks.with_mask(module.__call__, row_mask, args, kwargs)
        return method(*args, **kwargs)
    before = dict(module.variables.get("batch_stats", {}))
    out = networks.call_batch_norm(method, row_mask, *args, **kwargs)
    for name, old in before.items():
        new: Any = module.get_variable("batch_stats", name)
        if new is not old:
            module.put_variable("batch_stats", name, networks.unless_empty(module, row_mask, new, old))
    return out
