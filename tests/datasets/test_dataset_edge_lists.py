import bz2
import gzip
import lzma

import numpy as np
import pytest
import xopen

from jgs.datasets import load

CLEAN = "0 1\n2 0\n1 2\n"
SAME_GRAPH = {
    "clean": CLEAN,
    "no last newline": CLEAN.strip(),
    "snap": "# A graph\n# Nodes: 3 Edges: 3\n# FromNodeId\tToNodeId\n0\t1\n2\t0\n1\t2\n",
    "comments anywhere": "% one\n0 1  # two\n  # three\n2 0\n1 2\n#end",
    "ragged spaces": "  0   1\n2\t0 \n 1 \t2\n",
    "crlf and mark": "\ufeff0,1\r\n2,0\r\n1,2\r\n",
    "cr": "0,1\r2,0\r1,2\r",
    "utf-16": "from\tto\r\n0\t1\r\n2\t0\r\n1\t2\r\n".encode("utf-16"),
    "unknown header": "x1,x2\n0,1\n2,0\n1,2\n",
    "title": "Friends, by year, 2024\n\nx1,x2\n0,1\n2,0\n1,2\n",
    "title alone": "Who knows whom\n" + CLEAN,
    "title like a header": "Roads from here to there\n" + CLEAN,
    "spreadsheet": "sep=;\nRoads;;\n;;\nvon;nach;\n0;1;\n;;\n2;0;\n1;2;\n;;\n",
    "blank rows": "\n\n0,1\n \n2,0\n\n1,2\n\n",
    "quoted": '"from", "to"\n"0", "1"\n"2", "0"\n"1", "2"\n',
    "pipes": "0|1\n2|0\n1|2\n",
    "target first": "Target,Source\n1,0\n0,2\n2,1\n",
    "index column": ",a,b\n0,0,1\n1,2,0\n2,1,2\n",
    "numbered rows": "#,source,target\n1,0,1\n2,2,0\n3,1,2\n",
    "other columns": "kind,src,dst,time\nroad,0,1,5\nrail,2,0,6\nroad,1,2,\n",
    "floats": "0.000000e+00 1.000000e+00\n2.0 0.0\n1 2\n",
    "gzip": gzip.compress(CLEAN.encode(), mtime=0),
    "bzip2": bz2.compress(CLEAN.encode()),
    "fast bzip2": bz2.compress(CLEAN.encode(), 1),
    "xz": lzma.compress(CLEAN.encode()),
    "joined gzip": gzip.compress(b"0 1\n", mtime=0) + gzip.compress(b"2 0\n1 2\n", mtime=0),
    "utf-32": f"# \U0001f600\n{CLEAN}".encode("utf-32"),
    "dos": f"# Zoë\n{CLEAN}\x1a".encode("cp1252"),
}


def edges(graph):
    return (graph.edge_index if graph.node_ids is None else graph.node_ids[graph.edge_index]).T.tolist()


@pytest.mark.parametrize("form", SAME_GRAPH)
def test_every_form_gives_the_clean_graph(write, form):
    graph = load(write(SAME_GRAPH[form]))
    assert graph.edge_index.tolist() == [[0, 2, 1], [1, 0, 2]] and graph.edge_index.dtype == np.int32
    assert graph.num_nodes == 3 and graph.node_ids is None and graph.edge_weight is None


@pytest.mark.parametrize(
    ("content", "weights"),
    [
        ("0 1 0.5\n1 0 -2e3\n", [0.5, -2000]),
        ("Weight (kg),from,to\n3,0,1\n4,1,0\n", [3, 4]),
        ("a;b;value\n0;1;0,5\n1;0;1.250,25\n", [0.5, 1250.25]),
        ("0;1;1.250\n1;0;2.5\n", [1.25, 2.5]),
        ('0,1,"1,250.25"\n1,0,"2,000"\n', [1250.25, 2000]),
        ("0,1,1.250\n1,0,2\n", [1.25, 2]),
    ],
)
def test_weights(write, content, weights):
    graph = load(write(content))
    assert edges(graph) == [[0, 1], [1, 0]]
    assert graph.edge_weight.dtype == np.float32 and graph.edge_weight.tolist() == weights


