"""Graph layers for Flax NNX, called as `layer(x, edge_index)`. `jgs.linen` has the same for Linen.

They need the `flax` extra. Graph options have the names of PyTorch Geometric (PyG), and the rest Flax's. A
layer never caches a graph. For one that stays the same, call `jgs.prepare` once and pass the `Graph` as
`edge_index`.

**Keywords.** Every layer but `HeteroConv` takes these three:

- `method` is "segment", for the deterministic kernels on sorted edges, or "scatter", which runs the same
  formulas by atomic scatter and sorts nothing. The parameters are the same, so
  `model.set_attributes(method="scatter")` switches a whole model. `backend="cpu"` cannot scatter.
- `backend` is "auto", or one of `jgs.available_backends()`.
- `dtype` is the type of the result. By default it is that of `x` and the parameters together; edge data do
  not change it.

Layers with weight matrices also take Flax's `use_bias`, `kernel_init` (Glorot uniform), `bias_init` (zeros)
and `param_dtype`, and need `rngs`.

**Inputs.** `x` is `[N, F]`. An extra batch axis is refused: use `jax.vmap`. Padding edges change nothing,
even with NaN weights or features.

On a bipartite graph, `x` is a pair `(sources, destinations)`, and `in_features` may be a pair too. Every
convolution but `GCNConv` and `APPNP` takes one. `SAGEConv`, `GATConv`, `GINConv` and `GINEConv` also take
`(sources, None)`, with a `Graph`, which knows the number of destinations.

`x` may be a sparse `BCOO` matrix. `GCNConv`, `ResGatedGraphConv`, the attention layers, and `SAGEConv` with a
sum, a mean or `project` multiply it as it is. The others make it dense first.

**Half types.** In float16 and bfloat16, a layer converts its operands to float32, computes there, and rounds
its result and each gradient once. So a half type gives float32's result whenever that fits. bfloat16 is
treated like float16 because, although it has the range, its 8 bits would lose attention scores and sums that
cancel. Half types therefore halve the parameters and the arrays between layers, but do not make a layer
faster. The pools and `jgs.gather_segment_reduce` read half types as they are.

**Dropout** follows `model.train()`, `model.eval()` and `nnx.view`, and a call takes `deterministic` and
`rngs` as `nnx.Dropout` does. A layer with `dropout` above 0 keeps its random stream in `edge_dropout/rngs`.

**Parameter trees** are the same in NNX and Linen, and are stable: a checkpoint restores in later versions.
Each layer lists its own, with PyG's names in brackets. A `kernel` is `[in, out]`, the transpose of PyG's
`weight`. Attention vectors are `[heads, out_features]`, and a kernel's columns go head by head.
`use_bias=False` removes every `bias`, unless a layer says otherwise. A parameter of the wrong shape is
refused by name when the layer is called.

**Outside jit**, a layer compiles once for each size of graph. That covers a wrapped module made of Flax's
dense layers, norms and `jax.nn`'s activations. A module or function of your own runs step by step, as it
would without the layer.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any, ClassVar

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
from jgs._graph.typed import Relation
from jgs._layers import attention, convolutions, gated, graph_norm, heterogeneous, pna, relational, wrappers
from jgs._layers.base import NodeFeatures
from jgs._layers.nnx_modules import Keys, Module, ModuleWithKernels, Sized, check_rngs, input_width
from jgs._layers.pooling import global_add_pool, global_max_pool, global_mean_pool, global_sum_pool
from jgs._layers.pyg_state import load_pyg_state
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

        The edges keep their order, and the new loops follow them. Loops that were replaced have become
        padding. The fused kernels never store the weights, so asking for them computes the scores a second
        time. As in PyG, the weights of `GATConv` and `GATv2Conv` are those after dropout, and
        `TransformerConv`'s are those before it.
        """
        dropout = self._active_dropout(deterministic, rngs)
        return self._call(x, edge_index, edge_attr, dropout=dropout, with_weights=return_attention_weights)


