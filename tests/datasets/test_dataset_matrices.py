import gzip
import io
import zipfile

import numpy as np
import pytest
import scipy.sparse

from jgs.datasets import load

MATRIX = np.array([[0, 2, 0], [0, 0, -0.5], [4, 0, 1]])
ENTRIES = "3 3 4\n1 2 2\n2 3 -5e-1\n3 1 +4.0E+0\n3 3 1\n"


def market(body, kind="real general"):
    return f"%%MatrixMarket matrix coordinate {kind}\n{body}"


def dense(graph):
    matrix = np.zeros((graph.num_nodes, graph.num_nodes))
    np.add.at(matrix, tuple(graph.edge_index), 1 if graph.edge_weight is None else graph.edge_weight)
    return matrix


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        (market(ENTRIES), MATRIX),
        (gzip.compress(market(ENTRIES).encode(), mtime=0), MATRIX),
        ("\ufeff" + market("% note\n" + ENTRIES).replace("\n", " \r\n\r\n% note\r\n"), MATRIX),
        (market("2 2 2\n1 1\n2 1", "pattern symmetric"), [[1, 1], [1, 0]]),
        (market("2 2 1\n2 1 3\n", "integer skew-symmetric"), [[0, -3], [3, 0]]),
        (market("2 2 0\n"), [[0, 0], [0, 0]]),
    ],
)
def test_matrix_market(write, content, expected):
    graph = load(write(content))
    np.testing.assert_array_equal(dense(graph), expected)
    assert graph.edge_index.dtype == np.int32 and (np.diff(graph.edge_index[1]) >= 0).all()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (ENTRIES, "line 1: .*%%MatrixMarket"),
        (market(ENTRIES, "complex general"), "line 1: .*pattern, integer, real"),
        (market("% only a note\n"), "line 2: expected the sizes"),
        (market("3 2 0\n"), "line 2: .*square"),
        (market("4000000000 4000000000 0\n"), "line 2: the number of rows is 4,000,000,000"),
        (market("3 3 4000000000\n"), "line 2: the number of entries is 4,000,000,000"),
        (market("3 3 2000000000\n1 1 1\n"), "line 3: .*ends after 1 of 2,000,000,000"),
        (market("3 3 2\n1 1 1\n\n2 1"), "line 5: '2 1' is not of the form"),
        (market("3 3 1\n1 1 1,5\n"), "line 3: '1 1 1,5' is not of the form"),
        (market("3 3 1\n1 1 1\n2 2 1\n"), "line 4: .*past the 1 entries"),
        (market("%\n3 3 2\n1 1 1\n\n0 2 1\n"), "line 6: '0 2 1' is out of range"),
        (market("3 3 2\n1 1 1\n2 2 1e99\n"), "line 4: .*float32"),
        (market("3 3 2\n2 1\n1 2\n", "pattern symmetric"), "line 4: .*the other way round"),
    ],
)
def test_bad_matrix_market_gets_the_line_and_the_cause(write, content, message):
    with pytest.raises(ValueError, match=rf"graph\.mtx, {message}"):
        load(write(content, "graph.mtx"))


@pytest.mark.parametrize("layout", ["csr", "csc", "coo", "bsr", "dia"])
def test_scipy_npz(tmp_path, layout):
    scipy.sparse.save_npz(tmp_path / "m.npz", scipy.sparse.coo_array(MATRIX).asformat(layout))
    np.testing.assert_array_equal(dense(load(tmp_path / "m.npz")), MATRIX)


def test_npz_of_arrays(tmp_path):
    x = np.arange(8.0).reshape(4, 2)
    np.savez(tmp_path / "g.npz", edge_index=[[2, 0], [0, 1]], x=x, val_mask=[0, 1, 0, 0], edge_weight=[5, 6])
    graph = load(str(tmp_path / "g.npz"))
    assert graph.edge_index.tolist() == [[2, 0], [0, 1]] and graph.edge_index.dtype == np.int32
    assert (graph.name, graph.num_nodes, graph.y, graph.edge_weight.tolist()) == ("g", 4, None, [5, 6])
    assert graph.x[graph.val_mask].tolist() == [[2, 3]]


EDGE = {"edge_index": [[0], [1]]}
CSR = {"format": "csr", "shape": [2, 2], "data": [1], "indices": [0], "indptr": [0, 1, 1]}


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"edges": [[0, 1]]}, r"\['edges'\], but no edge_index"),
        ({"edge_index": np.zeros((3, 2), int)}, "transpose"),
        ({"edge_index": [[0.0], [1.0]]}, "float64"),
        ({"edge_index": [[0, 2**32], [1, 1]], "num_nodes": 2}, r"edge 1 is \[4294967296, 1\]"),
        (EDGE | {"num_nodes": 2**31}, "num_nodes is 2,147,483,648"),
        (EDGE | {"num_nodes": 2.5}, "one integer"),
        (EDGE | {"edge_weight": [1, 2]}, "edge_weight has shape"),
        (EDGE | {"train_mask": [0, 7]}, "boolean mask"),
        (EDGE | {"y": [None, None]}, "pickled"),
        (CSR | {"shape": [2**40, 2**40]}, "number of rows"),
        (CSR | {"indices": [9]}, "not a valid sparse matrix"),
    ],
)
def test_bad_npz_is_refused(tmp_path, arrays, message):
    np.savez(tmp_path / "g.npz", **arrays)
    with pytest.raises(ValueError, match=message):
        load(tmp_path / "g.npz")


def test_truncated_npz_is_refused(write):
    whole = io.BytesIO()
    np.savez(whole, **EDGE)
    with pytest.raises(ValueError, match="truncated"):
        load(write(whole.getvalue()[:-30], "g.npz"))


@pytest.mark.parametrize(("edges", "message"), [(2**40, "length of edge_index"), (2**30, "claims the shape")])
def test_npz_sizes_are_checked_before_allocating(tmp_path, edges, message):
    with zipfile.ZipFile(tmp_path / "g.npz", "w") as archive, archive.open("edge_index.npy", "w") as file:
        np.lib.format.write_array_header_1_0(
            file, {"descr": "<i8", "fortran_order": False, "shape": (2, edges)}
        )
    with pytest.raises(ValueError, match=message):
        load(tmp_path / "g.npz")
