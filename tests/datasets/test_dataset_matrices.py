import gzip
import io
import zipfile

import numpy as np
import pytest
import scipy.io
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
        (market(ENTRIES, "double general"), MATRIX),
        (market("% 3 3 2\n2 1\n3 2\n", "pattern symmetric"), [[0, 1, 0], [1, 0, 1], [0, 1, 0]]),
        (market("% a note\n%" + ENTRIES), MATRIX),
        (market("% 2 2 2\n1 1 7\n1 2 3\n", "integer general"), [[7, 3], [0, 0]]),
        (market("% 3 3 5\n" + ENTRIES), MATRIX),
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
        (market("2 1\n", "pattern general"), "line 2: expected the sizes.*Add that line"),
        (market("% 3 3 2\n2 1\n", "pattern general"), "line 3: .*ends after 1 of 2"),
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


@pytest.mark.parametrize("dtype", [float, bool])
@pytest.mark.parametrize("layout", ["csr", "csc", "coo", "bsr", "dia"])
@pytest.mark.filterwarnings("error::UserWarning")
def test_scipy_npz_gives_only_the_true_entries(tmp_path, layout, dtype):
    matrix = scipy.sparse.coo_array(MATRIX.astype(dtype))
    scipy.sparse.save_npz(
        tmp_path / "m.npz", matrix.tobsr((3, 3)) if layout == "bsr" else matrix.asformat(layout)
    )
    graph = load(tmp_path / "m.npz")
    assert graph.edge_index.T.tolist() == [[2, 0], [0, 1], [1, 2], [2, 2]]
    np.testing.assert_array_equal(dense(graph), MATRIX.astype(dtype))


@pytest.mark.parametrize(("data", "sources"), [([0.0, 2.0], [1, 0]), ([False, True], [1])])
def test_a_stored_zero_is_an_edge_but_a_stored_false_is_not(tmp_path, data, sources):
    scipy.sparse.save_npz(tmp_path / "m.npz", scipy.sparse.csr_array((data, [1, 0], [0, 1, 2]), shape=(2, 2)))
    assert load(tmp_path / "m.npz").edge_index[0].tolist() == sources


@pytest.mark.parametrize("dtype", ["uint8", "uint32", "uint64", "int64", "float32", "bool"])
def test_what_scipy_writes_is_read(tmp_path, dtype):
    matrix = abs(2 * MATRIX).astype(dtype)
    scipy.io.mmwrite(tmp_path / "m.mtx", scipy.sparse.coo_array(matrix), comment="two\nlines")
    np.testing.assert_array_equal(dense(load(tmp_path / "m.mtx")), matrix)


@pytest.mark.parametrize("matrix", [abs(MATRIX), scipy.sparse.coo_array(1j * MATRIX)])
def test_dense_and_complex_matrices_get_a_conversion_that_works(tmp_path, matrix):
    path, new_path = tmp_path / "m.mtx", tmp_path / "new.mtx"
    scipy.io.mmwrite(path, matrix)
    with pytest.raises(ValueError, match="Convert it with") as refusal:
        load(path)
    eval(str(refusal.value).split("`")[-2], {"scipy": scipy, "path": path, "new_path": new_path})
    np.testing.assert_array_equal(dense(load(new_path)), abs(MATRIX))


def test_large_integers_in_matrix_market_stay_exact(write):
    assert load(write(market("2 2 1\n1 2 16777217\n", "integer general"))).edge_weight.tolist() == [16777217]


def test_npz_of_arrays(tmp_path):
    x = np.arange(8.0).reshape(4, 2)
    np.savez(tmp_path / "g.npz", edge_index=[[2, 0], [0, 1]], x=x, val_mask=[0, 1, 0, 0], edge_weight=[5, 6])
    graph = load(str(tmp_path / "g.npz"))
    assert graph.edge_index.tolist() == [[2, 0], [0, 1]] and graph.edge_index.dtype == np.int32
    assert (graph.name, graph.num_nodes, graph.y, graph.edge_weight.tolist()) == ("g", 4, None, [5, 6])
    assert graph.x[graph.val_mask].tolist() == [[2, 3]]


@pytest.mark.parametrize("edges", [{"edge_index": [[2], [0]]}, {"edges": [[2, 0]]}])
def test_npz_with_edge_features_and_positions(tmp_path, edges):
    np.savez(tmp_path / "g.npz", **edges, edge_attr=[[7, 8]], pos=np.eye(4, 3))
    graph = load(tmp_path / "g.npz")
    assert (graph.num_nodes, graph.edge_attr.tolist()) == (4, [[7, 8]])
    assert graph.pos.tolist() == np.eye(4, 3).tolist()


