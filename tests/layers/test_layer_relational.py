"""`RGCNConv` with far more relations than a node has edges, where it groups the edges by relation."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from operations import assert_close

import jgs

pytest.importorskip("flax")

NODES, EDGES, RELATIONS, WIDTH = 12, 40, 50, 16
slow, exhaustive = pytest.mark.slow, pytest.mark.exhaustive


@pytest.fixture(autouse=True)
def small_graphs_are_grouped(monkeypatch):
    monkeypatch.setattr("jgs._layers.relational._FEW_ELEMENTS", 0)


def problem(**options):
    """Some types are out of range and one edge is padding. Only those edges read node 0, which is NaN."""
    rng = np.random.default_rng(0)
    edge_index = rng.integers(1, NODES, size=(2, EDGES), dtype=np.int32)
    edge_type = rng.choice(np.int32([-1, 0, 7, 7, 7, 30, RELATIONS - 1, RELATIONS]), EDGES)
    edge_index[0, (edge_type < 0) | (edge_type == RELATIONS)], edge_index[:, 5] = 0, (0, -1)
    x = rng.standard_normal((NODES, WIDTH), np.float32)
    x[0] = np.nan
    layer = jgs.linen.RGCNConv(WIDTH, RELATIONS, root_weight=False, use_bias=False, **options)
    shapes = jax.eval_shape(layer.init, jax.random.key(0), x, edge_index, edge_type)
    variables = jax.tree.map(lambda each: rng.standard_normal(each.shape, np.float32) / 4, shapes)
    return layer, (variables, x, edge_index, edge_type)


def plain(aggr, variables, x, edge_index, edge_type):
    kernel, out = variables["params"]["kernel"], jnp.zeros((NODES, WIDTH))
    if "coefficients" in variables["params"]:
        kernel = jnp.tensordot(variables["params"]["coefficients"], kernel, 1)
    exists = (edge_index[1] >= 0) & (edge_type >= 0) & (edge_type < RELATIONS)
    for node, relation in {*zip(edge_index[1, exists], edge_type[exists], strict=True)}:
        row = getattr(jnp, aggr)(x[edge_index[0, (edge_index[1] == node) & (edge_type == relation)]], 0)
        matrix = jax.scipy.linalg.block_diag(*kernel[relation]) if kernel.ndim == 4 else kernel[relation]
        out = out.at[node].add(row @ matrix)
    return out


def with_gradients(function, variables, x, *graph):
    out, pull_back = jax.vjp(lambda variables, x: function(variables, x, *graph), variables, x)
    return out, pull_back(jnp.cos(out))


def expected(aggr, variables, x, *graph):
    with jax.enable_x64(), jax.default_device(jax.devices("cpu")[0]):
        run = jax.jit(lambda *floats: with_gradients(lambda *own: plain(aggr, *own), *floats, *graph))
        return jax.device_get(run(*jax.tree.map(np.float64, (variables, x))))


@pytest.mark.thorough
@pytest.mark.parametrize(
    "options",
    [
        {"aggr": "mean", "num_blocks": 2},
        pytest.param({"aggr": "max", "num_bases": 3}, marks=slow),
        pytest.param({"aggr": "sum"}, marks=exhaustive),
        pytest.param({"aggr": "min", "num_blocks": 8}, marks=exhaustive),
        pytest.param({"aggr": "mean", "num_bases": RELATIONS}, marks=exhaustive),
    ],
    ids=str,
)
def test_values_and_gradients(options, backend):
    layer, operands = problem(backend=backend, **options)
    found = jax.jit(with_gradients, static_argnums=0)(layer.apply, *operands)
    assert_close(found, expected(options["aggr"], *operands), slack=10)


@exhaustive
def test_with_scatters():
    layer, operands = problem(method="scatter")
    found = jax.jit(with_gradients, static_argnums=0)(layer.apply, *operands)
    assert_close(found, expected("mean", *operands), slack=10)


@exhaustive
@pytest.mark.parametrize("aggr", ["mean", "max"])
def test_edges_that_are_split_between_devices(aggr):
    layer, (variables, x, edge_index, edge_type) = problem(aggr=aggr)
    with jax.set_mesh(jax.make_mesh((8,), ("edges",), devices=jax.devices("cpu")[:8])):
        graph = jax.device_put((edge_index, edge_type), (jax.P(None, "edges"), jax.P("edges")))
        found = jax.jit(with_gradients, static_argnums=0)(layer.apply, variables, x, *graph)
    assert_close(found, expected(aggr, variables, x, edge_index, edge_type), slack=10)


def test_the_memory_of_a_knowledge_graph_follows_its_edges():
    """FB15k-237's sizes. A row for each node and relation takes 13.8 GB, and one for each edge 1.1."""
    layer = jgs.linen.RGCNConv(500, 474, num_blocks=5)
    x, *graph = map(jax.ShapeDtypeStruct, [(14_534, 500), (2, 544_230), (544_230,)], ["f4", "i4", "i4"])
    traced = jax.jit(layer.init_with_output).trace(jax.random.key(0), x, *graph)
    assert "jgs_grouped_product" in str(traced.jaxpr), "initialising would store a matrix for each edge"
    gradient = jax.jit(jax.grad(lambda *operands: (layer.apply(*operands) ** 2).sum(), (0, 1)))
    memory = gradient.lower(traced.out_info[1], x, *graph).compile().memory_analysis()
    assert memory.temp_size_in_bytes + memory.argument_size_in_bytes + memory.output_size_in_bytes < 2e9
