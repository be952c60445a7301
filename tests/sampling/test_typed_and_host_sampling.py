"""`sample_neighbors` with types, and `NeighborLoader`, against the edge lists in NumPy."""

import collections
import math
import tracemalloc

import jax
import numpy as np
import pytest
from numpy.testing import assert_array_equal
from typed_graphs import CITES, COUNTS, EDGES, HOSTS, WRITES, WRITTEN, X, backwards

import jgs
from jgs._sampling import incoming
from jgs.loader import NeighborLoader

KEY, ONE = jax.random.key(0), ("", "", "")
FEW = {relation: EDGES[relation] for relation in (WRITES, CITES, HOSTS)}
FANOUTS = {WRITES: [2, 1], CITES: [2, 0], HOSTS: [1, 1]}
# With duplicates, self-loops, padding in the middle, and nodes without edges.
PLAIN = np.random.default_rng(0).integers(-1, 27, (2, 200))
PLAIN[0, :20] = PLAIN[1, :20]


def check(sample, edges, seeds, fanouts, exclude=None):
    """Everything that holds for any sample."""
    sample, exclude = jax.device_get(sample), exclude or {}
    nodes, blocks, edge_ids = sample.nodes, sample.blocks, sample.edge_ids
    if ONE in edges:
        nodes, blocks, edge_ids = (
            {"": nodes},
            [{ONE: own} for own in blocks],
            [{ONE: own} for own in edge_ids],
        )
    rows, lacking = {kind: len(seeds.get(kind, ())) for kind in nodes}, 0
    for kind, ids in nodes.items():
        assert_array_equal(ids[: rows[kind]], seeds.get(kind, ()))
        added = ids[rows[kind] :][ids[rows[kind] :] >= 0]
        assert len(set(added) - set(ids[: rows[kind]])) == len(added)
    for hop, (block, drawn) in enumerate(zip(blocks[::-1], edge_ids[::-1], strict=True)):
        assert block.keys() == drawn.keys() == edges.keys()
        for relation, graph in block.items():
            (source, _, kind), ids, ends = relation, drawn[relation], edges[relation]
            assert graph.num_destinations == rows[kind]
            assert_array_equal([graph.senders >= 0, graph.receivers >= 0], [ids >= 0] * 2)
            ids, senders, receivers = (own[ids >= 0] for own in (ids, graph.senders, graph.receivers))
            eligible = (ends >= 0).all(0) & ~np.isin(np.arange(ends.shape[1]), exclude.get(relation, ()))
            assert eligible[ids].all() and len(set(zip(ids, receivers, strict=True))) == len(ids)
            assert_array_equal([nodes[source][senders], nodes[kind][receivers]], ends[:, ids])
            if source == kind:
                assert_array_equal(senders == receivers, ends[0, ids] == ends[1, ids])
            assert_array_equal(graph.in_degree, np.bincount(receivers, minlength=rows[kind]))
            assert_array_equal(graph.out_degree, np.bincount(senders, minlength=graph.num_sources))
            degrees = (ends[1, eligible] == nodes[kind][: rows[kind], None]).sum(1)
            wanted = degrees if fanouts[relation][hop] < 0 else np.minimum(degrees, fanouts[relation][hop])
            assert (graph.in_degree <= wanted).all()
            lacking += wanted.sum() - len(ids)
        rows |= {relation[0]: graph.num_sources for relation, graph in block.items()}
    assert sample.dropped == lacking


def same(first, second):
    return jax.tree.all(jax.tree.map(np.array_equal, first, second))


@pytest.fixture(scope="module")
def graphs():
    return jgs.prepare(FEW, COUNTS)


@pytest.mark.slow
def test_each_relation_has_its_own_fanout_and_each_type_its_own_room(graphs):
    seeds, exclude = {"paper": np.array([3, -1, 3, 7, 0])}, {WRITES: np.arange(0, 30, 3)}
    options = {"exclude": exclude, "max_nodes": {"author": [3, 4]}}
    sample = jgs.sample_neighbors(KEY, graphs, seeds, FANOUTS, **options)
    check(sample, FEW, seeds, FANOUTS, exclude)
    assert len(sample.nodes["author"]) == 4 and sample.dropped > 0
    assert same(sample, jgs.sample_neighbors(KEY, backwards(graphs), seeds, backwards(FANOUTS), **options))


