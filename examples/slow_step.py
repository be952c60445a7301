"""Shows what `jit` makes of one gradient: in plain JAX, with jgs on raw edges, and with a prepared `Graph`.

python examples/slow_step.py
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

import jgs


def plain_sum(x: jax.Array, edge_index: jax.Array) -> jax.Array:
    return jax.ops.segment_sum(x[edge_index[0]], edge_index[1], len(x))


def gradient_of(aggregate: Callable[..., jax.Array]) -> Callable[..., jax.Array]:
    def loss(kernel: jax.Array, x: jax.Array, edges: Any) -> jax.Array:
        return jnp.tanh(aggregate(x @ kernel, edges)).mean()

    return jax.grad(loss)


def main() -> None:
    data = jgs.datasets.power_law(10_000, 200_000, max_degree=1000)
    graph = jgs.prepare(data.edge_index, data.num_nodes)
    # Nothing is run, so shapes are enough.
    kernel, x = (jax.ShapeDtypeStruct((rows, 64), "float32") for rows in (64, data.num_nodes))
    for title, aggregate, edges in (
        ("Plain JAX", plain_sum, data.edge_index),
        ("jgs on raw edges", jgs.gather_segment_reduce, data.edge_index),
        ("jgs on a prepared Graph", jgs.gather_segment_reduce, graph),
    ):
        print(f"== {title}\n{jgs.hlo.inspect(gradient_of(aggregate), kernel, x, edges)}\n")


if __name__ == "__main__":
    main()
