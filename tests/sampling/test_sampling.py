"""`sample_neighbors` and `choose_max_nodes`, against the edge list in NumPy."""

import collections
import math

import jax
import jax.numpy as jnp
import numpy as np
import programs
import pytest
from jax.experimental import checkify
from jax.sharding import Mesh, PartitionSpec
from numpy.testing import assert_allclose, assert_array_equal

import jgs

KEY, NODES = jax.random.key(0), 30
# With duplicates, self-loops, padding in the middle, and nodes without edges.
EDGES = np.random.default_rng(0).integers(-1, NODES - 3, (2, 120)).astype(np.int32)
EDGES[0, :12] = EDGES[1, :12]
LOOPED = int(EDGES[0, :12].max())
SEEDS = np.int32([LOOPED, 3, -1, LOOPED, NODES - 1, 7])


def promised(edges, count):
    return jgs.prepare(edges[:, edges[1].argsort(kind="stable")], count, sorted=True)


# The last two leave padding inside the rows.
FORMS = {
    "plain": jgs.prepare,
    "promised": promised,
    "looped and reversed": lambda edges, count: jgs.prepare(edges[::-1], count).with_self_loops().T,
}


@pytest.fixture(scope="module")
def graph():
    return jgs.prepare(EDGES, NODES)


def check(sample, graph, seeds, fanouts, exclude=()):
    """Everything that holds for any sample."""
    sample, (senders, receivers) = jax.device_get((sample, (graph.senders, graph.receivers)))
    nodes, added = sample.nodes, sample.nodes[len(seeds) :]
    assert_array_equal(nodes[: len(seeds)], seeds)
    assert len(set(added[added >= 0]) - set(seeds.tolist())) == (added >= 0).sum()
    eligible = (receivers >= 0) & ~np.isin(np.arange(len(receivers)), exclude)
    rows, lacking = len(seeds), 0
    for block, ids, fanout in zip(sample.blocks[::-1], sample.edge_ids[::-1], fanouts, strict=True):
        assert block.num_destinations == rows and block.num_sources <= rows + graph.num_sources
        is_real = ids >= 0
        for end in (block.senders, block.receivers):
            assert_array_equal(end >= 0, is_real)
        ids, sources, destinations = ids[is_real], block.senders[is_real], block.receivers[is_real]
        assert eligible[ids].all() and len(set(zip(ids, destinations, strict=True))) == len(ids)
        assert_array_equal([nodes[sources], nodes[destinations]], [senders[ids], receivers[ids]])
        assert_array_equal(sources == destinations, senders[ids] == receivers[ids])
        assert_array_equal(block.in_degree, np.bincount(destinations, minlength=rows))
        assert_array_equal(block.out_degree, np.bincount(sources, minlength=block.num_sources))
        assert (np.asarray(block.out_degree)[rows:] > 0).tolist() == (
            nodes[rows : block.num_sources] >= 0
        ).tolist()
        wanted = np.array([min(fanout, (receivers[eligible] == node).sum()) for node in nodes[:rows]])
        assert (block.in_degree <= wanted).all()
        rows, lacking = block.num_sources, lacking + wanted.sum() - len(ids)
    assert rows == len(nodes) and sample.dropped == lacking


@pytest.mark.parametrize(
    "form", ["plain", pytest.param("promised", marks=pytest.mark.exhaustive), "looped and reversed"]
)
@pytest.mark.slow
def test_samples_are_subgraphs(form):
    graph, exclude = FORMS[form](EDGES, NODES), np.r_[119:0:-3, 5, 5, -1]
    sample = jgs.sample_neighbors(KEY, graph, SEEDS, [3, 2], exclude=exclude)
    check(sample, graph, SEEDS, [3, 2], exclude)
    assert sample.dropped == 0


def test_a_small_sample_of_a_large_graph_holds_nothing_of_its_size():
    count = 1_000_000
    graph = jgs.prepare(np.where(EDGES < 0, -1, EDGES * 30_000).repeat(2000, axis=1), count)
    seeds = np.where(SEEDS < 0, -1, SEEDS * 30_000)
    compiled = jax.jit(lambda graph: jgs.sample_neighbors(KEY, graph, seeds, [40, 2])).lower(graph).compile()
    check(compiled(graph), graph, seeds, [40, 2])
    assert compiled.memory_analysis().temp_size_in_bytes < graph.num_edges


