"""Every layer with its edges, features, batch or nodes split, against the same layer on one device."""

import jax
import numpy as np
import pytest
from flax import nnx
from layer_cases import APPNP, EDGES, GAT, GATV2, GCN, GIN, MAIN, SAGE, SOURCES, TRANSFORMER, Case, by_path
from meshes import collectives, cpu_mesh, put, run
from operations import assert_close

import jgs

# Node 2 has two weighted loops, which land on different shards.
WEIGHTED_GCN = Case("GCNConv", {"improved": True}, weighted=True)


def each_case(*usual):
    """The other layers run with --exhaustive."""
    others = [pytest.param(case, marks=pytest.mark.exhaustive) for case in MAIN if case not in usual]
    return pytest.mark.parametrize("case", [*usual, *others], ids=str)


def as_function(case, **options):
    """The layer as a function of `(parameters, inputs, edges)`, and its parameters."""
    structure, parameters = nnx.split(case.nnx_layer(**options))
    return lambda own, inputs, edges: nnx.merge(structure, own)(*case.arguments(inputs, edges)), parameters


def check(case, function, parameters, inputs, edges, mesh):
    """Compares values and gradients, and returns the kinds of collective."""
    cotangent = case.cotangent()

    def with_gradients(parameters, inputs, edges):
        out, pullback = jax.vjp(lambda *moving: function(*moving, edges), parameters, inputs)
        return out, *pullback(cotangent)

    with jax.set_mesh(mesh):
        (out, by_parameter, by_input), compiled = run(with_gradients, parameters, inputs, edges)
    assert_close(out, case.reference())
    assert_close((by_path(by_parameter), by_input), case.run()[1:])
    return {one.kind for one in collectives(compiled)}


def specs_by_edge(inputs):
    return {name: jax.P("edges") if name == "edge_data" else jax.P() for name in inputs}


@each_case(WEIGHTED_GCN, SAGE, GIN, GATV2, TRANSFORMER)
@pytest.mark.slow
def test_explicitly_split_edges(case):
    mesh, inputs = cpu_mesh(edges=8), case.inputs()
    inputs = {name: put(inputs[name], mesh, *spec) for name, spec in specs_by_edge(inputs).items()}
    assert check(case, *as_function(case), inputs, put(EDGES, mesh, None, "edges"), mesh) == {"all-reduce"}


@each_case(WEIGHTED_GCN, GAT)
def test_edges_split_by_the_callers_shard_map(case):
    mesh, inputs = cpu_mesh(jax.sharding.AxisType.Auto, edges=8), case.inputs()
    layer, parameters = as_function(case)

    @jax.shard_map(
        mesh=mesh, in_specs=(jax.P(), specs_by_edge(inputs), jax.P(None, "edges")), out_specs=jax.P()
    )
    def function(parameters, inputs, edges):
        return layer(parameters, inputs, jgs.prepare(edges, (SOURCES, case.count), axis_name="edges"))

    check(case, function, parameters, inputs, put(EDGES, mesh, None, "edges"), mesh)


@each_case(GCN)
def test_explicitly_split_features(case):
    mesh, inputs = cpu_mesh(features=2), case.inputs()
    layer, parameters = as_function(case)
    inputs["x"] = put(inputs["x"], mesh, None, "features")

    def function(*arguments):
        return jax.reshard(layer(*arguments), jax.P())

    check(case, function, parameters, inputs, EDGES, mesh)


@each_case(GCN)
def test_an_explicitly_split_batch_reduces_only_the_parameters_gradients(case):
    mesh, cotangent = cpu_mesh(batch=4), case.cotangent()
    layer, parameters = as_function(case)
    batch = put(jax.tree.map(lambda array: np.stack([array] * 4), (case.inputs(), EDGES)), mesh, "batch")

    def loss(parameters, inputs, edges):
        out = jax.vmap(layer, (None, 0, 0))(parameters, inputs, edges)
        return (out * cotangent).sum(), out

    with jax.set_mesh(mesh):
        ((by_parameter, by_input), out), compiled = run(
            jax.grad(loss, (0, 1), has_aux=True), parameters, *batch
        )
    _, expected_by_parameter, expected_by_input = case.run()
    assert_close(by_path(by_parameter), {path: 4 * value for path, value in expected_by_parameter.items()})
    expected = jax.tree.map(lambda array: np.stack([array] * 4), (case.reference(), expected_by_input))
    assert_close((out, by_input), expected)
    found = collectives(compiled)
    assert {one.kind for one in found} <= {"all-reduce"}
    assert sum(one.size for one in found) <= 2 * sum(leaf.size for leaf in jax.tree.leaves(parameters))


