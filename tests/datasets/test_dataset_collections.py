"""`load_graphs`, on TUDataset folders and OGB's raw layout."""

import gzip
import shutil
import warnings

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from jgs.datasets import load_graphs

# Graphs of 3, 1 and 3 nodes, with a repeated edge, a loop, and a last node without edges.
TU = {
    "T_A.txt": "2, 1\n1, 2\n1, 2\n3, 3\n6, 5\n",
    "T_graph_indicator.txt": "1\n1\n1\n2\n3\n3\n3\n",
    "T_graph_labels.txt": "5\n-1\n5\n",
    "T_node_labels.txt": "1\n1\n3\n1\n3\n1\n1\n",
    "T_node_attributes.txt": "".join(f"{i}.5, -1e-1\n" for i in range(7)),
    "T_edge_labels.txt": "0\n1\n1\n0\n0\n",
    "T_edge_attributes.txt": "1\n2\n3\n4\n5\n",
}
REGRESSION = {"T_graph_labels.txt": None, "T_graph_attributes.txt": "0.5, 1\n1.5, 2\n2.5, 3\n"}
OGB = {
    "num-node-list.csv": "3\n1\n2\n",
    "num-edge-list.csv": "2\n0\n1\n",
    "edge.csv": "0,1\n2,1\n1,0\n",
    "node-feat.csv": "5,0\n6,1\n7,0\n8,1\n9,0\n16777217,1\n",
    "edge-feat.csv": "1\n2\n3\n",
    "graph-label.csv": "1.0,\n,\n,0.0\n",
}
NODE_TASK = {
    "num-node-list.csv": "3\n",
    "num-edge-list.csv": "2\n",
    "edge.csv": "0,1\n2,1\n",
    "node-label.csv": "4\n0\n7\n",
}

pytestmark = pytest.mark.filterwarnings("ignore:.*jgs leaves out (2 self-loops|T_...._attributes)")


@pytest.fixture
def folder(tmp_path):
    def write(files, suffix="", encode=str.encode, called="T"):
        raw = tmp_path / called / "raw"
        raw.mkdir(parents=True)
        for name, text in files.items():
            if text is not None:
                (raw / (name + suffix)).write_bytes(encode(text))
        return raw.parent

    return write


@pytest.mark.parametrize(
    "encode", [str.encode, lambda text: f"{text}\n".replace("\n", "\r\n").encode("utf-16")]
)
def test_tu(folder, encode):
    first, second, third = load_graphs(folder(TU, encode=encode))
    assert [(g.num_nodes, g.y.tolist(), g.name) for g in (first, second, third)] == [
        (3, [1], "T"),
        (1, [0], "T"),
        (3, [1], "T"),
    ]
    assert_array_equal(first.edge_index, np.array([[0, 1], [1, 0]], np.int32), strict=True)
    assert_array_equal(first.x, np.array([[1, 0, 0], [1, 0, 0], [0, 0, 1]], np.float32), strict=True)
    assert first.edge_attr.tolist() == [[0, 2], [1, 0]]
    assert second.edge_index.shape == (2, 0) and third.edge_index.tolist() == [[1], [0]]


def test_tu_without_features(folder):
    graphs = load_graphs(folder({name: TU[name] for name in ("T_A.txt", "T_graph_indicator.txt")}) / "raw")
    assert [(g.num_nodes, g.x, g.edge_attr, g.y) for g in graphs] == [
        (n, None, None, None) for n in (3, 1, 3)
    ]


