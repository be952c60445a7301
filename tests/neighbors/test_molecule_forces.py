"""The example that trains a potential and runs molecular dynamics with it."""

import re
import runpy
import types
from pathlib import Path

import jax
import numpy as np
import pytest

pytestmark = pytest.mark.slow
ase = pytest.importorskip("ase")
nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)


@pytest.fixture(scope="module")
def example():
    return types.SimpleNamespace(
        **runpy.run_path(str(Path(__file__).parents[2] / "examples/molecule_forces.py"))
    )


@pytest.fixture(scope="module")
def calculator(example):
    """An untrained potential, which computes in float64 inside `jax.enable_x64`."""
    calculator = example.PotentialCalculator(example.Potential(np.zeros(example.ELEMENTS), nnx.Rngs(0)))
    calculator.max_edges = 400
    return calculator


@pytest.fixture
def crystal(calculator):
    atoms = ase.build.bulk("Cu", a=4.35, cubic=True)
    atoms.set_cell(atoms.cell + np.random.default_rng(0).normal(0, 0.1, (3, 3)), scale_atoms=True)
    atoms.rattle(0.1)
    atoms.calc = calculator
    with jax.enable_x64():
        yield atoms


def test_forces_and_stress_match_finite_differences(crystal):
    from ase.calculators import fd

    forces, stress = crystal.get_forces(), crystal.get_stress()
    assert np.abs(stress).min() > 1e-6
    np.testing.assert_allclose(stress, fd.calculate_numerical_stress(crystal, 1e-5), atol=1e-9)
    np.testing.assert_allclose(forces, fd.calculate_numerical_forces(crystal, 1e-5), atol=1e-8)


def test_dynamics_conserve_energy_and_lose_no_step_to_an_overflow(example, crystal, capsys):
    from ase.md.verlet import VelocityVerlet

    crystal.set_velocities(np.random.default_rng(0).normal(0, 0.1, (4, 3)))
    history = example.simulate(crystal.calc.model, crystal, 120, 2 * ase.units.fs, spare=1)
    assert re.search(r"step [1-9]\d*: the list needs", capsys.readouterr().out)
    assert np.ptp(history.sum(1)) < 1e-3 * np.ptp(history[:, 0])
    steps = VelocityVerlet(crystal, 2 * ase.units.fs).irun(120)
    expected = [(crystal.get_potential_energy(), crystal.get_kinetic_energy()) for _ in steps]
    np.testing.assert_allclose(history, expected[1:], atol=1e-9)


def test_from_a_file_to_a_plot(example, tmp_path, capsys):
    structures = example.make_structures(10)
    structures[0].pbc = False
    for atoms in structures:
        atoms.get_forces()
    structures[0].calc.results.pop("stress", None)
    ase.io.write(tmp_path / "in.extxyz", structures)
    example.main(f"{tmp_path}/in.extxyz --epochs 25 --steps 50 --plot {tmp_path}/out.png".split())
    output = capsys.readouterr().out
    for name in "energy", "force", "stress":
        first, *_, last = map(float, re.findall(name + r" error ([\d.]+)", output))
        assert last < first / 2
    assert float(re.search(r"at most ([\d.]+) meV", output)[1]) < 0.5
    assert (tmp_path / "out.png").read_bytes().startswith(b"\x89PNG")


def test_a_file_without_labels_is_refused(example, tmp_path, capsys):
    ase.io.write(tmp_path / "in.extxyz", ase.build.bulk("Cu"))
    with pytest.raises(SystemExit):
        example.main([str(tmp_path / "in.extxyz")])
    assert "needs an energy and forces" in capsys.readouterr().err
