"""A graph network in Equinox: any module can be the message of `jgs.propagate`, and a `Graph` is a pytree.

pip install equinox optax
python examples/equinox_model.py
"""

import argparse

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax

import jgs


class GatedLayer(eqx.Module):
    """Averages the neighbours, each through a gate that sees both ends of its edge."""

    gate: eqx.nn.Linear
    update: eqx.nn.Linear

    def __init__(self, inputs: int, outputs: int, key: jax.Array) -> None:
        first, second = jax.random.split(key)
        self.gate = eqx.nn.Linear(2 * inputs, "scalar", key=first)
        self.update = eqx.nn.Linear(2 * inputs, outputs, key=second)

    def message(self, source: jax.Array, destination: jax.Array, edge: None) -> jax.Array:
        # Like an Equinox module, a message is written for one row, so it needs no vmap.
        return jax.nn.sigmoid(self.gate(jnp.concatenate([source, destination]))) * source

    def __call__(self, x: jax.Array, graph: jgs.Graph) -> jax.Array:
        neighbors = jgs.propagate(self.message, graph, "mean", source=x, destination=x)
        return jax.vmap(self.update)(jnp.concatenate([x, neighbors], axis=1))


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=100)
    steps = parser.parse_args(argv).steps

    data = jgs.datasets.load("communities")
    x, graph = jnp.asarray(data.x), jgs.prepare(data.edge_index, data.num_nodes)
    first, second = jax.random.split(jax.random.key(0))
    model = GatedLayer(x.shape[1], 32, first), GatedLayer(32, int(np.asarray(data.y).max()) + 1, second)
    adam = optax.adam(0.01)

    def evaluate(model: tuple, x: jax.Array, graph: jgs.Graph) -> tuple[jax.Array, jax.Array]:
        logits = model[1](jax.nn.relu(model[0](x, graph)), graph)
        losses = optax.softmax_cross_entropy_with_integer_labels(logits, data.y)
        return losses.mean(where=data.train_mask), jnp.mean(logits.argmax(1) == data.y, where=data.test_mask)

    @eqx.filter_jit
    def train_step(model: tuple, state: optax.OptState, x: jax.Array, graph: jgs.Graph) -> tuple:
        scores, gradients = eqx.filter_value_and_grad(evaluate, has_aux=True)(model, x, graph)
        updates, state = adam.update(gradients, state)
        return eqx.apply_updates(model, updates), state, scores

    state = adam.init(eqx.filter(model, eqx.is_array))
    for step in range(1, steps + 1):
        model, state, (loss, accuracy) = train_step(model, state, x, graph)
        if step in (1, steps) or step % 20 == 0:
            print(f"step {step}: training loss {loss:.3f}, test accuracy {100 * accuracy:.1f}", flush=True)


if __name__ == "__main__":
    main()
