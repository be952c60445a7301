"""The softmax over each destination's edges, composed from the sparse primitives."""

import functools

import jax
import jax.numpy as jnp
from jax import Array

from jgs._primitives.sparse import reduce_edges, spread_to_edges
from jgs._structure import Edges


@functools.partial(jax.custom_jvp, nondiff_argnums=(2,))
def softmax(edges: Edges, scores: Array, backend: str) -> Array:
    """Of `[E, H]` scores in an accumulator's type. Padding, and rows of only -inf, give 0."""
    top = reduce_edges(edges, scores, reduce="max", backend=backend)
    shift = spread_to_edges(edges, jnp.where(top == -jnp.inf, 0, top), backend=backend)
    powers = jnp.where(edges.exists[:, None], jnp.exp(scores - shift), 0)
    total = reduce_edges(edges, powers, backend=backend)
    return powers * spread_to_edges(edges, 1 / jnp.where(total == 0, 1, total), backend=backend)


@softmax.defjvp
def _softmax_jvp(
    backend: str, primals: tuple[Edges, Array], tangents: tuple[Edges, Array]
) -> tuple[Array, Array]:
    edges, scores = primals
    out = softmax(edges, scores, backend)
    moved = out * tangents[1]
    expected = spread_to_edges(edges, reduce_edges(edges, moved, backend=backend), backend=backend)
    return out, jnp.where(edges.exists[:, None], moved - out * expected, 0)
