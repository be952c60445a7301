"""Trains an equivariant potential on energies, forces and stresses, and runs molecular dynamics with it.

python examples/molecule_forces.py [STRUCTURES.extxyz]

It needs ASE and Matplotlib. Without a file, it makes copper-gold crystals and labels them with ASE's EMT.
Lengths are in ångströms and energies in eV.
"""

import argparse
import functools
from typing import Any, NamedTuple

import ase.build
import ase.io
import jax
import jax.numpy as jnp
import numpy as np
import optax
from ase import Atoms, units
from ase.calculators.calculator import Calculator, all_changes
from ase.calculators.emt import EMT
from ase.io.formats import UnknownFileTypeError
from ase.stress import full_3x3_to_voigt_6_stress
from flax import nnx
from matplotlib.figure import Figure
from tqdm import tqdm

import jgs
from jgs.loader import DataLoader

CUTOFF, SKIN = 4.5, 0.5
WIDTH = 16
RADIAL = 12  # basis functions of the distance
ELEMENTS = 119
SPARE = 1.1  # A list has this many times the room that it needs.
CHUNK = 50  # steps of molecular dynamics between two visits to the host


class Systems(NamedTuple):
    numbers: Any  # [atoms]
    positions: Any  # [atoms, 3]
    cell: Any  # [systems, 3, 3]
    pbc: Any  # [systems, 3]
    batch: Any  # [atoms], -1 for padding

    @staticmethod
    def of(structures: list[Atoms]) -> "Systems":
        return Systems(
            np.concatenate([atoms.numbers for atoms in structures]),
            np.concatenate([atoms.positions for atoms in structures]),
            np.stack([atoms.cell for atoms in structures]),
            np.stack([atoms.pbc for atoms in structures]),
            np.repeat(np.arange(len(structures)), [len(atoms) for atoms in structures]),
        )

    def neighbors(self, **options: Any) -> jgs.Neighbors:
        return jgs.radius_graph(
            self.positions, CUTOFF, cell=self.cell, pbc=self.pbc, batch=self.batch, **options
        )


# The model.


class Interaction(nnx.Module):
    """A layer of PaiNN. An atom has scalars `[WIDTH]`, and vectors `[3, WIDTH]` that turn with it."""

    def __init__(self, rngs: nnx.Rngs) -> None:
        self.spread = nnx.Sequential(
            nnx.Linear(WIDTH, WIDTH, rngs=rngs), nnx.silu, nnx.Linear(WIDTH, 3 * WIDTH, rngs=rngs)
        )
        self.filter = nnx.Linear(
            RADIAL, 3 * WIDTH, use_bias=False, kernel_init=nnx.initializers.normal(0.05), rngs=rngs
        )
        self.mix = nnx.Linear(WIDTH, WIDTH, use_bias=False, rngs=rngs)

    def message(self, source: Any, _: None, edge: Any) -> tuple[jax.Array, jax.Array]:
        (spread, vectors), (radial, direction) = source, edge
        a, b, c = jnp.split(spread * self.filter(radial), 3)
        return a, b * direction[:, None] + c * vectors

    def __call__(self, scalars: jax.Array, vectors: jax.Array, graph: jgs.Graph, edge: Any) -> Any:
        sums = jgs.propagate(self.message, graph, source=(self.spread(scalars), vectors), edge=edge)
        vectors += sums[1]
        return scalars + sums[0] + jnp.sum(vectors * self.mix(vectors), axis=1), vectors


