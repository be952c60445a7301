"""The GPU kernels' work split, checked as data."""

import jax
import numpy as np
import pytest
import sample_graphs
from numpy.testing import assert_array_equal
from operations import assert_close

import jgs
from jgs import _backends
from jgs._structure import Schedule, as_array
from pallas_kernels import tiling

HUB_PIECES = Schedule.HUB_PIECES
csr_of = _backends.load("pallas_interpret").csr
SIZE = (257, 257, 42_001)
LIMIT = 24  # edges in a run, at that size
GRAPHS = [
    sample_graphs.skewed(3, SIZE, hubs=(20_000, 9_000, HUB_PIECES * LIMIT + 1, HUB_PIECES * LIMIT)),
    sample_graphs.with_rows([1_100] * 38, size=SIZE),
    sample_graphs.with_rows([LIMIT + 1] * 257, size=SIZE),
    sample_graphs.with_rows([0], size=SIZE),
]
FORMS = {
    "raw": lambda edges: jgs._graph.as_graph(edges, 257, 257, backend="auto"),
    "prepared": lambda edges: jgs.prepare(edges, 257),
    "with loops": lambda edges: jgs.prepare(edges, 257).with_self_loops(),
}


def schedule_of(edges):
    return Schedule(*map(as_array, vars(csr_of(edges).schedule).values()))


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.slow
def test_runs_cover_each_row_once_and_in_order(form):
    @jax.jit
    def split(edge_index):
        edges = FORMS[form](edge_index)._edges
        return edges.ordering, schedule_of(edges)

    for graph in GRAPHS:
        ordering, runs = jax.device_get(split(graph.index))
        spans = {
            target: range(first, first + count)
            for first, count, target in zip(runs.first, runs.count, runs.target, strict=True)
        }
        assert not runs.count[runs.target == -1].any() and runs.count.max() <= LIMIT + 1
        for slot, pieces in zip(runs.cut_slot[runs.pieces > 0], runs.pieces[runs.pieces > 0], strict=True):
            assert (
                runs.slot_row[slot] not in spans
                and (runs.slot_row[slot : slot + pieces] == runs.slot_row[slot]).all()
            )
            spans[runs.slot_row[slot]] = [
                at for piece in range(pieces) for at in spans.pop(-2 - slot - piece)
            ]
        spans.pop(-1, None)
        expected = {
            row: list(range(*bounds))
            for row, bounds in enumerate(zip(ordering.start, ordering.stop, strict=True))
        }
        assert {row: list(span) for row, span in spans.items()} == expected
        assert np.bincount(np.flatnonzero(runs.pieces > HUB_PIECES) // HUB_PIECES, minlength=1).max() <= 1


def test_prepared_runs_come_longest_first():
    runs = jax.jit(lambda edges: schedule_of(jgs.prepare(edges, 257)._edges))(GRAPHS[0].index)
    steps = -(-np.asarray(runs.count) // 4)
    assert steps[0] == LIMIT // 4 and (np.diff(steps) <= 0).all()


def test_raw_runs_of_like_length_share_a_tile():
    lengths = np.random.default_rng(0).integers(0, LIMIT, 256)
    graph = sample_graphs.with_rows([*lengths, 0], size=(257, 257, int(lengths.sum())))
    runs = jax.jit(lambda edges: schedule_of(FORMS["raw"](edges)._edges))(graph.index)

    def idle_steps(counts):
        tiles = np.reshape(counts, (-1, 8))
        return (tiles.max(1, keepdims=True) - tiles).sum()

    assert idle_steps(runs.count) < idle_steps(lengths) / 3


@pytest.mark.thorough
def test_self_loops_on_prepared_hubs(backend):
    function = jax.jit(
        lambda x, edges: jgs.gather_segment_reduce(x, FORMS["with loops"](edges), backend=backend)
    )
    x = np.random.default_rng(0).integers(-9, 9, (257, 3)).astype(np.float32)
    for graph in GRAPHS:
        kept = graph.exists & (graph.senders != graph.receivers)
        expected = x.astype(np.float64)
        np.add.at(expected, graph.receivers[kept], x[graph.senders[kept]])
        assert_close(function(x, graph.index), expected)


def test_programs_that_take_two_turns(backend):
    graph = sample_graphs.skewed(4, (50, 1_203, 10_001), hubs=(900,))
    x = np.random.default_rng(0).integers(-9, 9, (50, 192)).astype(np.float32)
    prepared = jgs.prepare(graph.index, (50, 1_203))
    assert tiling.for_spmm(csr_of(prepared._edges), 1, 192, 4, gathers=True, heavy=False).turns == 2
    expected = np.zeros((1_203, 192))
    np.add.at(expected, graph.receivers[graph.exists], x[graph.senders[graph.exists]])
    assert_array_equal(jgs.gather_segment_reduce(x, prepared, backend=backend), expected)


@pytest.mark.thorough
@pytest.mark.parametrize(("edges", "warps", "lanes"), [(30_001, 4, 8), (70_001, 1, 4)])
def test_the_larger_programs_of_a_batch_with_wide_rows(backend, edges, warps, lanes):
    graph = sample_graphs.skewed(4, (50, 4_203, edges), hubs=(900,))
    rng = np.random.default_rng(0)
    x, weight = (rng.integers(-9, 9, shape).astype(np.float32) for shape in ((50, 48), edges))
    prepared = jgs.prepare(graph.index, (50, 4_203))
    walk = tiling.for_spmm(csr_of(prepared._edges), 1, 48, 4, gathers=True, heavy=False).walk
    assert (walk.warps, walk.lanes) == (warps, lanes)
    expected = np.zeros((4_203, 48))
    kept = graph.exists
    np.add.at(expected, graph.receivers[kept], x[graph.senders[kept]] * weight[kept, None])
    found = jgs.gather_segment_reduce(x, prepared, edge_weight=weight, backend=backend)
    assert_array_equal(found, expected)


def test_row_bounds(backend):
    rows = np.sort(np.random.default_rng(0).integers(-1, 5_001, 9_000)).astype(np.int32)
    rows[:3], rows[-3:] = -1, 5_000
    with _backends.load(backend).while_lowering():
        start, stop = jax.jit(_backends.load(backend).row_bounds, static_argnums=1)(rows, 5_000)
    assert_array_equal(start, np.searchsorted(rows, np.arange(5_000), "left"))
    assert_array_equal(stop, np.searchsorted(rows, np.arange(5_000), "right"))
