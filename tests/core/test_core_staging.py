"""`scan`, `checkpoint`, `export`, and no `jit` at all."""

import jax
import numpy as np
import programs
import pytest
import sample_graphs
from operations import assert_close, each_operation, expected_with_gradients, stack, with_gradients

import jgs

pytestmark = pytest.mark.usefixtures("strict_promotion")

GRAPHS = [sample_graphs.small(seed) for seed in range(3)]
GRAPH = GRAPHS[0]


@each_operation("mean", thorough="max-E softmax gatv2", exhaustive=True)
def test_scan_over_graphs(op, backend):
    function = op.bind(GRAPH, backend)

    def scanned(arrays, edges):
        graphs = jax.vmap(lambda edges: jgs.prepare(edges, GRAPH.counts))(edges)
        return jax.lax.scan(lambda _, step: (None, function(*step)), None, (arrays, graphs))[1]

    draws = [op.draw(graph, seed, prepared=True) for seed, graph in enumerate(GRAPHS)]
    expected = [
        expected_with_gradients(op, arrays, graph, cotangent, prepared=True)
        for graph, (arrays, cotangent) in zip(GRAPHS, draws, strict=True)
    ]
    arrays, cotangents = stack(draws)
    edges = stack([graph.index for graph in GRAPHS])
    assert_close(jax.jit(with_gradients(scanned))(arrays, edges, cotangents), stack(expected))


@each_operation(thorough="sum-E dot")
def test_scan_carries_features_through_layers_on_one_graph(op, backend):
    graph = sample_graphs.small(size=(7, 7, 29))
    (arrays, cotangent), function = op.draw(graph), op.bind(graph, backend)
    name = next(iter(arrays))

    def layers(arrays, edges):
        return jax.lax.scan(lambda x, _: (function(arrays | {name: x}, edges), None), arrays[name], length=2)[
            0
        ]

    hidden, to_inputs = op.expected(arrays, graph)
    out, second = expected_with_gradients(op, arrays | {name: hidden}, graph, cotangent)
    first = to_inputs(second[name])
    gradients = {key: first[key] + (0 if key == name else second[key]) for key in arrays}
    assert_close(jax.jit(with_gradients(layers))(arrays, graph.index, cotangent), (out, gradients))


@each_operation("segment-max", thorough="min-E softmax gat-all fused-sum-E", exhaustive=True)
def test_checkpoint(op, backend):
    arrays, cotangent = op.draw(GRAPH)
    actual = jax.jit(with_gradients(jax.checkpoint(op.bind(GRAPH, backend))))(arrays, GRAPH.index, cotangent)
    assert_close(actual, expected_with_gradients(op, arrays, GRAPH, cotangent))


@each_operation("segment-sum", thorough="max-E gatv2", exhaustive=True)
def test_export(op, backend):
    if backend == "triton" and jax.default_backend() == "cpu":
        pytest.skip("Triton's interpreter runs in a callback, which cannot be exported")
    arrays, cotangent = op.draw(GRAPH)
    platform = "cpu" if backend in ("cpu", "pallas_interpret") else None
    exported = jax.export.export(
        jax.jit(with_gradients(op.bind(GRAPH, backend))),
        platforms=platform and [platform],
        disabled_checks=jgs.export_safety_checks(),
    )(arrays, GRAPH.index, cotangent)
    programs.assert_ran(exported.mlir_module(), backend)
    arrays, cotangent = op.draw(GRAPHS[1])
    actual = jax.jit(exported.call)(arrays, GRAPHS[1].index, cotangent)
    assert_close(actual, expected_with_gradients(op, arrays, GRAPHS[1], cotangent))


@programs.needs_pallas
def test_export_for_two_platforms_has_the_kernels_of_both():
    function = jax.jit(lambda x, edges: jgs.gather_segment_reduce(x, edges))
    x, edges = np.float32([1, 2, 4]), np.int32([[0, 1, 2], [1, 0, 0]])
    exported = jax.export.export(
        function, platforms=["cpu", "cuda"], disabled_checks=jgs.export_safety_checks()
    )(x, edges)
    programs.assert_ran(exported.mlir_module(), "cpu")
    programs.assert_ran(exported.mlir_module(), "pallas")
    assert exported.call(x, edges).tolist() == [6, 1, 0]


@each_operation(thorough="max-E gat")
def test_gradients_outside_jit(op, backend):
    arrays, cotangent = op.draw(GRAPH)
    actual = with_gradients(op.bind(GRAPH, backend))(arrays, GRAPH.index, cotangent)
    assert_close(actual, expected_with_gradients(op, arrays, GRAPH, cotangent))


@each_operation(thorough="mean")
def test_with_jit_disabled(op, backend):
    arrays, _ = op.draw(GRAPH)
    with jax.disable_jit():
        out = op.bind(GRAPH, backend)(arrays, GRAPH.index)
    assert_close(out, op.expected(arrays, GRAPH)[0])
