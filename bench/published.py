"""Models that other people wrote, unmodified, for measuring and testing `jgs.fuse`.

Each builder takes a number of nodes and a `wrap`, which is `jgs.fuse` or the identity. It returns a training
step and the step's arguments. The step gives the loss, the gradients and the updated parameters. `wrap` goes
around the model, inside all derivatives. Each builder imports its own library.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

Wrap = Callable[[Callable[..., Any]], Callable[..., Any]]
Training = tuple[Callable[..., Any], tuple[Any, ...]]

_LEARNING_RATE = 1e-3


def graph_network(size: int, wrap: Wrap, width: int = 128, layers: int = 3) -> Training:
    """jraph's `GraphNetwork` with three MLPs in each layer, on 8 graphs with 6 neighbours for each node."""
    import jraph

    def layer(own: Any) -> Any:
        return jraph.GraphNetwork(*(jraph.concatenated_args(functools.partial(_mlp, each)) for each in own))

    return _on_graphs(size, wrap, layer, (4, 4, 3), width, layers)


def interaction_network(size: int, wrap: Wrap, width: int = 128, layers: int = 3) -> Training:
    """jraph's `InteractionNetwork`, which is the processor of MeshGraphNets and GraphCast."""
    import jraph

    def layer(own: Any) -> Any:
        return jraph.InteractionNetwork(
            *(jraph.concatenated_args(functools.partial(_mlp, each)) for each in own)
        )

    return _on_graphs(size, wrap, layer, (3, 2), width, layers)


def jraphx_layers(
    size: int, wrap: Wrap, name: str = "GCNConv", width: int = 128, layers: int = 2
) -> Training:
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
    definition, parameters, rest = nnx.split(modules, nnx.Param, ...)

    @wrap
    def model(parameters: Any, x: Array, edge_index: Array) -> Array:
        for each in nnx.merge(definition, parameters, rest):
            x = jnp.tanh(each(x, edge_index))
        return x

    data = _normal(np.random.default_rng(0), size, width), jnp.asarray(_atoms(size, 16)[1])
    return _training(lambda *args: (model(*args) ** 2).mean(), parameters, *data)


def painn(size: int, wrap: Wrap, width: int = 128, layers: int = 3) -> Training:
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

    @wrap
    def energy(positions: Array, parameters: Any, species: Array, senders: Array, receivers: Array) -> Array:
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

    species = jnp.asarray(rng.integers(0, 4, size, np.int32))
    return _on_forces(energy, parameters, positions, species, *jnp.asarray(edge_index))


def e3nn_convolution(size: int, wrap: Wrap, width: int = 32, layers: int = 2) -> Training:
    """The convolution of e3nn-jax's tutorial, with degrees up to 2 and 20 neighbours for each point."""
    import e3nn_jax as e3nn
    from flax import linen

    positions, edge_index, box, cutoff = _atoms(size, 20)
    irreps = width * e3nn.Irreps("0e + 1o + 2e")

    class Model(linen.Module):
        @linen.compact
        def __call__(self, x: Any, positions: Array, senders: Array, receivers: Array) -> Array:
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
                x = e3nn.flax.Linear(irreps)(total / 20)
            return x.array

    x = e3nn.IrrepsArray(irreps, _normal(np.random.default_rng(0), size, irreps.dim))
    data = x, jnp.asarray(positions), *jnp.asarray(edge_index)
    parameters, model = jax.jit(Model().init)(jax.random.key(0), *data), wrap(Model().apply)
    return _training(lambda *args: (model(*args) ** 2).mean(), parameters, *data)


def nequip(size: int, wrap: Wrap, width: int = 128, layers: int = 5) -> Training:
    """jax-md's NequIP, trained on energy and forces. The defaults are jax-md's, but for 4 elements.

    Each atom has 40 neighbours, and a fifth of jax-md's neighbour list is padding.
    """
    from jax_md import energy, space
    from jax_md._nn.nequip import default_config

    positions, _, box, cutoff = _atoms(size, 40)
    config = default_config()
    config.graph_net_steps, config.n_elements, config.n_neighbors, config.r_max = layers, 4, 40.0, cutoff
    config.hidden_irreps = f"{width}x0e + {width // 2}x1e + 4x2e"
    config.shift, config.scale = 0.0, 1.0
    atoms = jax.nn.one_hot(np.random.default_rng(0).integers(0, 4, size), 4)
    lists, init, apply = energy.nequip_neighbor_list(space.periodic(box)[0], box, config, atoms)
    neighbors = lists.allocate(jnp.asarray(positions))
    parameters = jax.jit(init)(jax.random.key(0), positions, neighbors)
    model = wrap(lambda positions, parameters, neighbors: apply(parameters, positions, neighbors))
    return _on_forces(model, parameters, positions, neighbors)


