import bz2
import gzip
import lzma
import warnings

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
    "note beside a row": "0,1,\n2,0,check this\n1,2,\n",
    "konect": "% sym unweighted\n% 3 3 3\n" + CLEAN,
    "pace": "c a note\np tw 3 3\n" + CLEAN,
    "networkx": "0 1 {}\n2 0 {'colour': 'dark red'}\n1 2 {}\n",
    "quoted": '"from", "to"\n"0", "1"\n"2", "0"\n"1", "2"\n',
    "pipes": "0|1\n2|0\n1|2\n",
    "target first": "Target,Source\n1,0\n0,2\n2,1\n",
    "index column": ",a,b\n0,0,1\n1,2,0\n2,1,2\n",
    "numbered rows": "#,source,target\n1,0,1\n2,2,0\n3,1,2\n",
    "other columns": "kind,src,dst,time\nroad,0,1,5\nrail,2,0,6\nroad,1,2,\n",
    "floats": "0.000000e+00 1.000000e+00\n2.0 0.0\n1 2\n",
    "three decimals": "0.000 1.000\n2.000 0.000\n1.000 2.000\n",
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
    with warnings.catch_warnings(record=True, action="always") as caught:
        graph = load(write(SAME_GRAPH[form]))
    has_more = form in ("note beside a row", "konect", "networkx", "other columns")
    assert sum(warning.category is UserWarning for warning in caught) == has_more
    assert graph.edge_index.tolist() == [[0, 2, 1], [1, 0, 2]] and graph.edge_index.dtype == np.int32
    assert graph.num_nodes == 3 and graph.node_ids is None and graph.edge_weight is None


@pytest.mark.parametrize(
    ("content", "weights"),
    [
        ("0 1 0.5\n1 0 -2e3\n", [0.5, -2000]),
        ("Weight (kg),from,to\n3,0,1\n4,1,0\n", [3, 4]),
        ("a;b;value\n0;1;0,5\n1;0;1.250,25\n", [0.5, 1250.25]),
        ("id1,id2,sign\n0,1,1.0\n1,0,-1.0\n", [1, -1]),
        ("0 1 0.00000000000000000012345\n1 0 2\n", [np.float32(1.2345e-19), 2]),
        ("0;1;1.250\n1;0;2.5\n", [1.25, 2.5]),
        ('0,1,"1,250.25"\n1,0,"2,000"\n', [1250.25, 2000]),
        ("0,1,1.250\n1,0,2\n", [1.25, 2]),
        ("# settings: {'seed': 1}\n0 1 2\n1 0 3\n", [2, 3]),
        ("0 1 16777216\n1 0 1e10\n", [2**24, 1e10]),
        ("0 1 {'weight': 4}\n1 0 {'weight': 2.5}\n", [4, 2.5]),
        ("# A note\n0 1 {}\n1 0 {'weight': 2.5}\n", [1, 2.5]),
        ("0,1,{'a': 'b, c', 'weight': np.float64(0.5)}\n1,0,{'a': {'weight': 9}}\n", [0.5, 1]),
    ],
)
@pytest.mark.filterwarnings("error", "ignore:.*attributes other than the weight")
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
        ("b a {}\nc d {}\n", {}, [["b", "a"], ["c", "d"]]),
        ("New York\tRome\t{'weight': 2}\n", {}, [["New York", "Rome"]]),
        ("a b {}\nb c {'weight': <object>}\n", {"columns": (1, 0)}, [["b", "a"], ["c", "b"]]),
        ("# a note\na b 1\nb c 2\n", {}, [["a", "b"], ["b", "c"]]),
        ("a,b\n# c,a\nb,c\n", {}, [["a", "b"], ["b", "c"]]),
        ("a,b,weight\na,c,1\n", {}, [["a", "c"]]),
        ("7 a 0.5\n8 b 2\n", {}, [["7", "a"], ["8", "b"]]),
        ("a 7 1\nb 8 2\n", {}, [["a", "7"], ["b", "8"]]),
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
        ("% sym unweighted\n% 3 3 3\n1 2\n2 3\n", "line 4: .*ends after 2 edges"),
        ("0 1 {'weight': 4}\n1 2 {'wei", "line 2: .*no number"),
        ("0 1 {'weight': 4}\n1 2 {'weight': 'x'}\n", "line 2: .*no number"),
        ("0 1 {}\n1 2 {", "line 2: .*3 fields"),
        ("(0, 0) (0, 1) {}\n", "line 1: the names hold the delimiter"),
        ("10;7\n2.000;10\n", "line 2: .*the id '2.000'"),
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