@pytest.mark.parametrize("case", ["classes", "attributes", "regression", "MUTAG", "NCI109"])
def test_tu_against_pyg(case, folder, tmp_path, request):
    datasets = pytest.importorskip("torch_geometric.datasets")
    if case.isupper():
        path = tmp_path / case
        shutil.copytree(request.getfixturevalue("real_data") / "tu" / case, path / "raw")
    else:
        path = folder(TU | (REGRESSION if case == "regression" else {}))
    options = dict.fromkeys(("use_node_attr", "use_edge_attr"), case == "attributes")
    wanted = datasets.TUDataset(tmp_path, path.name, **options)
    for graph, data in zip(load_graphs(path, **options), wanted, strict=True):
        assert graph.num_nodes == data.num_nodes and np.array_equal(graph.edge_index, data.edge_index.numpy())
        for name in ("x", "edge_attr", "y"):
            got, expected = getattr(graph, name), getattr(data, name)
            assert got is expected is None or (
                np.array_equal(got, expected.numpy()) and got.dtype == expected.numpy().dtype
            )


def test_ogb(folder):
    path = folder(OGB, ".gz", lambda text: gzip.compress(text.encode()))
    first, second, third = graphs = load_graphs(path)
    assert first.edge_index.tolist() == [[0, 1, 2, 1], [1, 0, 1, 2]] and first.name == "T"
    assert first.edge_attr.tolist() == [[1], [1], [2], [2]] and second.edge_attr.shape == (0, 1)
    assert_array_equal(third.x, np.array([[9, 0], [16777217, 1]]), strict=True)
    assert_array_equal([g.y for g in graphs], [[[1, np.nan]], [[np.nan, np.nan]], [[np.nan, 0]]])
    assert load_graphs(path, add_reverse_edges=False)[0].edge_index.tolist() == [[0, 2], [1, 1]]


@pytest.mark.parametrize(
    ("called", "labels", "num_edges", "is_guess"),
    [
        ("ogbn_arxiv", True, 2, False),
        ("products", True, 4, False),
        ("T", True, 2, True),
        ("ogbl_citation2", False, 2, False),
        ("ogbl-ddi", False, 4, False),
        ("T", False, 4, True),
    ],
)
def test_ogb_with_one_graph(folder, called, labels, num_edges, is_guess):
    path = folder(NODE_TASK | ({} if labels else {"node-label.csv": None}), called=called)
    with warnings.catch_warnings(record=True, action="always") as caught:
        [graph] = load_graphs(path)
        assert load_graphs(path, add_reverse_edges=False)[0].edge_index.tolist() == [[0, 2], [1, 1]]
    assert graph.edge_index.shape[1] == num_edges
    assert graph.y.tolist() == [4, 0, 7] if labels else graph.y is None
    assert ["add_reverse_edges" in str(warning.message) for warning in caught] == [True] * is_guess


def test_ogb_with_several_labels_for_each_node(folder):
    [graph] = load_graphs(folder(NODE_TASK | {"node-label.csv": "1,0\n0,\n1,1\n"}, called="ogbn_proteins"))
    assert_array_equal(graph.y, [[1, 0], [0, np.nan], [1, 1]])


def test_leading_zeros_cost_a_number_no_digits(folder):
    tiny = ["0.00000000000000000012345", "0.000000000001234567891", "2"]
    graphs = load_graphs(folder(OGB | {"graph-label.csv": "\n".join(tiny)}))
    assert_array_equal([graph.y[0, 0] for graph in graphs], np.float32(list(map(float, tiny))))


def test_the_case_of_a_files_name_does_not_matter(folder):
    files = {name.replace("labels.txt", "Labels.TXT").replace("indi", "INDI"): TU[name] for name in TU}
    graphs = load_graphs(folder(files))
    assert [(g.y.tolist(), g.x.shape[1], g.name) for g in graphs] == [([y], 3, "T") for y in (1, 0, 1)]


def test_what_the_graphs_lack_is_named(folder):
    others = dict.fromkeys(("T_graph_attributes.txt", "T_node_label.txt", "README.txt", ".DS_Store"), "1\n")
    path = folder(TU | others)
    (path / "split").mkdir()
    (path / "processed").mkdir()
    with pytest.warns(UserWarning) as caught:
        load_graphs(path, use_edge_attr=False)
    assert {warning.filename for warning in caught} == {__file__}
    assert [str(warning.message).split("leaves out ")[1].split(". ")[0] for warning in caught] == [
        "T_node_attributes.txt",
        "2 self-loops and repeated edges",
        "raw/T_graph_attributes.txt, raw/T_node_label.txt, split",
    ]


