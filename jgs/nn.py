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
import functools
import operator
from collections.abc import Callable
from typing import Any

import jax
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
from jgs._graph.indices import as_count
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

_Keys = nnx.Rngs | nnx.RngStream | None


class _Module(base.Layer, nnx.Module):
    """Holds a layer's parameters as attributes, one level of `nnx.Dict` deep, and its dropout."""

    def __post_init__(self, rngs: nnx.Rngs | None) -> None:
        self._check_options()
        shapes = self._shapes(self._declared_widths() or base.Widths(0, 0, paired=False))
        self._paths = tuple(shapes)
        self._create_parameters(shapes, rngs)
        if hasattr(self, "dropout"):
            self.edge_dropout = nnx.Dropout(self.dropout, rngs=rngs if self.dropout else None)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "dropout" and hasattr(self, "edge_dropout"):
            base.check_fraction(value, name)
            self.edge_dropout.rate = value
        super().__setattr__(name, value)

    def _declared_widths(self) -> base.Widths | None:
        return None

    def _create_parameters(self, shapes: base.Shapes, rngs: nnx.Rngs | None) -> None:
        for path, shape in shapes.items():
            group, _, name = path.rpartition("/")
            if group and not hasattr(self, group):
                setattr(self, group, nnx.Dict())
            key: Any = None if rngs is None else rngs.params()  # GIN's epsilon needs none
            value = self._initial_value(path, key, shape)
            setattr(getattr(self, group) if group else self, name, nnx.Param(value))

    def _call(
        self,
        x: NodeFeatures,
        edge_index: EdgeIndex,
        edge_data: ArrayLike | None = None,
        dropout: base.Dropout = None,
    ) -> Array:
        source, destination, given = self._read_nodes(x)
        declared = self._declared_widths() or given
        if given.source != declared.source or (destination is not None and given[:2] != declared[:2]):
            raise ValueError(
                f"x has {given[:2] if given.paired else given.source} features, but the layer was built with "
                f"in_features={declared[:2] if declared.paired else declared.source}."
            )
        parameters = {path: operator.attrgetter(path.replace("/", "."))(self)[...] for path in self._paths}
        for path, shape in self._shapes(declared).items():
            if path in parameters:
                base.check_parameter(path, parameters[path].shape, shape)
        return self._run(parameters, source, destination, edge_index, edge_data, dropout)

    def _active_dropout(self, deterministic: bool | None, rngs: _Keys) -> base.Dropout:
        module = self.edge_dropout
        if not module.rate or (module.deterministic if deterministic is None else deterministic):
            return None
        if rngs is None and module.rngs is None:
            raise ValueError("Dropout needs random keys. Pass rngs when building or calling the layer.")
        return functools.partial(module, deterministic=deterministic, rngs=rngs)


@dataclasses.dataclass(eq=False, repr=False)
class _Sized:
    """The arguments that come first in a layer with kernels."""

    in_features: int | tuple[int, int]
    out_features: int
    _: dataclasses.KW_ONLY
    rngs: dataclasses.InitVar[nnx.Rngs]


class _ModuleWithKernels(base.LayerWithKernels, _Module):
    in_features: int | tuple[int, int]

    def __post_init__(self, rngs: nnx.Rngs | None) -> None:
        if not isinstance(rngs, nnx.Rngs):
            raise TypeError(f"rngs must be an nnx.Rngs, such as nnx.Rngs(0), got {rngs!r}.")
        super().__post_init__(rngs)
        # Functions compare by identity, so keeping them would make equal models compile separately.
        del self.kernel_init, self.bias_init

    def _declared_widths(self) -> base.Widths:
        given: Any = self.in_features
        paired = self._takes_pairs and isinstance(given, tuple) and len(given) == 2
        source, destination = (as_count(n, "in_features") for n in (given if paired else [given] * 2))
        return base.Widths(source, destination, paired)


class _AttentionModule(_ModuleWithKernels):
    def __call__(
        self,
        x: NodeFeatures,
        edge_index: EdgeIndex,
        edge_attr: ArrayLike | None = None,
        *,
        deterministic: bool | None = None,
        rngs: _Keys = None,
    ) -> Array:
        """`edge_attr` is `[E, edge_dim]`. `deterministic` and `rngs` are as for `nnx.Dropout`."""
        return self._call(x, edge_index, edge_attr, self._active_dropout(deterministic, rngs))


@dataclasses.dataclass(eq=False, repr=False)
class GCNConv(_Sized, convolutions.GCN, _ModuleWithKernels):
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
class SAGEConv(_Sized, convolutions.SAGE, _ModuleWithKernels):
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
class GATConv(_Sized, attention.GAT, _AttentionModule):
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
class GATv2Conv(_Sized, attention.GATv2, _AttentionModule):
    """GATv2: `jgs.gatv2_attention` over two dense layers of `x`. It has `GATConv`'s options, and:

    Args:
        share_weights: uses one dense layer for sources and destinations.
    """


@dataclasses.dataclass(eq=False, repr=False)
class TransformerConv(_Sized, attention.Transformer, _AttentionModule):
    """`jgs.dot_product_attention` over dense layers of `x`, plus a dense layer `root` of the node itself.

    `heads`, `concat`, `dropout` and `edge_dim` are as for `GATConv`. No loops are added.

    Args:
        root_weight: whether there is a `root` term.
        beta: mixes the two terms by a learned gate instead of adding them.
    """


@dataclasses.dataclass(eq=False, repr=False)
class GINConv(convolutions.GIN, _Module):
    """The graph isomorphism layer: `nn((1 + eps) * x + aggr(x[sources]))`.

    Args:
        nn: a module or a function, usually an MLP.
        eps: the extra weight of the node itself.
        train_eps: makes that the parameter `epsilon`, which starts at `eps`.
        aggr: "sum" (or "add"), "mean", "max" or "min".
    """

    nn: Callable[[Array], Array]
    _: dataclasses.KW_ONLY
    rngs: dataclasses.InitVar[nnx.Rngs | None] = None

    def _nn_parameters(self) -> list[Array]:
        return jax.tree.leaves(nnx.state(self.nn, nnx.Param)) if isinstance(self.nn, nnx.Module) else []

    def __call__(self, x: NodeFeatures, edge_index: EdgeIndex) -> Array:
        return self._call(x, edge_index)


@dataclasses.dataclass(eq=False, repr=False)
class APPNP(convolutions.APPNP, _Module):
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
        rngs: _Keys = None,
    ) -> Array:
        return self._call(x, edge_index, edge_weight, self._active_dropout(deterministic, rngs))