class Potential(nnx.Module):
    def __init__(self, baselines: np.ndarray, rngs: nnx.Rngs) -> None:
        self.baselines = nnx.Variable(jnp.asarray(baselines))  # each element's energy, which is not trained
        self.embed = nnx.Embed(ELEMENTS, WIDTH, embedding_init=nnx.initializers.normal(1), rngs=rngs)
        self.interactions = nnx.List([Interaction(rngs), Interaction(rngs)])
        self.readout = nnx.Sequential(
            nnx.Linear(WIDTH, WIDTH, rngs=rngs), nnx.silu, nnx.Linear(WIDTH, 1, rngs=rngs)
        )

    def __call__(self, numbers: jax.Array, graph: jgs.Graph, offsets: jax.Array) -> jax.Array:
        """Each atom's energy. It fades out smoothly at the cutoff, so the edges in the skin add nothing."""
        distances = jnp.linalg.norm(offsets, axis=1, keepdims=True)
        envelope = jnp.maximum(1 - (distances / CUTOFF) ** 4, 0) ** 3
        radial = envelope * jnp.exp(-4 * (distances - jnp.linspace(0.5, CUTOFF, RADIAL)) ** 2)
        edge = radial, offsets / distances
        scalars = self.embed(numbers).astype(offsets.dtype)
        vectors = jnp.zeros((len(numbers), 3, WIDTH), offsets.dtype)
        for interaction in self.interactions:
            scalars, vectors = interaction(scalars, vectors, graph, edge)
        return self.readout(scalars)[:, 0] + self.baselines[numbers]


def predict(model: Potential, systems: Systems, neighbors: jgs.Neighbors) -> tuple[jax.Array, ...]:
    """Each system's energy, each atom's force, and each system's stress, which is 0 if it has no volume."""

    def energy(positions: jax.Array, strain: jax.Array) -> tuple[jax.Array, jax.Array]:
        positions += (positions[..., None] * jgs.gather(strain, systems.batch)).sum(1)
        vectors = neighbors.vectors(positions, systems.cell + systems.cell @ strain)
        of_atoms = model(systems.numbers, neighbors.graph, vectors)
        energies = jgs.segment_sum(of_atoms, systems.batch, len(strain))
        return energies.sum(), energies

    (gradient, virial), energies = jax.grad(energy, (0, 1), has_aux=True)(systems.positions, 0 * systems.cell)
    volumes = jnp.abs(jnp.linalg.det(systems.cell))[:, None, None]
    return energies, -gradient, virial / jnp.where(volumes > 0, volumes, jnp.inf)


# Training.


def make_structures(count: int) -> list[Atoms]:
    """Strained and rattled crystals of 4 to 32 atoms."""
    random, structures = np.random.default_rng(0), []
    for _ in range(count):
        atoms = ase.build.bulk("Cu", a=3.7, cubic=True).repeat(random.integers(1, 3, 3))
        atoms.symbols[random.random(len(atoms)) < 0.25] = "Au"
        atoms.set_cell(atoms.cell @ (np.eye(3) + random.normal(0, 0.02, (3, 3))), scale_atoms=True)
        atoms.rattle(random.uniform(0.03, 0.2), rng=random)
        atoms.calc = EMT()
        structures.append(atoms)
    return structures


def as_graphs(structures: list[Atoms]) -> list[dict[str, Any]]:
    """One search finds the edges of all structures, by which the loader fills its batches."""
    graph = Systems.of(structures).neighbors(skin=0.01).graph  # The skin leaves room for rounding.
    edge_index, firsts = np.stack([graph.senders, graph.receivers]), np.cumsum([0, *map(len, structures)])
    parts = np.split(edge_index, np.searchsorted(edge_index[1], firsts[1:-1]), axis=1)
    return [
        {
            "x": atoms.numbers,
            "pos": atoms.positions,
            "edge_index": edges - first,
            "cell": atoms.cell[:],
            "pbc": atoms.pbc,
        }
        | {"y": atoms.get_potential_energy(), "forces": atoms.get_forces(), "stress": stress_of(atoms)}
        for atoms, edges, first in zip(structures, parts, firsts, strict=False)
    ]


def stress_of(atoms: Atoms) -> np.ndarray:
    """NaN if the structure has no such label."""
    stress = atoms.calc.get_property("stress", atoms, allow_calculation=False)
    return np.full((3, 3), np.nan) if stress is None else atoms.get_stress(voigt=False)


