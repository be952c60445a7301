"""Whole training steps: three layers, cross-entropy over all nodes, and Adam.

A JAX contender here is `function(case, edges, x, parameters) -> logits`. All start from the same parameters.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import jgs
from bench.cases import Case
from bench.contenders.base import Contender, Sorted
from bench.contenders.libraries import PYG, Call, csr_tensor, tensor
from bench.ops import MODEL_WIDTH

_LAYERS = 3
_LEARNING_RATE = 1e-2
Parameters = list[dict[str, Any]]


def _initial_parameters(case: Case) -> Parameters:
    random = np.random.default_rng(0)
    kernels = ("kernel", "root") if case.op == "sage" else ("kernel",)
    return [
        {name: random.standard_normal((MODEL_WIDTH,) * 2, np.float32) * MODEL_WIDTH**-0.5 for name in kernels}
        | {"bias": np.zeros(MODEL_WIDTH, np.float32)}
        for _ in range(_LAYERS)
    ]


def initial_state(case: Case) -> tuple[Parameters, Any]:
    """The parameters and Adam's state, in NumPy."""
    import optax

    parameters = _initial_parameters(case)
    shapes = jax.eval_shape(optax.adam(_LEARNING_RATE).init, parameters)
    return parameters, jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), shapes)


def training_step(model: Callable[[Array, Parameters], Array], x: Array, state: Any) -> tuple[Any, ...]:
    """Returns the first kernel's gradient, which depends on every layer, then the loss and the new state."""
    import optax

    def loss(parameters: Parameters) -> Array:
        labels = jnp.arange(len(x)) % MODEL_WIDTH
        return optax.softmax_cross_entropy_with_integer_labels(model(x, parameters), labels).mean()

    parameters, moments = state
    value, gradients = jax.value_and_grad(loss)(parameters)
    updates, moments = optax.adam(_LEARNING_RATE).update(gradients, moments)
    return gradients[0]["kernel"][None], value, optax.apply_updates(parameters, updates), moments


def _layers(case: Case, graph: jgs.Graph, x: Array, parameters: Parameters, **options: Any) -> Array:
    from flax import nnx

    kind = jgs.nn.SAGEConv if case.op == "sage" else jgs.nn.GCNConv
    definition, _ = nnx.split(
        nnx.eval_shape(lambda: kind(MODEL_WIDTH, MODEL_WIDTH, rngs=nnx.Rngs(0), **options))
    )
    for depth, own in enumerate(parameters):
        if case.op == "sage":
            own = {
                "neighbors": {"kernel": own["kernel"]},
                "root": {"kernel": own["root"]},
                "bias": own["bias"],
            }
        x = nnx.merge(definition, own)(jax.nn.relu(x) if depth else x, graph)
    return x


def _plain_gcn(sources: Array, destinations: Array, x: Array, parameters: Parameters) -> Array:
    """As it is commonly written, by someone who has not heard of jgs."""
    scale = jax.lax.rsqrt(jax.ops.segment_sum(jnp.ones(len(sources)), destinations, len(x)) + 1)
    weight = scale[sources] * scale[destinations]
    for depth, own in enumerate(parameters):
        x = (jax.nn.relu(x) if depth else x) @ own["kernel"]
        total = jax.ops.segment_sum(x[sources] * weight[:, None], destinations, len(x))
        x = total + scale[:, None] ** 2 * x + own["bias"]
    return x


def _unfused(case: Case, edges: Sorted, x: Array, parameters: Parameters) -> Array:
    return _plain_gcn(edges.sources, edges.destinations, x, parameters)


def _fused(case: Case, edges: Sorted, x: Array, parameters: Parameters, *, backend: str) -> Array:
    return jgs.fuse(_plain_gcn, backend=backend)(edges.sources, edges.destinations, x, parameters)


def _pyg_adjacency(case: Case, edges: Sorted, sparse: bool) -> tuple[Any, ...]:
    """The layers' arguments after `x`. GCN's normalisation is done here, as `cached=True` would keep it."""
    import torch
    from torch_geometric.nn.conv.gcn_conv import gcn_norm

    edge_index, weight = torch.stack([tensor(edges.sources), tensor(edges.destinations)]).long(), None
    if case.op == "gcn":
        edge_index, weight = gcn_norm(edge_index, None, edges.num_nodes, dtype=torch.float32)
    if not sparse:
        return (edge_index,) if weight is None else (edge_index, weight)
    order = torch.argsort(edge_index[1] * edges.num_nodes + edge_index[0])
    sources, destinations = edge_index[:, order]
    row_start = torch.searchsorted(destinations, torch.arange(edges.num_nodes + 1, device=order.device))
    values = torch.ones(len(order), device=order.device) if weight is None else weight[order]
    return (csr_tensor(values, sources.contiguous(), row_start),)


def _pyg(case: Case, edges: Sorted, x: Array, *, sparse: bool) -> Call:
    import torch
    from torch_geometric import nn

    torch.set_float32_matmul_precision("high" if jax.default_backend() == "gpu" else "highest")  # as JAX
    features, adjacency = tensor(x), _pyg_adjacency(case, edges, sparse)
    layers, kernels = torch.nn.ModuleList(), []
    for own in _initial_parameters(case):
        if case.op == "sage":
            layer = nn.SAGEConv(MODEL_WIDTH, MODEL_WIDTH)
            linear_maps, bias = {"kernel": layer.lin_l, "root": layer.lin_r}, layer.lin_l.bias
        else:
            layer = nn.GCNConv(MODEL_WIDTH, MODEL_WIDTH, normalize=False)
            linear_maps, bias = {"kernel": layer.lin}, layer.bias
        for name, linear_map in linear_maps.items():
            linear_map.weight.data.copy_(torch.from_numpy(own[name]).T)
        bias.data.zero_()
        layers.append(layer.to(features.device))
        kernels.append(linear_maps["kernel"].weight)
    labels = torch.arange(len(x), device=features.device) % MODEL_WIDTH
    optimizer = torch.optim.Adam(layers.parameters(), _LEARNING_RATE, fused=True)

    def step(_: Any) -> Sequence[Any]:
        optimizer.zero_grad()
        hidden = features
        for depth, layer in enumerate(layers):
            hidden = layer(hidden.relu() if depth else hidden, *adjacency)
        torch.nn.functional.cross_entropy(hidden, labels).backward()
        optimizer.step()
        return (kernels[0].grad.T[None],)

    return step


_STACKS, _FLAX = ("gcn", "sage"), ("flax", "optax")
_scattering = functools.partial(_layers, method="scatter", backend="xla")

CONTENDERS = (
    Contender("jgs", "jgs", _STACKS, _layers, "graph", needs=_FLAX),
    Contender("xla-scatter", "jax", _STACKS, _scattering, "graph", needs=_FLAX),
    Contender(
        "pyg-edges", "pyg", _STACKS, functools.partial(_pyg, sparse=False), eager=True, needs=PYG, copies=2.5
    ),
    Contender("pyg-csr", "pyg", _STACKS, functools.partial(_pyg, sparse=True), eager=True, needs=PYG),
    Contender("jgs", "jgs", ("fuse",), _fused, needs=("optax",)),
    Contender("jax-unfused", "jax", ("fuse",), _unfused, needs=("optax",)),
)