@pytest.mark.parametrize(
    ("content", "options", "expected"),
    [
        ("1 3\n3 2\n", {}, [[1, 3], [3, 2]]),
        (f"{2**62 + 1} -4\n{2**62} 7\n", {}, [[2**62 + 1, -4], [2**62, 7]]),
        ("Cast\nsource,target\nAnn Lee , NA\nTrue,Ann Lee\n", {}, [["Ann Lee", "NA"], ["True", "Ann Lee"]]),
        ('"Lee, Ann" bob\nbob C#\n', {}, [["Lee, Ann", "bob"], ["bob", "C#"]]),
        ("u v\nv w\n", {}, [["u", "v"], ["v", "w"]]),
        ("one,two,weight\na,b,1\nc,d,2\n", {}, [["a", "b"], ["c", "d"]]),
        ("from,to\nZoë,Bob\n".encode("cp1252"), {}, [["Zoë", "Bob"]]),
        ("from,to\n€,Œuvre\n".encode("cp1252"), {}, [["€", "Œuvre"]]),
        (b"\xef\xbb\xbfa,b\nb,Zo\xeb\n", {}, [["a", "b"], ["b", "Zoë"]]),
        ("ID3,½\n½,ID3\n", {}, [["ID3", "½"], ["½", "ID3"]]),
        ("5\x016\n", {"delimiter": "\x01"}, [[5, 6]]),
        ("Zo\u00eb,Zoe\u0308\n", {}, [["Zoë", "Zoë"]]),
        ("a,b\nc,d\n", {"header": False}, [["a", "b"], ["c", "d"]]),
        ("a,b\nc,d\n", {"header": True}, [["c", "d"]]),
        ("0,1\n5,6\n", {"header": True}, [[5, 6]]),
        ("007 7\n7 x\n", {"ids": "names"}, [["007", "7"], ["7", "x"]]),
        ("a,#b\n#b,a\n", {"comments": ""}, [["a", "#b"], ["#b", "a"]]),
        ("3\n5:6\n", {"skip_rows": 1, "delimiter": ":"}, [[5, 6]]),
        ("9 5 6 7\n", {"columns": (2, 1)}, [[6, 5]]),
        ("when,who,whom\n1,a,b\n", {"columns": ("who", "whom")}, [["a", "b"]]),
    ],
)
def test_nodes_are_relabelled_in_sorted_order(write, content, options, expected):
    graph = load(write(content), **options)
    assert edges(graph) == expected
    assert graph.node_ids.tolist() == sorted({node for edge in expected for node in edge})
    assert graph.num_nodes == len(graph.node_ids) and graph.edge_index.dtype == np.int32


