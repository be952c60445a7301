"""The suite `messages`: those of `bench.messages` through `jgs.propagate`, in plain JAX, and with e3j.

`jax-unrolled-sorted` and `jax-unrolled-scatter` write a tensor product as a sum of its non-zero terms.
`jax-dense` keeps a row of neighbours for each node. Softmaxes and maxima are in the suite `attention`.
`e3j-receiver` and `e3j-sender` are e3j's Mosaic GPU kernels, on edges sorted by that end.
"""

import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import jgs
from bench import graphs, messages
from bench.base import Contender, Problem, Workload
from bench.cases import REAL, Case
from bench.comparisons import Comparison, figure, saving, speed
from bench.contenders import plain
from bench.messages import MESSAGES, RADIAL, SECOND_ORDER, TENSOR_PRODUCTS, WIDTH
from bench.results import Document, Record

_LAYERS = 3
_FOR_E3J = ("mace", "radial")
_REDUCING = tuple(name for name, message in MESSAGES.items() if message.reduce in ("softmax", "max"))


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
            jax.tree.map(lambda x, ids=ids: x[ids], tables)
            for tables, ids in zip((source, destination), edges, strict=True)
        ]
        outputs = jax.vmap(message)(*rows, edge)
        return jax.tree.map(
            lambda name, terms: (
                terms if name == "none" else jax.ops.segment_sum(terms, edges[1], nodes, is_sorted)
            ),
            jax.tree.broadcast(reduce, outputs),
            outputs,
        )

    return Implementation(
        lambda edges, nodes: tuple(map(jnp.asarray, edges)), lambda x, edges, end: x[edges[end]], propagate
    )


def _reducing(is_sorted: bool, stores: bool) -> Implementation:
    """For a softmax or a max. Unless it `stores` the rows, XLA may fuse them into a slow scatter."""
    keep = jax.lax.optimization_barrier if stores else lambda rows: rows

    def propagate(message: Any, ends: Any, reduce: Any, *, source: Any, destination: Any, edge: Any) -> Array:
        edges = plain.Edges(ends[0], ends[1], len(jax.tree.leaves(source)[0]), is_sorted)
        rows = jax.tree.map(edges.at_source, source), jax.tree.map(edges.at_destination, destination)
        outputs = keep(jax.vmap(message)(*keep(rows), edge))
        return edges.attend(*outputs) if reduce == "softmax" else edges.reduce(outputs, reduce)

    return _plain(is_sorted)._replace(propagate=propagate)


def _dense_max(
    message: Any, neighbours: Array, reduce: Any, *, source: Any, destination: Any, edge: Any
) -> Array:
    of_node = jax.vmap(lambda row, centre: message(row, centre, None), (0, None))
    return jax.vmap(of_node)(jax.tree.map(lambda x: x[neighbours], source), destination).max(1)


_DENSE = _plain(True)._replace(
    arrange=lambda edges, nodes: jnp.asarray(edges[0].reshape(nodes, -1)), propagate=_dense_max
)


@functools.lru_cache(1)
def _graph(name: str) -> tuple[np.ndarray | None, np.ndarray, dict[str, Any]]:
    """The positions if there are any, the edges, and the graph's description in a record."""
    if name in REAL:
        graph = graphs.load(name)
        return None, np.stack([graph.sources, graph.destinations]), graph.describe()
    positions, edges = messages.generate(name)
    return positions, edges, graphs.describe(np.bincount(edges[1], minlength=len(positions)), synthetic=True)


class Messages(Problem):
    is_large = True

    def __init__(self, case: Case) -> None:
        super().__init__(case)
        self._description = _graph(case.dataset)[2]
        # On an H100, TF32 makes two right forms differ by up to 5e-4, and each learned product adds more.
        message = MESSAGES[case.op.removesuffix(SECOND_ORDER).removesuffix("_forces")]
        self.tolerance = 1e-4 if jax.default_backend() == "cpu" else 5e-3 if message.parameters else 1e-3

    def describe(self) -> dict[str, Any]:
        return {"graph": self._description}

    def error(self, found: Any, wanted: Any) -> float:
        return float(_distance(found, wanted))


@jax.jit
def _distance(found: Any, wanted: Any) -> Array:
    """The largest relative distance between two leaves. One that is all zeros gets an average leaf's norm."""
    pairs = list(zip(jax.tree.leaves(found), jax.tree.leaves(wanted), strict=True))
    distances = jnp.stack([jnp.sqrt(jnp.mean(jnp.square(ours - theirs))) for ours, theirs in pairs])
    norms = jnp.stack([jnp.sqrt(jnp.mean(jnp.square(theirs))) for _, theirs in pairs])
    return jnp.max(distances / jnp.where(norms > 1e-6 * jnp.median(norms), norms, jnp.mean(norms)))


def _normal(seed: int, shapes: Any) -> Any:
    leaves, tree = jax.tree.flatten(shapes, lambda shape: isinstance(shape, tuple))
    keys = jax.random.split(jax.random.key(seed, impl="rbg"), len(leaves))
    return jax.tree.unflatten(tree, map(jax.random.normal, keys, leaves))


