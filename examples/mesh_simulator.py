"""Learns how waves cross a triangle mesh, as a small MeshGraphNet, and then simulates them on a new mesh.

python examples/mesh_simulator.py

Each block updates the edges with an MLP. One call of `jgs.propagate` both keeps the new edges and sums them.
"""

import argparse
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

import jgs

SIDE = 12  # nodes along a side of the mesh
WIDTH = 32
TIME_STEP = 0.1


class Mesh(NamedTuple):
    graph: jgs.Graph
    lengths: np.ndarray  # [edges, 1]


def random_mesh(random: np.random.Generator) -> Mesh:
    """A square grid with one diagonal in each cell, and with its nodes moved a little."""
    node = np.arange(SIDE**2).reshape(SIDE, SIDE)
    pairs = [(node[:-1], node[1:]), (node[:, :-1], node[:, 1:]), (node[:-1, :-1], node[1:, 1:])]
    edges = np.concatenate([np.reshape(pair, (2, -1)) for pair in pairs], 1)
    edges = np.concatenate([edges, edges[::-1]], 1)
    positions = np.argwhere(node >= 0) + random.uniform(-0.25, 0.25, (SIDE**2, 2))
    starts, ends = positions[edges]
    lengths = np.linalg.norm(starts - ends, axis=1, keepdims=True)
    return Mesh(jgs.prepare(edges, SIDE**2), lengths.astype(np.float32))


def true_acceleration(height: jax.Array, mesh: Mesh) -> jax.Array:
    """Each edge is a spring that pulls its ends to one height."""

    def pull(source: jax.Array, destination: jax.Array, length: jax.Array) -> jax.Array:
        return jnp.tanh((source - destination) / length)

    return jgs.propagate(pull, mesh.graph, source=height, destination=height, edge=mesh.lengths)


def mlp(features: int, rngs: nnx.Rngs) -> nnx.Module:
    return nnx.Sequential(
        nnx.Linear(features, WIDTH, rngs=rngs), nnx.silu, nnx.Linear(WIDTH, WIDTH, rngs=rngs)
    )


class Block(nnx.Module):
    def __init__(self, rngs: nnx.Rngs) -> None:
        self.on_edges, self.on_nodes = mlp(3 * WIDTH, rngs), mlp(2 * WIDTH, rngs)

    def __call__(self, nodes: jax.Array, edges: jax.Array, graph: jgs.Graph) -> tuple[jax.Array, jax.Array]:
        def message(
            source: jax.Array, destination: jax.Array, edge: jax.Array
        ) -> tuple[jax.Array, jax.Array]:
            update = self.on_edges(jnp.concatenate([edge, source, destination]))
            return update, edge + update

        total, edges = jgs.propagate(
            message, graph, ("sum", "none"), source=nodes, destination=nodes, edge=edges
        )
        return nodes + self.on_nodes(jnp.concatenate([nodes, total], 1)), edges


class Simulator(nnx.Module):
    def __init__(self, rngs: nnx.Rngs) -> None:
        self.encode_nodes, self.encode_edges = mlp(1, rngs), mlp(1, rngs)
        self.blocks = nnx.List([Block(rngs), Block(rngs)])
        self.decode = nnx.Linear(WIDTH, 1, rngs=rngs)

    def __call__(self, height: jax.Array, mesh: Mesh) -> jax.Array:
        """The acceleration of each node."""
        nodes, edges = self.encode_nodes(height), self.encode_edges(mesh.lengths)
        for block in self.blocks:
            nodes, edges = block(nodes, edges, mesh.graph)
        return self.decode(nodes)


@nnx.jit
def train_step(model: Simulator, optimizer: nnx.Optimizer, height: jax.Array, mesh: Mesh) -> jax.Array:
    wanted = true_acceleration(height, mesh)
    loss, gradients = nnx.value_and_grad(lambda model: jnp.mean((model(height, mesh) - wanted) ** 2))(model)
    optimizer.update(model, gradients)
    return loss


@nnx.jit
def rollout_error(model: Simulator, height: jax.Array, mesh: Mesh) -> jax.Array:
    """How far the model's surface is from the true one after 20 steps, relative to the true one's size."""

    def step(state: tuple[jax.Array, jax.Array], _: None) -> tuple[tuple[jax.Array, jax.Array], None]:
        heights, speeds = state
        speeds += TIME_STEP * jnp.stack([model(heights[0], mesh), true_acceleration(heights[1], mesh)])
        return (heights + TIME_STEP * speeds, speeds), None

    both = jnp.stack([height, height])
    ((learnt, true), _), _ = jax.lax.scan(step, (both, jnp.zeros_like(both)), length=20)
    return jnp.linalg.norm(learnt - true) / jnp.linalg.norm(true)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=1000)
    steps = parser.parse_args(argv).steps
    random = np.random.default_rng(0)
    unseen, *meshes = (random_mesh(random) for _ in range(9))
    start, *heights = random.normal(0, 0.5, (steps + 1, SIDE**2, 1)).astype(np.float32)
    model = Simulator(nnx.Rngs(0))
    optimizer = nnx.Optimizer(model, optax.adam(optax.cosine_decay_schedule(5e-3, steps)), wrt=nnx.Param)
    for step, height in enumerate(heights, 1):
        loss = train_step(model, optimizer, height, meshes[step % len(meshes)])
        if step in (1, steps) or step % 100 == 0:
            print(
                f"step {step}: loss {loss:.4f}, rollout error {rollout_error(model, start, unseen):.3f}",
                flush=True,
            )


if __name__ == "__main__":
    main()
