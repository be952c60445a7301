import dataclasses

import numpy as np
import pytest

from jgs import datasets


def assert_sorted_and_in_range(graph):
    sources, destinations = graph.edge_index.astype(np.int64)
    assert graph.edge_index.dtype == np.int32 and graph.edge_index.flags.c_contiguous
    assert graph.edge_index.min() >= 0 and graph.edge_index.max() < graph.num_nodes
    assert (np.diff(destinations * graph.num_nodes + sources) >= 0).all()
    assert graph.synthetic


def assert_symmetric(graph):
    reverse = graph.edge_index[::-1]
    np.testing.assert_array_equal(reverse[:, np.lexsort(reverse)], graph.edge_index)


@pytest.mark.parametrize(
    ("name", "nodes", "edges", "hub"),
    [("arxiv-like", 169_343, 2_315_598, 13_000), ("star", 100_000, 2_000_000, 1_000_000)],
)
def test_suite_graphs_have_their_stated_sizes(name, nodes, edges, hub):
    graph = datasets.load(name)
    assert (graph.name, graph.num_nodes, graph.edge_index.shape) == (name, nodes, (2, edges))
    assert np.bincount(graph.edge_index[1]).max() == pytest.approx(hub, rel=0.03)
    assert_sorted_and_in_range(graph)


@pytest.mark.parametrize(("edges", "hub"), [(100_000, 1_000), (100_001, 8_000), (100_000, 100_000)])
def test_power_law_meets_its_hub(edges, hub):
    graph = datasets.power_law(2_000, edges, hub)
    assert graph.edge_index.shape == (2, edges)
    assert np.bincount(graph.edge_index[1]).max() == pytest.approx(hub, rel=0.1)
    assert_sorted_and_in_range(graph)
    assert_symmetric(graph)


def test_no_hub_gives_uniform_degrees():
    degrees = np.bincount(datasets.power_law(50, 100_000, None).edge_index[1], minlength=50)
    np.testing.assert_allclose(degrees, 2_000, rtol=0.1)


def test_graphs_may_have_no_edges():
    assert datasets.power_law(3, 0, None).edge_index.shape == datasets.star(3, 0).edge_index.shape == (2, 0)


@pytest.mark.parametrize(
    ("generate", "sizes"),
    [(datasets.power_law, (99, 800, 50)), (datasets.star, (99, 800)), (datasets.communities, (99,))],
)
def test_the_seed_decides_the_graph(generate, sizes):
    first, again, other = (generate(*sizes, seed=seed).edge_index for seed in (1, 1, 2))
    assert np.array_equal(first, again) and not np.array_equal(first, other)


def test_communities_reward_a_model_that_uses_the_edges():
    graph = datasets.load("communities")
    assert_sorted_and_in_range(graph)
    assert_symmetric(graph)
    assert (graph.train_mask.astype(int) + graph.val_mask + graph.test_mask == 1).all()

    def accuracy(features):
        train, test = graph.train_mask, graph.test_mask
        kernel = np.linalg.lstsq(features[train], np.eye(5)[graph.y[train]])[0]
        return ((features[test] @ kernel).argmax(1) == graph.y[test]).mean()

    adjacency = np.eye(graph.num_nodes)
    adjacency[*graph.edge_index] = 1
    adjacency /= adjacency.sum(1, keepdims=True)
    assert accuracy(graph.x) < 0.7
    assert accuracy(adjacency @ (adjacency @ graph.x)) > 0.9


@pytest.mark.parametrize(
    ("generate", "sizes", "message"),
    [
        (datasets.power_law, (10, 100, 5), "between the mean degree, 10"),
        (datasets.power_law, (10, 100, 101), "max_degree is 101"),
        (datasets.power_law, (10, 2**31, None), "num_edges is 2,147,483,648"),
        (datasets.star, (0, 5), "at least one node"),
        (datasets.star, (10, 1e3), "must be integers"),
        (datasets.communities, (3, 4), "num_classes=4"),
    ],
)
def test_impossible_sizes_are_refused(generate, sizes, message):
    with pytest.raises((ValueError, TypeError), match=message):
        generate(*sizes)


def test_a_dataset_is_frozen_and_prints_briefly():
    graph = datasets.star(4, 6)
    assert repr(graph) == "Dataset(edge_index=int32[2, 6], num_nodes=4, name='star', synthetic=True)"
    with pytest.raises(dataclasses.FrozenInstanceError):
        graph.num_nodes = 5