@dataclasses.dataclass(eq=False, repr=False)
class GCNConv(Sized, convolutions.GCN, ModuleWithKernels):
    """Kipf and Welling's convolution: `D^-1/2 (A + I) D^-1/2 x @ kernel + bias`, with D the in-degrees.

    With `add_self_loops`, each node gets exactly one loop. A node that has loops keeps its last one, with
    that weight. The loop is added as a term on the node, so no edge is appended.

    `edge_weight` is `[E]` and may be negative, but the layer takes the square root of each degree. A negative
    degree is an error that names the node. If the weights or the edges are traced, or span several processes,
    jgs cannot check, and that node and those that it sends to get NaN.

    The layer aggregates before or after the dense product, whichever is less work by the rule of
    `jgs.gather_segment_matmul`. So it aggregates the narrower of its input and its output.

    Its parameter tree has `kernel` (`lin`) and `bias`.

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

    With a sum or a mean, it orders its two steps as `GCNConv` does. On a sampled neighbourhood, which has far
    fewer destinations than sources, it usually aggregates first.

    Its parameter tree has:

    - `neighbors/kernel` and `bias` (`lin_l`);
    - `root/kernel` (`lin_r`), with `root_weight`;
    - `projection/{kernel,bias}` (`lin`), with `project`. `use_bias=False` leaves this bias in place.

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

    Existing loops are replaced by new ones, with no new sort. On a bipartite graph the new loops join source
    `i` to destination `i`, as in PyG. That suits sampled neighbourhoods, where the destinations are the first
    sources; for two kinds of node, pass `add_self_loops=False`. If the two counts differ, adding those loops
    sorts even a prepared `Graph` again.

    Its parameter tree has:

    - `source/kernel` (`lin` or `lin_src`), `att_src`, `att_dst` and `bias`;
    - `destination/kernel` (`lin_dst`), if `in_features` is a pair;
    - `edge/kernel` (`lin_edge`) and `att_edge`, with `edge_dim`;
    - `skip/kernel` (`res`), with `residual`.

    Args:
        heads: the number of heads.
        concat: joins the heads; if False, averages them.
        negative_slope: of the LeakyReLU.
        dropout: the share of attention weights that is dropped in training.
        add_self_loops: replaces the graph's loops by one for each node.
        edge_dim: the width of `edge_attr`, if there is one.
        fill_value: the new loops' features: a number, or the "mean", "sum", "max" or "min" of incoming edges.
        residual: adds `x @ skip.kernel`.

    >>> layer = jgs.nn.GATConv(4, 8, heads=2, rngs=nnx.Rngs(0))
    >>> x, edge_index = jnp.ones((3, 4)), jnp.array([[0, 1], [1, 2]])
    >>> out, (edges, weights) = layer(x, edge_index, return_attention_weights=True)
    >>> out.shape, edges.shape, weights.shape
    ((3, 16), (2, 5), (5, 2))
    """


@dataclasses.dataclass(eq=False, repr=False)
class GATv2Conv(Sized, attention.GATv2, _AttentionModule):
    """GATv2: `jgs.gatv2_attention` over two dense layers of `x`. It has `GATConv`'s options and loops.

    Its parameter tree has:

    - `source/{kernel,bias}` (`lin_l`), `att` and `bias`;
    - `destination/{kernel,bias}` (`lin_r`), unless `share_weights`;
    - `edge/kernel` (`lin_edge`), with `edge_dim`;
    - `skip/kernel` (`res`), with `residual`.

    Args:
        share_weights: uses one dense layer for sources and destinations.
    """


@dataclasses.dataclass(eq=False, repr=False)
class TransformerConv(Sized, attention.Transformer, _AttentionModule):
    """`jgs.dot_product_attention` over dense layers of `x`, plus a dense layer `root` of the node itself.

    `heads`, `concat`, `dropout` and `edge_dim` are as for `GATConv`. No loops are added.

    Its parameter tree has:

    - `{query,key,value}/{kernel,bias}` (`lin_query`, `lin_key`, `lin_value`);
    - `edge/kernel` (`lin_edge`), with `edge_dim`;
    - `root/{kernel,bias}` (`lin_skip`), with `root_weight`;
    - `gate/kernel` (`lin_beta`), with `root_weight` and `beta`.

    Args:
        root_weight: whether there is a `root` term.
        beta: mixes the two terms by a learned gate instead of adding them.
    """