def test_max_nodes_drops_and_counts(graph):
    sample = jgs.sample_neighbors(KEY, graph, SEEDS, [3, 2], max_nodes=[8, 11])
    check(sample, graph, SEEDS, [3, 2])
    assert [block.num_sources for block in sample.blocks] == [11, 8] and sample.dropped > 0
    assert (sample.nodes[6:] >= 0).all()


@pytest.mark.parametrize(
    ("form", "degree", "fanout"),
    [("promised", 7, 5), pytest.param("plain", 6, 2, marks=pytest.mark.exhaustive)],
)
def test_every_subset_is_equally_likely(form, degree, fanout):
    # Edges into node 1, with padding and two excluded ones among them.
    sources = np.insert(np.arange(degree + 2), [1, 4], -1)
    graph, exclude = FORMS[form](np.stack([sources, sources * 0 + 1]), 9), np.array([0, 4])
    subsets, draws = math.comb(degree, fanout), 20_000
    sample = jgs.sample_neighbors(KEY, graph, np.ones(draws, int), [fanout], exclude=exclude)
    drawn = np.asarray(sample.edge_ids[0]).reshape(draws, fanout)
    counts = np.array(list(collections.Counter(map(frozenset, drawn.tolist())).values()))
    assert len(counts) == subsets and not np.isin(drawn, [-1, *exclude]).any()
    assert abs(counts - draws / subsets).max() < 4 * (draws / subsets) ** 0.5


def test_blocks_aggregate_with_gradients(graph, backend):
    sample = jgs.sample_neighbors(KEY, graph, SEEDS, [3, 2], max_nodes=[8, 11])
    block = sample.blocks[0]
    matrix = np.zeros((8 + 1, 11 + 1))  # Padding goes to the last row and column.
    np.add.at(matrix, (block.receivers, block.senders), 1)
    x, cotangent = np.random.default_rng(0).random((2, 11, 4), np.float32)

    def both(block, x):
        out, vjp = jax.vjp(lambda x: jgs.gather_segment_reduce(x, block, backend=backend), x)
        return out, vjp(cotangent[:8])[0]

    block = jax.device_get(block)
    programs.assert_ran(programs.lowered_text(both, block, x), backend)
    out, gradient = jax.jit(both)(block, x)
    assert_allclose(out, matrix[:8, :11] @ x, 1e-5)
    assert_allclose(gradient, matrix[:8, :11].T @ cotangent[:8], 1e-5)


@pytest.mark.parametrize(
    "name",
    [
        "GATConv",
        *(
            pytest.param(name, marks=pytest.mark.exhaustive)
            for name in ("SAGEConv", "GATv2Conv", "TransformerConv")
        ),
    ],
)
def test_full_fanouts_give_the_model_on_the_whole_graph(graph, name):
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)
    layer, x = getattr(jgs.nn, name)(4, 4, rngs=nnx.Rngs(0)), jax.random.normal(KEY, (NODES, 4))
    sample = jgs.sample_neighbors(KEY, graph, SEEDS, [int(graph.in_degree.max())] * 2)

    @jax.jit
    def both(x, graph, sample):
        h = jgs.gather(x, sample.nodes)
        for block in sample.blocks:
            h, x = layer((h, h[: block.num_destinations]), block), layer(x, graph)
        return h, x

    sampled, whole = jax.device_get(both(x, graph, sample))
    assert_allclose(sampled[SEEDS >= 0], whole[SEEDS[SEEDS >= 0]], atol=1e-5)


def test_a_forward_pass_sorts_nothing(graph):
    def forward(key, graph, x):
        sample = jgs.sample_neighbors(key, graph, SEEDS, [3])
        return jgs.gather_segment_reduce(jgs.gather(x, sample.nodes), sample.blocks[0], "mean")

    x = np.ones((NODES, 2), np.float32)
    assert programs.count_edge_sorts(forward, KEY, graph, x, num_edges=1) == 0


def test_vmap_and_shard_map(graph):
    def sample(key, seeds, exclude):
        return jgs.sample_neighbors(key, graph, seeds, [2], exclude=exclude)

    devices = jax.devices("cpu")[:2]
    graph = jax.device_get(graph)
    batch = jax.random.split(KEY, 2), np.stack([SEEDS, SEEDS[::-1]]), np.arange(60).reshape(2, 30)
    split = PartitionSpec("data")
    mapped = jax.shard_map(jax.vmap(sample), mesh=Mesh(devices, "data"), in_specs=split, out_specs=split)
    samples = jax.device_get(jax.jit(mapped)(*batch))
    for i, (key, seeds, exclude) in enumerate(zip(*batch, strict=True)):
        member = jax.tree.map(lambda leaf, i=i: leaf[i], samples)
        check(member, graph, seeds, [2], exclude)
        assert_array_equal(member.edge_ids, sample(key, seeds, exclude).edge_ids)


