import collections
import functools
import hashlib
import http.server
import os
import pickle
import subprocess
import sys
import threading

import numpy as np
import pytest
import scipy.sparse

from jgs import datasets
from jgs.datasets import _download


@pytest.fixture
def planetoid(tmp_path, monkeypatch):
    """Seven nodes in Planetoid's format. Node 5 is in the test range but in no file; x is the node's id."""
    folder = tmp_path / "data" / "planetoid"
    folder.mkdir(parents=True)
    neighbours = {0: [1, 1, 0], 1: [0], 2: [6], 3: [], 4: [], 5: [5], 6: []}
    parts = {
        "graph": collections.defaultdict(list, neighbours),
        "allx": scipy.sparse.csr_matrix([[0.0], [1], [2], [3]]),
        "tx": scipy.sparse.csr_matrix([[6.0], [4]]),
        "ally": np.eye(3)[[0, 1, 2, 0]],
        "ty": np.eye(3)[[2, 1]],
        "y": np.eye(3)[[0, 1]],
    }
    for name in ("cora", "pubmed"):
        for part, value in parts.items():
            (folder / f"ind.{name}.{part}").write_bytes(pickle.dumps(value, protocol=4))
        (folder / f"ind.{name}.test.index").write_text("6\n4\n")
    monkeypatch.setenv("JGS_DATA", str(folder.parent))
    return folder


@pytest.fixture
def serve(monkeypatch):
    """Serves a folder on loopback as the download site, and returns the list of files asked for."""
    servers, requested = [], []

    class Handler(http.server.SimpleHTTPRequestHandler):
        def log_message(self, *_):
            requested.append(self.path[1:])

    def serve(folder):
        server = http.server.HTTPServer(("127.0.0.1", 0), functools.partial(Handler, directory=folder))
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        servers.append(server)
        monkeypatch.setattr(_download, "BASE_URL", f"http://127.0.0.1:{server.server_port}/")
        monkeypatch.delenv("JGS_DATA")
        return requested

    yield serve
    for server in servers:
        server.shutdown()
        server.server_close()


@pytest.mark.parametrize(
    ("name", "nodes", "edges", "hub"),
    [
        ("cora", 2_708, 10_556, 168),
        ("citeseer", 3_327, 9_104, 99),
        ("pubmed", 19_717, 88_648, 171),
        ("github", 37_700, 578_006, 9_458),
        ("slashdot0902", 82_168, 948_464, 2_553),
        ("tolokers", 11_758, 1_038_000, 2_138),
        ("road-fla", 1_070_376, 2_687_902, 8),
        ("ogbl-ddi", 4_267, 2_135_822, 2_234),
        ("wiki-squirrel", 5_201, 396_846, 1_904),
    ],
)
def test_real_graphs_have_their_stated_sizes(real_data, name, nodes, edges, hub):
    graph = datasets.load(name)
    assert (graph.name, graph.num_nodes, graph.edge_index.shape) == (name, nodes, (2, edges))
    assert np.bincount(graph.edge_index[1]).max() == hub
    assert graph.edge_index.dtype == np.int32 and not graph.synthetic


@pytest.mark.parametrize(
    ("name", "features", "train", "unlabelled", "homophily"),
    [("cora", 1433, 140, 0, 0.81), ("citeseer", 3703, 120, 15, 0.74)],
)
def test_real_labels_line_up_with_the_edges(real_data, name, features, train, unlabelled, homophily):
    graph = datasets.load(name)
    assert graph.x.shape[1] == features and graph.x.dtype == np.float32 and graph.x.max() == 1
    masks = np.stack([graph.train_mask, graph.val_mask, graph.test_mask])
    assert masks.sum(1).tolist() == [train, 500, 1000] and masks.sum(0).max() == 1
    assert (graph.y == -1).sum() == unlabelled and not masks[:, graph.y == -1].any()
    assert np.equal(*graph.y[graph.edge_index]).mean() == pytest.approx(homophily, abs=0.01)


@pytest.mark.parametrize("name", ["Cora", "pubmed"])
def test_test_rows_go_to_their_nodes(planetoid, name):
    graph = datasets.load(name)
    assert graph.edge_index.tolist() == [[1, 0, 6, 2], [0, 1, 2, 6]]
    assert graph.x.ravel().tolist() == [0, 1, 2, 3, 4, 0, 6]
    assert graph.y.tolist() == [0, 1, 2, 0, 1, -1, 2]
    assert np.flatnonzero(graph.test_mask).tolist() == [4, 6]


