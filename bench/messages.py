"""The messages of published models, each written for one edge, and the graphs that they are timed on.

Each is timed on a prepared `Graph`, with the gradients of all its operands and parameters, at F = 128 with 32
radial functions. Unless it says otherwise here, the graph has 16,384 atoms with about 40 neighbours each. A
CPU gets a sixteenth of a generated graph.

- `gated` is `sigmoid(k[d] + q[s]) * v[s]`, on the real graphs.
- `painn` is PaiNN's message. `painn_forces` is three such layers from positions, and the parameters' gradient
  of a loss on the forces.
- `tensor_product` multiplies 64 channels of each degree up to 2 by spherical harmonics, on all 15 paths, as
  `einsum`s.
- `mace` multiplies `128x0e + 128x1o` by the harmonics up to degree 3, on the 10 paths that keep the parity
  of harmonics. Its graph has 4,096 atoms with about 50 neighbours each.
- `radial` is `mace` with its weights made from 64 features of the edge, by one matrix.
- `mesh` is a normalised MLP on `[e, x[s], x[d]]`, both summed and kept, on 98,304 points with about 6
  neighbours each.
- `schnet`, `cgcnn` and `egnn` are those models' messages, which no rule was tuned on.
- `biased_attention` has 8 heads of 16, and a bias for each from 16 edge features. `genconv` has a score for
  each channel. Both run on the real graphs.
- `edgeconv` is the max of one linear layer from 64 features to 128, on 32 clouds of 1,024 points with 20
  neighbours each. A CPU gets all of them.

The tensor products have a weight for each edge, path and channel. They are also timed forward alone, and
under names such as `mace_second_order`. Those compute the result, all its gradients, and the
gradients of these by the operands and the cotangent, as training on forces does.
"""

import functools
import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from scipy.spatial import KDTree

from bench.published.systems import pairs

WIDTH, RADIAL, CHANNELS, HIDDEN = 128, 32, 64, 64
CLOUD_POINTS, CLOUD_NEIGHBOURS = 1024, 20
SECOND_ORDER = "_second_order"  # the ending of such an op's name
Shapes = Mapping[str, tuple[int, ...]]


class Message(NamedTuple):
    """`function(parameters, source, destination, edge)`, and the shapes of what it gets."""

    function: Callable[..., Any]
    parameters: Shapes
    source: Shapes
    destination: Shapes
    edge: Shapes
    reduce: Any = "sum"


def _gated(_: Any, source: Any, destination: Any, edge: Any) -> Array:
    return jax.nn.sigmoid(destination["key"] + source["query"]) * source["value"]


def painn(parameters: Any, source: Any, destination: Any, edge: Any) -> tuple[Array, Array]:
    """Schütt, Unke and Gastegger (2021)."""
    a, b, c = jnp.split(source["h"] * (edge["radial"] @ parameters["filter"]), 3)
    return a, b * edge["direction"][:, None] + c * source["v"]


def _mesh(parameters: Any, source: Any, destination: Any, edge: Any) -> tuple[Array, Array]:
    """MeshGraphNets, by Pfaff and others (2021)."""
    hidden = jnp.concatenate([edge["e"], source["x"], destination["x"]]) @ parameters["first"]
    update = jax.nn.standardize(jax.nn.silu(hidden) @ parameters["second"])
    return update, edge["e"] + update


def _schnet(parameters: Any, source: Any, destination: Any, edge: Any) -> Array:
    """The continuous filter of Schütt and others (2017)."""
    hidden = jax.nn.softplus(edge["radial"] @ parameters["first"]) - math.log(2)
    return source["x"] * (hidden @ parameters["second"]) * (jnp.cos(edge["distance"]) + 1) / 2


def _cgcnn(parameters: Any, source: Any, destination: Any, edge: Any) -> Array:
    """The crystal graph convolution of Xie and Grossman (2018)."""
    joined = jnp.concatenate([destination["x"], source["x"], edge["radial"]])
    return jax.nn.sigmoid(joined @ parameters["gate"]) * jax.nn.softplus(joined @ parameters["core"])


def _egnn(parameters: Any, source: Any, destination: Any, edge: Any) -> tuple[Array, Array]:
    """Satorras, Hoogeboom and Welling (2021)."""
    apart = destination["position"] - source["position"]
    joined = jnp.concatenate([destination["x"], source["x"], (apart @ apart)[None]])
    message = jax.nn.silu(jax.nn.silu(joined @ parameters["first"]) @ parameters["second"])
    return message, apart * (message @ parameters["scale"])


