"""A few edges into a large table cost memory in proportion to the edges, whatever its type and width."""

import jax
import jax.numpy as jnp
import numpy as np
import programs
import pytest
import sample_graphs
from operations import OPERATIONS, check_gradients

import jgs

ROWS, FEW, EDGES = 1_000_000, 10, 1000


def _reduce(x, edges, backend, reduce="sum", weight=None):
    return jgs.gather_segment_reduce(x, edges, reduce, edge_weight=weight, num_segments=FEW, backend=backend)


def _edge_dot(x, edges, backend):
    return jgs.edge_dot(x, x, edges, backend=backend)


def _gather(x, edges, backend):
    return jgs.gather(x, edges[0], backend=backend)


def _tangent_of_max(x, edges, backend):
    return jax.jvp(lambda x: _reduce(x, edges, backend, "max"), (x,), (x,))


def _weight_gradient_of_max(x, edges, backend):
    return jax.grad(lambda weight: _reduce(x, edges, backend, "max", weight).sum())(x[:EDGES, 0])


def _query_gradient(x, edges, backend):
    def total(query):
        return jgs.dot_product_attention(query, x[:, None], x[:, None], edges, backend=backend).sum()

    return jax.value_and_grad(total)(x[:FEW, None])


@pytest.mark.parametrize("backend", ["cpu", "xla"], indirect=True)
@pytest.mark.parametrize("dtype", [jnp.bfloat16, np.float32])
@pytest.mark.parametrize(
    "function", [_reduce, _edge_dot, _gather, _tangent_of_max, _weight_gradient_of_max, _query_gradient]
)
@pytest.mark.slow
def test_no_table_is_copied(function, dtype, backend):
    shapes = jax.ShapeDtypeStruct((ROWS, 60), dtype), jax.ShapeDtypeStruct((2, EDGES), np.int32)
    lowered = jax.jit(function, static_argnums=2).lower(*shapes, backend)
    assert bool(programs.count_kernels(lowered.as_text(), "cpu")) == (backend == "cpu")
    assert lowered.compile().memory_analysis().temp_size_in_bytes < 4 * ROWS


@pytest.mark.parametrize("backend", ["cpu"], indirect=True)
@pytest.mark.parametrize("prepared", [False, True])
@pytest.mark.parametrize("name", ["edge_dot", "max", "min-EH", "segment-max", "gat-all", "gatv2", "dot-all"])
@pytest.mark.slow
def test_the_touched_rows_give_the_same_values(name, prepared, backend):
    inner = sample_graphs.small()
    # Spread out, so that rows still have several edges, and padding stays out of range.
    graph = inner._make([inner.senders * 20, inner.receivers * 20, *(20 * count for count in inner.counts)])
    check_gradients(OPERATIONS[name], {"sparse": graph}, backend, dtype=jnp.bfloat16, prepared=prepared)