def _parameters(shapes: Any) -> Any:
    return jax.tree.map(lambda kernel: kernel / len(kernel) ** 0.5, _normal(0, shapes))


def _differentiated(case: Case, forward: Callable[..., Any]) -> Callable[..., Any]:
    """Turns `forward(edges, operands)` into the timed call, which also takes the cotangents of each order."""

    def first_order(edges: Any, operands: Any, cotangents: Any) -> Any:
        outputs, pullback = jax.vjp(functools.partial(forward, edges), operands)
        return *pullback(cotangents), outputs

    def second_order(edges: Any, operands: Any, cotangents: Any, of_gradients: Any) -> Any:
        first = functools.partial(first_order, edges)
        gradients, pullback, outputs = jax.vjp(first, operands, cotangents, has_aux=True)
        return gradients, outputs, *pullback(of_gradients)

    if case.op.endswith(SECOND_ORDER):
        return second_order
    return first_order if case.backward else lambda edges, operands: (forward(edges, operands),)


def _reversed(edges: np.ndarray) -> np.ndarray:
    """Where each edge's reverse is, in a symmetric graph that is sorted by destination and then by source."""
    return np.lexsort(edges[::-1])


def _message(case: Case, how: Implementation, unrolled: bool = False) -> Workload:
    """The results, and the gradients of the parameters and of every operand that the case asks for."""
    name, (_, edges, graph) = case.op.removesuffix(SECOND_ORDER), _graph(case.dataset)
    message = MESSAGES[name]
    function = messages.unrolled(name) if unrolled else message.function

    def forward(edges: Any, operands: Any) -> list[Array]:
        parameters, nodes, edge = operands
        # One table serves both ends where they read the same features.
        source, destination = (
            {name: nodes[name] for name in names} for names in (message.source, message.destination)
        )
        one_edge = functools.partial(function, parameters)
        return jax.tree.leaves(
            how.propagate(one_edge, edges, message.reduce, source=source, destination=destination, edge=edge)
        )

    def arguments() -> tuple[Any, ...]:
        on_nodes = {
            name: (graph["nodes"], *shape)
            for name, shape in {**message.source, **message.destination}.items()
        }
        on_edges = {name: (graph["edges"], *shape) for name, shape in message.edge.items()}
        parameters, nodes, edge = _parameters(message.parameters), _normal(1, on_nodes), _normal(2, on_edges)
        if message.reduce == "max":
            # With so few bits, every form computes the terms exactly, and so finds the same winners.
            parameters = jax.tree.map(lambda kernel: jnp.round(256 * kernel) / 256, parameters)
            nodes = jax.tree.map(lambda x: jnp.round(16 * x) / 16, nodes)
        if name in _FOR_E3J:
            # As in a real model, reversing an edge only negates its odd harmonics. `e3j-sender` needs that.
            signs = {"y": np.repeat([1, -1, 1, -1], [1, 3, 5, 7])}
            edge = {key: x + signs.get(key, 1) * x[_reversed(edges)] for key, x in edge.items()}
        found = how.arrange(edges, graph["nodes"]), (parameters, nodes, edge)
        if not case.backward and name == case.op:
            return found
        cotangents = _normal(3, [each.shape for each in jax.eval_shape(forward, *found)])
        if case.backward:
            return *found, cotangents
        return *found, cotangents, (parameters, _normal(4, on_nodes), _normal(5, on_edges))

    return Workload(_differentiated(case, forward), arguments)


def e3j_convolution(problem: Messages, ordering: str, kernel: str = "FUSED_MOSAIC_GPU") -> Workload:
    """The case on plain JAX's numbers, which are put into e3j's layout before the call and back after it."""
    import e3j

    in_jax, edges = _message(problem.case, _plain(True)), _graph(problem.case.dataset)[1]
    harmonics = e3j.O3Space("0e+1o+2e+3o")
    convolution = e3j.core.Convolution(
        (e3j.O3Space("0e+1o"), harmonics),
        harmonics,
        graph_ordering=ordering,
        normalization="NONE",
        config=e3j.utils.Config(convolution=kernel),
    )
    starts = np.cumsum([table.shape[2] for *_, table in messages.paths("mace")])[:-1]

    def forward(ends: Any, operands: Any) -> Array:
        parameters, nodes, edge = operands
        weight = edge["radial"] @ parameters["radial"] if parameters else edge["weight"]
        return convolution(nodes["x"], edge["y"], weight.reshape(len(weight), -1, WIDTH), *ends)

    def reorder(operands: Any) -> Any:
        """Replacing each edge by its reverse sorts them by sender, and doing it again undoes that."""
        *others, edge = operands
        order = _reversed(edges) if ordering == "SENDER" else slice(None)
        return *others, {name: x[order] for name, x in edge.items()}

    # Tuples are shaped like the operands. The rest is shaped like the result, which e3j has as one array.
    def arguments() -> tuple[Any, ...]:
        ends, *values = in_jax.arguments()
        values = [
            reorder(value) if isinstance(value, tuple) else jnp.concatenate(value, 1) for value in values
        ]
        return ends[::-1] if ordering == "SENDER" else ends, *values

    def comparable(outputs: Any) -> Any:
        return [
            reorder(value) if isinstance(value, tuple) else jnp.split(value, starts, 1) for value in outputs
        ]

    return Workload(_differentiated(problem.case, forward), arguments, comparable=comparable)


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
        for layer in layers:
            source = {"h": jax.nn.silu(scalars) @ layer["spread"], "v": vectors}
            message = functools.partial(messages.painn, layer)
            to_scalars, to_vectors = how.propagate(
                message, edges, "sum", source=source, destination=None, edge=edge
            )
            vectors += to_vectors / 40
            scalars += to_scalars / 40 + ((vectors @ layer["left"]) * (vectors @ layer["right"])).sum(1)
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

    return Workload(call, arguments)


