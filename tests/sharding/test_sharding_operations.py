"""Every operation with its edges, its features or its batch split: values, gradients and collectives."""

import jax
import numpy as np
import pytest
import sample_graphs
from meshes import collectives, cpu_mesh, put, run
from operations import (
    OPERATIONS,
    assert_close,
    each_operation,
    expected_with_gradients,
    stack,
    with_gradients,
)

import jgs

# A shard's 50 edges outnumber the elements of any node array, so sizes tell the two apart in the HLO.
GRAPH = sample_graphs.small(size=(5, 4, 400))
SIZES = {"H": 2, "D": 4, "K": 2}
LARGEST_NODE_ARRAY = 5 * 2 * 4


def spec(axes, split):
    return jax.P(*(split.get(axis) for axis in axes))


def check_explicit(op, mesh, split, *, backend="cpu", prepared=False, dtype=np.float32):
    """Splits the axes that `split` names by letter. Returns the compiled program."""
    arrays, cotangent = op.draw(GRAPH, prepared=prepared, dtype=dtype, **SIZES)
    placed = {name: put(array, mesh, *spec(op.axes[name], split)) for name, array in arrays.items()}
    edges = put(GRAPH.index, mesh, None, split.get("E"))
    edges = jgs.prepare(edges, GRAPH.counts) if prepared else edges
    function = with_gradients(op.bind(GRAPH, backend))
    got, compiled = run(function, placed, edges, put(cotangent, mesh, *spec(op.result, split)))
    assert_close(got, expected_with_gradients(op, arrays, GRAPH, cotangent, prepared=prepared), dtype)
    assert ("jgs_cpu_" in compiled.as_text()) == (backend == "cpu")
    return compiled


def assert_only_node_reductions(compiled):
    found = collectives(compiled)
    assert {one.kind for one in found} == {"all-reduce"}
    assert max(one.size for one in found) <= LARGEST_NODE_ARRAY


@each_operation("mean-E max-EHD segment-min softmax gather edge_dot fused-mean-E gatv2-all", exhaustive=True)
def test_explicitly_split_edges_need_only_reductions_of_nodes(op):
    assert_only_node_reductions(check_explicit(op, cpu_mesh(edges=8), {"E": "edges"}))


@each_operation("dot-all")
def test_a_graph_prepared_from_split_edges_is_not_sorted_again(op):
    compiled = check_explicit(op, cpu_mesh(a=2, b=4), {"E": ("a", "b")}, prepared=True)
    assert_only_node_reductions(compiled)
    assert "jgs_cpu_order" not in compiled.as_text()


@each_operation("scatter-max-E")
def test_split_edges_scatter(op):
    assert_only_node_reductions(check_explicit(op, cpu_mesh(edges=8), {"E": "edges"}, backend="xla"))


@each_operation("mean-E edge_dot")
def test_half_types_are_rounded_once_across_shards(op):
    check_explicit(op, cpu_mesh(edges=8), {"E": "edges"}, dtype=jax.numpy.bfloat16)


@each_operation("max-EH segment-mean softmax gather edge_dot gatv2-all")
def test_split_heads_need_no_communication(op):
    assert not collectives(check_explicit(op, cpu_mesh(heads=2), {"H": "heads"}))


@each_operation("sum-EHD")
def test_split_features_need_no_communication(op):
    assert not collectives(check_explicit(op, cpu_mesh(heads=2, width=4), {"H": "heads", "D": "width"}))


@each_operation("edge_dot fused-max gatv2-bias dot-bias")
def test_a_split_axis_that_is_summed_over_is_all_reduced(op):
    compiled = check_explicit(op, cpu_mesh(width=4), {"D": "width"})
    assert {one.kind for one in collectives(compiled)} == {"all-reduce"}


@each_operation("gat")
def test_edges_and_heads_split_together(op):
    assert_only_node_reductions(check_explicit(op, cpu_mesh(edges=4, heads=2), {"E": "edges", "H": "heads"}))


def batch_of(op, size):
    graphs = [sample_graphs.small(seed) for seed in range(size)]
    arrays, cotangents = zip(*(op.draw(graph, seed) for seed, graph in enumerate(graphs)), strict=True)
    cases = zip(arrays, graphs, cotangents, strict=True)
    expected = stack([expected_with_gradients(op, *case) for case in cases])
    return graphs[0], (stack(arrays), stack([graph.index for graph in graphs]), stack(cotangents)), expected


