"""The suites `models` and `fuse`: a training step of a GCN with three layers of 128, cross-entropy and Adam.

In the op `gcn`, jgs's layers run on a `Graph`. The peer `xla-scatter` is the same with `method="scatter"` on
`xla`, and `pyg-edges` and `pyg-csr` are PyG's on an `edge_index` and on a CSR adjacency. In the op `fuse` the
model is plain JAX, with and without `jgs.fuse`, and neither side is told of any order.

The ops `jraphx_gatv2` and `jraphx_transformer`, in the suite `attention`, do the same for one layer of JraphX
with 8 heads of 16, and the gradients of its parameters and its input.
"""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import jgs
from bench import checking
from bench.base import Contender, Workload
from bench.cases import REAL, Case, expand_datasets
from bench.comparisons import Comparison, saving, speed
from bench.contenders.libraries import PYG, csr_tensor, start_torch
from bench.operations import Form, OnGraph, Sorted, tensor

WIDTH, _LAYERS = 128, 3
_LEARNING_RATE = 1e-2
_LAYERS_OF_JRAPHX = ("jraphx_gatv2", "jraphx_transformer")
Parameters = list[dict[str, Any]]


class Step(OnGraph):
    """What is compared is the gradient of the first kernel, which depends on every layer."""

    # A GPU multiplies matrices in TF32 by default, which flips some ReLUs. A wrong model's error is about 1.
    tolerance = 0.25

    def features(self) -> Array:
        return jax.device_put(checking.values((self.size.nodes, WIDTH), "float32", 0))


def _initial_parameters() -> Parameters:
    kernels = np.random.default_rng(0).standard_normal((_LAYERS, WIDTH, WIDTH), np.float32) * WIDTH**-0.5
    return [{"kernel": kernel, "bias": np.zeros(WIDTH, np.float32)} for kernel in kernels]


def _in_jax(model: Callable[..., Array], form: Form, problem: Step, **options: str) -> Workload:
    import optax

    adam = optax.adam(_LEARNING_RATE)

    def step(edges: Any, x: Array, parameters: Parameters, moments: Any) -> tuple[Any, ...]:
        def loss(parameters: Parameters) -> Array:
            logits, labels = model(edges, x, parameters, **options), jnp.arange(len(x)) % WIDTH
            return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()

        value, gradients = jax.value_and_grad(loss)(parameters)
        updates, moments = adam.update(gradients, moments)
        return gradients[0]["kernel"], value, optax.apply_updates(parameters, updates), moments

    def state() -> tuple[Any, Any]:
        parameters = jax.device_put(_initial_parameters())
        return parameters, adam.init(parameters)

    x = jax.ShapeDtypeStruct((problem.size.nodes, WIDTH), np.float32)
    return Workload(
        step,
        lambda: (problem.edges(form), problem.features(), *state()),
        lambda: (problem.edge_shapes(form), x, *jax.eval_shape(state)),
        lambda outputs: np.asarray(outputs[0]),
    )


def _layers(graph: jgs.Graph, x: Array, parameters: Parameters, **options: Any) -> Array:
    from flax import nnx

    layer, _ = nnx.split(nnx.eval_shape(lambda: jgs.nn.GCNConv(WIDTH, WIDTH, rngs=nnx.Rngs(0), **options)))
    for depth, weights in enumerate(parameters):
        x = nnx.merge(layer, weights)(jax.nn.relu(x) if depth else x, graph)
    return x


def _plain_gcn(edges: Sorted, x: Array, parameters: Parameters) -> Array:
    """As it is commonly written, by someone who has not heard of jgs."""
    sources, destinations, _ = edges
    scale = jax.lax.rsqrt(jax.ops.segment_sum(jnp.ones(len(sources)), destinations, len(x)) + 1)
    weight = scale[sources] * scale[destinations]
    for depth, weights in enumerate(parameters):
        x = (jax.nn.relu(x) if depth else x) @ weights["kernel"]
        total = jax.ops.segment_sum(x[sources] * weight[:, None], destinations, len(x))
        x = total + scale[:, None] ** 2 * x + weights["bias"]
    return x


def _fused(*arguments: Any, backend: str) -> Array:
    return jgs.fuse(_plain_gcn, backend=backend)(*arguments)


class Layer(Step):
    tolerance = 5e-3  # TF32


