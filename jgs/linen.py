"""Graph layers for Flax Linen, with the options and the parameter trees of those in `jgs.nn`.

As usual in Linen, the input width is read from `x`: a layer is built as `GCNConv(out_features)`. A layer with
dropout needs `deterministic`, when built or when called, and draws on the "dropout" random stream.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any

from jax import Array
from jax.typing import ArrayLike

try:
    from flax import linen
    from flax.core import FrozenDict
except ImportError as error:
    raise ImportError(
        f"jgs.linen needs Flax, which cannot be imported ({error}). Install jgs with its `flax` extra, "
        "which also picks a JAX that Flax runs on."
    ) from error

from jgs._graph import EdgeIndex
from jgs._graph.typed import Relation
from jgs._layers import attention, convolutions, gated, graph_norm, heterogeneous, pna, relational, wrappers
from jgs._layers.base import NodeFeatures
from jgs._layers.linen_modules import Module, ModuleWithDropout
from jgs._layers.pooling import global_add_pool, global_max_pool, global_mean_pool, global_sum_pool
from jgs._layers.signatures import Constructor

__all__ = [
    "APPNP",
    "EdgeConv",
    "GATConv",
    "GATv2Conv",
    "GCNConv",
    "GINConv",
    "GINEConv",
    "GraphNorm",
    "HGTConv",
    "HeteroConv",
    "PNAConv",
    "RGCNConv",
    "ResGatedGraphConv",
    "SAGEConv",
    "TransformerConv",
    "global_add_pool",
    "global_max_pool",
    "global_mean_pool",
    "global_sum_pool",
]


@dataclasses.dataclass(eq=False, repr=False)
class _Sized:
    """As the last of a layer's dataclass bases, it makes `out_features` the first argument."""

    out_features: int


class _AttentionModule(ModuleWithDropout):
    @linen.compact
    def __call__(
        self,
        x: NodeFeatures,
        edge_index: EdgeIndex,
        edge_attr: ArrayLike | None = None,
        *,
        deterministic: bool | None = None,
        return_attention_weights: bool | None = False,
    ) -> Any:
        dropout = self._active_dropout(deterministic)
        return self._call(x, edge_index, edge_attr, dropout=dropout, with_weights=return_attention_weights)


class GCNConv(convolutions.GCN, _Sized, Module):
    """Kipf and Welling's convolution. See `jgs.nn.GCNConv`.

    >>> module, x, edge_index = jgs.linen.GCNConv(2), jnp.ones((3, 4)), jnp.array([[0, 1], [1, 2]])
    >>> module.apply(module.init(jax.random.key(0), x, edge_index), x, edge_index).shape
    (3, 2)
    """

    @linen.compact
    def __call__(self, x: ArrayLike, edge_index: EdgeIndex, edge_weight: ArrayLike | None = None) -> Array:
        return self._call(x, edge_index, edge_weight)


class SAGEConv(convolutions.SAGE, _Sized, Module):
    """GraphSAGE. See `jgs.nn.SAGEConv`."""

    @linen.compact
    def __call__(self, x: NodeFeatures, edge_index: EdgeIndex) -> Array:
        return self._call(x, edge_index)


class GATConv(attention.GAT, _Sized, _AttentionModule):
    """Graph attention. See `jgs.nn.GATConv`. If `x` is a pair of arrays, each has its own kernel."""


class GATv2Conv(attention.GATv2, _Sized, _AttentionModule):
    """GATv2. See `jgs.nn.GATv2Conv`."""


class TransformerConv(attention.Transformer, _Sized, _AttentionModule):
    """Dot-product attention along edges. See `jgs.nn.TransformerConv`."""


class GINConv(wrappers.GIN, Module):
    """The graph isomorphism layer. See `jgs.nn.GINConv`."""

    @linen.compact
    def __call__(self, x: NodeFeatures, edge_index: EdgeIndex, *, mask: ArrayLike | None = None) -> Array:
        return self._call(x, edge_index, mask=mask)


