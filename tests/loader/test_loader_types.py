"""Batches of graphs with several types of nodes and edges."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_array_equal

from jgs.loader import DataLoader, collate

BINDS, TOUCHES = ("atom", "binds", "atom"), ("atom", "touches", "site")
GRAPHS = [
    {
        "atom": {"x": np.float32([[1], [2]])},
        "site": {"num_nodes": 3},
        BINDS: {"edge_index": np.array([[0], [1]])},
        TOUCHES: {"edge_index": np.array([[1, 0], [2, 0]]), "edge_attr": np.float32([5, 6])},
        "y": np.float32([1]),
    },
    {"y": np.float32([2]), "atom": {"x": np.float32([[3]])}},
    {
        TOUCHES: {"edge_index": np.array([[1], [0]]), "edge_attr": np.float32([7])},
        "site": {"num_nodes": 1},
        "atom": {"x": np.float32([[4], [5]])},
        "y": np.float32([3]),
    },
]


def test_each_end_is_shifted_by_its_own_type():
    batch = jax.device_put(collate(GRAPHS, num_nodes={"site": 5}, num_edges={TOUCHES: 4}, num_graphs=4))
    assert batch.edge_index[TOUCHES].tolist() == [[1, 0, 4, -1], [2, 0, 3, -1]]
    assert batch.edge_attr[TOUCHES].tolist() == [5, 6, 7, 0] and batch.edge_mask[BINDS].tolist() == [True]
    assert batch.x["atom"].ravel().tolist() == [1, 2, 3, 4, 5] and batch.y.tolist() == [1, 2, 3, 0]
    assert batch.batch["site"].tolist() == [0, 0, 0, 2, -1] and batch.num_graphs == 4
    graph = jax.device_get(batch).graph[TOUCHES]
    assert (graph.in_degree.tolist(), graph.out_degree.tolist()) == ([1, 0, 1, 1, 0], [1, 1, 0, 0, 1])


def test_fields_may_come_before_types():
    def by_field(graph):
        fields = {"y": graph["y"], "edge_index": {}}
        for key in graph.keys() - {"y"}:
            for name, value in graph[key].items():
                fields.setdefault(name, {})[key] = value
        return fields

    assert jax.tree.all(jax.tree.map(np.array_equal, collate(list(map(by_field, GRAPHS))), collate(GRAPHS)))


def test_a_loader_has_few_shapes_and_every_edge():
    batches = list(DataLoader(GRAPHS[1:] + GRAPHS * 7, 3, shuffle=True, max_shapes=2))
    assert len({jax.tree.structure(batch) for batch in batches}) <= 2
    found = []
    for batch in batches:
        sources, sites = batch.edge_index[TOUCHES][:, batch.edge_mask[TOUCHES]]
        assert_array_equal(batch.batch["atom"][sources], batch.batch["site"][sites])
        found += batch.x["atom"][sources, 0].tolist()
    assert sorted(found) == [1] * 7 + [2] * 7 + [5] * 8


def test_a_batch_of_hetero_data_is_that_of_pyg():
    data, torch = pytest.importorskip("torch_geometric.data"), pytest.importorskip("torch")
    tensors = jax.tree.map(torch.tensor, [GRAPHS[0][key] for key in ("atom", BINDS, TOUCHES)])
    graphs = [data.HeteroData(dict(zip(("atom", BINDS, TOUCHES), tensors, strict=True))) for _ in range(3)]
    for extra, graph in enumerate(graphs):
        graph["site"].x, graph["site"].y = torch.ones(3 + extra, 2), torch.arange(3 + extra)
    ours, theirs = collate(graphs), data.Batch.from_data_list(graphs)
    for name in ("x", "y", "edge_index", "edge_attr", "batch"):
        assert getattr(ours, name).keys() == theirs.collect(name).keys()
        for key, expected in theirs.collect(name).items():
            assert_array_equal(getattr(ours, name)[key], expected)
    with pytest.raises(ValueError, match=r"'atom'.*a batch already"):
        collate([theirs])


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        (
            {"site": {"num_nodes": 2}},
            {},
            "touches.*graph 3: its edge_index holds 2, out of range for 2 nodes",
        ),
        ({"site": {}}, {}, "touches.*graph 3.*out of range for 0 nodes"),
        ({"atom": {"x": np.ones((2, 2))}}, {}, "For 'atom': Cannot batch graph 3: its x has rows of shape"),
        ({("atom", "site"): {"edge_index": [[0], [0]]}}, {}, r"Graph 3 has \('atom', 'site'\)"),
        ({"edge_index": [[0], [0]]}, {}, "graph 3: only one of it and graph 0 has types"),
        ({}, {"num_nodes": {"site": 6}}, r"num_nodes\['site'\] is 6, but they need 7"),
        ({}, {"num_nodes": {"sites": 9}}, "num_nodes has the unknown type 'sites'"),
        ({}, {"num_edges": 9}, "num_edges must be a dictionary"),
        ({}, {"node_fields": ["charge"]}, "has the field charge"),
        ({}, {"index_fields": ["face"]}, "take no index_fields"),
    ],
)
def test_a_refusal_names_the_type(change, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        collate([*GRAPHS, GRAPHS[0] | change], **options)
