"""Saved exports, symbolic shapes, `checkify` and `debug_nans`."""

import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import sample_graphs
from jax.experimental import checkify
from operations import (
    OPERATIONS,
    assert_close,
    each_operation,
    expected_with_gradients,
    stack,
    with_gradients,
)

import jgs

GRAPH = sample_graphs.small()
SORTED = sample_graphs.sorted_by_destination(sample_graphs.small(size=(7, 7, 70)))
X, EDGES = np.float32([1, 2, 4]), np.int32([[0, 1, 2], [1, 0, 0]])

_LOAD = """
import sys, jax, numpy, jgs
jgs.available_backends("cpu")
exported = jax.export.deserialize(bytearray(sys.stdin.buffer.read()))
with jax.default_device(jax.devices("cpu")[0]):
    graph = jgs.prepare(numpy.int32([[2, 2, 0], [1, 2, 2]]), 3)
    print(exported.call(numpy.float32([1, 2, 4]), graph).tolist())
"""


@pytest.mark.slow
def test_a_saved_export_takes_a_graph_in_a_new_process():
    export = jax.export.export(
        jax.jit(jgs.gather_segment_reduce), platforms=["cpu"], disabled_checks=jgs.export_safety_checks()
    )
    saved = bytes(export(X, jgs.prepare(EDGES, 3)).serialize())
    child = subprocess.run([sys.executable, "-c", _LOAD], input=saved, capture_output=True, check=False)
    assert child.stdout.strip() == b"[0.0, 4.0, 5.0]", child.stderr.decode()


def symbolic(op, batch=""):
    """Shapes for `(arrays, edges, cotangent)` with open counts of sources and of edges."""
    scope, sizes = jax.export.SymbolicScope(), {"S": "s", "N": "6", "E": "e", "H": "3", "D": "5", "K": "4"}

    def shape(axes, dtype="float32"):
        text = batch + ",".join(sizes.get(axis, axis) for axis in axes)
        return jax.ShapeDtypeStruct(jax.export.symbolic_shape(text, scope=scope), dtype)

    return {name: shape(axes) for name, axes in op.axes.items()}, shape("2E", "int32"), shape(op.result)


@pytest.mark.parametrize("name, batch", [("xla", ""), ("auto", "b,")])
@each_operation("mean-E gat", exhaustive=True)
def test_symbolic_sizes(op, name, batch):
    function = with_gradients(op.bind(GRAPH, name))
    exported = jax.export.export(jax.jit(jax.vmap(function) if batch else function))(*symbolic(op, batch))
    arrays, cotangent = op.draw(GRAPH)
    inputs, expected = (arrays, GRAPH.index, cotangent), expected_with_gradients(op, arrays, GRAPH, cotangent)
    if batch:
        inputs, expected = stack([inputs] * 2), stack([expected] * 2)
    assert_close(exported.call(*inputs), expected, slack=5)


def test_symbolic_sizes_in_prepare_and_the_array_functions():
    def function(x, edges):
        graph = jgs.prepare(edges, x.shape[0]).with_self_loops()
        return (
            jgs.gather_segment_reduce(x, graph, "mean"),
            jgs.gather_scatter(x, edges),
            jgs.segment_sum(1.0, edges[1, 1:], x.shape[0], indices_are_sorted=True),
            jgs.scatter_add(x, edges[1], 1),
            jgs.scatter(x, edges[1], jgs.take_along_axis(x, edges[0], 0)),
        )

    n, e = jax.export.symbolic_shape("n, e", constraints=["e >= 2"])
    shapes = jax.ShapeDtypeStruct((n,), "float32"), jax.ShapeDtypeStruct((2, e), "int32")
    results = jax.export.export(jax.jit(function))(*shapes).call(X, EDGES)
    np.testing.assert_allclose(
        results, [[7 / 3, 1.5, 4], [6, 1, 0], [2, 0, 0], [3, 3, 4], [4, 1, 4]], rtol=1e-6
    )


@pytest.mark.parametrize("name", ["cpu", "pallas_interpret"])
def test_kernels_refuse_symbolic_sizes_with_the_remedy(name):
    op = OPERATIONS["sum"]
    with pytest.raises(ValueError, match=r"symbolic\. Use backend='xla'"):
        jax.export.export(jax.jit(op.bind(GRAPH, name)), platforms=["cpu"])(*symbolic(op)[:2])