def _with_jgs(problem: Messages, backend: str) -> Workload:
    return (_forces if problem.case.op == "painn_forces" else _message)(problem.case, _fused(backend))


def _in_plain_jax(is_sorted: bool, problem: Messages, stores: bool = False) -> Workload:
    if problem.case.op in _REDUCING:
        return _message(problem.case, _reducing(is_sorted, stores))
    return (_forces if problem.case.op == "painn_forces" else _message)(problem.case, _plain(is_sorted))


def _unrolled(is_sorted: bool, problem: Messages) -> Workload:
    return _message(problem.case, _plain(is_sorted), unrolled=True)


def _unsorted_too(case: Case, platform: str) -> bool:
    """XLA on a CPU makes no use of sortedness. The second order is too slow to compile in both forms.

    On an H100, the tensor product with its gradients is 1 to 2% faster in the sorted form.
    """
    return platform == "gpu" and not case.op.endswith(SECOND_ORDER)


def _temporary_share(document: Document, record: Record) -> float | None:
    temporary = figure("temp_bytes")(document, record)
    return temporary and temporary / (4 * record["graph"]["edges"] * record["case"]["feature"])


def comparisons(platform: str) -> Iterator[Comparison]:
    for op in (*MESSAGES, "painn_forces"):
        suite = "attention" if op in _REDUCING else "messages"
        datasets = (
            REAL if op in ("gated", "biased_attention", "genconv") else [messages.dataset(op, platform)]
        )
        width = messages.CHANNELS if op == "tensor_product" else WIDTH
        cases = tuple(Case(op, dataset, width, backward=True) for dataset in datasets)
        forward, second = ((Case(name, datasets[0], width),) for name in (op, op + SECOND_ORDER))
        for order in (forward, cases, second) if op in TENSOR_PRODUCTS else (cases,):
            yield speed(suite, order, "plain JAX", ("jax",))
            if op in _FOR_E3J and platform == "gpu":
                yield speed("messages", order, "e3j", ("e3j",))
        if op == "gated":
            title = f"{cases[0].subject}: temporary bytes over E x F"
            yield Comparison("messages", title, cases, ("jax",), _temporary_share, is_cost=True)
        else:
            title = f"{cases[0].subject}: plain JAX's temporary memory over that of jgs"
            yield Comparison(suite, title, cases, ("jax",), saving("temp_bytes"))


_PRODUCTS = tuple(name + ending for name in TENSOR_PRODUCTS for ending in ("", SECOND_ORDER))
_OPS = (*dict.fromkeys((*MESSAGES, *_PRODUCTS)), "painn_forces")

PROBLEMS = dict.fromkeys(_OPS, Messages)
CONTENDERS = (
    Contender("jgs", "jgs", _OPS, _with_jgs, slow_start=True),
    Contender("jax-sorted", "jax", _OPS, functools.partial(_in_plain_jax, True)),
    Contender("jax-scatter", "jax", _OPS, functools.partial(_in_plain_jax, False), _unsorted_too),
    Contender(
        "jax-stored", "jax", _REDUCING, functools.partial(_in_plain_jax, False, stores=True), _unsorted_too
    ),
    Contender("jax-dense", "jax", ("edgeconv",), lambda problem: _message(problem.case, _DENSE)),
    Contender("jax-unrolled-sorted", "jax", _PRODUCTS, functools.partial(_unrolled, True)),
    Contender("jax-unrolled-scatter", "jax", _PRODUCTS, functools.partial(_unrolled, False), _unsorted_too),
    *(
        Contender(
            f"e3j-{ordering.lower()}",
            "e3j",
            tuple(name + ending for name in _FOR_E3J for ending in ("", SECOND_ORDER)),
            functools.partial(e3j_convolution, ordering=ordering),
            lambda case, platform: platform == "gpu",
            slow_start=True,  # A worker's executable loads only where Mosaic GPU has been imported.
            needs=("e3j",),
        )
        for ordering in ("RECEIVER", "SENDER")
    ),
)
