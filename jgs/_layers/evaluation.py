"""Runs a layer's formula as one compiled function where the layer is called outside `jit`.

A call is split into `Settings`, which are hashable and select the compiled function, and `Operands`, which
are its arrays.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jgs._graph.indices import is_concrete
from jgs._layers.networks import Network
from jgs._layers.parameters import Parameters
from jgs._structure import static
from jgs._structure.dtypes import accumulator

# A function that applies dropout with a new key at each call, or None if dropout is off.
Dropout = Callable[[Array], Array] | None


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class DropoutKeys:
    """A random key for each array that one call of a layer applies dropout to."""

    keys: list[Array]
    rate: float = static()

    def as_function(self) -> Dropout:
        keys, kept = iter(self.keys), 1 - self.rate

        def dropout(x: Array) -> Array:
            keep = jax.random.bernoulli(next(keys), kept, x.shape, out_sharding=jax.typeof(x).sharding)
            return jnp.where(keep, x / kept, 0) if kept else jnp.zeros_like(x)

        return dropout


class Settings(NamedTuple):
    formula: Any  # the layer's class without its Flax part
    options: tuple[tuple[str, Any], ...]  # the fields of `formula`
    out_features: int | None  # no field of `formula`, since NNX and Linen each declare it
    dtype: np.dtype  # of the result
    is_bipartite: bool = False
    with_weights: bool = False  # `return_attention_weights`
    # `propagate` fuses nothing while Linen may create parameters, so that trace must not serve later calls.
    is_initializing: bool = False


class Operands(NamedTuple):
    parameters: Parameters
    source: Any
    destination: Any  # None unless `is_bipartite`
    edges: Any  # `Edges`, `RawEdges` that are not sorted yet, or a `PartitionedGraph`
    edge_data: Any
    dropout: DropoutKeys | None
    mask: Any


def is_eager() -> bool:
    """Whether the caller is outside `jit`. Inside it, a nested `jit` would only hide the source lines."""
    return is_concrete(jax.device_put(np.empty(0, bool)))  # Under `jit`, even this gives a tracer.


def evaluate(settings: Settings, operands: Operands, network: Network | None = None) -> Any:
    """The layer's result. A `network` stays outside the compiled function, unless the caller compiles it."""
    apply = _compiled if is_eager() else _apply
    if network is None:
        return apply(settings, operands)
    wide, ends_with_network = accumulator(settings.dtype), settings.formula._ends_with_network
    unrounded = settings._replace(dtype=wide)

    def run() -> Any:
        if ends_with_network:
            return network.call(apply(unrounded, operands), operands.mask)
        return _apply(unrounded, operands, network)

    if wide == settings.dtype:
        return run()
    # A sum may overflow a half type even if the network's output would not, so the network gets float32. Its
    # result is then rounded to the type that it would have returned for an input of the layer's type.
    has_dtype = not ends_with_network and dict(settings.options)["dtype"] is not None
    with jax.numpy_dtype_promotion("standard"):
        result = run()
        dtype = settings.dtype if has_dtype else jnp.result_type(settings.dtype, *network.parameters())
    return jax.tree.map(
        lambda leaf: leaf.astype(dtype) if getattr(leaf, "dtype", None) == wide else leaf, result
    )


def _apply(settings: Settings, operands: Operands, network: Network | None = None) -> Any:
    layer = settings.formula(**dict(settings.options))
    layer.out_features = settings.out_features
    return layer._apply(settings, operands, network)


_compiled = jax.jit(_apply, static_argnums=0)
