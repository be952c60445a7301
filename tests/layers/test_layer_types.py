"""`HeteroConv` and `HGTConv`: against PyG, in Linen, on sampled blocks, and with many relations."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen, nnx
from numpy.testing import assert_allclose, assert_array_equal
from typed_graphs import CITES, COUNTS, EDGES, HOSTS, REVIEWS, WIDTHS, WRITES, WRITTEN, X, backwards

import jgs

METADATA = list(COUNTS), list(EDGES)
ATTRIBUTES = {WRITES: np.random.default_rng(0).standard_normal((30, 2), np.float32)}
# The relations that each case leaves out, and the node types.
ABSENT = {"whole": ([], []), "absent": ([HOSTS, WRITTEN], ["venue"])}


def convolutions(module, **options):
    """The same layers from `jgs.nn` or from PyG."""
    layers = {each: module.SAGEConv((WIDTHS[each[0]], WIDTHS[each[2]]), 4, **options) for each in EDGES}
    return layers | {
        WRITES: module.GATConv((10, 4), 2, heads=2, edge_dim=2, add_self_loops=False, **options),
        CITES: module.GCNConv(4, 4, **options),
    }


def build(name):
    if name == "HGTConv":
        return jgs.nn.HGTConv(
            backwards(WIDTHS), 4, (METADATA[0][::-1], METADATA[1][::-1]), 2, rngs=nnx.Rngs(0)
        )
    return jgs.nn.HeteroConv(convolutions(jgs.nn, rngs=nnx.Rngs(0)), name)


def on_host(edges, counts=COUNTS):
    """`jgs.prepare`, without a compilation for each relation."""
    stores = {kind: {"num_nodes": count} for kind, count in counts.items()}
    return jgs.loader.collate([stores | {each: {"edge_index": own} for each, own in edges.items()}]).graph


@pytest.mark.filterwarnings("ignore:There exist node types", "ignore:The type")
@pytest.mark.parametrize(
    ("name", "case"),
    [
        *((name, case) for name in ("HGTConv", "sum") for case in ABSENT),
        *(
            pytest.param(name, "whole", marks=pytest.mark.exhaustive)
            for name in ("mean", "max", "min", "cat")
        ),
    ],
)
def test_values_and_gradients_are_those_of_pyg(name, case):
    pyg, torch = pytest.importorskip("torch_geometric.nn"), pytest.importorskip("torch")
    torch.manual_seed(0)
    theirs = (
        pyg.HGTConv(WIDTHS, 4, METADATA, 2) if name == "HGTConv" else pyg.HeteroConv(convolutions(pyg), name)
    )
    for parameter in theirs.parameters():
        parameter.data += 0.3 * torch.rand_like(parameter)
    edges = {relation: own for relation, own in EDGES.items() if relation not in ABSENT[case][0]}
    x = {kind: own for kind, own in X.items() if kind not in ABSENT[case][1]}
    leaves = {kind: torch.tensor(own, requires_grad=True) for kind, own in x.items()}
    options = {} if name == "HGTConv" else {"edge_attr": ATTRIBUTES}
    their_options = {f"{key}_dict": jax.tree.map(torch.tensor, own) for key, own in options.items()}
    expected = leaves | theirs(
        leaves, {key: torch.tensor(own) for key, own in edges.items()}, **their_options
    )
    sum(own.sin().sum() for own in expected.values()).backward()

    @nnx.jit
    def run(layer, x, graphs):
        def loss(layer, x):
            out = layer(backwards(x), backwards(graphs), **options)
            return sum(jnp.sin(own).sum() for own in out.values()), out

        return nnx.grad(loss, argnums=(0, 1), has_aux=True)(layer, x)

    def close(ours, theirs):
        assert_allclose(ours, theirs.detach() if torch.is_tensor(theirs) else theirs, 1e-4, 1e-4)

    def gradient(tensor):
        return torch.zeros_like(tensor) if tensor.grad is None else tensor.grad

    layer = build(name)
    jgs.nn.load_pyg_state(layer, theirs.state_dict())
    (by_parameter, by_x), out = run(layer, x, on_host(edges) if case == "whole" else edges)
    jax.tree.map(close, (out, by_x), (expected, jax.tree.map(gradient, leaves)))
    jgs.nn.load_pyg_state(layer, {key: gradient(own) for key, own in theirs.named_parameters()})
    jax.tree.map(close, by_parameter, nnx.state(layer, nnx.Param))


@pytest.mark.parametrize("aggr", ["sum", "mean", "max", "min", "cat"])
def test_the_relations_are_combined(aggr):
    layers = {HOSTS: lambda x, _: x[1] * 2, CITES: lambda x, _: -x, WRITES: lambda x, _, scale: x[1] * scale}
    parts = np.stack([X["paper"] * factor for factor in (2, -1, 5)])
    expected = np.hstack(parts) if aggr == "cat" else getattr(parts, aggr)(0)
    arguments = X, {relation: EDGES[relation] for relation in sorted(layers)}
    module = jgs.linen.HeteroConv(layers | {HOSTS: linen.Sequential((layers[HOSTS],))}, aggr)
    assert hash(module) == hash(module.clone())
    for out in (
        jgs.nn.HeteroConv(layers, aggr)(*arguments, scale={WRITES: 5}),
        module.apply({}, *arguments, scale={WRITES: 5}),
    ):
        assert_allclose(out["paper"], expected, 1e-6)
        assert_array_equal(out["author"], X["author"])


@pytest.mark.parametrize("name", ["HGTConv", pytest.param("HeteroConv", marks=pytest.mark.slow)])
def test_linen_on_blocks_with_all_neighbours_gives_nnx_on_the_whole_graph(name):
    edges = {relation: EDGES[relation] for relation in (HOSTS, CITES)}
    x, rngs = {"paper": X["paper"], "venue": X["venue"]}, nnx.Rngs(0)
    if name == "HGTConv":
        layer = jgs.nn.HGTConv({"paper": 4, "venue": 3}, 4, (x.keys(), edges.keys()), heads=2, rngs=rngs)
        module = jgs.linen.HGTConv(4, (list(x), list(edges)), heads=2)
    else:
        layer = jgs.nn.HeteroConv(
            {HOSTS: jgs.nn.SAGEConv((3, 4), 4, rngs=rngs), CITES: jgs.nn.GATConv(4, 4, rngs=rngs)}
        )
        module = jgs.linen.HeteroConv({CITES: jgs.linen.GATConv(4), HOSTS: jgs.linen.SAGEConv(4)})
    variables = {"params": nnx.to_pure_dict(nnx.state(layer, nnx.Param))}
    [(sample, rows)] = jgs.loader.NeighborLoader(edges, {"paper": [5, 2]}, [-1, -1], 2, node_fields=x)
    created = jax.eval_shape(module.init, jax.random.key(0), rows, sample.blocks[0])
    assert jax.tree.map(jnp.shape, created) == jax.tree.map(jnp.shape, variables)

    @jax.jit
    def both(x, graphs, rows, blocks):
        for block in blocks:
            x, rows = layer(x, graphs), module.apply(variables, rows, block)
        return x["paper"], rows["paper"]

    whole, sampled = jax.device_get(both(x, on_host(edges), rows, sample.blocks))
    assert_allclose(sampled, whole[[5, 2]], atol=1e-5)


@pytest.mark.slow
def test_hgt_ignores_padding_and_rounds_a_half_type_once():
    edges = {relation: EDGES[relation] for relation in (HOSTS, WRITES)}
    layer = jgs.nn.HGTConv(WIDTHS, 4, (list(COUNTS), list(edges)), 2, rngs=nnx.Rngs(0))
    expected = layer(X, edges)["paper"]
    layer.dtype, layer.method = jnp.float16, "scatter"
    # Author 9 is out of range, and must not be taken for the first source of the next relation.
    out = layer(X, edges | {WRITES: np.hstack([edges[WRITES], [[9, -1], [0, 1]]])})["paper"]
    assert out.dtype == jnp.float16
    assert_allclose(out, expected, 2**-10, 1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["HGTConv", "HeteroConv"])
def test_the_program_grows_no_faster_than_the_relations(name):
    def lines(count):
        relations = [("ab"[i % 2], str(i), "a") for i in range(count)]
        graphs = on_host(dict.fromkeys(relations, EDGES[CITES]), {"a": 12, "b": 12})
        module = jgs.linen.HGTConv(4, (["a", "b"], relations), 2)
        if name == "HeteroConv":
            module = jgs.linen.HeteroConv({relation: jgs.linen.SAGEConv(4) for relation in relations})
        arguments = dict.fromkeys("ab", X["paper"]), graphs
        variables = jax.eval_shape(module.init, jax.random.key(0), *arguments)
        return jax.jit(module.apply).lower(variables, *arguments).as_text().count("\n")

    assert lines(50) <= 10 * lines(5)


@pytest.mark.slow
def test_a_graph_that_gives_nan_does_so_in_hgt():
    layer = jgs.nn.HGTConv(WIDTHS, 4, (list(COUNTS), [WRITES, CITES]), rngs=nnx.Rngs(0))
    run = jax.jit(lambda ends: layer(X, {WRITES: EDGES[WRITES], CITES: jgs.prepare(ends, 12, sorted=True)}))
    assert np.isnan(run(EDGES[CITES])["paper"]).all()
    assert np.isfinite(run(np.sort(EDGES[CITES]))["paper"]).all()


def test_refusals_name_the_type():
    rngs, graphs = nnx.Rngs(0), on_host(EDGES)
    hgt, hetero = nnx.eval_shape(lambda: (build("HGTConv"), build("sum")))
    plain = jgs.nn.HeteroConv({CITES: lambda x, _: x, WRITES: lambda x, _: x[0]})
    unknown = {("paper", "likes", "paper"): EDGES[CITES]}
    for message, call in {
        "graphs has the unknown type.*likes": lambda layer: layer(X, unknown),
        "x lacks the type 'author'": lambda layer: layer({"paper": X["paper"]}, {WRITES: graphs[WRITES]}),
        "x must be a dictionary": lambda layer: layer(X["paper"], graphs),
        r"x\['paper'\] must have shape": lambda layer: layer(X | {"paper": X["paper"][0]}, graphs),
        "hosts.*'paper' has 5 destinations": lambda layer: layer(
            X | {"paper": X["paper"][:5]}, {HOSTS: graphs[HOSTS]}
        ),
        "hosts.*have 2 sources": lambda layer: layer(X | {"venue": X["venue"][:2]}, {HOSTS: graphs[HOSTS]}),
        "venue.*features": lambda layer: layer(X | {"venue": X["venue"][:, :2]}, {HOSTS: graphs[HOSTS]}),
    }.items():
        for layer in (hgt, hetero):
            with pytest.raises((TypeError, ValueError), match=message):
                nnx.eval_shape(call, layer)
    for message, call in {
        "edge_attr has the unknown type.*likes": lambda: plain(X, {}, edge_attr=unknown),
        "one shape.*writes": lambda: plain(X, {each: EDGES[each] for each in (CITES, WRITES)}),
        "writes.*adds self-loops": lambda: jgs.linen.HeteroConv({WRITES: jgs.linen.GATConv(4)}),
        "reviews.*adds self-loops": lambda: jgs.linen.HeteroConv({REVIEWS: jgs.linen.GCNConv(4)}),
        "both called a__b__c__d": lambda: jgs.nn.HeteroConv(
            {("a", "b__c", "d"): abs, ("a__b", "c", "d"): abs}
        ),
        "Unknown aggr 'prod'": lambda: jgs.nn.HeteroConv({}, "prod"),
        "x has the unknown type 'topic'": lambda: hgt(X | {"topic": X["paper"]}, graphs),
        "metadata lacks the type 'author'": lambda: jgs.linen.HGTConv(4, (["paper"], [WRITES])),
        "in_features lacks the type 'author'": lambda: jgs.nn.HGTConv({"paper": 4}, 4, METADATA, rngs=rngs),
        "heads=3 must divide": lambda: jgs.linen.HGTConv(4, METADATA, 3),
        "writes.*lacks lin_src": lambda: jgs.nn.load_pyg_state(hetero, {}),
    }.items():
        with pytest.raises((TypeError, ValueError), match=message):
            call()