def test_indices_are_kept_on_request(write):
    graph = load(write("# Nodes: 9 Edges: 1\n2 5\n", "kept.txt.gz"), ids="indices")
    assert (edges(graph), graph.num_nodes, graph.node_ids, graph.name) == ([[2, 5]], 9, None, "kept")
    with pytest.raises(ValueError, match=r"line 2: .* outside 0 to"):
        load(write("0 1\n1 4294967297\n"), ids="indices")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "line 1: .*empty or truncated"),
        ("from,to\n", "line 1: .*before its first edge"),
        ("# c\n0 1\n\n1 2\n2", "line 5: '2' has no node id"),
        ("0,1,1\n1,2,1\n2,0", "line 3: .*has no weight"),
        ("0 1\n1 2\n2 0 1\n", "line 3: .*3 fields, but line 1 has 2"),
        ("# Nodes: 3 Edges: 3\n0 1\n1 2\n", "line 3: .*ends after 2 edges.*truncated"),
        ("# Nodes: 3 Edges: 9000000000\n0 1\n", "line 1: the number of edges is 9,000,000,000"),
        (CLEAN.encode("utf-16")[:-3], "line 3: the utf-16 text is truncated"),
        ("a,b\nb,Zoë".encode()[:-1], "line 2: the utf-8 text is truncated"),
        (b"PK\x03\x04\0\0", "line 1: this is binary"),
        ("3\n0 1\n1 2\n", "line 1: .*title or a damaged edge.*skip_rows=1"),
        ("0,x\n0,1\n1,2\n", "line 1: .*title or a damaged edge"),
        ("a,b\nb,c\n1,2\n", "line 1: .*title or a damaged edge"),
        ("a,b\nc,d\n", "line 1: .*header=True or header=False"),
        ("0,1\n1,2\nTotal,3\n", "line 3: .*'Total', but the others are integers"),
        ("0,1\n#N/A,2\n1,2\n", "line 2: .*'#N/A'"),
        ("from,to\na,#REF!\n", "line 2: .*spreadsheet error"),
        ("from,to\na,b\nfrom,to\nb,c\n", "line 3: .*repeats the header"),
        ("a,b\nb,a\n#jax,a\n", "line 3: .*comment or an edge"),
        ("0 1\n1 2.5\n", "line 2: .*not a 64-bit integer"),
        ("0 1\n1 1.23457E+11\n", "line 2: .*rounded off"),
        ("from\tto\n10\t2,000\n2,000\t7\n", "line 3: .*the id '2,000'"),
        ("0 1 2 3\n", "line 1: .*columns="),
        ("a,b,time\n0,1,5\n", "line 1: .*columns="),
        ('"from" "to"\n"1" 5 6\n"2" 6 7\n', "line 1: the header .* 2 fields, but the rows have 3"),
        ('from,to,note\n0,1,"a\n1,2,b\n2,0,c"\n', "line 2: .*quote that is not closed"),
        ("0;1;2\n1;2;1,250\n", "line 2: .*thousands or decimals"),
        ("0;1;2\n1;2;1.250\n", "line 2: .*thousands or decimals"),
        ("0 1 2\n1 2 NaN\n", "line 2: .*weight"),
        ("0 1 2\n1 2 1e60\n", "line 2: .*finite float32"),
        ("0:1\n1:2\n", "line 1: .*delimiter="),
    ],
)
def test_damaged_and_ambiguous_files_get_the_line_and_the_cause(write, content, message):
    with pytest.raises(ValueError, match=rf"graph\.txt, {message}"):
        load(write(content))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"header": 0}, "header is 0"),
        ({"columns": "ab"}, "columns is 'ab'"),
        ({"columns": (0, 0)}, "twice"),
        ({"columns": (0, 5)}, "no field at position 5"),
        ({"columns": ("a", "b")}, "no single heading 'a'"),
        ({"delimiter": "::"}, "one ASCII character"),
        ({"skip_rows": -1}, "skip_rows is -1"),
        ({"ids": "text"}, "ids is 'text'"),
    ],
)
def test_bad_options_are_refused(write, options, message):
    with pytest.raises(ValueError, match=message):
        load(write(CLEAN), **options)


@pytest.mark.parametrize("extension", ["gz", "bz2", "xz", "zst"])
def test_compression_is_told_by_content_and_checked(tmp_path, write, extension):
    with xopen.xopen(tmp_path / f"g.txt.{extension}", "w", threads=0) as file:
        file.write(CLEAN)
    packed = (tmp_path / f"g.txt.{extension}").read_bytes()
    for path in (write(packed), write(CLEAN, f"unpacked.{extension}")):
        assert edges(load(path)) == [[0, 1], [2, 0], [1, 2]]
    with pytest.raises(ValueError, match=r"graph\.txt: the compressed file is truncated"):
        load(write(packed[:-6]))


def test_a_fault_far_below_the_first_rows_is_found(write):
    with pytest.raises(ValueError, match="line 5002: '7 x'"):
        load(write("from to\n" + "0 1\n" * 5000 + "7 x\n"))


@pytest.mark.parametrize(
    ("file", "nodes", "num_edges", "hub"),
    [
        ("as20graph.txt", 6_474, 26_467, 1_459),
        ("C-elegans-frontal.txt", 131, 764, 23),
        ("PTBR_edges.csv", 1_912, 31_299, 455),
        ("chameleon_edges.csv", 2_277, 18_050, 396),
        ("karate.mtx", 34, 156, 17),
        ("jagmesh7.mtx", 1_138, 7_450, 7),
        ("west0067.mtx", 67, 294, 10),
    ],
)
def test_published_files(real_data, file, nodes, num_edges, hub):
    graph = load(real_data / "formats" / file)
    assert (graph.num_nodes, graph.edge_index.shape[1]) == (nodes, num_edges)
    assert np.bincount(graph.edge_index[1]).max() == hub
