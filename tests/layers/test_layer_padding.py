"""Padding changes no result, no gradient and no running statistic."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen, nnx
from layer_cases import EDGES, GAT, GRAPH_NORM, RGCN, SOURCES, VARIANTS, numpy_init

import jgs

X, EXISTS = GRAPH_NORM.inputs()["x"], GRAPH_NORM.exists
PADDED_X = np.pad(X, [(0, 3), (0, 0)], constant_values=np.nan)
PADDED_EDGES = np.where(EXISTS, EDGES, -1)
NODE_MASK = np.arange(len(PADDED_X)) < SOURCES


def assert_close(actual, expected):
    def compare(a, b):
        np.testing.assert_allclose(a, b, rtol=1e-4, atol=1e-4, equal_nan=False)

    jax.tree.map(compare, actual, expected)


class Block(nnx.Module):
    """A user's module that knows nothing of masks."""

    def __init__(self, width):
        self.linear = nnx.Linear(width, 3, kernel_init=numpy_init(0), rngs=nnx.Rngs(0))
        self.norm = nnx.BatchNorm(3, momentum=0.5, rngs=nnx.Rngs(0))

    def __call__(self, x):
        return jnp.tanh(self.norm(self.linear(x)))


class Centre(nnx.Module):
    def __call__(self, x, mask=None):
        return x - x.mean(0, where=None if mask is None else mask[:, None])


def in_sequence(width):
    block = Block(width)
    return nnx.Sequential(nnx.Sequential(block.linear, block.norm), jnp.tanh)


class LinenBlock(linen.Module):
    @linen.compact
    def __call__(self, x):
        return jnp.tanh(linen.BatchNorm(False, momentum=0.5)(linen.Dense(3)(x)))


def arguments(kind, padded):
    edge_attr = np.where(EXISTS[:, None], np.cos(np.arange(64, dtype=np.float32)).reshape(16, 4), np.nan)
    positional = (PADDED_X, PADDED_EDGES, edge_attr) if padded else (X, EDGES[:, EXISTS], edge_attr[EXISTS])
    mask = {"mask": NODE_MASK} if padded and kind != "EdgeConv" else {}
    return positional[: 3 if kind == "GINEConv" else 2], mask


def loss_of(out):
    return jnp.sin(out[:SOURCES] + np.arange(SOURCES, dtype=np.float32)[:, None]).sum()


@pytest.mark.parametrize(
    ("kind", "network"),
    [
        ("GINConv", in_sequence),
        ("GINEConv", lambda width: nnx.Sequential(Block(width), Centre())),
        ("EdgeConv", Block),
    ],
)
@pytest.mark.slow
def test_the_mask_reaches_batch_norm(kind, network):
    @nnx.jit
    def step(layer, positional, keywords):
        return nnx.value_and_grad(lambda layer: loss_of(layer(*positional, **keywords)))(layer)

    results = []
    for padded in (True, False):
        layer = getattr(jgs.nn, kind)(network(8 if kind == "EdgeConv" else 4))
        structure = nnx.graphdef(layer)
        results.append((step(layer, *arguments(kind, padded)), nnx.state(layer, nnx.BatchStat)))
        assert nnx.graphdef(layer) == structure
    assert_close(*results)
    assert all(np.all((leaf != 0) & (leaf != 1)) for leaf in jax.tree.leaves(results[0][1]))


@pytest.mark.parametrize("kind", ["GINConv", "EdgeConv"])
def test_the_mask_reaches_batch_norm_in_linen(kind):
    module = getattr(jgs.linen, kind)(linen.Sequential([LinenBlock(), linen.BatchNorm(False)]))
    variables = jax.jit(module.init)(jax.random.key(0), *arguments(kind, False)[0])

    @jax.jit
    def step(positional, keywords):
        out, statistics = module.apply(variables, *positional, **keywords, mutable="batch_stats")
        return out[:SOURCES], statistics

    assert_close(step(*arguments(kind, True)), step(*arguments(kind, False)))


def test_outside_jit_the_statistics_are_updated_too():
    compiled, plain = jgs.nn.GINConv(in_sequence(4)), jgs.nn.GINConv(Block(4))
    out = compiled(PADDED_X, PADDED_EDGES, mask=NODE_MASK)
    assert_close(out[:SOURCES], nnx.jit(lambda layer: layer(X, EDGES[:, EXISTS]))(plain))
    assert_close(*(jax.tree.leaves(nnx.state(layer, nnx.BatchStat)) for layer in (compiled, plain)))

    module = jgs.linen.GINConv(linen.BatchNorm(False, momentum=0.0))
    variables = jax.jit(module.init)(jax.random.key(0), X, EDGES[:, :0])
    _, new = module.apply(variables, PADDED_X, EDGES[:, :0], mask=NODE_MASK, mutable="batch_stats")
    assert_close(new["batch_stats"]["nn"], {"mean": X.mean(0), "var": X.var(0)})


