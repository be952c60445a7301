"""Batches that end at a number of nodes or edges."""

import itertools

import numpy as np
import pytest

from jgs.loader import DataLoader

SIZES = np.random.default_rng(0).integers([1, 0], [12, 30], (200, 2))
GRAPHS = [
    {"pos": np.zeros((nodes, 3)), "y": number} | ({"edge_index": np.zeros((2, edges), int)} if edges else {})
    for number, (nodes, edges) in enumerate(SIZES)
]


def members(batches):
    return [batch.y[batch.graph_mask].tolist() for batch in batches]


@pytest.mark.parametrize(("nodes", "edges"), [(30, None), (None, 60), (35, 70)])
def test_a_batch_ends_just_before_it_would_pass_a_budget(nodes, edges):
    loader = DataLoader(GRAPHS, 6, max_nodes=nodes, max_edges=edges, shuffle=True, max_shapes=2)
    most, lengths, shapes = np.array([nodes or np.inf, edges or np.inf]), set(), set()
    for number in range(8):
        length, batches = len(loader), list(loader)
        found = members(batches)
        assert len(found) == length and sorted(np.concatenate(found)) == list(range(len(GRAPHS)))
        for batch, own in zip(batches, found, strict=True):
            assert [batch.node_mask.sum(), batch.edge_mask.sum()] == SIZES[own].sum(0).tolist()
            shapes.add((len(batch.node_mask), len(batch.edge_mask)))
        for own, following in itertools.pairwise(found):
            assert len(own) == 6 or (SIZES[[*own, following[0]]].sum(0) > most).any()
        assert members(loader.epoch(number, length - 2)) == found[-2:]
        lengths.add(length)
    assert len(lengths) > 1 and len(shapes) <= 2 and (np.array(list(shapes)) <= most).all()


def test_drop_last_leaves_out_only_the_last_short_batch():
    whole, dropped = (members(DataLoader(GRAPHS, 50, max_nodes=40, drop_last=drop)) for drop in (False, True))
    assert dropped == whole[:-1]


def test_a_graph_that_fits_no_batch_is_refused():
    with pytest.raises(
        ValueError, match=f"Graph {SIZES[:, 1].argmax()} fits no batch: max_edges is 28, .* 29"
    ):
        DataLoader(GRAPHS, 4, max_edges=28)


def test_graphs_of_positions_alone():
    [batch] = DataLoader([{"pos": np.ones((2, 3))}, {"pos": np.ones((1, 3))}], 4, max_edges=0)
    assert batch.batch.tolist() == [0, 0, 1] and batch.graph.num_edges == 0


def test_a_budget_counts_all_types_together():
    graph = {"a": {"num_nodes": 2}, "b": {"num_nodes": 3}, ("a", "to", "b"): {"edge_index": [[0], [1]]}}
    assert [len(DataLoader([graph] * 6, 6, max_nodes=most)) for most in (9, 10)] == [6, 3]
