"""Graph layers for Flax NNX, called as `layer(x, edge_index)`. `jgs.linen` has the same for Linen.

Every layer takes these keywords:

    method: "segment" (deterministic segment reduction) or "scatter" (atomic scatter).
    backend: "auto", or one of `jgs.available_backends()`.
    dtype: the type of the result; by default that of `x` and the parameters together. A half type is
        computed in float32 and rounded once.

Those with kernels also take Flax's `use_bias`, `kernel_init`, `bias_init`, `param_dtype` and `rngs`. Where
`in_features` may be a pair (sources, destinations), so may `x`.
"""

import dataclasses
from typing import Any

from jax import Array
from jax.typing import ArrayLike

try:
    from flax import nnx
except ImportError as error:
    raise ImportError(
        f"jgs.nn needs Flax, which cannot be imported ({error}). Install jgs with its `flax` extra, "
        "which also picks a JAX that Flax runs on."
    ) from error

from jgs._graph import EdgeIndex
from jgs._layers import attention, convolutions, gated, graph_norm, pna, relational, wrappers
from jgs._layers.base import NodeFeatures
from jgs._layers.nnx_modules import Keys, Module, ModuleWithKernels, Sized, check_rngs, input_width
from jgs._layers.pooling import global_add_pool, global_max_pool, global_mean_pool, global_sum_pool
from jgs._layers.pyg_state import load_pyg_state

__all__ = [
    "APPNP",
    "EdgeConv",
    "GATConv",
    "GATv2Conv",
    "GCNConv",
    "GINConv",
    "GINEConv",
    "GraphNorm",
    "PNAConv",
    "RGCNConv",
    "ResGatedGraphConv",
    "SAGEConv",
    "TransformerConv",
    "global_add_pool",
    "global_max_pool",
    "global_mean_pool",
    "global_sum_pool",
    "load_pyg_state",
]


class _AttentionModule(ModuleWithKernels):
    def __call__(
        self,
        x: NodeFeatures,
        edge_index: EdgeIndex,
        edge_attr: ArrayLike | None = None,
        *,
        deterministic: bool | None = None,
        rngs: Keys = None,
        return_attention_weights: bool | None = False,
    ) -> Any:
        """`edge_attr` is `[E, edge_dim]`. `deterministic` and `rngs` are as for `nnx.Dropout`.

        With `return_attention_weights`, the result is `out, (edge_index, weights)`: the `[2, E]` edges that
        the layer used, its loops included, and their `[E, heads]` weights. Padding has the weight 0.
        """
        dropout = self._active_dropout(deterministic, rngs)
        return self._call(x, edge_index, edge_attr, dropout=dropout, with_weights=return_attention_weights)


@dataclasses.dataclass(eq=False, repr=False)
class GCNConv(Sized, convolutions.GCN, ModuleWithKernels):
    """Kipf and Welling's convolution: `D^-1/2 (A + I) D^-1/2 x @ kernel + bias`, with D the in-degrees.

    Args:
        improved: new loops weigh 2.
        add_self_loops: gives a loop to each node that has none; by default, if `normalize`.
        normalize: if False, the layer is `A x @ kernel + bias`.

    >>> layer = jgs.nn.GCNConv(4, 2, rngs=nnx.Rngs(0))
    >>> layer(jnp.ones((3, 4)), jnp.array([[0, 1], [1, 2]])).shape
    (3, 2)
    """

    def __call__(self, x: ArrayLike, edge_index: EdgeIndex, edge_weight: ArrayLike | None = None) -> Array:
        return self._call(x, edge_index, edge_weight)


@dataclasses.dataclass(eq=False, repr=False)
class SAGEConv(Sized, convolutions.SAGE, ModuleWithKernels):
    """GraphSAGE: `aggr(x[sources]) @ neighbors.kernel + x @ root.kernel + bias`.

    Args:
        aggr: "mean", "sum" (or "add"), "max" or "min".
        normalize: scales each output row to length 1. A row of zeros stays 0, and has gradient 0.
        root_weight: whether there is a `root` term.
        project: sends the sources through a dense layer and a ReLU first.
    """

    def __call__(self, x: NodeFeatures, edge_index: EdgeIndex) -> Array:
        return self._call(x, edge_index)


