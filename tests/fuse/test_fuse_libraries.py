"""Layers of jraph and JraphX, unmodified, have the same loss and gradients under `fuse`.

These run only with `--exhaustive`.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import programs
import pytest
from fuse_support import EDGES, NODES, RECEIVERS, SENDERS, WIDTH, X, assert_close, kernels, normal

import jgs
from bench.published.systems import pairs, shaken_grid

pytestmark = pytest.mark.exhaustive


def near_edges(nodes, neighbours):
    radius = (neighbours / nodes * 3 / 4 / np.pi) ** (1 / 3)
    return pairs(shaken_grid(nodes, 0.2), radius, box=1)[::-1].astype(np.int32)


def jraph_network(name, inputs, width=64):
    """Two residual layers on 8 graphs. `inputs` says how many arrays each of a layer's MLPs concatenates."""
    jraph = pytest.importorskip("jraph")
    senders, receivers = near_edges(32, 6)
    sizes = np.array([[32], [len(senders)]], np.int32)

    def one_graph(seed):
        nodes, edges, globals_ = (normal([seed, rows], rows, width) for rows in (32, len(senders), 1))
        return jraph.GraphsTuple(nodes, edges, receivers, senders, globals_, *sizes)

    def draw(seed, count):
        first, second = (normal([*seed, n], n, width) / n**0.5 for n in (count * width, width))
        zeros = np.zeros(width, np.float32)
        return first, zeros, second, zeros, zeros + 1, zeros

    def mlp(parameters, x):
        first, first_bias, second, second_bias, scale, offset = parameters
        hidden = jax.nn.silu(x @ first + first_bias) @ second + second_bias
        return jax.nn.standardize(hidden) * scale + offset

    def model(parameters, graph):
        for block in parameters:
            updates = (jraph.concatenated_args(functools.partial(mlp, each)) for each in block)
            new = getattr(jraph, name)(*updates)(graph)
            graph = new._replace(nodes=graph.nodes + new.nodes, edges=graph.edges + new.edges)
        return graph.nodes, jnp.sin(graph.globals)

    parameters = [[draw((layer, at), count) for at, count in enumerate(inputs)] for layer in range(2)]
    return model, (parameters, jraph.batch_np(list(map(one_graph, range(8)))))


def jraphx_layers(name, width=32):
    """Two layers of one class. Attention has 4 heads."""
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)
    kind = getattr(pytest.importorskip("jraphx.nn.conv"), name)

    def layer(rngs):
        if name in ("GINConv", "EdgeConv"):
            first = nnx.Linear(width * (2 if name == "EdgeConv" else 1), width, rngs=rngs)
            return kind(nnx.Sequential(first, nnx.relu, nnx.Linear(width, width, rngs=rngs)))
        if name in ("GCNConv", "SAGEConv"):
            return kind(width, width, rngs=rngs)
        return kind(width, width // 4, heads=4, rngs=rngs)

    definition, parameters, *rest = nnx.split([layer(nnx.Rngs(seed)) for seed in range(2)], nnx.Param, ...)

    def model(parameters, x, edge_index):
        for each in nnx.merge(definition, parameters, *rest):
            x = jnp.tanh(each(x, edge_index))
        return [x]

    return model, (parameters, normal(0, 32, width), near_edges(32, 16))


# Each model's builder, and a kernel that must be among its own.
MODELS = {
    "GraphNetwork": (functools.partial(jraph_network, inputs=(4, 4, 3)), "segment_reduce"),
    "InteractionNetwork": (functools.partial(jraph_network, inputs=(3, 2)), "propagate"),
    **dict.fromkeys(("GCNConv", "SAGEConv", "GINConv"), (jraphx_layers, "gather_segment_reduce")),
    **dict.fromkeys(("GATConv", "GATv2Conv", "TransformerConv"), (jraphx_layers, "propagate")),
    "EdgeConv": (jraphx_layers, "segment_reduce"),
}


def step(model):
    return jax.value_and_grad(lambda *arguments: sum((each**2).mean() for each in model(*arguments)))


@pytest.mark.parametrize("name", MODELS)
def test_a_training_step(name):
    build, kernel = MODELS[name]
    model, arguments = build(name)
    assert kernel in kernels(model, *arguments)
    if name in ("GATConv", "GATv2Conv", "TransformerConv"):
        assert "-> softmax(" in str(jax.make_jaxpr(jgs.fuse(model))(*arguments))
    expected, found = (jax.jit(step(each))(*arguments) for each in (model, jgs.fuse(model)))
    gradient = np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(expected[1])])
    assert np.isfinite(gradient).all() and gradient.std() > 1e-5
    assert_close(found[0], expected[0], 2e-4, least=0)
    assert_close(found[1], expected[1], 1e-3, least=1e-3 * abs(gradient).max())


@programs.needs_pallas
def test_a_training_step_lowers_for_cuda():
    model, arguments = MODELS["GraphNetwork"][0]("GraphNetwork")
    text = programs.lowered_text(step(jgs.fuse(model, backend="pallas")), *arguments, platform="cuda")
    assert programs.count_kernels(text, "pallas")


def test_jraph_s_graph_convolutions_share_one_sort_for_each_direction():
    import jraph

    def loss(matrices, x, senders, receivers):
        graph = jraph.GraphsTuple(x, None, receivers, senders, None, jnp.array([NODES]), jnp.array([EDGES]))
        for matrix in matrices:
            graph = jraph.GraphConvolution(lambda x, matrix=matrix: x @ matrix, add_self_edges=True)(graph)
        return jnp.sin(graph.nodes).sum()

    args = normal(7, 2, WIDTH, WIDTH) / 4, X, SENDERS, RECEIVERS
    for fused in (jax.grad(jgs.fuse(loss)), jgs.fuse(jax.grad(loss))):
        assert_close(jax.jit(fused)(*args), jax.jit(jax.grad(loss))(*args))
        report = jgs.hlo.inspect(fused, *args)
        assert len(report.sorts) == 2 and not [each for each in report.scatters if WIDTH in each.shape]