def on_clean_input(op, name, options):
    """A function of no arguments for results and gradients on a padded graph, and what it should give."""
    graph = SORTED if options is None else SORTED.with_self_loops()
    arrays, cotangent = jax.tree.map(np.nan_to_num, op.draw(graph, prepared=options is not None))

    def run(arrays, edges):
        edges = edges if options is None else jgs.prepare(edges, 7, **options).with_self_loops()
        return with_gradients(op.bind(graph, name))(arrays, edges, cotangent)

    return run, arrays, expected_with_gradients(op, arrays, graph, cotangent, prepared=options is not None)


_WAYS = pytest.mark.parametrize(
    "name, options", [("xla", None), ("auto", {"sorted": True})], ids=["raw on xla", "prepared and sorted"]
)


@_WAYS
@each_operation("mean-E", exhaustive=True)
def test_checkify_passes_clean_input(op, name, options):
    run, arrays, expected = on_clean_input(op, name, options)
    error, results = jax.jit(checkify.checkify(run, checkify.all_checks))(arrays, SORTED.index)
    error.throw()
    assert_close(results, expected, slack=5)


@pytest.mark.slow
@_WAYS
@each_operation("mean-E max-EH", exhaustive=True)
def test_debug_nans_without_jit_passes_clean_input(op, name, options):
    run, arrays, expected = on_clean_input(op, name, options)
    with jax.debug_nans(), jax.disable_jit():
        results = run(arrays, jnp.asarray(SORTED.index))
    assert_close(results, expected, slack=5)


def test_checkify_passes_the_indices_that_the_array_functions_drop():
    def function(x, ids):
        return (jgs.scatter_add(x, ids, 1) + jgs.scatter(x, ids, 1) + jgs.take_along_axis(x, ids, 0)).sum()

    checked = jax.jit(checkify.checkify(jax.grad(function), checkify.all_checks))
    error, gradient = checked(X, np.int32([0, -1, 7]))
    error.throw()
    assert gradient.tolist() == [2, 2, 2]


def test_symbolic_sizes_in_a_bipartite_layer():
    layer_cases = pytest.importorskip("layer_cases", reason="needs Flax NNX", exc_type=ImportError)
    case = layer_cases.Case("GATConv", {"edge_dim": 2}, in_features=(4, 3), nodes="pair")
    layer, inputs = case.nnx_layer(), jax.tree.map(np.nan_to_num, case.inputs())
    function = jax.jit(lambda inputs, edges: layer(*case.arguments(inputs, edges)))
    shapes = jax.export.symbolic_args_specs(
        (inputs, layer_cases.EDGES), ({"x": "s, _", "own": "n, _", "edge_data": "e, _"}, "2, e")
    )
    out = jax.export.export(function)(*shapes).call(inputs, layer_cases.EDGES)
    np.testing.assert_allclose(out, function(inputs, layer_cases.EDGES), atol=1e-5)


def test_compile_time_evaluation_works_or_says_why_not(backend):
    """A GPU kernel cannot be traced while JAX evaluates every step that has constant operands."""
    x, edges = np.float32([1, 2, 4]), np.array([[0, 1, 2], [1, 0, 0]])

    @jax.jit
    def prepared_while_tracing(x):
        with jax.ensure_compile_time_eval():
            graph = jgs.prepare(edges, 3)
            assert graph.in_degree.tolist() == [2, 1, 0]
        return jgs.gather_segment_reduce(x, graph, backend=backend)

    assert prepared_while_tracing(x).tolist() == [6, 1, 0]
    if backend == "triton" and jax.default_backend() == "cpu":
        return  # Triton's interpreter takes the place of the back end's checks.
    with jax.ensure_compile_time_eval():
        if backend in ("cpu", "xla"):
            assert jgs.gather_segment_reduce(x, edges, backend=backend).tolist() == [6, 1, 0]
        else:
            with pytest.raises(RuntimeError, match="ensure_compile_time_eval"):
                jgs.gather_segment_reduce(x, edges, backend=backend)