@pytest.mark.exhaustive
def test_checkify_finds_nothing(graph):
    def draw(graph):
        return jgs.sample_neighbors(KEY, graph, SEEDS, [3], max_nodes=[8], exclude=[1]).nodes

    error, nodes = jax.jit(checkify.checkify(draw, checkify.index_checks))(graph)
    assert error.get() is None and (nodes[6:] >= 0).all()


def test_a_saved_export_returns_a_sample(graph):
    pytest.importorskip("flatbuffers")
    draw = jax.jit(lambda graph: jgs.sample_neighbors(KEY, graph, SEEDS, [3]))
    saved = jax.export.export(draw, disabled_checks=jgs.export_safety_checks())(graph).serialize()
    check(jax.export.deserialize(saved).call(graph), graph, SEEDS, [3])


@pytest.mark.parametrize(("edges", "seeds"), [(0, 2), (120, 0)])
def test_nothing_to_sample(edges, seeds):
    graph = jgs.prepare(EDGES[:, :edges], NODES)
    check(jgs.sample_neighbors(KEY, graph, SEEDS[:seeds], [2]), graph, SEEDS[:seeds], [2])


def test_a_false_promise_gives_nan():
    def aggregate(edges):
        sample = jgs.sample_neighbors(KEY, jgs.prepare(edges, NODES, sorted=True), SEEDS, [2])
        return jgs.gather_segment_reduce(jnp.ones(len(sample.nodes)), sample.blocks[0])

    assert np.isnan(jax.jit(aggregate)(EDGES)).all()


@pytest.mark.slow
def test_chosen_max_nodes_are_tight_and_drop_little():
    graph = jgs.prepare(jgs.datasets.power_law(2000, 20_000, 500).edge_index, 2000)
    batches = np.random.default_rng(0).permutation(2000).reshape(40, 50)
    bounds = jgs.choose_max_nodes(KEY, graph, batches[:20], [5, 5])
    samples = [
        jax.device_get(jgs.sample_neighbors(jax.random.key(i), graph, seeds, [5, 5], max_nodes=bounds))
        for i, seeds in enumerate(batches[20:])
    ]
    edges = sum((ids >= 0).sum() for sample in samples for ids in sample.edge_ids)
    assert sum(sample.dropped for sample in samples) < edges / 1000
    assert np.mean([sample.nodes >= 0 for sample in samples]) > 0.7  # Without bounds, most rows are padding.
    with pytest.raises(ValueError, match="one length"):
        jgs.choose_max_nodes(KEY, graph, [[1], [1, 2]], [5])
    with pytest.raises(TypeError, match="outside jit"):
        jax.eval_shape(lambda key: jgs.choose_max_nodes(key, graph, batches[:1], [5, 5]), KEY)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"fanouts": [2, 0]}, ValueError, "fanouts must be at least 1"),
        ({"fanouts": [-1]}, ValueError, "pass -1 to jgs.loader.NeighborLoader"),
        ({"fanouts": [1.5]}, TypeError, r"fanouts\[0\] must be an integer"),
        ({"fanouts": 2}, TypeError, "an integer for each hop"),
        ({"max_nodes": [9]}, ValueError, "1 entries, but fanouts has 2"),
        ({"max_nodes": [9, 8]}, ValueError, r"max_nodes\[1\] is 8, but there are 9 rows"),
        ({"seeds": [[1]]}, ValueError, "seeds must be a 1-D"),
        ({"seeds": np.ones(NODES, bool)}, TypeError, "seeds is a boolean mask"),
        ({"exclude": EDGES}, ValueError, "exclude must be a 1-D"),
        ({"key": 0}, TypeError, "key must be one JAX random key"),
        ({"graph": EDGES}, TypeError, "Call jgs.prepare"),
    ],
)
def test_refusals(graph, change, error, message):
    with pytest.raises(error, match=message):
        jgs.sample_neighbors(**{"key": KEY, "graph": graph, "seeds": SEEDS, "fanouts": [2, 2]} | change)


def test_a_bipartite_graph_is_refused():
    with pytest.raises(ValueError, match="as many sources as destinations"):
        jgs.sample_neighbors(KEY, jgs.prepare(EDGES, (NODES, NODES + 1)), SEEDS, [2])
