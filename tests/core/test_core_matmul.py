"""`gather_segment_matmul`: the order of its two steps, and half types between them."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import reference
from operations import assert_close, widen
from reference import EdgeList

import jgs
from jgs._ops.matmul import transforms_first

# Nodes 0 and 1 nearly cancel at node 0. Node 1 sums node 2 three times, which passes float16's range.
GRAPH = EdgeList(np.int32([0, 1, 2, 2, 2, 3]), np.int32([0, 0, 1, 1, 1, 1]), 4, 4)
X = [[4e4, 4e4], [-4e4, -3.97e4], [3e4, 3e4], [1, 200]]
KERNEL = [[3, 1], [-2, -1]]


@pytest.mark.thorough
@pytest.mark.usefixtures("strict_promotion")
@pytest.mark.parametrize("dtype", [jnp.float16, jnp.bfloat16])
@pytest.mark.parametrize("strategy", ["auto", "fused", "aggregate_first", "transform_first"])
def test_half_types_are_rounded_once(strategy, dtype, backend):
    x, kernel, weight = np.array(X, dtype), np.array(KERNEL, dtype) / dtype(4), np.ones(6, dtype)
    cotangent = np.array([[0.3, 0.1], [0.1, -0.2], [1, 1], [1, 1]], dtype)

    def function(arrays):
        return jgs.gather_segment_matmul(**arrays, edge_index=GRAPH.index, strategy=strategy, backend=backend)

    @jax.jit
    def run(arrays):
        return function(arrays), jax.vjp(function, arrays)[1](cotangent)[0]

    arrays = {"x": x, "kernel": kernel, "edge_weight": weight}
    expected, pullback = reference.gather_segment_matmul(GRAPH, **widen(arrays))
    out, gradients = run(arrays)
    assert_close((out, gradients), (expected, pullback(widen(cotangent))), dtype)
    np.testing.assert_allclose(np.float64(out), expected, rtol=float(jnp.finfo(dtype).eps))


@pytest.mark.parametrize(
    ("x_type", "kernel_type"), [("float16", "float32"), ("int32", "float16"), ("int32", "int32")]
)
def test_mixed_types_do_not_round_the_aggregate(x_type, kernel_type):
    x, kernel = np.array(X, x_type), np.array(KERNEL, kernel_type)[:, 1:]
    out = jgs.gather_segment_matmul(x, kernel, GRAPH.index)
    assert out.dtype == kernel_type
    np.testing.assert_array_equal(out, reference.gather_segment_matmul(GRAPH, *widen((x, kernel)))[0])


@pytest.mark.parametrize(
    ("sources", "destinations", "edges", "widths", "multiplied"),
    [
        (1000, 1000, 5000, (64, 16), (1000, 16)),
        (1000, 1000, 5000, (64, 64), (1000, 64)),
        (1000, 1000, 5000, (16, 64), (1000, 16)),
        (20480, 2048, 20480, (602, 256), (2048, 602)),
        (1001, 1000, 50000, (602, 16), (1001, 16)),
        (100, 20000, 20000, (128, 256), (100, 256)),
    ],
)
def test_auto_counts_rows_and_edges(sources, destinations, edges, widths, multiplied):
    """`multiplied` is the number of rows in the dense product, and of features that are aggregated."""
    shapes = [((sources, widths[0]), "f4"), (widths, "f4"), ((2, edges), "i4")]
    text = (
        jax.jit(lambda *arrays: jgs.gather_segment_matmul(*arrays, num_segments=destinations, backend="xla"))
        .lower(*(jax.ShapeDtypeStruct(*shape) for shape in shapes))
        .as_text()
    )
    [product] = [line for line in text.splitlines() if "dot_general" in line]
    assert product.endswith(f"tensor<{multiplied[0]}x{widths[1]}xf32>")
    assert f"tensor<{edges}x1x{multiplied[1]}xf32>" in text


def test_symbolic_counts_leave_the_order_to_the_widths():
    counts = jax.export.symbolic_shape("sources, destinations, edges")
    assert transforms_first(*counts, 64, 16) and not transforms_first(*counts, 16, 64)
