"""Learns an equivariant potential from forces alone, on padded batches of small generated molecules.

python examples/molecule_forces.py

Forces are the energy's gradient, so training takes second derivatives through `jgs.propagate`. Batches
differ in their numbers of atoms and edges, but are padded with -1 to one shape, so the step compiles once.
"""

import argparse
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

import jgs

MOLECULES = 16  # in a batch
MOST_ATOMS = 8  # in a molecule
WELL_DEPTHS = np.array([0.5, 1.0, 1.5])  # of the Morse potential, for each element
CUTOFF = 2.5
WIDTH = 32
RADIAL = 16  # basis functions of the distance


class Batch(NamedTuple):
    elements: np.ndarray  # [atoms]
    positions: np.ndarray  # [atoms, 3]
    molecule: np.ndarray  # [atoms], -1 for padding
    edge_index: np.ndarray  # [2, edges], -1 for padding
    forces: np.ndarray  # [atoms, 3]


class Atoms(NamedTuple):
    positions: jax.Array
    scalars: jax.Array
    vectors: jax.Array


def random_batch(random: np.random.Generator) -> Batch:
    """Atoms near the corners of a cube, with the forces of a Morse potential between close pairs."""
    sizes = random.integers(3, MOST_ATOMS + 1, MOLECULES)
    molecule = np.repeat(np.arange(MOLECULES), sizes)
    corners = np.concatenate([random.permutation(8)[:size] for size in sizes])
    positions = 1.1 * (corners[:, None] >> np.arange(3) & 1) + random.normal(0, 0.08, (len(corners), 3))
    elements = random.integers(len(WELL_DEPTHS), size=len(corners))

    offsets = positions[:, None] - positions[None]
    distances = np.linalg.norm(offsets, axis=-1)
    close = (molecule[:, None] == molecule[None]) & (distances > 0) & (distances < CUTOFF)
    decay = np.exp(1.2 - distances)
    push = 2 * np.outer(WELL_DEPTHS[elements], WELL_DEPTHS[elements]) * decay * (decay - 1)
    forces = (offsets * (close * push / np.where(close, distances, 1))[..., None]).sum(1)

    def pad(array: np.ndarray, length: int, value: int = 0) -> np.ndarray:
        return np.concatenate([array, np.full((length - len(array), *array.shape[1:]), value)])

    atoms = MOLECULES * MOST_ATOMS
    edge_index = pad(np.argwhere(close), atoms * (MOST_ATOMS - 1), -1).T
    return Batch(
        pad(elements, atoms), pad(positions, atoms), pad(molecule, atoms, -1), edge_index, pad(forces, atoms)
    )


class Interaction(nnx.Module):
    """A layer of PaiNN. An atom has scalars `[WIDTH]`, and vectors `[3, WIDTH]` that turn with it."""

    def __init__(self, rngs: nnx.Rngs) -> None:
        self.spread = nnx.Linear(WIDTH, 3 * WIDTH, rngs=rngs)
        self.filter = nnx.Linear(RADIAL, 3 * WIDTH, kernel_init=nnx.initializers.normal(0.02), rngs=rngs)
        self.mix = nnx.Linear(WIDTH, WIDTH, use_bias=False, rngs=rngs)

    def message(self, source: Atoms, destination: jax.Array, _: None) -> tuple[jax.Array, jax.Array]:
        """It is written for one edge. Padding has length 0, but `propagate` keeps it out of all results."""
        offset = destination - source.positions
        distance = jnp.linalg.norm(offset)
        radial = jnp.exp(-4 * (distance - jnp.linspace(0, CUTOFF, RADIAL)) ** 2)
        a, b, c = jnp.split(self.spread(source.scalars) * self.filter(radial), 3)
        return a, b * (offset / distance)[:, None] + c * source.vectors

    def __call__(self, atoms: Atoms, graph: jgs.Graph) -> Atoms:
        scalars, vectors = jgs.propagate(self.message, graph, source=atoms, destination=atoms.positions)
        vectors += atoms.vectors
        scalars = atoms.scalars * (1 + scalars) + jnp.sum(vectors * self.mix(vectors), axis=1)
        return Atoms(atoms.positions, scalars, vectors)


class Potential(nnx.Module):
    def __init__(self, rngs: nnx.Rngs) -> None:
        self.embed = nnx.Embed(len(WELL_DEPTHS), WIDTH, embedding_init=nnx.initializers.normal(1), rngs=rngs)
        self.interactions = nnx.List([Interaction(rngs), Interaction(rngs)])
        self.readout = nnx.Sequential(
            nnx.Linear(WIDTH, WIDTH, rngs=rngs), nnx.silu, nnx.Linear(WIDTH, 1, rngs=rngs)
        )

    def __call__(self, positions: jax.Array, batch: Batch) -> jax.Array:
        """The energy of each molecule."""
        graph = jgs.prepare(batch.edge_index, len(positions))
        atoms = Atoms(
            positions, self.embed(jnp.asarray(batch.elements)), jnp.zeros((len(positions), 3, WIDTH))
        )
        for interaction in self.interactions:
            atoms = interaction(atoms, graph)
        return jgs.nn.global_sum_pool(self.readout(atoms.scalars)[:, 0], batch.molecule, MOLECULES)


@nnx.jit
def train_step(model: Potential, optimizer: nnx.Optimizer, batch: Batch) -> jax.Array:
    def loss_of(model: Potential) -> jax.Array:
        forces = -jax.grad(lambda positions: model(positions, batch).sum())(batch.positions)
        return jnp.mean((forces - batch.forces) ** 2, where=batch.molecule[:, None] >= 0)

    loss, gradients = nnx.value_and_grad(loss_of)(model)
    optimizer.update(model, gradients)
    return loss


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=500)
    steps = parser.parse_args(argv).steps
    random = np.random.default_rng(0)
    model = Potential(nnx.Rngs(0))
    optimizer = nnx.Optimizer(model, optax.adam(5e-3), wrt=nnx.Param)
    for step in range(1, steps + 1):
        batch = random_batch(random)  # always new, so the error is on unseen molecules
        loss = train_step(model, optimizer, batch)
        if step in (1, steps) or step % 50 == 0:
            print(
                f"step {step}: {np.sum(batch.molecule >= 0)} atoms, force error {loss**0.5:.3f}", flush=True
            )


if __name__ == "__main__":
    main()
