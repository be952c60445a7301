"""The atoms and the particles that the models run on."""

from typing import Any

import jax
import numpy as np
from scipy.spatial import KDTree
from scipy.spatial.transform import Rotation

_WATER = np.array([[0, 0, 0], [0.757, 0.586, 0], [-0.757, 0.586, 0]])  # in ångströms
_MOLECULES_PER_VOLUME = 0.0334  # which is 1 g/cm3


def shaken_grid(count: int, noise: float) -> np.ndarray:
    """Points in a periodic unit cube, each near a site of its own. `noise` is in distances between sites."""
    random, side = np.random.default_rng(0), int(np.ceil(count ** (1 / 3) - 1e-9))
    sites = np.stack(np.unravel_index(np.sort(random.permutation(side**3)[:count]), (side,) * 3), 1)
    return random.normal(sites + 0.5, noise) / side % 1


def water(atoms: int, periodic: bool = True) -> Any:
    """A box of whole molecules that are turned at random, as ASE's `Atoms`."""
    from ase import Atoms

    count = atoms // 3
    box = (count / _MOLECULES_PER_VOLUME) ** (1 / 3)
    turned = _WATER @ Rotation.random(count, np.random.default_rng(0)).as_matrix()
    positions = box * shaken_grid(count, 0.03)[:, None] + turned
    return Atoms("OH2" * count, positions.reshape(-1, 3) % box, cell=[box] * 3, pbc=periodic)


def pairs(points: np.ndarray, radius: float, box: float | None = None, loops: bool = False) -> np.ndarray:
    """`[2, E]` edges in both directions between near points, sorted by the first row."""
    near = KDTree(points, boxsize=box).query_pairs(radius, output_type="ndarray").T
    edges = np.hstack([near, near[::-1], np.tile(np.arange(len(points) * loops), (2, 1))])
    return edges[:, np.lexsort(edges[::-1])]


def made_up_vectors(count: int) -> np.ndarray:
    return np.random.default_rng(1).standard_normal((count, 3), np.float32)


def in_32_bits(tree: Any) -> Any:
    return jax.tree.map(lambda x: np.asarray(x, jax.dtypes.canonicalize_dtype(np.asarray(x).dtype)), tree)
