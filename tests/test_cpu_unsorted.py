"""Narrow sums by unsorted ids take one pass on a CPU, and give the bits of the sorted kernels."""

import jax
import jax.numpy as jnp
import numpy as np
import programs
import pytest
import sample_graphs

import jgs

GRAPH = sample_graphs.with_rows([34_000, 0, 4_096, 1, 7, 3_000])


@pytest.mark.parametrize(
    "width, dtype",
    [
        (1, "float32"),
        (3, "float32"),
        (8, "float32"),
        (2, "float64"),
        (4, "bfloat16"),
        (1, "int32"),
        (5, "int64"),
    ],
)
@pytest.mark.slow
def test_no_sort_and_the_same_bits(width, dtype):
    def sums(x, data, edges, ids):
        options = {"num_segments": GRAPH.num_destinations, "backend": "cpu"}
        return jgs.gather_segment_reduce(x, edges, **options), jgs.segment_sum(data, ids, **options)

    with jax.enable_x64(True), jax.default_device(jax.devices("cpu")[0]):
        rng = np.random.default_rng(0)
        x, data = (jnp.asarray(rng.normal(9, 9, (rows, width)), dtype) for rows in (301, len(GRAPH.senders)))
        raw = x, data, GRAPH.index, np.where(GRAPH.exists, GRAPH.receivers, -1)
        graph = jgs.prepare(GRAPH.index, (GRAPH.num_sources, GRAPH.num_destinations))
        assert not programs.count_edge_sorts(sums, *raw, num_edges=len(data))
        assert "jgs_cpu_sum_unsorted" not in programs.lowered_text(sums, x, data, graph, graph)
        for found, expected in zip(jax.jit(sums)(*raw), sums(x, data, graph, graph), strict=True):
            assert found.dtype == dtype and np.asarray(found).tobytes() == np.asarray(expected).tobytes()


def test_a_count_goes_beyond_the_integers_that_one_running_sum_holds():
    count = 2**24 + 4_096
    with jax.default_device(jax.devices("cpu")[0]):
        assert jgs.segment_sum(jnp.ones(count), jnp.zeros(count, jnp.int32), 1).tolist() == [count]