NUMBERED, NAMED = [[7, 12], [12, 30]], [["a", "b"], ["b", "c"]]


@pytest.mark.parametrize(
    ("content", "options", "advice", "expected"),
    [
        ("007\t_part_of\t012\n012\t_kind_of\t030\n", {}, {"columns": (0, 2)}, NUMBERED),
        ("7 -> 12\n12 -> 30\n", {}, {"columns": (0, 2)}, NUMBERED),
        ("head,relation,tail\n7,0,12\n12,1,30\n", {}, {"columns": (0, 2)}, NUMBERED),
        ("a\tkind_of\tb\nb\tkind_of\tc\n", {}, {"columns": (0, 2)}, NAMED),
        ("a 0 b\nb 1 c\n", {}, {"columns": (0, 2)}, NAMED),
        ("7\t12\t\n12\t30\t2.25\n", {}, {"columns": (0, 1)}, NUMBERED),
        ("x1;x2\n7;12;\n12;30;0,5\n", {}, {"columns": (0, 1)}, NUMBERED),
        ("7,12,\n" * 600 + "12,30,2\n", {}, {"columns": (0, 1)}, NUMBERED[:1] * 600 + NUMBERED[1:]),
        ("7 12 1\n12 30 1e60\n", {}, {"columns": (0, 1)}, NUMBERED),
        ("a,b,NA\nb,c,1\n", {"columns": (0, 1)}, {"header": False}, NAMED),
        ("a b {'weight': 1}\n#c a {}\n", {"columns": (0, 1)}, {"comments": ""}, [["a", "b"], ["#c", "a"]]),
        ("a b {}\n#c #d {'weight': 2}\n", {}, {"comments": ""}, [["a", "b"], ["#c", "#d"]]),
        (
            "b c 1\n%c b\nc b 2\n",
            {"columns": (0, 1)},
            {"comments": ""},
            [["b", "c"], ["%c", "b"], ["c", "b"]],
        ),
        ("a b\n##ing c\n", {}, {"comments": "#%"}, [["a", "b"]]),
        ("a %\n% a\n", {}, {"comments": ""}, [["a", "%"], ["%", "a"]]),
        ("#a #b {'weight': 2}\n#b #a {}\n", {}, {"comments": ""}, [["#a", "#b"], ["#b", "#a"]]),
        ("#a,b\n#a,c\n", {}, {"comments": ""}, [["#a", "b"], ["#a", "c"]]),
        ("red,7,12\n#f00,12,30\n", {"columns": (1, 2)}, {"comments": ""}, NUMBERED),
        ("30 2\n7 12\n12 30\n", {}, {"skip_rows": 1}, NUMBERED),
        ("31 31 2\n7 12 1\n12 30 1\n", {}, {"skip_rows": 1}, NUMBERED),
        ("30 2\n7 12\n12 30\n", {}, {"header": False}, [[30, 2], *NUMBERED]),
        ("2\n7 12\n12 30\n", {}, {"skip_rows": 1}, NUMBERED),
        ("7 12\n12 x\n", {}, {"ids": "names"}, [["7", "12"], ["12", "x"]]),
        ("a,b\nb,c\n1,2\n", {}, {"ids": "names", "header": False}, [*NAMED, ["1", "2"]]),
        ("% bip unweighted\n1 1\n", {"ids": "indices"}, {"ids": "auto"}, [[1, 1]]),
        (
            "c Roads\np sp 30 2\na 7 12 40\nc x\na 12 30 15\n",
            {},
            {"comments": "cnp", "columns": (1, 2, 3)},
            NUMBERED,
        ),
        ("p edge 30 2\nn 7 1\ne 7 12\ne 12 30\n", {}, {"comments": "cnp", "columns": (1, 2)}, NUMBERED),
        ("3 3\n2 3\n1 3\n1 2\n", {}, {"header": False}, [[3, 3], [2, 3], [1, 3], [1, 2]]),
    ],
)
def test_a_refusal_names_options_that_work(write, content, options, advice, expected):
    with pytest.raises(ValueError) as refusal:
        load(write(content), **options)
    for option, value in advice.items():
        assert f"{option}={value!r}" in str(refusal.value)
    assert edges(load(write(content), **(options | advice))) == expected