@nnx.jit
def train_step(model: Potential, optimizer: nnx.Optimizer, batch: Any) -> jax.Array:
    """Returns the mean squared errors before the step, of the energy of an atom, the force and the stress."""
    systems = Systems(batch.x, batch.pos, batch.cell, batch.pbc, batch.batch)
    neighbors = systems.neighbors(max_edges=batch.graph.num_edges)
    atoms = jnp.maximum(jgs.segment_sum(1, batch.batch, batch.num_graphs), 1)

    def loss_of(model: Potential) -> tuple[jax.Array, jax.Array]:
        energies, forces, stress = predict(model, systems, neighbors)
        has_stress = batch.graph_mask[:, None, None] & ~jnp.isnan(batch.stress)
        errors = jnp.stack([
            jnp.mean(((energies - batch.y) / atoms) ** 2, where=batch.graph_mask),
            jnp.mean((forces - batch.forces) ** 2, where=batch.node_mask[:, None]),
            jnp.sum(jnp.where(has_stress, stress - batch.stress, 0) ** 2) / jnp.maximum(has_stress.sum(), 1),
        ])  # fmt: skip
        return errors @ jnp.array([10, 1, 100]), errors

    gradients, errors = nnx.grad(loss_of, has_aux=True)(model)
    optimizer.update(model, gradients)
    return errors


def train(structures: list[Atoms], epochs: int, max_edges: int) -> Potential:
    graphs = as_graphs(structures)
    fields: Any = {"node_fields": ["forces"], "graph_fields": ["cell", "pbc", "stress"]}
    loader = DataLoader(graphs, 32, max_edges=max_edges, shuffle=True, max_shapes=1, **fields)
    counts = np.stack([np.bincount(each.numbers, minlength=ELEMENTS) for each in structures])
    model = Potential(np.linalg.lstsq(counts, [each["y"] for each in graphs])[0], nnx.Rngs(0))
    rate = optax.cosine_decay_schedule(1e-2, epochs * len(loader))
    optimizer = nnx.Optimizer(
        model, optax.chain(optax.clip_by_global_norm(1), optax.adam(rate)), wrt=nnx.Param
    )
    for epoch in range(1, epochs + 1):
        squared_errors = [train_step(model, optimizer, batch) for batch in loader]
        energy, force, stress = 1e3 * np.mean(squared_errors, 0) ** 0.5
        if epoch in (1, epochs) or epoch % 5 == 0:
            print(
                f"epoch {epoch}: energy error {energy:.1f} meV/atom, force error {force:.0f} meV/A, "
                f"stress error {stress:.1f} meV/A^3",
                flush=True,
            )
    return model


# Using the model.


@nnx.jit
def advance(model: Potential, state: Any, neighbors: jgs.Neighbors, masses: Any, time_step: float) -> Any:
    """`CHUNK` steps of velocity Verlet. From an overflow on, the state stays at the last good step."""

    def step(carry: Any, _: Any) -> Any:
        (systems, velocities, forces), neighbors = carry
        velocities += time_step / 2 * forces / masses
        systems = systems._replace(positions=systems.positions + time_step * velocities)
        neighbors = neighbors.update(systems.positions)
        [potential], forces, _ = predict(model, systems, neighbors)
        velocities += time_step / 2 * forces / masses
        state = jax.tree.map(
            functools.partial(jnp.where, neighbors.overflow), carry[0], (systems, velocities, forces)
        )
        energies = jnp.stack([potential, jnp.sum(masses * velocities**2) / 2])
        return (state, neighbors), (energies, ~neighbors.overflow)

    return jax.lax.scan(step, (state, neighbors), length=CHUNK)


def simulate(
    model: Potential, atoms: Atoms, steps: int, time_step: float, spare: float = SPARE
) -> np.ndarray:
    """Returns `[steps, 2]`, the potential and the kinetic energy after each step."""
    systems, masses, history = Systems.of([atoms]), atoms.get_masses()[:, None], np.zeros((0, 2))
    neighbors = systems.neighbors(skin=SKIN, max_edges=int(spare * systems.neighbors(skin=SKIN).count))
    state = systems, atoms.get_velocities(), nnx.jit(predict)(model, systems, neighbors)[1]
    with tqdm(total=steps, unit="step") as bar:
        while len(history) < steps:
            (state, neighbors), (energies, is_good) = advance(model, state, neighbors, masses, time_step)
            history = np.concatenate([history, np.asarray(energies)[np.asarray(is_good)]])[:steps]
            bar.update(len(history) - bar.n)
            if neighbors.overflow:
                if neighbors.count <= neighbors.graph.num_edges:
                    raise FloatingPointError(f"The simulation blew up after step {len(history)}.")
                bar.write(f"step {len(history)}: the list needs {neighbors.count} edges, and grows")
                neighbors = state[0].neighbors(skin=SKIN, max_edges=int(SPARE * neighbors.count))
    return history


