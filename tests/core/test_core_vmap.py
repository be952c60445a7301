"""`vmap` over features, weights, indices and Graphs, with per-example gradients."""

import functools

import jax
import numpy as np
import programs
import pytest
import sample_graphs
from operations import assert_close, each_operation, expected_with_gradients, stack, widen, with_gradients

import jgs

pytestmark = pytest.mark.usefixtures("strict_promotion")

GRAPHS = [sample_graphs.small(seed) for seed in range(2)]
GRAPH = GRAPHS[0]


def check_batch(op, backend, mapped, *, graphs=None, axis=0, prepared=False, **options):
    """Per-example results and gradients, with the arrays in `mapped` and maybe `graphs` batched on `axis`."""
    examples = graphs or [GRAPH] * len(GRAPHS)
    draws = [op.draw(graph, seed, prepared=prepared) for seed, graph in enumerate(examples)]
    # What is padding in the first graph is an edge in the others.
    shared = jax.tree.map(np.nan_to_num, draws[0][0]) if graphs else draws[0][0]
    members = [{name: arrays[name] for name in mapped} for arrays, _ in draws]
    cotangents = [cotangent for _, cotangent in draws]
    function = with_gradients(op.bind(GRAPH, backend, **options))

    @jax.jit
    def run(members, shared, edges, cotangents):
        if prepared:
            edges = jax.vmap(lambda edges: jgs.prepare(edges, GRAPH.counts, **options), axis)(edges)
        member_axes = {name: min(axis, array.ndim - 1) for name, array in members.items()}
        edge_axis = (0 if prepared else axis) if graphs else None
        each = jax.vmap(lambda members, *rest: function(shared | members, *rest), (member_axes, edge_axis, 0))
        return each(members, edges, cotangents)

    edges = stack([graph.index for graph in graphs], axis) if graphs else GRAPH.index
    expected = [
        expected_with_gradients(op, shared | arrays, graph, cotangent, prepared=prepared)
        for arrays, graph, cotangent in zip(members, examples, cotangents, strict=True)
    ]
    assert_close(run(stack(members, axis), shared, edges, stack(cotangents)), stack(expected))


@each_operation(
    "max-EH", thorough="mean-E segment-sum softmax gather edge_dot gatv2 fused-sum-E", exhaustive=True
)
def test_over_the_first_array_on_a_middle_axis(op, backend):
    check_batch(op, backend, list(op.axes)[:1], axis=1)


@each_operation("sum-E", thorough="min-EHD gatv2 dot-scale", exhaustive=True)
def test_over_the_last_array_on_its_last_axis(op, backend):
    """That is the weights, or GATv2's `att`."""
    check_batch(op, backend, list(op.axes)[-1:], axis=3)


@each_operation("mean", thorough="max-E segment-min gather gatv2", exhaustive=True)
def test_over_indices_alone(op, backend):
    check_batch(op, backend, [], graphs=GRAPHS, axis=2)


@each_operation("gat", thorough="min-EH softmax edge_dot gatv2-all", exhaustive=True)
def test_over_graphs_and_all_arrays(op, backend):
    check_batch(op, backend, list(op.axes), graphs=GRAPHS, prepared=True)


@pytest.mark.parametrize("prepared", [False, True], ids=["raw", "prepared"])
@each_operation(thorough="mean-E segment-max")
def test_over_sorted_graphs(op, prepared, backend):
    graphs = [sample_graphs.sorted_by_destination(graph) for graph in GRAPHS]
    check_batch(op, backend, list(op.axes), graphs=graphs, prepared=prepared, sorted=True)


@each_operation(thorough="max-E dot", exhaustive=True)
def test_gradient_through_nested_maps(op, backend):
    """Over graphs outside and the first array inside, so the gradients are sums over the examples."""
    name = next(iter(op.axes))
    draws = [jax.tree.map(np.nan_to_num, op.draw(GRAPH, seed)) for seed in range(3)]
    shared = {key: array for key, array in draws[0][0].items() if key != name}
    firsts, cotangents = [arrays[name] for arrays, _ in draws], [cotangent for _, cotangent in draws]
    function = op.bind(GRAPH, backend)

    def mapped(arrays, edges):
        def on_graph(edges):
            return jax.vmap(lambda first: function(arrays | {name: first}, edges))(arrays[name])

        return jax.vmap(on_graph)(edges).sum(0)

    each = stack(
        [
            stack([expected_with_gradients(op, shared | {name: first}, graph, cotangent) for graph in GRAPHS])
            for first, cotangent in zip(firsts, cotangents, strict=True)
        ]
    )
    out, gradients = jax.tree.map(lambda array: array.sum(1), each)
    gradients = {key: array if key == name else array.sum(0) for key, array in gradients.items()}
    edges = stack([graph.index for graph in GRAPHS])
    actual = jax.jit(with_gradients(mapped))(shared | {name: stack(firsts)}, edges, stack(cotangents))
    assert_close(actual, (out, gradients))


@each_operation(thorough="sum-E")
def test_graphs_stacked_on_a_later_axis(op, backend):
    prepare = jax.jit(functools.partial(jgs.prepare, num_nodes=GRAPH.counts))
    graphs = stack([prepare(graph.index) for graph in GRAPHS], axis=1)
    arrays = [op.draw(graph)[0] for graph in GRAPHS]
    out = jax.jit(jax.vmap(op.bind(GRAPH, backend), (0, 1), out_axes=2))(stack(arrays), graphs)
    assert_close(out, stack([op.expected(*pair)[0] for pair in zip(widen(arrays), GRAPHS, strict=True)], 2))


@each_operation(thorough="max-E gatv2")
def test_an_empty_batch(op, backend):
    arrays, cotangent = op.draw(GRAPH)
    none = jax.tree.map(lambda array: array[None][:0], (arrays, GRAPH.index, cotangent))
    for edges, axis in ((none[1], 0), (GRAPH.index, None)):
        run = jax.jit(jax.vmap(with_gradients(op.bind(GRAPH, backend)), (0, axis, 0)))
        assert_close(run(none[0], edges, none[2]), (none[2], none[0]))


@each_operation("sum-E", thorough="max gatv2")
def test_a_batch_of_graphs_is_one_launch(op, backend):
    """It has as many kernels and loops as one graph of the batch's size."""
    batch = 16
    union = sample_graphs.small(size=tuple(batch * count for count in sample_graphs.SMALL))
    arrays, _ = op.draw(GRAPH)
    axes = {name: None if name == "att" else 0 for name in arrays}
    arrays = {name: array if name == "att" else stack([array] * batch) for name, array in arrays.items()}
    mapped = programs.lowered_text(
        jax.vmap(op.bind(GRAPH, backend), (axes, 0)), arrays, stack([GRAPH.index] * batch)
    )
    single = programs.lowered_text(op.bind(union, backend), op.draw(union)[0], union.index)
    programs.assert_ran(mapped, backend)
    for sign in ("stablehlo.while", "stablehlo.custom_call @jgs_cpu_a", "triton"):
        assert _count_operations(mapped, sign) == _count_operations(single, sign), sign


def _count_operations(text, sign):
    return sum(sign in line for line in text.splitlines() if not line.startswith("#loc"))
