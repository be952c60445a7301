import pytest

from jgs.datasets import load

STAR = [[1, 0], [2, 0], [3, 0], [0, 1], [0, 2], [0, 3]]
PAIR = [[1, 0], [0, 1]]


@pytest.mark.parametrize(
    ("content", "nodes", "edges", "weights"),
    [
        ("4 3\n2 3 4\n1\n1\n1\n", 4, STAR, None),
        ("% A star\n5 3 0\n 4 3 2\n% leaves\n1\n1\n1\n\n\n", 5, STAR, None),
        ("3 1\n\n3\n2\n", 3, [[2, 1], [1, 2]], None),
        ("3 3\n2 3\n1 3\n1 2\n", 3, [[1, 0], [2, 0], [0, 1], [2, 1], [0, 2], [1, 2]], None),
        ("4 3 001\n4 7 2 5 3 6\n1 5\n1 6\n1 7\n", 4, STAR, [5, 6, 7, 5, 6, 7]),
        ("2 1 10\n9 2\n8 1\n", 2, PAIR, None),
        ("2 1 111 2\n7 8 9 2 5\n7 8 9 1 5\n", 2, PAIR, [5, 5]),
    ],
)
def test_metis(write, content, nodes, edges, weights):
    graph = load(write(content, "g.graph"))
    assert (graph.num_nodes, graph.edge_index.T.tolist()) == (nodes, edges)
    assert (graph.edge_weight if weights is None else graph.edge_weight.tolist()) == weights


def test_the_node_sizes_and_weights_of_metis_are_features(write):
    assert load(write("2 1 111 2\n7 8 9 2 5\n4 3 6 1 5\n", "g.graph")).x.tolist() == [[7, 8, 9], [4, 3, 6]]


@pytest.mark.parametrize(
    ("content", "name", "message"),
    [
        ("4 3\n2 3 4\n1\n1\n", "g.graph", "one line for each of its 4 nodes"),
        ("2000000000 3\n2 3 4\n", "g.graph", "one line for each"),
        ("4 4\n2 3 4\n1\n1\n1\n", "g.graph", "lists 6 neighbours"),
        ("4 3\n2 3 4\n1\n1\n2\n", "g.graph", "at both its ends"),
        ("2 1\n0\n3\n", "g.metis", "ids from 1 to 2"),
        ("4 3\n2 3 4\n1\n1\n1\n", "g.txt", "give it the extension .graph"),
    ],
)
def test_bad_metis_is_named(write, content, name, message):
    with pytest.raises(ValueError, match=f"METIS.*{message}"):
        load(write(content, name))


@pytest.mark.parametrize("name", ["g.graph", "g.txt"])
def test_an_edge_list_that_starts_like_metis_is_an_edge_list(write, name):
    assert load(write("2 1\n0 1 # note\n1 2\n", name)).edge_index.T.tolist() == [[2, 1], [0, 1], [1, 2]]


@pytest.mark.parametrize("form", ["adjlist", "gml", "graphml", "gexf", "pajek"])
@pytest.mark.filterwarnings("ignore:.*attributes other than the weight")
def test_formats_of_networkx_get_a_conversion_that_works(tmp_path, form):
    networkx = pytest.importorskip("networkx")
    path, new_path = tmp_path / "g.txt", tmp_path / "new.txt"
    # With two neighbours for each node, the adjacency list has the shape of a weighted edge list.
    original = networkx.complete_graph(3, networkx.DiGraph)
    getattr(networkx, f"write_{form}")(original, path)
    with pytest.raises(ValueError, match="not a plain edge list") as refusal:
        load(path)
    eval(str(refusal.value).split("`")[1], {"networkx": networkx, "path": path, "new_path": new_path})
    assert sorted(map(tuple, load(new_path).edge_index.T.tolist())) == sorted(original.edges)