@pytest.mark.exhaustive
@pytest.mark.parametrize("case", [Case("APPNP", {"K": 1, "alpha": 0.2}), Case("GATConv")], ids=str)
def test_dropout_on_split_edges_draws_as_one_device_does(case):
    mesh = cpu_mesh(edges=8)
    layer = case.nnx_layer(dropout=0.5, add_self_loops=False)

    @nnx.jit
    def call(layer, edges):
        return layer(case.inputs()["x"], edges, deterministic=False, rngs=nnx.Rngs(1))

    expected = np.asarray(call(layer, EDGES))
    with jax.set_mesh(mesh):
        assert_close(call(layer, put(EDGES, mesh, None, "edges")), expected)


@pytest.mark.parametrize(
    ("case", "method", "axis_type"),
    [
        (GCN, "segment", jax.sharding.AxisType.Explicit),
        (WEIGHTED_GCN, "segment", jax.sharding.AxisType.Auto),
        pytest.param(APPNP, "scatter", jax.sharding.AxisType.Explicit, marks=pytest.mark.exhaustive),
        (Case("SAGEConv", {"aggr": "max", "normalize": True}), "segment", jax.sharding.AxisType.Explicit),
    ],
    ids=str,
)
@pytest.mark.slow
def test_a_partitioned_graph(case, method, axis_type):
    mesh = cpu_mesh(axis_type, nodes=4)
    graph = jgs.distributed.partition(EDGES, SOURCES, mesh)
    kinds = check(case, *as_function(case, method=method), case.inputs(), graph, mesh)
    assert kinds == {"collective-permute", "all-reduce"}


def test_a_linen_layer_in_shard_order_only_exchanges_rows():
    case = Case("SAGEConv")
    graph = jgs.distributed.partition(EDGES, SOURCES, cpu_mesh(nodes=4))
    layer, x = case.linen_layer(), graph.shard_nodes(case.inputs()["x"])
    variables = jax.jit(layer.init)(jax.random.key(0), x, graph)
    out, compiled = run(layer.apply, variables, x, graph)
    assert_close(graph.unshard_nodes(out), case.reference(by_path(variables["params"])))
    assert {one.kind for one in collectives(compiled)} == {"collective-permute"}


def test_a_negative_degree_is_named_in_the_callers_order():
    edges, weight = np.int32([[0, 1, 3], [1, 2, 0]]), np.float32([1, -3, 1])
    mesh, x = cpu_mesh(nodes=2), np.ones((4, 1), np.float32)
    graph, layer = jgs.distributed.partition(edges, 4, mesh, assignment=[1, 1, 0, 0]), jgs.nn.APPNP(1, 0.1)
    each = jax.shard_map(lambda x: layer(x, edges, weight), mesh=mesh, in_specs=jax.P(), out_specs=jax.P())
    with jax.set_mesh(mesh):
        in_shard_order = graph.shard_edges(weight)
        for call in (lambda x: layer(x, graph, weight), lambda x: layer(x, graph, in_shard_order), each):
            with pytest.raises(ValueError, match="node 2 a degree of -2"):
                jax.eval_shape(call, x)


def test_each_device_may_hold_some_of_a_kernels_columns():
    case, mesh = Case("GCNConv", out_features=4), cpu_mesh(jax.sharding.AxisType.Auto, columns=2)
    layer, parameters = as_function(case)
    specs = jax.tree.map(lambda leaf: jax.P(*[None] * (leaf.ndim - 1), "columns"), parameters)
    mapped = jax.shard_map(
        lambda own: layer(own, case.inputs(), EDGES),
        mesh=mesh,
        in_specs=(specs,),
        out_specs=jax.P(None, "columns"),
    )
    assert_close(jax.jit(mapped)(parameters), case.reference())


def test_attention_refuses_a_partitioned_graph():
    graph = jgs.distributed.partition(EDGES, SOURCES, cpu_mesh(nodes=4))
    with pytest.raises(TypeError, match="only gather_segment_reduce, propagate, GCNConv"):
        Case("GATConv").nnx_layer()(np.ones((SOURCES, 4), np.float32), graph)


def test_pooling_of_split_nodes():
    mesh = cpu_mesh(nodes=8)
    x, batch = np.arange(16.0, dtype=np.float32), np.arange(16) // 5
    out = jgs.nn.global_mean_pool(put(x, mesh, "nodes"), put(batch, mesh, "nodes"), 5)
    assert_close(out, np.array([2.0, 7, 12, 15, 0]))
