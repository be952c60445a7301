"""Graph layers for Flax Linen, with the options and the parameter trees of those in `jgs.nn`.

As usual in Linen, the input width is read from `x`: a layer is built as `GCNConv(out_features)`. A layer with
dropout needs `deterministic`, when built or when called, and draws on the "dropout" random stream.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
from jax import Array
from jax.typing import ArrayLike

try:
    from flax import linen
except ImportError as error:
    raise ImportError(
        f"jgs.linen needs Flax, which cannot be imported ({error}). Install jgs with its `flax` extra, "
        "which also picks a JAX that Flax runs on."
    ) from error

from jgs._graph import EdgeIndex
from jgs._layers import attention, base, convolutions
from jgs._layers.base import NodeFeatures
from jgs._layers.pooling import global_add_pool, global_max_pool, global_mean_pool, global_sum_pool

__all__ = [
    "APPNP",
    "GATConv",
    "GATv2Conv",
    "GCNConv",
    "GINConv",
    "SAGEConv",
    "TransformerConv",
    "global_add_pool",
    "global_max_pool",
    "global_mean_pool",
    "global_sum_pool",
]


class _Group(linen.Module):
    """One level of the parameter tree."""

    @linen.compact
    def __call__(self, name: str, initializer: Callable[..., Any], shape: tuple[int, ...]) -> Array:
        return self.param(name, initializer, shape)


class _Module(base.Layer, linen.Module):
    def __post_init__(self) -> None:
        if isinstance(self.parent, int):  # Linen takes a second positional argument as the parent module
            raise TypeError(
                f"jgs.linen.{type(self).__name__} got an extra positional argument, {self.parent}. "
                "Linen reads the input width from x: leave in_features out, and name the options."
            )
        self._check_options()
        super().__post_init__()

    @linen.nowrap
    def _call(
        self,
        x: NodeFeatures,
        edge_index: EdgeIndex,
        edge_data: ArrayLike | None = None,
        dropout: base.Dropout = None,
    ) -> Array:
        source, destination, widths = self._read_nodes(x)
        group_named = functools.cache(lambda name: _Group(name=name))
        parameters = {}
        for path, shape in self._shapes(widths).items():
            group, _, name = path.rpartition("/")
            declare = group_named(group) if group else self.param
            parameters[path] = declare(name, functools.partial(self._initial_value, path), shape)
        return self._run(parameters, source, destination, edge_index, edge_data, dropout)


@dataclasses.dataclass(kw_only=True, eq=False, repr=False)
class _Mode:
    deterministic: bool | None = None


class _ModuleWithDropout(_Mode, _Module):
    @linen.nowrap
    def _active_dropout(self, deterministic: bool | None) -> base.Dropout:
        if not self.dropout or linen.merge_param("deterministic", self.deterministic, deterministic):
            return None
        return linen.Dropout(self.dropout, deterministic=False, name="edge_dropout")


class _AttentionModule(_ModuleWithDropout):
    @linen.compact
    def __call__(
        self,
        x: NodeFeatures,
        edge_index: EdgeIndex,
        edge_attr: ArrayLike | None = None,
        *,
        deterministic: bool | None = None,
    ) -> Array:
        return self._call(x, edge_index, edge_attr, self._active_dropout(deterministic))


class GCNConv(convolutions.GCN, _Module):
    """Kipf and Welling's convolution. See `jgs.nn.GCNConv`."""

    out_features: int

    @linen.compact
    def __call__(self, x: ArrayLike, edge_index: EdgeIndex, edge_weight: ArrayLike | None = None) -> Array:
        return self._call(x, edge_index, edge_weight)


class SAGEConv(convolutions.SAGE, _Module):
    """GraphSAGE. See `jgs.nn.SAGEConv`."""

    out_features: int

    @linen.compact
    def __call__(self, x: NodeFeatures, edge_index: EdgeIndex) -> Array:
        return self._call(x, edge_index)


class GATConv(attention.GAT, _AttentionModule):
    """Graph attention. See `jgs.nn.GATConv`. If `x` is a pair of arrays, each has its own kernel."""

    out_features: int


class GATv2Conv(attention.GATv2, _AttentionModule):
    """GATv2. See `jgs.nn.GATv2Conv`."""

    out_features: int


class TransformerConv(attention.Transformer, _AttentionModule):
    """Dot-product attention along edges. See `jgs.nn.TransformerConv`."""

    out_features: int


class GINConv(convolutions.GIN, _Module):
    """The graph isomorphism layer. See `jgs.nn.GINConv`."""

    nn: Callable[[Array], Array]

    @linen.nowrap
    def _nn_parameters(self) -> list[Array]:
        if isinstance(self.nn, linen.Module) and self.nn.scope is not None:
            return jax.tree.leaves(self.nn.variables.get("params", {}))
        return []

    @linen.compact
    def __call__(self, x: NodeFeatures, edge_index: EdgeIndex) -> Array:
        return self._call(x, edge_index)


class APPNP(convolutions.APPNP, _ModuleWithDropout):
    """Personalised PageRank. See `jgs.nn.APPNP`."""

    K: int
    alpha: float

    @linen.compact
    def __call__(
        self,
        x: ArrayLike,
        edge_index: EdgeIndex,
        edge_weight: ArrayLike | None = None,
        *,
        deterministic: bool | None = None,
    ) -> Array:
        return self._call(x, edge_index, edge_weight, self._active_dropout(deterministic))
