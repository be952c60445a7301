"""A jraph model with jgs as its aggregation: `jgs.segment_*` take the arguments that jraph passes.

pip install jraph
python examples/jraph_aggregation.py
"""

import argparse
from collections.abc import Callable

import jax
import jax.numpy as jnp
import jraph
import numpy as np
import optax
from flax import linen

import jgs


class Network(linen.Module):
    classes: int
    aggregate: Callable[..., jax.Array] = jgs.segment_mean

    @linen.compact
    def __call__(self, graph: jraph.GraphsTuple) -> jax.Array:
        def message(edges: None, sent: jax.Array, received: jax.Array, globals_: None) -> jax.Array:
            return linen.relu(linen.Dense(32)(sent))

        def update(nodes: jax.Array, sent: jax.Array, received: jax.Array, globals_: None) -> jax.Array:
            return linen.Dense(self.classes)(jnp.concatenate([nodes, received], axis=1))

        return jraph.GraphNetwork(message, update, aggregate_edges_for_nodes_fn=self.aggregate)(graph).nodes


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=100)
    steps = parser.parse_args(argv).steps

    data = jgs.datasets.load("communities")
    senders, receivers = data.edge_index
    graph = jraph.GraphsTuple(
        nodes=data.x,
        edges=None,
        senders=senders,
        receivers=receivers,
        globals=None,
        n_node=jnp.array([data.num_nodes]),
        n_edge=jnp.array([len(senders)]),
    )
    model, adam = Network(classes=int(np.asarray(data.y).max()) + 1), optax.adam(0.01)

    def evaluate(params: optax.Params, graph: jraph.GraphsTuple) -> tuple[jax.Array, jax.Array]:
        logits = jnp.asarray(model.apply(params, graph))
        losses = optax.softmax_cross_entropy_with_integer_labels(logits, data.y)
        return losses.mean(where=data.train_mask), jnp.mean(logits.argmax(1) == data.y, where=data.test_mask)

    @jax.jit
    def train_step(params: optax.Params, state: optax.OptState, graph: jraph.GraphsTuple) -> tuple:
        scores, gradients = jax.value_and_grad(evaluate, has_aux=True)(params, graph)
        updates, state = adam.update(gradients, state)
        return optax.apply_updates(params, updates), state, scores

    params = jax.jit(model.init)(jax.random.key(0), graph)
    state = adam.init(params)
    for step in range(1, steps + 1):
        params, state, (loss, accuracy) = train_step(params, state, graph)
        if step in (1, steps) or step % 20 == 0:
            print(f"step {step}: training loss {loss:.3f}, test accuracy {100 * accuracy:.1f}", flush=True)


if __name__ == "__main__":
    main()
