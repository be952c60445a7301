"""Models that other people wrote, unmodified, for measuring and testing `jgs.fuse`.

Each builder takes a number of nodes and a width, imports its own library, and makes its data on the host.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from scipy.spatial import KDTree

_LEARNING_RATE = 1e-3


class Model(NamedTuple):
    apply: Callable[..., Any]  # It takes the parameters and the data. This is what `jgs.fuse` goes around.
    loss: Callable[..., Array]  # It takes `apply`, the parameters and the data.
    parameters: Any
    data: tuple[Any, ...]
    receivers: np.ndarray

    @property
    def arguments(self) -> tuple[Any, ...]:
        """Those of `training_step`. The parameters are one vector, which is quick to copy and to compare."""
        return np.concatenate([np.ravel(each) for each in jax.tree.leaves(self.parameters)]), *self.data

    def training_step(self, vector: Array, *data: Any) -> tuple[Array, Array, Array]:
        """The loss, the gradient and the updated parameters."""
        leaves, tree = jax.tree.flatten(self.parameters)

        def loss(vector: Array) -> Array:
            parts = jax.lax.split(vector, [leaf.size for leaf in leaves])
            parameters = jax.tree.unflatten(tree, map(jnp.reshape, parts, map(np.shape, leaves)))
            return self.loss(self.apply, parameters, *data)

        value, gradient = jax.value_and_grad(loss)(vector)
        return value, gradient, vector - _LEARNING_RATE * gradient


def graph_network(size: int, width: int, layers: int = 3) -> Model:
    """jraph's `GraphNetwork` with three MLPs in each layer, on 8 graphs with 6 neighbours for each node."""
    import jraph

    def layer(own: Any) -> Any:
        return jraph.GraphNetwork(*(jraph.concatenated_args(functools.partial(_mlp, each)) for each in own))

    return _on_graphs(size, layer, (4, 4, 3), width, layers)


def interaction_network(size: int, width: int, layers: int = 3) -> Model:
    """jraph's `InteractionNetwork`, which is the processor of MeshGraphNets and GraphCast."""
    import jraph

    def layer(own: Any) -> Any:
        return jraph.InteractionNetwork(
            *(jraph.concatenated_args(functools.partial(_mlp, each)) for each in own)
        )

    return _on_graphs(size, layer, (3, 2), width, layers)