def test_without_edges_the_statistics_stay():
    layer = jgs.nn.EdgeConv(Block(8))
    gradients = nnx.jit(nnx.grad(lambda layer: layer(X, np.full((2, 3), -1)).sum()))(layer)
    assert not any(leaf.any() for leaf in jax.tree.leaves(gradients))
    assert (layer.nn.norm.mean.tolist(), layer.nn.norm.var.tolist()) == ([0] * 3, [1] * 3)


def test_edge_conv_with_a_network_that_makes_nan_of_zeros():
    layer = jgs.nn.EdgeConv(lambda rows: rows / jnp.linalg.norm(rows, axis=1, keepdims=True), "sum")
    gradient = jax.jit(jax.grad(lambda x, edges: loss_of(layer(x, edges))))
    assert_close(gradient(X, PADDED_EDGES), gradient(X, EDGES[:, EXISTS]))


def test_graph_norm_leaves_out_padded_nodes():
    layer, (_, batch, size) = GRAPH_NORM.nnx_layer(), GRAPH_NORM.arguments({"x": X}, None)

    @nnx.jit
    def run(layer, x, batch):
        return layer(x, batch, size), nnx.grad(lambda layer: loss_of(layer(x, batch, size)))(layer)

    out, gradients = run(layer, PADDED_X, np.pad(batch, (0, 3), constant_values=-1))
    assert_close((out[:SOURCES], gradients), run(layer, X, batch))
    assert not out[SOURCES:].any()


@pytest.mark.parametrize("case", [RGCN, VARIANTS[5]], ids=str)
def test_a_traced_edge_type_out_of_range_is_padding(case):
    layer, (x, _, types) = case.nnx_layer(), case.arguments(case.inputs(), EDGES)
    call, wrong = jax.jit(layer.__call__), np.isin(np.arange(len(types)), [0, 4, 7])
    expected = call(x, np.where(wrong, -1, EDGES), types)
    for outside in (-1, 3, 2**31 - 1):
        assert_close(call(x, EDGES, np.where(wrong, outside, types)), expected)
    assert_close(layer(x, np.where(wrong, -1, EDGES), np.where(wrong, 9, types)), expected)


def test_attention_weights_rebuild_the_output():
    """With dropout, so these are the weights that were used. Loops are replaced by padding, and appended."""
    layer = jgs.nn.GATConv(4, 3, heads=2, dropout=0.3, rngs=nnx.Rngs(0))
    call = nnx.jit(lambda layer: layer(X, EDGES, return_attention_weights=True))
    out, (edges, weights) = jax.device_get(call(layer))
    kept, nodes = EXISTS & (EDGES[0] != EDGES[1]), np.arange(SOURCES)
    np.testing.assert_array_equal(edges, np.hstack([np.where(kept, EDGES, -1), [nodes, nodes]]))
    assert not weights[edges[0] < 0].any() and not weights[edges[0] >= 0].all()
    expected, values = np.zeros((SOURCES, 2, 3)), (X @ layer.source["kernel"][...]).reshape(-1, 2, 3)
    np.add.at(expected, edges[1], weights[..., None] * np.asarray(values)[edges[0]])
    assert_close(out, expected.reshape(SOURCES, 6))


def test_attention_weights_in_linen():
    arguments = GAT.arguments(GAT.inputs(), EDGES)
    (_, (edges, weights)), _ = jax.jit(
        lambda key: GAT.linen_layer().init_with_output(key, *arguments, return_attention_weights=True)
    )(jax.random.key(0))
    assert_close(jgs.segment_sum(weights, edges[1], GAT.count), np.ones((GAT.count, 2)))


@pytest.mark.parametrize(
    ("name", "method"), [("RGCNConv", "segment"), ("GCNConv", "scatter"), ("GATConv", "segment")]
)
@pytest.mark.slow
def test_a_neighbor_list_that_overflowed_gives_nan(name, method):
    """These calls sort the edges anew, or not at all. `GATConv` does so on a sampled block."""
    options = {"num_relations": 2} if name == "RGCNConv" else {}
    layer = getattr(jgs.nn, name)(2, 2, method=method, rngs=nnx.Rngs(0), **options)

    @jax.jit
    def run(x):
        graph = jgs.radius_graph(x, 1.5, max_edges=6, backend="xla").graph
        if name == "GATConv":
            sample = jgs.sample_neighbors(jax.random.key(0), graph, np.int32([0]), [2])
            return layer((jgs.gather(x, sample.nodes), x[:1]), sample.blocks[0])
        return layer(x, graph, np.zeros(6, np.int32)) if name == "RGCNConv" else layer(x, graph)

    line = np.float32([[0, 0], [1, 0], [2, 0], [3, 0]])
    assert np.isfinite(run(line)).all()
    assert np.isnan(run(line / 10)).all()