EDGE = {"edge_index": [[0], [1]]}
CSR = {"format": "csr", "shape": [2, 2], "data": [1], "indices": [0], "indptr": [0, 1, 1]}
ADJ = {"adj_data": [5.0, 6, 7], "adj_indices": [1, 2, 0], "adj_indptr": [0, 1, 2, 3], "adj_shape": [3, 3]}


@pytest.mark.parametrize(
    ("x", "y"), [("node_features", "node_labels"), ("features", "target"), ("x", "labels")]
)
def test_npz_with_a_row_for_each_edge(tmp_path, x, y):
    arrays = {x: np.eye(4, 2), y: [0, 1, 0, 1], "train_masks": [[1, 0, 0, 0], [0, 1, 1, 0]]}
    np.savez(tmp_path / "g.npz", edges=[[0, 1], [1, 2], [2, 0]], **arrays)
    graph = load(tmp_path / "g.npz")
    assert (graph.num_nodes, graph.edge_index.T.tolist()) == (4, [[0, 1], [1, 2], [2, 0]])
    assert graph.x.tolist() == np.eye(4, 2).tolist() and graph.y.tolist() == [0, 1, 0, 1]
    assert graph.y[graph.train_mask[:, 1]].tolist() == [1, 0]


@pytest.mark.parametrize("edges", [EDGE, CSR])
def test_arrays_that_are_not_read_are_named(tmp_path, edges):
    np.savez(tmp_path / "g.npz", **edges, labels=[0, 1], time=[5])
    with pytest.warns(UserWarning, match=r"leaves out labels, time\. "):
        assert load(tmp_path / "g.npz").y is None


@pytest.mark.parametrize("style", ["_", "_matrix."])
def test_npz_with_csr_arrays_under_a_prefix(tmp_path, style):
    x = scipy.sparse.csr_array(MATRIX[:, :2])
    arrays = {f"attr{style}{part}": getattr(x, part) for part in ("data", "indices", "indptr", "shape")}
    arrays |= {name.replace("_", style): array for name, array in ADJ.items()}
    np.savez(tmp_path / "g.npz", labels=[0, 1, 0], idx_to_node={0: "ignored"}, **arrays)
    with pytest.warns(UserWarning, match=r"leaves out idx_to_node\. "):
        graph = load(tmp_path / "g.npz")
    assert dense(graph).tolist() == [[0, 5, 0], [0, 0, 6], [7, 0, 0]]
    assert graph.x.tolist() == MATRIX[:, :2].tolist() and graph.y.tolist() == [0, 1, 0]


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"src": [0], "dst": [1]}, r"\['dst', 'src'\], but no edge_index"),
        ({"edges": [[0, 1, 2], [1, 2, 0]]}, r"edges is int64 \[2, 3\].*under the name edge_index"),
        ({"edges": [[0, 1]], "labels": [0, 1], "target": [1, 0]}, "each of .* may be y"),
        ({"edges": [[0, 1]], "labels": [None, None]}, "labels .*pickled"),
        ({"edges": [[0, 5]], "features": np.eye(2)}, "there are 2 nodes"),
        (ADJ | {"adj_indices": [1, 2, 9]}, "not a valid sparse matrix"),
        (ADJ | {"adj_shape": [3, 4]}, "square"),
        (ADJ | {"labels": [0, 1]}, "needs 3 rows"),
        (ADJ | {"weights": [1, 2, 3]}, "has a matrix and edge_weight"),
        ({"adj_indptr": [0], "adj_indices": [0], "adj_data": [1]}, "lacks adj_shape"),
        ({"edge_index": np.zeros((3, 2), int)}, "transpose"),
        ({"edge_index": [[0.0], [1.0]]}, "float64"),
        ({"edge_index": [[0, 2**32], [1, 1]], "num_nodes": 2}, r"edge 1 is \[4294967296, 1\]"),
        (EDGE | {"num_nodes": 2**31}, "num_nodes is 2,147,483,648"),
        (EDGE | {"num_nodes": 2.5}, "one integer"),
        (EDGE | {"edge_weight": [1, 2]}, "edge_weight has shape"),
        (EDGE | {"train_mask": [0, 7]}, "boolean mask"),
        (EDGE | {"y": [None, None]}, "pickled"),
        (CSR | {"shape": [2**40, 2**40]}, "number of rows"),
        (EDGE | {"edge_attr": [[1], [2]]}, r"edge_attr has shape \[2, 1\], but needs 1 rows"),
        (ADJ | {"edge_attr": [[1], [2], [3]]}, "has a matrix and edge_attr"),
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