def test_ogb_warns_of_a_comma_after_every_label(folder):
    with pytest.warns(UserWarning, match="graph-label.csv: every row ends with a comma"):
        graphs = load_graphs(folder(OGB | {"graph-label.csv": "1,\n0,\n1, \n"}))
    assert_array_equal(graphs[1].y, [[0, np.nan]])


@pytest.mark.parametrize("gap", ["", '""', "nan", "-NAN "])
def test_ogb_with_a_gap_in_its_only_label(folder, gap):
    graphs = load_graphs(folder(OGB | {"graph-label.csv": f"1\n{gap}\n0\n"}))
    assert_array_equal([g.y[0, 0] for g in graphs], [1, np.nan, 0])


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("T_A.txt", "1, 2\n\n0, 1\n", "line 3: '0, 1' names a node outside 1 to 7"),
        ("T_A.txt", "1, 2\n3, 4\n", "line 2: '3, 4' joins nodes of two different graphs"),
        ("T_A.txt", "1, 2\n3\n", "line 2: '3' is not a row of numbers.* as many as in the first row"),
        ("T_A.txt", "1, 2, 3\n", "line 1: '1, 2, 3' must have 2 field"),
        ("T_A.txt", "1, 2.5\n", "line 1: '1, 2.5' must hold whole numbers"),
        ("T_A.txt", "1, 2\n1, 2, 3\n", "line 2: '1, 2, 3' has 3 fields, but line 1 has 2"),
        ("T_A.txt", "", "is empty"),
        ("T_A.txt", "1;2\n", "line 1: '1;2' is not a row of numbers"),
        ("T_graph_indicator.txt", "1\n2\n1\n", "line 3: '1' is out of order"),
        ("T_graph_indicator.txt", "0\n1\n", "line 1: '0' is out of order"),
        ("T_graph_labels.txt", "1\n0\n", "has 2 rows, but there are 3 graphs"),
        ("T_node_labels.txt", "1\n" * 8, "has 8 rows, but there are 7 nodes"),
        ("edge.csv", "0,1\n2,1\n2,0\n", "line 3: '2,0' names a node outside its graph"),
        ("edge.csv", "0,1\n", "has 1 rows, but there are 3 edges"),
        ("edge-feat.csv", "1,1\n2,\n3,1\n", "line 2: '2,' is not a row of numbers"),
        ("edge-feat.csv", "1\n1e60\n3\n", "line 2: .* too large for float32"),
        ("edge-feat.csv", "True\nFalse\nTrue\n", "line 1: 'True' is not a row of numbers"),
        ("edge-feat.csv", f"1\n{2**63}\n3\n", f"line 2: '{2**63}' is not a row of numbers"),
        ("num-node-list.csv", "3\n-1\n2\n", "line 2: '-1' is not a count"),
        ("graph-label.csv", "1,0\n1,0\n1\n", "line 3: '1' is not a row of numbers"),
    ],
)
def test_a_damaged_file_is_named(folder, name, text, message):
    with pytest.raises(ValueError, match=f"{name},? {message}"):
        load_graphs(folder((TU if name in TU else OGB) | {name: text}))


def test_faulty_folders(folder, tmp_path):
    with pytest.raises(FileNotFoundError, match="is not a folder with TUDataset's"):
        load_graphs(tmp_path / "absent")
    path = folder(TU | {"T_A.txt": None})
    with pytest.raises(FileNotFoundError, match=r"lacks T_A\.txt"):
        load_graphs(path)
    with pytest.raises(ValueError, match="add_reverse_edges is for OGB"):
        load_graphs(path, add_reverse_edges=True)
    (path / "raw" / "U_graph_indicator.txt").touch()
    with pytest.raises(ValueError, match="holds the data sets T, U"):
        load_graphs(path)