def _generators(degree: int) -> np.ndarray:
    """The three infinitesimal rotations of the real spherical harmonics of one degree."""
    orders = np.arange(-degree, degree + 1)
    up = np.diag(np.sqrt(degree * (degree + 1) - orders[:-1] * orders[1:]), -1)
    signs, same = np.diag((-1.0) ** orders), np.eye(len(orders))
    cosines, sines = signs + same[::-1], 1j * (same - signs[::-1])
    to_real = np.where(orders[:, None] < 0, sines, cosines)
    to_real /= np.linalg.norm(to_real, axis=1, keepdims=True)
    rotations = np.stack([1j * (up + up.T) / 2, (up - up.T) / 2, 1j * np.diag(orders)])
    return (to_real @ rotations @ to_real.conj().T).real


@functools.cache
def _coupling(*degrees: int) -> np.ndarray:
    """The Clebsch-Gordan coefficients, found as the one tensor that no rotation changes.

    Its norm is 1. Where the degrees have an even sum its centre is positive, which makes it e3nn's.
    """
    ones = [np.eye(2 * degree + 1) for degree in degrees]
    change = [
        sum(
            functools.reduce(np.kron, [*ones[:at], turn, *ones[at + 1 :]])
            for at, turn in enumerate(rotations)
        )
        for rotations in zip(*map(_generators, degrees), strict=True)
    ]
    table = np.linalg.svd(np.concatenate(change))[2][-1].reshape(*map(len, ones))
    return (-table if table[degrees] < 0 else table).round(7).astype(np.float32)


# The degrees of each path's features, harmonics and result. Those of `mace` are in e3j's order.
TENSOR_PRODUCTS = {
    "tensor_product": [(a, b, c) for a, b, c in np.ndindex(3, 3, 3) if abs(a - b) <= c <= a + b],
    "mace": [(a, b, c) for c, a, b in np.ndindex(4, 2, 4) if c in (abs(a - b), a + b)],
}
TENSOR_PRODUCTS["radial"] = TENSOR_PRODUCTS["mace"]


def paths(name: str) -> list[tuple[slice, slice, np.ndarray]]:
    """For each path of a tensor product, the components of its two inputs and its coefficients."""
    return [
        (slice(a * a, (a + 1) ** 2), slice(b * b, (b + 1) ** 2), _coupling(a, b, c))
        for a, b, c in TENSOR_PRODUCTS[name]
    ]


def _tensor_product(name: str, _: Any, source: Any, destination: Any, edge: Any) -> list[Array]:
    """The convolution of NequIP and MACE."""
    return [
        jnp.einsum("if,ik->kf", source["x"][left], jnp.einsum("j,ijk->ik", edge["y"][right], table)) * weight
        for (left, right, table), weight in zip(paths(name), edge["weight"], strict=True)
    ]


def _with_radial_weights(
    function: Callable[..., Any], parameters: Any, source: Any, destination: Any, edge: Any
) -> Any:
    weight = (edge["radial"] @ parameters["radial"]).reshape(-1, WIDTH)
    return function(parameters, source, destination, {"y": edge["y"], "weight": weight})


def _unrolled_tensor_product(name: str, _: Any, source: Any, destination: Any, edge: Any) -> list[Array]:
    """The same as a sum of its non-zero terms, which XLA can run faster."""

    def component(x: Array, y: Array, table: np.ndarray) -> Array:
        return functools.reduce(jnp.add, (x[i] * (float(table[i, j]) * y[j]) for i, j in np.argwhere(table)))

    return [
        jnp.stack(
            [
                component(source["x"][left], edge["y"][right], plane) * weight
                for plane in np.moveaxis(table, 2, 0)
            ]
        )
        for (left, right, table), weight in zip(paths(name), edge["weight"], strict=True)
    ]


def unrolled(name: str) -> Callable[..., Any]:
    function = functools.partial(_unrolled_tensor_product, name)
    return functools.partial(_with_radial_weights, function) if name == "radial" else function


def _biased_attention(parameters: Any, source: Any, destination: Any, edge: Any) -> tuple[Array, Array]:
    score = (destination["query"] * source["key"]).sum(-1) / 4 + edge["e"] @ parameters["bias"]
    return score, source["value"]


def _genconv(parameters: Any, source: Any, destination: Any, edge: Any) -> tuple[Array, Array]:
    """DeeperGCN's aggregation, by Li and others (2020), with a learned temperature."""
    message = jax.nn.relu(source["x"]) + 1e-7
    return parameters["temperature"] * message, message