def _training(loss: Callable[..., Array], parameters: Any, *data: Any) -> Training:
    def step(parameters: Any, *data: Any) -> tuple[Array, Any, Any]:
        value, gradients = jax.value_and_grad(loss)(parameters, *data)
        return value, gradients, jax.tree.map(lambda p, g: p - _LEARNING_RATE * g, parameters, gradients)

    return step, (parameters, *data)


def _on_forces(energy: Callable[..., Array], parameters: Any, positions: np.ndarray, *data: Any) -> Training:
    def loss(parameters: Any, positions: Array, forces: Array, *data: Any) -> Array:
        value, slope = jax.value_and_grad(energy)(positions, parameters, *data)
        return (value / len(positions)) ** 2 + ((slope + forces) ** 2).mean()

    forces = _normal(np.random.default_rng(1), *positions.shape)
    return _training(loss, parameters, jnp.asarray(positions), forces, *data)


def _on_graphs(
    size: int, wrap: Wrap, layer: Callable[[Any], Any], inputs: tuple[int, ...], width: int, layers: int
) -> Training:
    """Residual jraph layers. `inputs` says how many arrays each of a layer's MLPs concatenates."""
    import jraph

    rng, graphs = np.random.default_rng(0), []
    for seed in range(8):
        senders, receivers = _atoms(size // 8, 6, seed)[1]
        rows = {"nodes": size // 8, "edges": len(senders), "globals": 1}
        counts = {"n_node": np.int32([size // 8]), "n_edge": np.int32([len(senders)])}
        features = {name: rng.standard_normal((count, width), np.float32) for name, count in rows.items()}
        graphs.append(jraph.GraphsTuple(senders=senders, receivers=receivers, **features, **counts))

    def mlp(count: int) -> tuple[Array, ...]:
        first, second = _matrix(rng, count * width, width), _matrix(rng, width, width)
        return first, jnp.zeros(width), second, jnp.zeros(width), jnp.ones(width), jnp.zeros(width)

    @wrap
    def model(parameters: Any, graph: Any) -> tuple[Array, Array]:
        for own in parameters:
            new = layer(own)(graph)
            graph = new._replace(nodes=graph.nodes + new.nodes, edges=graph.edges + new.edges)
        return graph.nodes, graph.globals

    def loss(parameters: Any, graph: Any) -> Array:
        nodes, globals_ = model(parameters, graph)
        return (nodes**2).mean() + jnp.sin(globals_).mean()

    parameters = [[mlp(count) for count in inputs] for _ in range(layers)]
    return _training(loss, parameters, jax.tree.map(jnp.asarray, jraph.batch_np(graphs)))


def _mlp(parameters: tuple[Array, ...], x: Array) -> Array:
    """Two layers and a layer norm."""
    first, first_bias, second, second_bias, scale, offset = parameters
    return jax.nn.standardize(jax.nn.silu(x @ first + first_bias) @ second + second_bias) * scale + offset


def _atoms(size: int, neighbors: int, seed: int = 0) -> tuple[np.ndarray, np.ndarray, float, float]:
    """Positions on a shaken lattice, the edges within a cutoff, the periodic box's side, and that cutoff."""
    from scipy.spatial import KDTree

    rng, side = np.random.default_rng(seed), int(np.ceil(size ** (1 / 3) - 1e-9))
    sites = np.stack(np.unravel_index(np.sort(rng.permutation(side**3)[:size]), (side,) * 3), 1)
    positions = (sites + rng.uniform(0.2, 0.8, sites.shape)).astype(np.float32)
    cutoff = min(side * (neighbors / size * 3 / 4 / np.pi) ** (1 / 3), side / 2)
    pairs = KDTree(positions, boxsize=side).query_pairs(cutoff, output_type="ndarray").T
    edges = np.concatenate([pairs, pairs[::-1]], 1)
    return positions, edges[:, np.lexsort(edges)].astype(np.int32), float(side), float(cutoff)


def _nearest_image(apart: Array, box: float) -> Array:
    return apart - box * jnp.round(apart / box)


def _normal(rng: np.random.Generator, *shape: int) -> Array:
    return jnp.asarray(rng.standard_normal(shape, np.float32))


def _matrix(rng: np.random.Generator, rows: int, columns: int) -> Array:
    return _normal(rng, rows, columns) / rows**0.5