@dataclasses.dataclass(eq=False, repr=False)
class GINConv(wrappers.GIN, Module):
    """The graph isomorphism layer: `nn((1 + eps) * x + aggr(x[sources]))`.

    On a padded batch, call it with `mask`. The mask reaches every Flax `BatchNorm` in `nn`, at any depth, and
    every module of yours whose `__call__` has an argument `mask`. If `nn` is a plain function, give it that
    argument, since in NNX the layer cannot see the modules that a function closes over. If no row counts, the
    running statistics stay as they were.

    With a half type, `nn` gets the sum in float32, and a float32 result is rounded to the layer's type. If
    `nn` is a Flax module, that type counts its parameters too. A module with its own half `dtype` rounds the
    sum itself, which can overflow in float16.

    It has the parameters under `nn`, and with `train_eps` the scalar `epsilon` (`eps`).

    Args:
        nn: a module or a function, usually an MLP.
        eps: the extra weight of the node itself.
        train_eps: makes that the parameter `epsilon`, which starts at `eps`.
        aggr: "sum" (or "add"), "mean", "max" or "min".
    """

    def __call__(self, x: NodeFeatures, edge_index: EdgeIndex, *, mask: ArrayLike | None = None) -> Array:
        """`mask` is `[destinations]`, and False for padded nodes. It reaches the `BatchNorm`s in `nn`."""
        return self._call(x, edge_index, mask=mask)


@dataclasses.dataclass(eq=False, repr=False)
class GINEConv(wrappers.GINE, Module):
    """`GINConv` with edge features: `nn((1 + eps) * x + aggr(relu(x[sources] + edge_attr)))`.

    For a sum or a mean it stores no messages. It has `GINConv`'s options and parameter tree, and with
    `edge_dim` also `edge/{kernel,bias}` (`lin`).

    Args:
        edge_dim: the width of `edge_attr`, which a dense layer `edge` then brings to that of `x`. It needs
            `rngs`.
        in_features: the width of `x`, if there is an `edge_dim`. By default it is read from `nn`.
    """

    _: dataclasses.KW_ONLY
    in_features: int | None = None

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

    If `nn` is made of Flax's dense layers, layer norms and activations, it is fused as a message. Any other
    `nn` gets a stored row for each edge. The layer has the parameters under `nn`.

    Args:
        nn: a module or a function, from twice the width of `x`.
        aggr: "max", "min", "sum" (or "add") or "mean".
    """

    def __call__(self, x: NodeFeatures, edge_index: EdgeIndex, *, mask: ArrayLike | None = None) -> Array:
        """The `BatchNorm`s in `nn` leave out padding, and any edge at which `mask`, `[E]`, is False."""
        return self._call(x, edge_index, mask=mask)


@dataclasses.dataclass(eq=False, repr=False)
class ResGatedGraphConv(gated.ResGated, Sized, ModuleWithKernels):
    """Bresson and Laurent's layer: `aggr(act(key(x[d]) + query(x[s])) * value(x[s])) + root(x) + bias`.

    For a sum or a mean it stores no messages. Its parameter tree has:

    - `{key,query,value}/{kernel,bias}` (`lin_key`, `lin_query`, `lin_value`). `use_bias=False` leaves these
      three biases in place;
    - `root/kernel` (`lin_skip`), with `root_weight`;
    - `bias`.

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

    It keeps a row for each edge. If `x` is a pair, both arrays must have one width. Its parameter tree has:

    - `pre_0/{kernel,bias}`, `post_0/{kernel,bias}` and so on (`pre_nns`, `post_nns`), with a first axis for
      the towers;
    - `output/{kernel,bias}` (`lin`);
    - `edge/{kernel,bias}` (`edge_encoder`), with `edge_dim`;
    - `avg_deg_lin` and `avg_deg_log` (the same, in `aggr_module`), with `train_norm`.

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

    Its memory follows the edges and the kernels, apart from one count for each node and relation. Its
    parameter tree has:

    - `kernel` (`weight`), in PyG's own layout, and `bias`;
    - `coefficients` (`comp`), with `num_bases`;
    - `root/kernel` (`root`), with `root_weight`.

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