class PotentialCalculator(Calculator):
    """`atoms.calc = PotentialCalculator(model)`, for ASE's optimisers and integrators."""

    implemented_properties = ["energy", "free_energy", "forces", "stress"]  # noqa: RUF012

    def __init__(self, model: Potential) -> None:
        super().__init__()
        self.model, self.max_edges = model, 1

    @staticmethod
    @nnx.jit(static_argnums=2)
    def evaluate(model: Potential, systems: Systems, max_edges: int) -> Any:
        neighbors = systems.neighbors(max_edges=max_edges)
        return predict(model, systems, neighbors), neighbors.overflow

    def calculate(self, atoms: Any = None, properties: Any = None, system_changes: Any = all_changes) -> None:
        super().calculate(atoms, properties, system_changes)
        systems = Systems.of([self.atoms])
        ([energy], forces, [stress]), overflow = jax.device_get(
            self.evaluate(self.model, systems, self.max_edges)
        )
        if overflow:
            self.max_edges = max(int(SPARE * systems.neighbors().count), self.max_edges + 2)
            return self.calculate(atoms, properties, system_changes)
        self.results = dict.fromkeys(("energy", "free_energy"), float(energy))
        self.results |= {
            "forces": np.float64(forces),
            "stress": full_3x3_to_voigt_6_stress(np.float64(stress)),
        }


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument(
        "file", nargs="?", help="extended XYZ with energies, forces and, optionally, stresses"
    )
    parser.add_argument("--epochs", type=int, default=30)
    parser.add_argument("--max-edges", type=int, default=4096, help="in a batch")
    parser.add_argument("--steps", type=int, default=1000, help="of molecular dynamics")
    parser.add_argument("--time-step", type=float, default=2, help="in femtoseconds")
    parser.add_argument("--temperature", type=float, default=600, help="at the start, in kelvins")
    parser.add_argument("--plot", default="energy.png")
    arguments = parser.parse_args(argv)
    if min(arguments.epochs, arguments.steps) < 1:
        parser.error("--epochs and --steps must be at least 1")
    try:
        structures: Any = ase.io.read(arguments.file, ":") if arguments.file else make_structures(200)
    except (OSError, UnknownFileTypeError) as error:
        parser.error(str(error))
    labels = (getattr(each.calc, "results", {}) for each in structures)
    if arguments.file and not all({"energy", "forces"} <= found.keys() for found in labels):
        parser.error(f"every structure in {arguments.file} needs an energy and forces")
    model = train(structures, arguments.epochs, arguments.max_edges)

    atoms = max(structures, key=len).copy()
    spread = np.sqrt(units.kB * arguments.temperature / atoms.get_masses())[:, None]
    atoms.set_velocities(spread * np.random.default_rng(0).normal(size=(len(atoms), 3)))
    history = simulate(model, atoms, arguments.steps, arguments.time_step * units.fs)
    energies = np.column_stack([history, history.sum(1)])
    changes = 1e3 * (energies - energies[0]) / len(atoms)
    print(f"the total energy drifts by at most {np.abs(changes[:, 2]).max():.3f} meV/atom")
    figure = Figure(layout="constrained")
    axes = figure.add_subplot(xlabel="time (fs)", ylabel="change of energy (meV/atom)")
    axes.plot(arguments.time_step * np.arange(len(history)), changes, label=["potential", "kinetic", "total"])
    axes.legend()
    figure.savefig(arguments.plot)


if __name__ == "__main__":
    main()