def test_pubmed_without_its_features_is_a_graph(planetoid):
    (planetoid / "ind.pubmed.allx").unlink()
    with pytest.warns(UserWarning, match=r"features, labels and masks of pubmed\. Add ind\.pubmed\.allx"):
        graph = datasets.load("pubmed")
    assert graph.num_nodes == 7 and graph.x is None and graph.y is None and graph.train_mask is None


def test_a_pickle_cannot_call_a_function(planetoid, tmp_path):
    class MakesFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    (planetoid / "ind.cora.graph").write_bytes(pickle.dumps(MakesFolder()))
    with pytest.raises(ValueError, match=r"ind\.cora\.graph is not a Planetoid file: it asks for \w+\.mkdir"):
        datasets.load("cora")
    assert not (tmp_path / "made").exists()


@pytest.mark.parametrize(
    ("part", "message"), [("allx", r"ind\.cora\.allx is not a Planetoid"), ("test.index", "do not fit")]
)
def test_a_truncated_part_is_named(planetoid, part, message):
    path = planetoid / f"ind.cora.{part}"
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    with pytest.raises(ValueError, match=message):
        datasets.load("cora")


@pytest.mark.parametrize(("name", "edges"), [("cora", 10_556), ("citeseer", 9_104), ("pubmed", 88_648)])
def test_the_real_files_pass_the_checksums(real_data, serve, name, edges):
    requested = serve(real_data / "planetoid")
    graph = datasets.load(name)
    assert graph.edge_index.shape[1] == edges and (graph.x is None) == (name == "pubmed")
    assert f"ind.{name}.graph" in requested


def test_downloads_are_cached_and_a_damaged_copy_is_replaced(planetoid, serve, monkeypatch, tmp_path):
    checksums = {path.name: hashlib.sha256(path.read_bytes()).hexdigest() for path in planetoid.iterdir()}
    monkeypatch.setattr(_download, "SHA256", checksums)
    requested = serve(planetoid)
    assert datasets.load("cora").num_nodes == 7 and len(requested) == 7
    requested.clear()
    (tmp_path / "cache/jgs/planetoid/ind.cora.tx").write_bytes(b"damaged")
    assert datasets.load("cora").x[6] == 6 and requested == ["ind.cora.tx"]


def test_a_wrong_checksum_is_refused_and_not_cached(planetoid, serve, tmp_path):
    serve(planetoid)
    with pytest.raises(OSError, match="SHA256 hash"):
        datasets.load("cora")
    assert not list((tmp_path / "cache/jgs/planetoid").iterdir())


def test_offline_errors_say_which_files_to_put_where(monkeypatch):
    monkeypatch.delenv("JGS_DATA", raising=False)
    with pytest.raises(OSError, match=r"Put ind\.cora\.graph, .*test\.index from .* planetoid.* JGS_DATA"):
        datasets.load("cora")
    with pytest.raises(FileNotFoundError, match=r"graphs.github\.npz in the folder that JGS_DATA"):
        datasets.load("github")


def test_a_missing_extra_is_named(monkeypatch, write):
    monkeypatch.delenv("JGS_DATA", raising=False)
    monkeypatch.setitem(sys.modules, "pooch", None)
    monkeypatch.setitem(sys.modules, "pandas", None)
    with pytest.raises(ImportError, match=r"needs pooch.*`datasets` extra.*JGS_DATA"):
        datasets.load("cora")
    with pytest.raises(ImportError, match=r"needs pandas.*`datasets` extra"):
        datasets.load(write("0 1\n"))


@pytest.mark.parametrize("package", ["chardet", "xopen"])
def test_text_needs_the_extra(monkeypatch, write, package):
    monkeypatch.setitem(sys.modules, package, None)
    with pytest.raises(ImportError, match=rf"Reading graph\.txt needs {package}.*`datasets` extra"):
        datasets.load(write("0 1\n"))


@pytest.mark.slow
def test_generators_and_arrays_need_no_extra(tmp_path):
    np.savez(tmp_path / "g.npz", edge_index=[[0], [6]])
    script = """
import sys
sys.modules.update(dict.fromkeys(("pandas", "pooch", "chardet", "xopen")))
from jgs.datasets import load
print(load("communities").num_nodes, load(sys.argv[1]).num_nodes)
"""
    output = subprocess.check_output([sys.executable, "-c", script, tmp_path / "g.npz"], text=True)
    assert output.split() == ["1000", "7"]


def test_an_unknown_name_lists_the_known_ones():
    with pytest.raises(FileNotFoundError, match=r"'corra' is neither.*cora.*products-like, communities"):
        datasets.load("corra")


def test_names_take_no_edge_list_options():
    with pytest.raises(ValueError, match="Only edge lists take header"):
        datasets.load("star", header=True)
