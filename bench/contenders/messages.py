"""The messages of `bench.messages` with all their gradients, through `jgs.propagate` and in plain JAX."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import jgs
from bench import graphs, messages
from bench.cases import REAL, Case
from bench.contenders.base import Contender, Workload
from bench.messages import MESSAGES, RADIAL, WIDTH

_LAYERS = 3


class Implementation(NamedTuple):
    """The steps in which jgs and plain JAX differ. All other code of a workload is shared."""

    arrange: Callable[[np.ndarray, int], Any]  # It turns `[2, E]` edges into what the other two take.
    gather: Callable[[Array, Any, int], Array]  # It reads the rows at one end of the edges.
    propagate: Callable[..., Any]  # It takes the arguments of `jgs.propagate`.


def _fused(backend: str) -> Implementation:
    return Implementation(
        lambda edges, nodes: jgs.prepare(jnp.asarray(edges), nodes, sorted=True),
        lambda x, graph, end: jgs.gather(x, graph if end else graph.T, backend=backend),
        functools.partial(jgs.propagate, backend=backend),
    )


def _plain(is_sorted: bool) -> Implementation:
    def propagate(message: Any, edges: Any, reduce: Any, *, source: Any, destination: Any, edge: Any) -> Any:
        nodes = len(jax.tree.leaves(source)[0])
        rows = [
            jax.tree.map(lambda x, ids=ids: x[ids], own)
            for own, ids in zip((source, destination), edges, strict=True)
        ]
        outputs = jax.vmap(message)(*rows, edge)
        return jax.tree.map(
            lambda name, own: own if name == "none" else jax.ops.segment_sum(own, edges[1], nodes, is_sorted),
            jax.tree.broadcast(reduce, outputs),
            outputs,
        )

    return Implementation(
        lambda edges, nodes: tuple(map(jnp.asarray, edges)), lambda x, edges, end: x[edges[end]], propagate
    )


@functools.lru_cache(1)
def _graph(name: str) -> tuple[np.ndarray | None, np.ndarray, dict[str, Any]]:
    """The positions if there are any, the edges, and the graph's description in a record."""
    if name in REAL:
        graph = graphs.load(name)
        return None, np.stack([graph.sources, graph.destinations]), graph.describe()
    positions, edges = messages.generate(name)
    return positions, edges, graphs.describe(np.bincount(edges[1], minlength=len(positions)), synthetic=True)


def _normal(seed: int, shapes: Any) -> Any:
    leaves, tree = jax.tree.flatten(shapes, lambda shape: isinstance(shape, tuple))
    keys = jax.random.split(jax.random.key(seed, impl="rbg"), len(leaves))
    return jax.tree.unflatten(tree, map(jax.random.normal, keys, leaves))


def _parameters(shapes: Any) -> Any:
    return jax.tree.map(lambda kernel: kernel / len(kernel) ** 0.5, _normal(0, shapes))


def _message(case: Case, how: Implementation, function: Callable[..., Any] | None = None) -> Workload:
    """The results, and the gradients of the parameters and of every operand."""
    message, (_, edges, graph) = MESSAGES[case.op], _graph(case.dataset)

    def forward(edges: Any, parameters: Any, source: Any, destination: Any, edge: Any) -> Any:
        one_edge = functools.partial(function or message.function, parameters)
        return how.propagate(
            one_edge, edges, message.reduce, source=source, destination=destination, edge=edge
        )

    def call(edges: Any, operands: Any, cotangents: list[Array]) -> Any:
        # One table serves both ends where they read the same features.
        def run(parameters: Any, nodes: Any, edge: Any) -> list[Array]:
            source, destination = (
                {name: nodes[name] for name in names} for names in (message.source, message.destination)
            )
            return jax.tree.leaves(forward(edges, parameters, source, destination, edge))

        outputs, pullback = jax.vjp(run, *operands)
        return outputs, pullback(cotangents)

    def arguments() -> tuple[Any, ...]:
        on_nodes = {
            name: (graph["nodes"], *shape)
            for name, shape in {**message.source, **message.destination}.items()
        }
        on_edges = {name: (graph["edges"], *shape) for name, shape in message.edge.items()}
        parameters, nodes, edge = _parameters(message.parameters), _normal(1, on_nodes), _normal(2, on_edges)
        arranged = how.arrange(edges, graph["nodes"])
        outputs = jax.tree.leaves(jax.eval_shape(forward, arranged, parameters, nodes, nodes, edge))
        return arranged, (parameters, nodes, edge), _normal(3, [each.shape for each in outputs])

    return Workload(call, arguments, graph)


def _forces(case: Case, how: Implementation) -> Workload:
    """Three PaiNN layers from positions, and the parameters' gradient of a loss on the forces."""
    positions, edges, graph = _graph(case.dataset)

    def energy(positions: Array, layers: Any, edges: Any, scalars: Array) -> Array:
        apart = how.gather(positions, edges, 0) - how.gather(positions, edges, 1)
        distance = jnp.linalg.norm(apart, axis=1, keepdims=True)
        edge = {
            "radial": jnp.exp(-4 * (distance - jnp.linspace(0, 4, RADIAL)) ** 2),
            "direction": apart / distance,
        }
        vectors = jnp.zeros((len(scalars), 3, WIDTH))
        for own in layers:
            source = {"h": jax.nn.silu(scalars) @ own["spread"], "v": vectors}
            message = functools.partial(messages.painn, own)
            to_scalars, to_vectors = how.propagate(
                message, edges, "sum", source=source, destination=None, edge=edge
            )
            vectors += to_vectors / 40
            scalars += to_scalars / 40 + ((vectors @ own["left"]) * (vectors @ own["right"])).sum(1)
        return (scalars**2).sum()

    def call(layers: Any, positions: Array, edges: Any, scalars: Array) -> Any:
        return jax.grad(lambda layers: (jax.grad(energy)(positions, layers, edges, scalars) ** 2).mean())(
            layers
        )

    def arguments() -> tuple[Any, ...]:
        layer = {"spread": (WIDTH, 3 * WIDTH), "filter": (RADIAL, 3 * WIDTH)}
        layers = _parameters([layer | dict.fromkeys(("left", "right"), (WIDTH, WIDTH))] * _LAYERS)
        return (
            layers,
            jnp.asarray(positions),
            how.arrange(edges, graph["nodes"]),
            _normal(1, (graph["nodes"], WIDTH)),
        )

    return Workload(call, arguments, graph)


def _workload(case: Case, how: Implementation) -> Workload:
    return _forces(case, how) if case.op == "painn_forces" else _message(case, how)


def _on_gpu(case: Case, platform: str) -> bool:
    """XLA on a CPU makes no use of sortedness."""
    return platform == "gpu"


_OPS = (*MESSAGES, "painn_forces")
_unrolled = functools.partial(_message, function=messages.unrolled_tensor_product)

CONTENDERS = (
    Contender("jgs", "jgs", _OPS, lambda case, backend: _workload(case, _fused(backend)), "own"),
    Contender("jax-sorted", "jax", _OPS, lambda case: _workload(case, _plain(True)), "own"),
    Contender("jax-scatter", "jax", _OPS, lambda case: _workload(case, _plain(False)), "own", _on_gpu),
    Contender(
        "jax-unrolled-sorted", "jax", ("tensor_product",), lambda case: _unrolled(case, _plain(True)), "own"
    ),
    Contender(
        "jax-unrolled-scatter",
        "jax",
        ("tensor_product",),
        lambda case: _unrolled(case, _plain(False)),
        "own",
        _on_gpu,
    ),
)
