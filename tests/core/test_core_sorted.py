"""`sorted=True`, kept and broken."""

import jax
import numpy as np
import pytest
import sample_graphs
from operations import (
    OPERATIONS,
    assert_close,
    each_operation,
    expected_with_gradients,
    stack,
    widen,
    with_gradients,
)

import jgs

pytestmark = [pytest.mark.usefixtures("strict_promotion"), pytest.mark.thorough_on_xla]

SIZE = (7, 6, 801)
SHUFFLED = sample_graphs.with_rows([0, 600, 3, 65, 1, 0], size=SIZE)
SORTED = sample_graphs.sorted_by_destination(SHUFFLED)


def with_destinations(receivers):
    return SORTED._replace(receivers=np.asarray(receivers, np.int32))


def kept_promises():
    inside = (SORTED.receivers >= 0) & (SORTED.receivers < SIZE[1])
    wild = np.random.default_rng(0).choice([-(2**31), -2, -1, SIZE[1], 2**31 - 1], SIZE[2])
    return {
        "-1 first and N last": SORTED,
        "-1 at both ends": with_destinations(np.where(inside, SORTED.receivers, -1)),
        "N at both ends": with_destinations(np.where(inside, SORTED.receivers, SIZE[1])),
        "anything at both ends": with_destinations(np.where(inside, SORTED.receivers, wild)),
        "no destination padding": with_destinations(SORTED.receivers.clip(0, SIZE[1] - 1)),
        "only destination padding": with_destinations(wild),
        "a long row of source padding": SORTED._replace(
            senders=np.where(SORTED.receivers == 1, -1, SORTED.senders)
        ),
    }


def broken_promises():
    swapped, holed = SORTED.receivers.copy(), SORTED.receivers.copy()
    swapped[[300, 700]] = swapped[[700, 300]]
    holed[300] = -1
    return {
        "shuffled": SHUFFLED,
        "reversed": with_destinations(SORTED.receivers[::-1]),
        "one pair swapped": with_destinations(swapped),
        "destination padding in the middle": with_destinations(holed),
        "random": with_destinations(np.random.default_rng(0).integers(-(2**31), 2**31, SIZE[2]) >> 28),
    }


def assert_right_or_nan(actual, expected, note):
    for got, want in zip(*map(jax.tree.leaves, (widen(actual), expected)), strict=True):
        tolerance = 3e-4 * np.abs(want).max(initial=1)
        np.testing.assert_allclose(np.where(np.isnan(got), want, got), want, atol=tolerance, err_msg=note)


@each_operation("mean-E", thorough="max-EH segment-sum segment-min softmax gat-all fused-sum-E")
def test_a_kept_promise_is_right_and_a_broken_one_right_or_nan(op, backend):
    check = jax.jit(with_gradients(op.bind(SORTED, backend, sorted=True)))
    for name, graph in kept_promises().items():
        arrays, cotangent = op.draw(graph)
        expected = expected_with_gradients(op, arrays, graph, cotangent)
        assert_close(check(arrays, graph.index, cotangent), expected, slack=10, note=name)
    for name, graph in broken_promises().items():
        arrays, cotangent = op.draw(graph)
        expected = expected_with_gradients(op, arrays, graph, cotangent)
        assert_right_or_nan(check(arrays, graph.index, cotangent), expected, name)


@each_operation(thorough="min fused-mean", exhaustive=True)
def test_a_broken_promise_to_prepare_is_right_or_nan_after_any_change(op, backend):
    graph = SHUFFLED._replace(num_sources=6)
    expected = graph.with_self_loops().T
    function, (arrays, cotangent) = op.bind(expected, backend), op.draw(expected, prepared=True)

    @jax.jit
    def run(arrays, edges, cotangent):
        changed = jgs.prepare(edges, 6, sorted=True).with_self_loops().T
        return function(arrays, changed), with_gradients(function)(arrays, changed, cotangent)

    both = expected_with_gradients(op, arrays, expected, cotangent, prepared=True)
    assert_right_or_nan(run(arrays, graph.index, cotangent), (both[0], both), "")


@each_operation(thorough="max-E segment-mean")
def test_one_broken_promise_in_a_batch_leaves_the_others_right(op, backend):
    graphs = [SORTED, SHUFFLED, SORTED]
    draws = [op.draw(graph, seed) for seed, graph in enumerate(graphs)]
    arrays, cotangents = stack(draws)
    run = jax.jit(jax.vmap(with_gradients(op.bind(SORTED, backend, sorted=True))))
    actual = jax.device_get(run(arrays, stack([graph.index for graph in graphs]), cotangents))
    for number, (graph, (arrays, cotangent)) in enumerate(zip(graphs, draws, strict=True)):
        pair = (
            jax.tree.map(lambda leaf, number=number: leaf[number], actual),
            expected_with_gradients(op, arrays, graph, cotangent),
        )
        (assert_close if graph is SORTED else assert_right_or_nan)(*pair, note=f"graph {number}")


def test_concrete_indices_are_checked_at_once():
    op = OPERATIONS["sum"]
    for graph in broken_promises().values():
        edges = jax.numpy.asarray(graph.index)
        with pytest.raises(ValueError, match=r"edge_index is said to be sorted.*position \d+"):
            op.bind(graph, "auto", sorted=True)(op.draw(graph)[0], edges)
        with pytest.raises(ValueError, match="segment_ids is said to be sorted"):
            jgs.segment_sum(np.ones(SIZE[2]), edges[1], SIZE[1], indices_are_sorted=True)
    for graph in kept_promises().values():
        prepared = jgs.prepare(jax.numpy.asarray(graph.index), graph.counts, sorted=True)
        np.testing.assert_array_equal(prepared.in_degree, graph.in_degree)