class HeteroConv(nnx.Module):
    """Runs a layer on each relation, and combines the results for each type of destination.

    `x` and the result are dictionaries by node type, and `graphs` is one by relation, as from `jgs.prepare`.
    A relation that `graphs` lacks is skipped, and a type that receives none is returned unchanged. On a
    sampled block, the result has a row for each destination.

    Its parameter tree has each layer under a name such as `layers_author__writes__paper` (`convs`).

    Args:
        layers: a layer for each relation. One between two types gets `x` as a pair, and must add no
            self-loops.
        aggr: "sum", "mean", "max", "min", or "cat", which joins the results in the order of `layers`.

    >>> writes = ("author", "writes", "paper")
    >>> graphs = jgs.prepare({writes: [[0, 1], [2, 2]]}, {"author": 2, "paper": 3})
    >>> layer = jgs.nn.HeteroConv({writes: jgs.nn.SAGEConv((4, 5), 8, rngs=nnx.Rngs(0))})
    >>> layer({"author": jnp.ones((2, 4)), "paper": jnp.ones((3, 5))}, graphs)["paper"].shape
    (3, 8)
    """

    __signature__ = Constructor()

    def __init__(self, layers: Mapping[Relation, Any], aggr: str = "sum") -> None:
        self._relations, self.aggr = tuple(heterogeneous.check_layers(layers, aggr)), aggr
        for relation, layer in layers.items():
            setattr(self, f"layers_{heterogeneous.label(relation)}", layer)

    @property
    def layers(self) -> dict[Relation, Any]:
        """The layer of each relation."""
        return {each: getattr(self, f"layers_{heterogeneous.label(each)}") for each in self._relations}

    def __call__(
        self, x: Mapping[str, ArrayLike], graphs: Mapping[Relation, EdgeIndex], **keywords: Any
    ) -> dict[str, Array]:
        """A keyword such as `edge_attr` is a dictionary by relation, whose entries go to those layers."""
        return heterogeneous.convolve(self.layers, self.aggr, x, graphs, keywords)


@dataclasses.dataclass(eq=False, repr=False)
class HGTConv(heterogeneous.HGT, Sized, ModuleWithKernels):
    """The heterogeneous graph transformer of Hu et al., with one softmax over all the edges into a node.

    It is called as `HeteroConv` is. A type that receives no relation of `metadata` is returned unchanged. The
    layer keeps a key and a value for each relation and each of its sources, and nothing wide for an edge.
    Where several relations lead to one type, each call sorts their edges together.

    Its parameter tree has these for a type `paper` and a relation `("author", "writes", "paper")`:

    - `kqv_paper/{kernel,bias}` (`kqv_lin`);
    - `output_paper/{kernel,bias,skip}` (`out_lin`, `skip`);
    - `relation_author__writes__paper/{key,value,prior}` (`k_rel`, `v_rel`, `p_rel`), each with a first axis
      for the heads.

    Args:
        in_features: one width, or a dictionary of them by node type. A type whose width is `out_features`
            gets a gated skip connection.
        out_features: the width of all heads together.
        metadata: a pair of the node types and the relations.
        heads: the number of heads.
    """

    in_features: int | Mapping[str, int]  # type: ignore[assignment]

    _collections: ClassVar[tuple[str, ...]] = ("metadata", "in_features")

    def _declared_widths(self) -> Any:
        return self._read_widths(self.in_features)

    def __call__(self, x: Mapping[str, ArrayLike], graphs: Mapping[Relation, EdgeIndex]) -> dict[str, Array]:
        widths = self._declared_widths()
        features = heterogeneous.read_features(x, widths)
        for kind, rows in features.items():
            if rows.shape[1] != widths[kind]:
                raise ValueError(
                    f"x[{kind!r}] has {rows.shape[1]} features, but the layer was built for {widths[kind]}."
                )
        return self._run_on_types(self._parameters(widths), features, graphs)


@dataclasses.dataclass(eq=False, repr=False)
class _InFeatures:
    """As a later base than the formula, it makes `in_features` the first argument."""

    in_features: int


@dataclasses.dataclass(eq=False, repr=False)
class GraphNorm(graph_norm.GraphNorm, _InFeatures, Module):
    """Normalises each graph's nodes: `scale * c / sqrt(mean(c ** 2) + eps) + bias`.

    Here `c = x - mean_scale * mean(x)`, and the means are over a graph's nodes, for each feature.

    Its parameter tree has `scale` (`weight`), `bias` and `mean_scale`.
    """

    def __call__(
        self, x: ArrayLike, batch: ArrayLike | None = None, size: int | None = None, *, sorted: bool = False
    ) -> Array:
        """`batch`, `size` and `sorted` are as for `global_mean_pool`. A padded node gets 0."""
        return self._call(x, (batch, size, sorted))


@dataclasses.dataclass(eq=False, repr=False)
class APPNP(convolutions.APPNP, Module):
    """Personalised PageRank: `K` steps of `h = (1 - alpha) * A h + alpha * x`, with `GCNConv`'s matrix as A.

    It has no parameters. Loops and negative weights are treated as in `GCNConv`.

    Args:
        dropout: the share of edges that is dropped in training, anew at each step.
        add_self_loops: as for `GCNConv`.
        normalize: as for `GCNConv`.
    """

    K: int
    alpha: float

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