class GINEConv(wrappers.GINE, Module):
    """The graph isomorphism layer with edge features. See `jgs.nn.GINEConv`."""

    @linen.compact
    def __call__(
        self,
        x: NodeFeatures,
        edge_index: EdgeIndex,
        edge_attr: ArrayLike | None = None,
        *,
        mask: ArrayLike | None = None,
    ) -> Array:
        return self._call(x, edge_index, edge_attr, mask=mask)


class EdgeConv(wrappers.EdgeConv, Module):
    """The layer of dynamic graph CNNs. See `jgs.nn.EdgeConv`."""

    @linen.compact
    def __call__(self, x: NodeFeatures, edge_index: EdgeIndex, *, mask: ArrayLike | None = None) -> Array:
        return self._call(x, edge_index, mask=mask)


class ResGatedGraphConv(gated.ResGated, _Sized, Module):
    """Bresson and Laurent's gated layer. See `jgs.nn.ResGatedGraphConv`."""

    @linen.compact
    def __call__(self, x: NodeFeatures, edge_index: EdgeIndex, edge_attr: ArrayLike | None = None) -> Array:
        return self._call(x, edge_index, edge_attr)


class PNAConv(pna.PNA, _Sized, Module):
    """Principal neighbourhood aggregation. See `jgs.nn.PNAConv`."""

    @linen.compact
    def __call__(self, x: NodeFeatures, edge_index: EdgeIndex, edge_attr: ArrayLike | None = None) -> Array:
        return self._call(x, edge_index, edge_attr)


class RGCNConv(relational.RGCN, _Sized, Module):
    """The relational convolution. See `jgs.nn.RGCNConv`."""

    @linen.compact
    def __call__(self, x: NodeFeatures, edge_index: EdgeIndex, edge_type: ArrayLike) -> Array:
        return self._call(x, edge_index, edge_type)


class _Labelled(tuple[str, str, str]):
    """Linen names a module in a dictionary by the text of its key."""

    def __str__(self) -> str:
        return heterogeneous.label(self)


class HeteroConv(linen.Module):
    """A layer for each relation. See `jgs.nn.HeteroConv`."""

    layers: Mapping[Relation, Any]
    aggr: str = "sum"
    __signature__ = Constructor()

    def __post_init__(self) -> None:
        heterogeneous.check_layers(self.layers, self.aggr)
        self.layers = FrozenDict({_Labelled(relation): layer for relation, layer in self.layers.items()})
        super().__post_init__()

    def __call__(
        self, x: Mapping[str, ArrayLike], graphs: Mapping[Relation, EdgeIndex], **keywords: Any
    ) -> dict[str, Array]:
        return heterogeneous.convolve(self.layers, self.aggr, x, graphs, keywords)


class HGTConv(heterogeneous.HGT, _Sized, Module):
    """The heterogeneous graph transformer. See `jgs.nn.HGTConv`."""

    @linen.compact
    def __call__(self, x: Mapping[str, ArrayLike], graphs: Mapping[Relation, EdgeIndex]) -> dict[str, Array]:
        features = heterogeneous.read_features(x, self.metadata[0])
        widths = {kind: rows.shape[1] for kind, rows in features.items()}
        return self._run_on_types(self._parameters(widths), features, graphs)


class GraphNorm(graph_norm.GraphNorm, Module):
    """Normalises the nodes of each graph. See `jgs.nn.GraphNorm`."""

    def __post_init__(self) -> None:
        if isinstance(self.eps, int) and self.eps > 0:
            raise TypeError(f"eps is {self.eps}. Linen reads the input width from x: leave in_features out.")
        super().__post_init__()

    @linen.compact
    def __call__(
        self, x: ArrayLike, batch: ArrayLike | None = None, size: int | None = None, *, sorted: bool = False
    ) -> Array:
        return self._call(x, (batch, size, sorted))


class APPNP(convolutions.APPNP, ModuleWithDropout):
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
        return self._call(x, edge_index, edge_weight, dropout=self._active_dropout(deterministic))