@dataclasses.dataclass(eq=False, repr=False)
class GATConv(Sized, attention.GAT, _AttentionModule):
    """Graph attention: `jgs.gat_attention` over `x @ source.kernel`, with `out_features` for each head.

    Args:
        heads: the number of heads.
        concat: joins the heads; if False, averages them.
        negative_slope: of the LeakyReLU.
        dropout: the share of attention weights that is dropped in training.
        add_self_loops: replaces the graph's loops by one for each node.
        edge_dim: the width of `edge_attr`, if there is one.
        fill_value: the new loops' features: a number, or the "mean", "sum", "max" or "min" of incoming edges.
        residual: adds `x @ skip.kernel`.
    """


@dataclasses.dataclass(eq=False, repr=False)
class GATv2Conv(Sized, attention.GATv2, _AttentionModule):
    """GATv2: `jgs.gatv2_attention` over two dense layers of `x`. It has `GATConv`'s options, and:

    Args:
        share_weights: uses one dense layer for sources and destinations.
    """


@dataclasses.dataclass(eq=False, repr=False)
class TransformerConv(Sized, attention.Transformer, _AttentionModule):
    """`jgs.dot_product_attention` over dense layers of `x`, plus a dense layer `root` of the node itself.

    `heads`, `concat`, `dropout` and `edge_dim` are as for `GATConv`. No loops are added.

    Args:
        root_weight: whether there is a `root` term.
        beta: mixes the two terms by a learned gate instead of adding them.
    """


@dataclasses.dataclass(eq=False, repr=False)
class GINConv(wrappers.GIN, Module):
    """The graph isomorphism layer: `nn((1 + eps) * x + aggr(x[sources]))`.

    Args:
        nn: a module or a function, usually an MLP.
        eps: the extra weight of the node itself.
        train_eps: makes that the parameter `epsilon`, which starts at `eps`.
        aggr: "sum" (or "add"), "mean", "max" or "min".
    """

    _: dataclasses.KW_ONLY
    rngs: dataclasses.InitVar[nnx.Rngs | None] = None

    def __call__(self, x: NodeFeatures, edge_index: EdgeIndex, *, mask: ArrayLike | None = None) -> Array:
        """`mask` is `[destinations]`, and False for padded nodes. It reaches the `BatchNorm`s in `nn`."""
        return self._call(x, edge_index, mask=mask)


@dataclasses.dataclass(eq=False, repr=False)
class GINEConv(wrappers.GINE, Module):
    """`GINConv` with edge features: `nn((1 + eps) * x + aggr(relu(x[sources] + edge_attr)))`.

    Args:
        edge_dim: the width of `edge_attr`, which a dense layer `edge` then brings to that of `x`. It needs
            `rngs`.
        in_features: the width of `x`, if there is an `edge_dim`. By default it is read from `nn`.
    """

    _: dataclasses.KW_ONLY
    in_features: int | None = None
    rngs: dataclasses.InitVar[nnx.Rngs | None] = None

    def __post_init__(self, rngs: nnx.Rngs | None) -> None:
        if self.edge_dim is not None:
            check_rngs(rngs)
            self.in_features = input_width(self.nn) if self.in_features is None else self.in_features
            if self.in_features is None:
                raise ValueError(
                    "edge_dim needs the width of x, which nn does not declare. Pass in_features."
                )
        super().__post_init__(rngs)

    def __call__(
        self,
        x: NodeFeatures,
        edge_index: EdgeIndex,
        edge_attr: ArrayLike | None = None,
        *,
        mask: ArrayLike | None = None,
    ) -> Array:
        """`mask` is as for `GINConv`."""
        return self._call(x, edge_index, edge_attr, mask=mask)


@dataclasses.dataclass(eq=False, repr=False)
class EdgeConv(wrappers.EdgeConv, Module):
    """The layer of dynamic graph CNNs: `aggr(nn(concatenate([x[d], x[s] - x[d]])))` over the edges `(s, d)`.

    Args:
        nn: a module or a function, from twice the width of `x`.
        aggr: "max", "min", "sum" (or "add") or "mean".
    """

    _: dataclasses.KW_ONLY
    rngs: dataclasses.InitVar[nnx.Rngs | None] = None

    def __call__(self, x: NodeFeatures, edge_index: EdgeIndex, *, mask: ArrayLike | None = None) -> Array:
        """The `BatchNorm`s in `nn` leave out padding, and any edge at which `mask`, `[E]`, is False."""
        return self._call(x, edge_index, mask=mask)