def jraphx_layers(name: str, size: int, width: int, layers: int = 2) -> Model:
    """jraphx's layers of one class, with 16 neighbours for each node. Attention has 4 heads."""
    from flax import nnx
    from jraphx.nn import conv

    def layer(rngs: Any) -> Any:
        if name in ("GINConv", "EdgeConv"):
            first = nnx.Linear(width * (2 if name == "EdgeConv" else 1), width, rngs=rngs)
            return getattr(conv, name)(nnx.Sequential(first, nnx.relu, nnx.Linear(width, width, rngs=rngs)))
        if name in ("GCNConv", "SAGEConv"):
            return getattr(conv, name)(width, width, rngs=rngs)
        return getattr(conv, name)(width, width // 4, heads=4, rngs=rngs)

    modules = [layer(nnx.Rngs(seed)) for seed in range(layers)]
    definition, parameters, *rest = nnx.split(modules, nnx.Param, ...)

    def model(parameters: Any, x: Array, edge_index: Array) -> Array:
        for each in nnx.merge(definition, parameters, *rest):
            x = jnp.tanh(each(x, edge_index))
        return x

    x, edge_index = _normal(np.random.default_rng(0), size, width), _atoms(size, 16)[1]
    return Model(model, _mean_square, jax.device_get(parameters), (x, edge_index), edge_index[1])


def painn(size: int, width: int, layers: int = 3) -> Model:
    """PaiNN (Schütt et al., 2021) in plain JAX, trained on forces, with 40 neighbours for each atom."""
    positions, edge_index, box, cutoff = _atoms(size, 40)
    rng, basis = np.random.default_rng(0), 20
    shapes = {"in": (1, 1), "spread": (1, 3), "left": (1, 1), "right": (1, 1), "mix": (2, 1), "gates": (1, 3)}
    parameters = {
        "embedding": _normal(rng, 4, width),
        "layers": [
            {name: _matrix(rng, rows * width, columns * width) for name, (rows, columns) in shapes.items()}
            | {"filter": _matrix(rng, basis, 3 * width)}
            for _ in range(layers)
        ],
        "readout": _matrix(rng, width, 1),
    }

    def energy(parameters: Any, positions: Array, species: Array, senders: Array, receivers: Array) -> Array:
        apart = _nearest_image(positions[senders] - positions[receivers], box)
        distance = jnp.linalg.norm(apart, axis=1, keepdims=True)
        angle, direction = distance * np.pi / cutoff, apart / distance
        radial, envelope = jnp.sin(angle * jnp.arange(1, basis + 1)) / distance, (jnp.cos(angle) + 1) / 2
        scalars, vectors = parameters["embedding"][species], jnp.zeros((size, 3, width))
        for own in parameters["layers"]:
            spread = jax.nn.silu(scalars @ own["in"]) @ own["spread"]
            a, b, c = jnp.split(spread[senders] * (radial @ own["filter"]) * envelope, 3, axis=-1)
            messages = b[:, None] * direction[:, :, None] + c[:, None] * vectors[senders]
            scalars += jax.ops.segment_sum(a, receivers, size) / 40
            vectors += jax.ops.segment_sum(messages, receivers, size) / 40

            left, right = vectors @ own["left"], vectors @ own["right"]
            both = jnp.concatenate([scalars, jnp.sqrt((right**2).sum(1) + 1e-4)], -1)
            a, b, c = jnp.split(jax.nn.silu(both @ own["mix"]) @ own["gates"], 3, axis=-1)
            scalars, vectors = scalars + a + b * (left * right).sum(1), vectors + c[:, None] * left
        return (jax.nn.silu(scalars) @ parameters["readout"]).sum()

    data = positions, rng.integers(0, 4, size, np.int32), *edge_index
    return Model(energy, _on_forces, parameters, data, edge_index[1])


def e3nn_convolution(size: int, width: int, layers: int = 2) -> Model:
    """The convolution of e3nn-jax's tutorial, with degrees up to 2 and 20 neighbours for each point."""
    import e3nn_jax as e3nn
    from flax import linen

    positions, edge_index, box, cutoff = _atoms(size, 20)
    irreps = width * e3nn.Irreps("0e + 1o + 2e")

    class Network(linen.Module):
        @linen.compact
        def __call__(self, features: Array, positions: Array, senders: Array, receivers: Array) -> Array:
            x = e3nn.IrrepsArray(irreps, features)
            apart = _nearest_image(positions[receivers] - positions[senders], box)
            harmonics = e3nn.spherical_harmonics([1, 2], e3nn.IrrepsArray("1o", apart), True)
            radial = e3nn.bessel(jnp.linalg.norm(apart, axis=1), 8, cutoff)
            for _ in range(layers):
                products = e3nn.tensor_product(x[senders], harmonics, filter_ir_out=irreps)
                messages = e3nn.concatenate([x[senders], products]).regroup()
                mlp = e3nn.flax.MultiLayerPerceptron(
                    (64, messages.irreps.num_irreps), jax.nn.silu, output_activation=False
                )
                total = e3nn.scatter_sum(messages * mlp(radial), dst=receivers, output_size=size)
                x = e3nn.flax.Linear(irreps)(total / 20**0.5)
            return x.array

    data = _normal(np.random.default_rng(0), size, irreps.dim), positions, *edge_index
    return Model(
        Network().apply, _mean_square, _draw_parameters(Network().init, data, _normal), data, edge_index[1]
    )


def nequip(size: int, width: int, layers: int = 5) -> Model:
    """jax-md's NequIP, trained on energy and forces. The defaults are jax-md's, but for 4 elements.

    Each atom has 40 neighbours, and a fifth of jax-md's neighbour list is padding.
    """
    from jax_md import energy, partition, space
    from jax_md._nn.nequip import default_config

    positions, edge_index, box, cutoff = _atoms(size, 40)
    config = default_config()
    config.graph_net_steps, config.n_elements, config.r_max = layers, 4, cutoff
    config.hidden_irreps = f"{width}x0e + {width // 2}x1e + 4x2e"
    config.shift, config.scale = 0.0, 1e3  # An untrained model's gradient would else be too small to check.
    atoms = np.eye(4, dtype=np.float32)[np.random.default_rng(0).integers(0, 4, size)]
    _, init, apply = energy.nequip_neighbor_list(space.periodic(box)[0], box, config, atoms)

    # These are the edges that jax-md's `allocate` would find, after compiling dozens of small programs.
    ids = np.pad(edge_index, [(0, 0), (0, edge_index.shape[1] // 4)], constant_values=size)
    unused = dict.fromkeys(("error", "cell_list_capacity", "cell_size", "cell_list_fn", "update_fn"))
    neighbors = partition.NeighborList(
        idx=ids, reference_position=positions, max_occupancy=ids.shape[1], format=partition.Sparse, **unused
    )
    data = positions, neighbors
    return Model(apply, _on_forces, _draw_parameters(init, data, _matrix), data, edge_index[0])


# Each model's builder, and the modules that it imports.
MODELS: dict[str, tuple[Callable[..., Model], tuple[str, ...]]] = {
    "graph_network": (graph_network, ("jraph",)),
    "interaction_network": (interaction_network, ("jraph",)),
    "painn_training": (painn, ()),
    "e3nn_convolution": (e3nn_convolution, ("e3nn_jax",)),
    "nequip": (nequip, ("jax_md",)),
} | {
    f"jraphx_{name.lower()}": (functools.partial(jraphx_layers, f"{name}Conv"), ("jraphx",))
    for name in ("GCN", "SAGE", "GIN", "GAT", "GATv2", "Transformer", "Edge")
}


def settings(name: str, platform: str) -> list[tuple[int, int]]:
    """The nodes and the width at which users run the model, then a small graph, and then narrow layers.

    A CPU gets a sixteenth of the nodes.
    """
    usual = {"painn_training": (8192, 128), "nequip": (2048, 128), "e3nn_convolution": (8192, 32)}
    size, width = usual.get(name, (98_304, 128))
    size //= 16 if platform == "cpu" else 1
    return [(size, width), (32 if name in usual else 256, width), (size, 8)]


def _mean_square(apply: Callable[..., Array], *arguments: Any) -> Array:
    return (apply(*arguments) ** 2).mean()


def _on_forces(energy: Callable[..., Array], parameters: Any, positions: Array, *data: Any) -> Array:
    """The squared errors of the energy and the forces, against labels that are made up."""
    value, slope = jax.value_and_grad(energy, 1)(parameters, positions, *data)
    return (value / len(positions)) ** 2 + ((slope + jnp.sin(100 * positions)) ** 2).mean()


def _draw_parameters(
    init: Callable[..., Any], data: tuple[Any, ...], draw_kernel: Callable[..., np.ndarray]
) -> Any:
    """Normal numbers in the shapes that `init` gives, which spares compiling it. e3nn scales its own."""
    rng = np.random.default_rng(0)
    shapes = jax.eval_shape(lambda *data: init(jax.random.key(0), *data), *data)
    return jax.tree.map_with_path(
        lambda path, leaf: (draw_kernel if path[-1].key == "kernel" else _normal)(rng, *leaf.shape), shapes
    )


def _on_graphs(
    size: int, layer: Callable[[Any], Any], inputs: tuple[int, ...], width: int, layers: int
) -> Model:
    """Residual jraph layers. `inputs` says how many arrays each of a layer's MLPs concatenates."""
    import jraph

    rng, graphs = np.random.default_rng(0), []
    for seed in range(8):
        senders, receivers = _atoms(size // 8, 6, seed)[1]
        rows = {"nodes": size // 8, "edges": len(senders), "globals": 1}
        counts = {"n_node": np.array([size // 8], "i4"), "n_edge": np.array([len(senders)], "i4")}
        features = {name: rng.standard_normal((count, width), np.float32) for name, count in rows.items()}
        graphs.append(jraph.GraphsTuple(senders=senders, receivers=receivers, **features, **counts))

    def mlp(count: int) -> tuple[np.ndarray, ...]:
        first, second = _matrix(rng, count * width, width), _matrix(rng, width, width)
        zeros = np.zeros(width, np.float32)
        return first, zeros, second, zeros, zeros + 1, zeros

    def model(parameters: Any, graph: Any) -> tuple[Array, Array]:
        for own in parameters:
            new = layer(own)(graph)
            graph = new._replace(nodes=graph.nodes + new.nodes, edges=graph.edges + new.edges)
        return graph.nodes, graph.globals

    def loss(apply: Callable[..., Any], parameters: Any, graph: Any) -> Array:
        nodes, globals_ = apply(parameters, graph)
        return (nodes**2).mean() + jnp.sin(globals_).mean()

    parameters = [[mlp(count) for count in inputs] for _ in range(layers)]
    batch = jraph.batch_np(graphs)
    return Model(model, loss, parameters, (batch,), batch.receivers)


def _mlp(parameters: tuple[Array, ...], x: Array) -> Array:
    """Two layers and a layer norm."""
    first, first_bias, second, second_bias, scale, offset = parameters
    return jax.nn.standardize(jax.nn.silu(x @ first + first_bias) @ second + second_bias) * scale + offset


def _atoms(size: int, neighbors: int, seed: int = 0) -> tuple[np.ndarray, np.ndarray, float, float]:
    """Positions on a shaken lattice, the edges within a cutoff, the periodic box's side, and that cutoff."""
    rng, side = np.random.default_rng(seed), int(np.ceil(size ** (1 / 3) - 1e-9))
    sites = np.stack(np.unravel_index(np.sort(rng.permutation(side**3)[:size]), (side,) * 3), 1)
    positions = (sites + rng.uniform(0.2, 0.8, sites.shape)).astype(np.float32)
    cutoff = min(side * (neighbors / size * 3 / 4 / np.pi) ** (1 / 3), side / 2)
    pairs = KDTree(positions, boxsize=side).query_pairs(cutoff, output_type="ndarray").T
    edges = np.concatenate([pairs, pairs[::-1]], 1)
    return positions, edges[:, np.lexsort(edges)].astype(np.int32), float(side), float(cutoff)


def _nearest_image(apart: Array, box: float) -> Array:
    return apart - box * jnp.round(apart / box)


def _normal(rng: np.random.Generator, *shape: int) -> np.ndarray:
    return rng.standard_normal(shape, np.float32)


def _matrix(rng: np.random.Generator, rows: int, columns: int) -> np.ndarray:
    return _normal(rng, rows, columns) / rows**0.5
