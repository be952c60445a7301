"""Interatomic potentials on water. Each builder takes a number of atoms and its library's options."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from bench.published.jobs import Model, new_key
from bench.published.systems import in_32_bits, made_up_vectors, pairs, water

_CUTOFF = 5.0
_ELEMENTS = (1, 6, 7, 8, 9, 15, 16, 17, 35, 53)  # those of organic molecules


def mlip(network: str, size: int, **options: Any) -> Model:
    """One of mlip's networks. Its loader pads the edges by a quarter, all on one extra node."""
    from mlip import models
    from mlip.data.chemical_system import ChemicalSystem
    from mlip.data.dataset_info import DatasetInfo
    from mlip.data.helpers.dummy_init_graph import get_dummy_graph_for_model_init
    from mlip.graph import Graph
    from mlip.graph.batching_helpers import pad_with_graphs
    from mlip.models.predictors import ConservativePredictor
    from mlip.typing.properties import Properties

    atoms = water(size)
    system = ChemicalSystem(
        atomic_numbers=atoms.numbers, positions=atoms.positions, cell=atoms.cell.array, pbc=(True,) * 3
    )
    graph = Graph.from_chemical_system(system, _CUTOFF)
    edges = len(graph.senders)
    padded = in_32_bits(pad_with_graphs(graph, len(atoms) + 1, edges + edges // 4 + 1, 2))
    statistics = DatasetInfo(
        atomic_energies_map={number: -0.1 * number for number in _ELEMENTS},
        graph_cutoff_angstrom=_CUTOFF,
        avg_num_neighbors=edges / len(atoms),
        avg_r_min_angstrom=0.96,
    )
    kind = getattr(models, network)
    module = kind(kind.Config(**options), statistics)
    head = models.ForceField.get_energy_head(module.config, Properties(), module)
    predictor = ConservativePredictor(mlip_network=module, required_properties=Properties(), energy_head=head)

    def energy(parameters: Any, positions: Array, graph: Any) -> Array:
        strains = jnp.zeros_like(graph.globals.cell)
        _, graph = predictor.apply(parameters, positions, strains, graph, method="compute_energy")
        return graph.globals.energy[0]

    def init(key: Array, *_: Any) -> Any:
        example = get_dummy_graph_for_model_init()
        strains = jnp.zeros_like(example.globals.cell)
        return predictor.init(key, example.nodes.positions, strains, example, method="compute_energy")

    return Model(energy, init, (padded.nodes.positions, padded), made_up_vectors(len(atoms)), graph.receivers)


def nequix(size: int, cutoff: float = 6.0, **options: Any) -> Model:
    """Nequix as in its `nequix-mp-1.yml`. Its calculator pads the edges by a tenth, all on one extra node."""
    import equinox
    from matscipy.neighbours import neighbour_list

    # Importing it sets the precision of the whole process. Here that holds for this model alone.
    before = jax.config.jax_default_matmul_precision
    from nequix.model import Nequix

    jax.config.update("jax_default_matmul_precision", before)

    options |= {"cutoff": cutoff, "radial_mlp_layers": 2, "radial_polynomial_p": 6.0, "layer_norm": True}
    options |= {"index_weights": False, "avg_n_neighbors": 57.4, "scale": 0.81, "shift": 0.17}
    build = functools.partial(Nequix, n_species=89, **options)
    shapes = equinox.filter_eval_shape(build, new_key())
    arrays, static = equinox.partition(shapes, lambda leaf: isinstance(leaf, jax.ShapeDtypeStruct))

    atoms = water(size)
    receivers, senders, shifts = neighbour_list("ijS", atoms, cutoff)
    spare = (0, len(senders) // 10 + 1)
    ends = np.pad([senders, receivers], [(0, 0), spare], constant_values=len(atoms))
    positions, species = np.pad(atoms.positions, [(0, 1), (0, 0)]), np.append(atoms.numbers - 1, 0)
    inputs = positions, species, *ends, np.pad(shifts.astype(float), [spare, (0, 0)]), atoms.cell.array

    def energy(parameters: Any, positions: Array, *graph: Array) -> Array:
        """The function that `Nequix.__call__` differentiates."""
        species, senders, receivers, shifts, cell = graph
        apart = positions[senders] - positions[receivers] + shifts @ cell
        module = equinox.combine(jax.tree.unflatten(jax.tree.structure(arrays), parameters), static)
        return module.node_energies(apart, species, senders, receivers)[:-1].sum()

    def init(key: Array, *_: Any) -> Any:
        return jax.tree.leaves(equinox.filter(build(key), equinox.is_array))

    return Model(energy, init, in_32_bits(inputs), made_up_vectors(len(atoms)), receivers, "highest")


def pet(size: int, **options: Any) -> Model:
    """pet-jax's `UPET`. It selects each atom's neighbours inside the call, as in `UPETCalculator`."""
    import petjax
    from marathon.utils import next_size

    module, atoms = petjax.UPET(**options), water(size)
    structure = in_32_bits(petjax.to_structure(atoms, module.cutoff))
    selection = module.num_neighbors_adaptive, module.cutoff, module.cutoff_width_adaptive
    # The calculator makes room for four more neighbours, and rounds that up with the atom's own token.
    tokens = next_size(int(petjax.select_edges(structure, *selection).counts.max()) + 5, strategy="multiples")
    structure["k_sel_sizer"] = np.zeros(tokens - 1, bool)

    def energy(parameters: Any, positions: Array, structure: Any) -> Array:
        selected, _ = petjax.truncate(structure | {"positions": positions}, *selection)
        return module.apply(parameters, **selected).sum()

    def init(key: Array, positions: Array, structure: Any) -> Any:
        return module.init(key, **petjax.truncate(structure, *selection)[0])

    receivers = structure["centers"][structure["pair_mask"]]
    return Model(energy, init, (structure["positions"], structure), made_up_vectors(len(atoms)), receivers)


def e3x(size: int, features: int, max_degree: int, layers: int) -> Model:
    """The network of e3x's tutorial on MD17, which has no cell. A tenth more edges point past the atoms."""
    from e3x import nn, ops
    from flax import linen

    cutoff = functools.partial(nn.smooth_cutoff, cutoff=_CUTOFF)

    class Network(linen.Module):
        @linen.compact
        def __call__(self, positions: Array, numbers: Array, receivers: Array, senders: Array) -> Array:
            apart = ops.gather_src(positions, src_idx=senders) - ops.gather_dst(positions, dst_idx=receivers)
            basis = nn.basis(
                apart, num=8, max_degree=max_degree, radial_fn=nn.reciprocal_bernstein, cutoff_fn=cutoff
            )
            x = nn.Embed(num_embeddings=119, features=features)(numbers)
            for layer in range(layers):
                # The last layer keeps only scalars.
                kept: Any = {"max_degree": 0, "include_pseudotensors": False} if layer == layers - 1 else {}
                y = nn.MessagePass(**kept)(x, basis, dst_idx=receivers, src_idx=senders)
                x = nn.change_max_degree_or_type(x, **kept)
                x = nn.add(x, nn.Dense(features)(nn.silu(nn.Dense(features)(nn.add(x, y)))))
            bias = self.param("element_bias", linen.initializers.zeros, (119,))
            return (nn.Dense(1, use_bias=False)(x).ravel() + bias[numbers]).sum()

    atoms = water(size, periodic=False)
    edges = pairs(atoms.positions, _CUTOFF)
    padded = np.pad(edges, [(0, 0), (0, edges.shape[1] // 10)], constant_values=len(atoms))
    inputs, network = in_32_bits((atoms.positions, atoms.numbers, *padded)), Network()
    return Model(network.apply, network.init, inputs, made_up_vectors(len(atoms)), edges[0])