@dataclasses.dataclass(eq=False, repr=False)
class ResGatedGraphConv(gated.ResGated, Sized, ModuleWithKernels):
    """Bresson and Laurent's layer: `aggr(act(key(x[d]) + query(x[s])) * value(x[s])) + root(x) + bias`.

    Args:
        act: a function, a module, or a name such as "sigmoid".
        edge_dim: the width of `edge_attr`, which is appended to the inputs of `key`, `query` and `value`.
        root_weight: whether there is a `root` term.
        aggr: "sum" (or "add"), "mean", "max" or "min".
    """

    def __call__(self, x: NodeFeatures, edge_index: EdgeIndex, edge_attr: ArrayLike | None = None) -> Array:
        return self._call(x, edge_index, edge_attr)


@dataclasses.dataclass(eq=False, repr=False)
class PNAConv(pna.PNA, Sized, ModuleWithKernels):
    """Principal neighbourhood aggregation: `output(post([x, scalers(aggregators(pre([x[d], x[s], e])))]))`.

    Args:
        aggregators: some of "sum" (or "add"), "mean", "max", "min", "var" and "std".
        scalers: some of "identity", "amplification", "attenuation", "linear" and "inverse_linear".
        deg: the histogram of in-degrees in the training set, as `numpy.bincount` gives it.
        edge_dim: the width of `edge_attr`, which a dense layer `edge` turns into `e`.
        towers: the number of separate MLPs `pre` and `post`, each for its share of `out_features`.
        pre_layers: the number of dense layers in `pre`.
        post_layers: the same for `post`.
        divide_input: gives each tower its share of the input features, and not all of them.
        act: between the dense layers of an MLP: a function, a module, or a name such as "relu".
        act_kwargs: keywords for an activation that is given by name.
        train_norm: makes the two mean degrees that the scalers divide by into parameters.
    """

    def __call__(self, x: NodeFeatures, edge_index: EdgeIndex, edge_attr: ArrayLike | None = None) -> Array:
        return self._call(x, edge_index, edge_attr)


@dataclasses.dataclass(eq=False, repr=False)
class RGCNConv(relational.RGCN, Sized, ModuleWithKernels):
    """The relational convolution: the sum over r of `aggr(x[sources of type r]) @ kernel[r]`, plus `root(x)`.

    Args:
        num_relations: the number of edge types.
        num_bases: makes each relation's kernel a combination of this many shared ones.
        num_blocks: makes each kernel block-diagonal, with this many blocks.
        aggr: "mean", "sum" (or "add"), "max" or "min", within each relation.
        root_weight: whether there is a `root` term.
        is_sorted: PyG's promise that `edge_type` is sorted. It has no effect.
    """

    def __call__(self, x: NodeFeatures, edge_index: EdgeIndex, edge_type: ArrayLike) -> Array:
        """`edge_type` is `[E]`. A type out of range is refused if concrete, and is padding if traced."""
        return self._call(x, edge_index, edge_type)


@dataclasses.dataclass(eq=False, repr=False)
class _Wide:
    in_features: int


@dataclasses.dataclass(eq=False, repr=False)
class GraphNorm(graph_norm.GraphNorm, _Wide, Module):
    """Normalises each graph's nodes: `scale * c / sqrt(mean(c ** 2) + eps) + bias`.

    Here `c = x - mean_scale * mean(x)`, and the means are over a graph's nodes, for each feature.
    """

    _: dataclasses.KW_ONLY
    rngs: dataclasses.InitVar[nnx.Rngs | None] = None

    def __call__(
        self, x: ArrayLike, batch: ArrayLike | None = None, size: int | None = None, *, sorted: bool = False
    ) -> Array:
        """`batch`, `size` and `sorted` are as for `global_mean_pool`. A padded node gets 0."""
        return self._call(x, (batch, size, sorted))


@dataclasses.dataclass(eq=False, repr=False)
class APPNP(convolutions.APPNP, Module):
    """Personalised PageRank: `K` steps of `h = (1 - alpha) * A h + alpha * x`, with `GCNConv`'s matrix as A.

    Args:
        dropout: the share of edges that is dropped in training, anew at each step.
        add_self_loops: as for `GCNConv`.
        normalize: as for `GCNConv`.
    """

    K: int
    alpha: float
    _: dataclasses.KW_ONLY
    rngs: dataclasses.InitVar[nnx.Rngs | None] = None

    def __call__(
        self,
        x: ArrayLike,
        edge_index: EdgeIndex,
        edge_weight: ArrayLike | None = None,
        *,
        deterministic: bool | None = None,
        rngs: Keys = None,
    ) -> Array:
        return self._call(x, edge_index, edge_weight, dropout=self._active_dropout(deterministic, rngs))