def _edgeconv(parameters: Any, source: Any, destination: Any, edge: Any) -> Array:
    """Wang and others (2019)."""
    return jnp.concatenate([destination["x"], source["x"] - destination["x"]]) @ parameters["linear"]


_HEADS, _CLOUD = (8, 16), {"x": (64,)}
_ROW, _SQUARE = {"x": (WIDTH,)}, (WIDTH, WIDTH)
_POINT = _ROW | {"position": (3,)}
MESSAGES = {
    "gated": Message(_gated, {}, {"query": (WIDTH,), "value": (WIDTH,)}, {"key": (WIDTH,)}, {}),
    "painn": Message(
        painn,
        {"filter": (RADIAL, 3 * WIDTH)},
        {"h": (3 * WIDTH,), "v": (3, WIDTH)},
        {},
        {"radial": (RADIAL,), "direction": (3,)},
    ),
    "tensor_product": Message(
        functools.partial(_tensor_product, "tensor_product"),
        {},
        {"x": (9, CHANNELS)},
        {},
        {"y": (9,), "weight": (15, CHANNELS)},
    ),
    "mace": Message(
        functools.partial(_tensor_product, "mace"),
        {},
        {"x": (4, WIDTH)},
        {},
        {"y": (16,), "weight": (10, WIDTH)},
    ),
    "radial": Message(
        functools.partial(_with_radial_weights, functools.partial(_tensor_product, "mace")),
        {"radial": (HIDDEN, 10 * WIDTH)},
        {"x": (4, WIDTH)},
        {},
        {"y": (16,), "radial": (HIDDEN,)},
    ),
    "mesh": Message(
        _mesh, {"first": (3 * WIDTH, WIDTH), "second": _SQUARE}, _ROW, _ROW, {"e": (WIDTH,)}, ("sum", "none")
    ),
    "schnet": Message(
        _schnet,
        {"first": (RADIAL, WIDTH), "second": _SQUARE},
        _ROW,
        {},
        {"radial": (RADIAL,), "distance": ()},
    ),
    "cgcnn": Message(
        _cgcnn,
        dict.fromkeys(("gate", "core"), (2 * WIDTH + RADIAL, WIDTH)),
        _ROW,
        _ROW,
        {"radial": (RADIAL,)},
    ),
    "egnn": Message(
        _egnn, {"first": (2 * WIDTH + 1, WIDTH), "second": _SQUARE, "scale": (WIDTH,)}, _POINT, _POINT, {}
    ),
    "biased_attention": Message(
        _biased_attention,
        {"bias": (16, 8)},
        {"key": _HEADS, "value": _HEADS},
        {"query": _HEADS},
        {"e": (16,)},
        "softmax",
    ),
    "genconv": Message(_genconv, {"temperature": (1,)}, _ROW, {}, {}, "softmax"),
    "edgeconv": Message(_edgeconv, {"linear": (128, WIDTH)}, _CLOUD, _CLOUD, {}, "max"),
}


def dataset(op: str, platform: str) -> str:
    """The name of the generated graph that a message is timed on. A CPU gets a sixteenth of it."""
    if op == "edgeconv":
        return "32 clouds"
    special = {"mesh": (98_304, "points"), **dict.fromkeys(("mace", "radial"), (4_096, "dense atoms"))}
    count, kind = special.get(op, (16_384, "atoms"))
    return f"{count // (16 if platform == 'cpu' else 1):,} {kind}"


def generate(name: str) -> tuple[np.ndarray, np.ndarray]:
    """Random positions at unit density, and the edges between near ones, sorted by destination."""
    number, kind = name.split(maxsplit=1)
    if kind == "clouds":
        clouds = np.random.default_rng(0).random((int(number), CLOUD_POINTS, 3), np.float32)
        near = [KDTree(cloud).query(cloud, CLOUD_NEIGHBOURS + 1)[1][:, 1:] for cloud in clouds]
        sources = (np.stack(near) + CLOUD_POINTS * np.arange(len(clouds))[:, None, None]).ravel()
        return clouds.reshape(-1, 3), np.int32([sources, np.arange(len(sources)) // CLOUD_NEIGHBOURS])
    count, neighbours = int(number.replace(",", "")), {"atoms": 40, "dense atoms": 50, "points": 6}[kind]
    side, radius = count ** (1 / 3), (neighbours / (4 / 3 * math.pi)) ** (1 / 3)
    positions = np.random.default_rng(0).random((count, 3)) * side
    return positions.astype(np.float32), pairs(positions, radius, side)[::-1].astype(np.int32)