@pytest.mark.slow
def test_max_nodes_are_chosen_by_type(graphs):
    batches = [{"paper": np.array([node])} for node in range(12)]
    assert jgs.choose_max_nodes(KEY, graphs, batches, [2]) == {"author": (8,), "paper": (8,), "venue": (8,)}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"seeds": [0]}, "seeds must be a dictionary"),
        ({"seeds": {"papers": [0]}}, "seeds has the unknown type 'papers'"),
        ({"seeds": {"paper": [[0]]}}, "For 'paper': seeds must be a 1-D"),
        ({"fanouts": {WRITES: [1]}}, "fanouts lacks the type.*cites"),
        ({"fanouts": FANOUTS | {HOSTS: [1]}}, "fewer hops for.*hosts"),
        ({"fanouts": FANOUTS | {HOSTS: [1, -1]}}, "hosts.*NeighborLoader"),
        ({"exclude": {WRITTEN: [0]}}, "exclude has the unknown type.*written"),
        ({"max_nodes": {"paper": [0, 9]}}, r"For 'paper': max_nodes\[0\] is 0"),
        ({"graph": FEW}, "writes.*Call jgs.prepare"),
    ],
)
def test_a_refusal_names_the_type(graphs, change, message):
    with pytest.raises((TypeError, ValueError), match=message):
        jgs.sample_neighbors(
            **{"key": KEY, "graph": graphs, "seeds": {"paper": [0]}, "fanouts": FANOUTS} | change
        )


def test_the_relations_must_agree_with_the_counts(graphs):
    with pytest.raises(ValueError, match=r"hosts.*9 nodes of 'paper' here, and 12 elsewhere"):
        jgs.sample_neighbors(KEY, graphs | {HOSTS: graphs[WRITES].T}, {}, [1])
    with pytest.raises(ValueError, match="num_nodes lacks the type 'venue'"):
        jgs.prepare(FEW, {"paper": 12, "author": 9})
    with pytest.raises(TypeError, match=r"'cites'.*three strings"):
        jgs.prepare({"cites": EDGES[CITES]}, COUNTS)
    with pytest.raises(ValueError, match=r"cites.*Pass edge_index\.T"):
        jgs.prepare({CITES: EDGES[CITES].T}, COUNTS)


@pytest.mark.parametrize("fanouts", [[3, 2], [-1, -1]], ids=str)
@pytest.mark.parametrize("order", ["shuffled", "sorted"])
def test_a_pass_samples_every_seed_once(order, fanouts, monkeypatch):
    monkeypatch.setattr(incoming, "_CHUNK", 16)
    edges = PLAIN if order == "shuffled" else np.unique(PLAIN[::-1, (PLAIN >= 0).all(0)], axis=1)[::-1]
    seeds, x = np.r_[:30, PLAIN[0, :3].repeat(4)], np.arange(1, 61).reshape(2, 30).T
    fields, seen = {"x": x, "y": x[:, 0].copy()}, []
    for sample, rows in NeighborLoader(edges, seeds, fanouts, 8, node_fields=fields, shuffle=True):
        assert all(isinstance(leaf, np.ndarray) for leaf in jax.tree.leaves((sample, rows)))
        check(sample, {ONE: edges}, {"": sample.nodes[:8]}, {ONE: fanouts})
        expected = x[sample.nodes] * (sample.nodes >= 0)[:, None]
        assert same(rows, {"x": expected, "y": expected[:, 0]}) and sample.dropped == 0
        seen += sample.nodes[:8].tolist()
    assert sorted(seen) == sorted([*seeds, *[-1] * 6]) and seen[:42] != seeds.tolist()


def test_the_loader_takes_types():
    seeds = {"paper": np.arange(12), "author": np.arange(9)}
    fanouts = dict.fromkeys(EDGES, (2, -1)) | {CITES: (0, 1)}
    fields = {"x": X, "paper": {"id": np.arange(12)}}
    batches = list(NeighborLoader(EDGES, seeds, fanouts, 5, node_fields=fields, shuffle=True))
    for sample, rows in batches:
        papers, authors = sample.nodes["paper"][:5], sample.nodes["author"][:5]
        check(sample, EDGES, {"paper": papers, "author": authors}, fanouts)
        assert_array_equal(authors, np.where(papers < 9, papers, -1))
        assert_array_equal(rows["paper"]["id"], sample.nodes["paper"].clip(0))
        for kind, ids in sample.nodes.items():
            assert_array_equal(rows["x"][kind][ids >= 0], X[kind][ids[ids >= 0]])
    other = NeighborLoader(backwards(EDGES), backwards(seeds), fanouts, 5, node_fields=fields, shuffle=True)
    assert len(batches) == 3 and same(batches, list(other))


@pytest.mark.parametrize("all_pairs", [256, 1])
def test_every_subset_is_equally_likely_on_the_host(all_pairs, monkeypatch):
    monkeypatch.setattr(incoming, "_ALL_PAIRS", all_pairs)
    subsets, draws = math.comb(6, 4), 3000
    [(sample, _)] = NeighborLoader([range(6), [0] * 6], np.zeros(draws, int), [4], draws)
    drawn = sample.edge_ids[0].reshape(draws, 4).tolist()
    counts = np.array(list(collections.Counter(map(frozenset, drawn)).values()))
    assert len(counts) == subsets and abs(counts - draws / subsets).max() < 4 * (draws / subsets) ** 0.5