@each_operation("max-E fused-sum gatv2", exhaustive=True)
def test_an_explicitly_split_batch_needs_no_communication(op):
    graph, batch, expected = batch_of(op, 8)
    mesh = cpu_mesh(batch=4)
    with jax.set_mesh(mesh):
        got, compiled = run(with_gradients(jax.vmap(op.bind(graph, "cpu"))), *put(batch, mesh, "batch"))
    assert_close(got, expected)
    assert not collectives(compiled)


@each_operation("mean-E softmax dot", exhaustive=True)
def test_a_graph_on_each_device_inside_shard_map(op):
    graph, batch, expected = batch_of(op, 4)
    mesh = cpu_mesh(batch=4)

    @jax.shard_map(mesh=mesh, in_specs=jax.P("batch"), out_specs=jax.P("batch"), check_vma=True)
    def each(*operands):
        return op.bind(graph, "cpu")(*jax.tree.map(lambda array: array[0], operands))[None]

    got, compiled = run(with_gradients(each), *put(batch, mesh, "batch"))
    assert_close(got, expected)
    assert not collectives(compiled)


def in_own_shard_map(op, mesh, backend):
    """The function, and the specs of its arguments, with the edges split by the caller."""
    split = {"E": "edges"}
    specs = {name: spec(axes, split) for name, axes in op.axes.items()}, jax.P(None, "edges")

    @jax.shard_map(mesh=mesh, in_specs=specs, out_specs=spec(op.result, split), check_vma=True)
    def function(arrays, edges):
        return op.bind(GRAPH, backend)(arrays, jgs.prepare(edges, GRAPH.counts, axis_name="edges"))

    return with_gradients(function), (*specs, spec(op.result, split))


@pytest.mark.parametrize(
    ("name", "backend"),
    [
        ("mean-E", "cpu"),
        ("max-E", "xla"),
        ("softmax", "cpu"),
        pytest.param("gat-all", "cpu", marks=pytest.mark.exhaustive),
        ("sum", "pallas_interpret"),
    ],
)
@pytest.mark.slow
def test_edges_split_by_the_callers_shard_map(name, backend):
    op, mesh = OPERATIONS[name], cpu_mesh(jax.sharding.AxisType.Auto, edges=8)
    arrays, cotangent = op.draw(GRAPH, prepared=True, **SIZES)
    function, specs = in_own_shard_map(op, mesh, backend)
    shardings = jax.tree.map(lambda own: jax.NamedSharding(mesh, own), specs)
    got, compiled = run(function, *jax.device_put((arrays, GRAPH.index, cotangent), shardings))
    assert_close(got, expected_with_gradients(op, arrays, GRAPH, cotangent, prepared=True))
    assert_only_node_reductions(compiled)
    assert ("jgs_cpu_aggregate" in compiled.as_text()) == (backend == "cpu")


@pytest.mark.parametrize(
    ("name", "split"),
    [("max-E", {"E": "gpus"}), pytest.param("gat", {"H": "gpus"}, marks=pytest.mark.exhaustive)],
)
@pytest.mark.parametrize("route", ["pallas", "triton"])
def test_the_gpu_kernels_lower_for_a_mesh_of_gpus(name, split, route):
    if route == "triton" and route not in jgs.available_backends("cuda"):
        pytest.skip("jax-triton or JAX's CUDA plugin is not installed")
    op = OPERATIONS[name]
    device = jax.sharding.AbstractDevice("NVIDIA H100 80GB HBM3", None, "cuda")
    mesh = jax.sharding.AbstractMesh(
        (2,), ("gpus",), (jax.sharding.AxisType.Explicit,), abstract_device=device
    )
    arrays, cotangent = op.draw(GRAPH, **SIZES)

    def like(array, axes):
        return jax.ShapeDtypeStruct(
            array.shape, array.dtype, sharding=jax.NamedSharding(mesh, spec(axes, split))
        )

    arguments = jax.tree.map(like, (arrays, GRAPH.index, cotangent), (op.axes, "2E", op.result))
    with jax.sharding.use_abstract_mesh(mesh):
        traced = jax.jit(with_gradients(op.bind(GRAPH, route))).trace(*arguments)
        text = traced.lower(lowering_platforms=("cuda",)).as_text()
    assert "triton" in text
    assert "sdy.manual_computation" in text
    assert ("all_reduce" in text) == ("E" in split)
