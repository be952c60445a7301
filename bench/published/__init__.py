"""Ten published models, unmodified and with their own padding, for timing and testing `jgs.fuse`.

`requirements.txt` in this folder pins their packages. Options that are not given here have their defaults.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from bench.published import potentials, simulators
from bench.published.jobs import Function, Model, forces, training, training_on_forces


class Published(NamedTuple):
    library: str
    build: Callable[..., Model]  # It takes a size, and keywords that replace its options.
    width: int
    sizes: dict[Function, int]  # the atoms or particles of each job on a GPU, with the main job first


MODELS = {
    # This is the usual "medium" MACE. Plain JAX needs too much memory to train it on 1,000 atoms.
    "MACE": Published(
        "mlip",
        partial(potentials.mlip, "Mace", node_symmetry=1),
        128,
        {forces: 1000, training_on_forces: 300},
    ),
    "NequIP": Published("mlip", partial(potentials.mlip, "Nequip"), 128, {forces: 1000}),
    # These are the depth and the width of eSEN-sm.
    "eSEN": Published(
        "mlip",
        partial(
            potentials.mlip,
            "Esen",
            num_layers=4,
            sphere_channels=128,
            hidden_channels=128,
            edge_channels=128,
            num_rbf=64,
        ),
        128,
        {forces: 1000},
    ),
    "ViSNet": Published("mlip", partial(potentials.mlip, "Visnet"), 256, {training_on_forces: 1000}),
    "Nequix": Published(
        "nequix",
        partial(potentials.nequix, hidden_irreps="128x0e + 64x1o + 32x2e + 32x3o", lmax=3, n_layers=4),
        128,
        {forces: 500, training_on_forces: 500},
    ),
    "PET": Published("petjax", potentials.pet, 128, {forces: 3000}),
    "e3x": Published(
        "e3x", partial(potentials.e3x, features=32, max_degree=2, layers=3), 32, {training_on_forces: 2000}
    ),
    "GNS": Published("lagrangebench", partial(simulators.gns, width=128, layers=10), 128, {training: 8000}),
    "EGNN": Published("lagrangebench", partial(simulators.egnn, width=128, layers=5), 128, {training: 8000}),
    "PaiNN": Published(
        "lagrangebench", partial(simulators.painn, width=128, layers=5), 128, {training: 8000}
    ),
}