def test_the_batches_depend_only_on_the_seed_and_the_pass():
    def loader(**options):
        return NeighborLoader(PLAIN, np.arange(27), [2, 2], 4, max_shapes=1, **options)

    alone, threaded = loader(threads=0), loader(threads=5)
    first, second = list(alone), list(alone)
    assert same(first, list(threaded)) and same(second[3:], list(threaded.epoch(1, 3)))
    assert not same(first, second) and not same(first, list(loader(seed=1)))


@pytest.mark.parametrize("max_shapes", [1, 2, 4])
def test_a_hub_that_no_trial_met_loses_no_edge(max_shapes):
    nodes, hub = np.arange(2000), 25
    edges = np.hstack([[nodes, np.roll(nodes, 1)], [nodes, nodes * 0 + hub]])
    drawn = [
        sample.edge_ids[0] for sample, _ in NeighborLoader(edges, nodes, [-1], 20, max_shapes=max_shapes)
    ]
    ids = np.concatenate(drawn)
    assert sorted(ids[ids >= 0]) == list(range(4000)) and len(set(map(len, drawn))) <= max_shapes
    assert len(ids) < (1.1 * 4000 if max_shapes > 1 else 1.1 * 100 * 2020)


def test_memory_is_used_again_only_once_no_view_of_it_is_left():
    x = np.arange(1.0, 61).reshape(30, 2)
    loader = NeighborLoader(PLAIN, np.arange(30), [2], 3, node_fields=x, max_shapes=1, threads=0)
    assert len({next(iter(loader))[1].ctypes.data for _ in range(3)}) == 1
    for kept in lambda rows: rows[:3].T[0], lambda rows: jax.device_put(rows)[:3, 0]:
        assert_array_equal(np.concatenate([kept(rows) for _, rows in loader]), x[:, 0])


def test_the_threads_copy_to_a_device():
    def batches(**options):
        return list(NeighborLoader(PLAIN, np.arange(30), [2], 8, node_fields=np.arange(30), **options))

    copied = batches(device=(device := jax.devices()[-1]))
    assert all(leaf.devices() == {device} for leaf in jax.tree.leaves(copied)) and same(copied, batches())


def test_memory_follows_the_batch(tmp_path, monkeypatch):
    monkeypatch.setattr(incoming, "_CHUNK", 1 << 12)
    count, random = 200_000, np.random.default_rng(0)
    np.save(tmp_path / "edges.npy", random.integers(count, size=(400_000, 2)))
    np.save(tmp_path / "x.npy", np.asfortranarray(random.random((count, 4))))
    edges, x = (np.load(tmp_path / name, mmap_mode="r") for name in ("edges.npy", "x.npy"))
    list(NeighborLoader(PLAIN, [0], [1], 1))  # This imports what a batch needs.
    tracemalloc.start()
    try:
        batches = list(NeighborLoader(edges.T, np.arange(32), [3, 3], 16, node_fields=(x, x[:, 0])))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 4 * count  # That is one int32 for each node.
    check(batches[0][0], {ONE: edges.T}, {"": np.arange(16)}, {ONE: [3, 3]})


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"fanouts": [-2]}, r"fanouts\[0\] must be at least 0"),
        ({"device": "gpu"}, r"device must be one of jax.devices\(\)"),
        ({"fanouts": []}, "at least one hop"),
        ({"batch_size": 0}, "batch_size must be at least 1"),
        ({"seeds": {"paper": np.ones(12, bool)}}, "For 'paper': seeds is a boolean mask"),
        ({"num_nodes": {"papers": 3}}, "num_nodes has the unknown type 'papers'"),
        ({"node_fields": {"x": X["paper"]}}, r"node_fields\['x'\] must have one of the node types"),
        ({"node_fields": {"paper": X["paper"][:5]}}, r"node_fields\['paper'\] has 5 rows, but there are 12"),
        ({"node_fields": {"paper": [1, 2]}}, "must be an array with a row for each node"),
        ({"edge_index": {CITES: EDGES[CITES] * 1.0}}, "cites.*must hold integers"),
        (
            {"edge_index": {CITES: EDGES[CITES] << 32}, "num_nodes": {"paper": 12}},
            "cites.*does not fit int32",
        ),
    ],
)
def test_the_loader_refuses(change, message):
    with pytest.raises((TypeError, ValueError), match=message):
        NeighborLoader(
            **{"edge_index": FEW, "seeds": {"paper": [0]}, "fanouts": [1], "batch_size": 1} | change
        )