def test_a_missing_weight_is_refused_alike_on_every_line(write):
    for line, content in enumerate(["0\t1\t\n1\t2\t3\n", "1\t2\t3\n0\t1\t\n"], 1):
        with pytest.raises(ValueError, match=f"line {line}: .* has no weight"):
            load(write(content))


def test_triples_that_start_with_the_relation_are_refused(write):
    with pytest.raises(ValueError, match="not clear which fields"):
        load(write("near 7 12\nnear 12 30\n"))


@pytest.mark.parametrize(
    ("content", "options", "weights"),
    [
        ("% bip unweighted\n% 3 2 3\n1 1\n1 2\n2 3\n", {}, None),
        ("% bip unweighted\n% 3 2 3\n1 1\n1 2\n2 3\n", {"skip_rows": 2}, None),
        ("%bip\tweighted\n1\t1\t5 \n1\t2\t4 \n2\t3\t3 \n", {}, [5, 4, 3]),
        ("% bip positive\n1 1 5 1700000001\n1 2 4 17\n2 3 3 18\n", {"columns": (0, 1, 2)}, [5, 4, 3]),
    ],
)
def test_the_sides_of_a_bipartite_graph_stay_apart(write, content, options, weights):
    graph = load(write(content), **options)
    assert (graph.num_nodes, graph.edge_index.T.tolist()) == (5, [[0, 2], [0, 3], [1, 4]])
    assert graph.node_ids.tolist() == [1, 2, 1, 2, 3] and graph.edge_index.dtype == np.int32
    assert (graph.edge_weight if weights is None else graph.edge_weight.tolist()) == weights


@pytest.mark.parametrize(
    "weights", [(1700000001, 1700000031), (16777217, 1), (1289241911.7, 1289241912.5), (2**60 + 1, 2**60)]
)
def test_weights_that_float32_would_confuse_keep_64_bits(write, weights):
    graph = load(write("0 1 {}\n1 2 {}\n".format(*weights)))
    assert graph.edge_weight.tolist() == list(weights)


@pytest.mark.parametrize(
    ("content", "unread", "options"),
    [
        ("kind,src,dst,time\nroad,0,1,5\nrail,1,0,\n", "column 'kind', column 'time'.*columns=", (1, 2)),
        ("id,src,dst\n5,0,1\n9,1,0\n", "column 'id'", (1, 2)),
        ("src,dst,rating,sign\n0,1,5,1\n1,0,2,-1\n", "column 'sign'", (0, 1, 3)),
        ("0,1,\n1,0,check this\n", "column 2", (0, 1)),
        ("0 1 {'weight': 2}\n1 0 {'sign': -1}\n", "attributes .* such as 'sign' on line 2", (0, 1, 2)),
        ("ann,bob\nfrom,to\n0,1\n1,0\n", "lines 1 to 1, .*'ann,bob'.*skip_rows=1", {"skip_rows": 1}),
        ("# Nodes: 5 Edges: 2\n0 1\n1 0\n", "3 nodes .*ids='indices'", {"ids": "indices"}),
        ("% sym unweighted\n0 1\n1 0\n", "the reverse edges", {"skip_rows": 1}),
    ],
)
@pytest.mark.filterwarnings("error")
def test_what_the_graph_lacks_is_named(write, content, unread, options):
    with pytest.warns(UserWarning, match=rf"graph\.txt: jgs leaves out {unread}") as caught:
        assert edges(load(write(content))) == [[0, 1], [1, 0]]
    assert [warning.filename for warning in caught] == [__file__]
    options = options if isinstance(options, dict) else {"columns": options}
    assert edges(load(write(content), **options)) == [[0, 1], [1, 0]]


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