def _jraphx(problem: Layer, backend: str | None = None) -> Workload:
    from flax import nnx
    from jraphx.nn import conv

    kind = conv.GATv2Conv if problem.case.op == "jraphx_gatv2" else conv.TransformerConv
    layer, parameters, *rest = nnx.split(kind(WIDTH, WIDTH // 8, heads=8, rngs=nnx.Rngs(0)), nnx.Param, ...)
    leaves, tree = jax.tree.flatten(parameters)

    def apply(leaves: list[Array], x: Array, edges: Sorted) -> Array:
        return nnx.merge(layer, jax.tree.unflatten(tree, leaves), *rest)(x, jnp.stack(edges[:2]))

    def step(edges: Sorted, x: Array, leaves: list[Array]) -> Any:
        model = jgs.fuse(apply, backend=backend) if backend else apply
        return jax.grad(lambda leaves, x: jnp.sin(model(leaves, x, edges)).sum(), (0, 1))(leaves, x)

    x = jax.ShapeDtypeStruct((problem.size.nodes, WIDTH), np.float32)
    return Workload(
        step,
        lambda: (problem.edges("sorted"), problem.features(), leaves),
        lambda: (problem.edge_shapes("sorted"), x, leaves),
        lambda outputs: np.concatenate([np.ravel(each) for each in outputs[0]]),
    )


def _pyg_adjacency(edges: Sorted, sparse: bool) -> tuple[Any, ...]:
    """The layers' arguments after `x`. They are normalised here, as `cached=True` would keep them."""
    import torch
    from torch_geometric.nn.conv.gcn_conv import gcn_norm

    edge_index = torch.stack([tensor(edges.sources), tensor(edges.destinations)]).long()
    edge_index, weight = gcn_norm(edge_index, None, edges.num_nodes, dtype=torch.float32)
    if not sparse:
        return edge_index, weight
    order = torch.argsort(edge_index[1] * edges.num_nodes + edge_index[0])
    sources, destinations = edge_index[:, order]
    row_start = torch.searchsorted(destinations, torch.arange(edges.num_nodes + 1, device=order.device))
    return (csr_tensor(weight[order], sources.contiguous(), row_start),)


def _pyg(problem: Step, *, sparse: bool) -> Workload:
    import torch
    from torch_geometric import nn

    device = start_torch()
    features, adjacency = tensor(problem.features()), _pyg_adjacency(problem.edges("sorted"), sparse)
    layers = torch.nn.ModuleList(nn.GCNConv(WIDTH, WIDTH, normalize=False) for _ in range(_LAYERS))
    for layer, weights in zip(layers, _initial_parameters(), strict=True):
        layer.load_state_dict(
            {"lin.weight": torch.tensor(weights["kernel"].T), "bias": torch.tensor(weights["bias"])}
        )
    labels = torch.arange(len(features), device=device) % WIDTH
    optimizer = torch.optim.Adam(layers.to(device).parameters(), _LEARNING_RATE, fused=True)

    def step() -> Any:
        optimizer.zero_grad()
        hidden = features
        for depth, layer in enumerate(layers):
            hidden = layer(hidden.relu() if depth else hidden, *adjacency)
        torch.nn.functional.cross_entropy(hidden, labels).backward()
        optimizer.step()
        return layers.get_parameter("0.lin.weight").grad

    return Workload(step, tuple, comparable=lambda gradient: gradient.T.cpu().numpy().copy())


def comparisons(platform: str) -> Iterator[Comparison]:
    if platform == "gpu":
        cases = tuple(Case("gcn", name, WIDTH) for name in expand_datasets(["core"], platform))
        yield speed("models", cases, "scatter on xla", ("jax",), " step")
        yield speed("models", cases, "PyG", ("pyg",), " step")
    yield speed("fuse", tuple(Case("fuse", name, WIDTH) for name in REAL), "plain JAX", ("jax",))
    for op in _LAYERS_OF_JRAPHX:
        cases = tuple(Case(op, name, WIDTH, backward=True) for name in REAL)
        yield speed("attention", cases, "without fuse", ("jax",))
        title = f"{cases[0].subject}: temporary memory without fuse over with"
        yield Comparison("attention", title, cases, ("jax",), saving("temp_bytes"))


_on_graph, _FLAX = functools.partial(_in_jax, _layers, "graph"), ("flax", "optax")
_scattering = functools.partial(_on_graph, method="scatter", backend="xla")
_eager = functools.partial(Contender, eager=True, needs=PYG)

PROBLEMS = {"gcn": Step, "fuse": Step} | dict.fromkeys(_LAYERS_OF_JRAPHX, Layer)
CONTENDERS = (
    Contender("jgs", "jgs", ("gcn",), _on_graph, needs=_FLAX),
    Contender("xla-scatter", "jax", ("gcn",), _scattering, needs=_FLAX),
    _eager("pyg-edges", "pyg", ("gcn",), functools.partial(_pyg, sparse=False), copies=2.5),
    _eager("pyg-csr", "pyg", ("gcn",), functools.partial(_pyg, sparse=True)),
    Contender("jgs", "jgs", ("fuse",), functools.partial(_in_jax, _fused, "sorted"), needs=("optax",)),
    Contender(
        "jax-unfused", "jax", ("fuse",), functools.partial(_in_jax, _plain_gcn, "sorted"), needs=("optax",)
    ),
    Contender("jgs", "jgs", _LAYERS_OF_JRAPHX, _jraphx, needs=("jraphx",)),
    Contender("jax-unfused", "jax", _LAYERS_OF_JRAPHX, _jraphx, needs=("jraphx",)),
)
