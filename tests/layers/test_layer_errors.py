"""Bad options and inputs are refused, with the cause."""

import inspect

import jax
import layer_cases
import numpy as np
import pytest
from flax import errors, nnx, traverse_util
from layer_cases import FURTHER, MAIN, numpy_init

import jgs
from jgs import linen, nn

X, EDGES = np.ones((3, 4), np.float32), np.array([[0, 1], [1, 2]], np.int32)


def build(kind, in_features=4, **options):
    return kind(in_features, 2, kernel_init=numpy_init(0), rngs=nnx.Rngs(0), **options)


def pna(**options):
    return build(nn.PNAConv, **{"aggregators": ["max"], "scalers": ["linear"], "deg": [1, 2]} | options)


def with_method(layer, method):
    layer.set_attributes(method=method)
    return layer


REFUSALS = {
    "Unknown method 'atomic'": lambda: build(nn.GCNConv, method="atomic"),
    "Unknown method 'later'": lambda: with_method(build(nn.GCNConv), "later")(X, EDGES),
    "Unknown backend 'gpu'": lambda: linen.GCNConv(2, backend="gpu"),
    "no scatter kernels. Use method='segment'": lambda: build(nn.GATConv, method="scatter", backend="cpu"),
    "Unknown aggr 'lstm'": lambda: build(nn.SAGEConv, aggr="lstm"),
    "Unknown fill_value 'mul'": lambda: build(nn.GATConv, fill_value="mul"),
    "needs normalize=True": lambda: build(nn.GCNConv, add_self_loops=True, normalize=False),
    "heads must be at least 1": lambda: build(nn.GATConv, heads=0),
    "dropout must be between 0 and 1": lambda: build(nn.TransformerConv, dropout=1.5),
    "alpha must be between 0 and 1": lambda: nn.APPNP(2, 10),
    "K must be an integer": lambda: nn.APPNP(0.1, 1),
    "dtype must be a floating type": lambda: build(nn.GCNConv, dtype=np.int32),
    "in_features must be at least 0": lambda: build(nn.SAGEConv, -1),
    "in_features must be an integer": lambda: build(nn.GCNConv, (4, 4)),
    "share_weights=True needs one width": lambda: build(nn.GATv2Conv, (4, 3), share_weights=True),
    "rngs must be an nnx.Rngs": lambda: nn.GCNConv(4, 2, rngs=0),
    "nn must be a module or a function": lambda: nn.GINConv(4),
    "leave in_features out": lambda: linen.GCNConv(4, 2),
    "Dropout needs random keys": lambda: nn.APPNP(2, 0.1, dropout=0.5)(X, EDGES),
    "deterministic": lambda: linen.APPNP(2, 0.1, dropout=0.5).apply({}, X, EDGES),
    "Use jax.vmap for a batch": lambda: build(nn.GCNConv)(X[None], EDGES),
    r"Pass x\[:, None\]": lambda: nn.APPNP(2, 0.1)(X[0], EDGES),
    "must be real": lambda: nn.APPNP(2, 0.1)(X * 1j, EDGES),
    "x has 4 features, but .* in_features=5": lambda: build(nn.GCNConv, 5)(X, EDGES),
    r"in_features=\(4, 3\)": lambda: build(nn.SAGEConv, (4, 3))(X, EDGES),
    "takes no bipartite input": lambda: build(nn.GCNConv)((X, X), EDGES),
    "got 3 items": lambda: build(nn.SAGEConv)((X, X, X), EDGES),
    "number of destinations is unknown": lambda: build(nn.SAGEConv)((X, None), EDGES),
    "needs the features of the destinations": lambda: build(nn.GATv2Conv)((X, None), EDGES),
    "Project them to one width": lambda: nn.GINConv(nnx.relu)((X, X[:, :1]), EDGES),
    "matching num_nodes": lambda: build(nn.SAGEConv)(X, jgs.prepare(EDGES, 4)),
    "x must be a pair": lambda: build(nn.SAGEConv)(X, jgs.prepare(EDGES, (3, 4))),
    "GCNConv takes no bipartite graph, such as a sampled block. Use .* SAGEConv": lambda: build(nn.GCNConv)(
        X, jgs.prepare(EDGES, (3, 4))
    ),
    "in the order of sample.blocks": lambda: build(nn.SAGEConv)((X, X), jgs.prepare(EDGES, (4, 3))),
    r"edge_weight must have shape \(2,\)": lambda: build(nn.GCNConv)(X, EDGES, X[:2]),
    "has no edge_dim": lambda: build(nn.GATConv)(X, EDGES, X[:2]),
    "needs edge_attr": lambda: build(nn.GATConv, edge_dim=4)(X, EDGES),
    "edge_attr must have shape": lambda: build(nn.TransformerConv, edge_dim=4)(X, EDGES, X),
    "GINEConv needs edge_attr": lambda: nn.GINEConv(nnx.relu)(X, EDGES),
    "Pass edge_dim=3": lambda: nn.GINEConv(nnx.relu)(X, EDGES, X[:2, :3]),
    "Pass in_features": lambda: nn.GINEConv(nnx.relu, edge_dim=2, rngs=nnx.Rngs(0)),
    "rngs must be an nnx.Rngs, .* got None": lambda: nn.GINEConv(nnx.relu, edge_dim=2, in_features=4),
    r"mask must be boolean and have shape \(3,\)": lambda: nn.GINConv(nnx.relu)(X, EDGES, mask=X[:, 0]),
    "an entry for each edge": lambda: nn.EdgeConv(nnx.relu)(X, EDGES, mask=X[:, 0] > 0),
    "Unknown act 'step'": lambda: build(nn.ResGatedGraphConv, act="step"),
    "aggregators must be a list": lambda: pna(aggregators="mean"),
    "scalers must be a list": lambda: pna(scalers=["log"]),
    "deg must be a histogram": lambda: pna(deg=[5]),
    "multiple of towers=4": lambda: pna(towers=4),
    "cannot divide 3 features": lambda: pna(in_features=3, towers=2, divide_input=True),
    "Pass only one": lambda: build(nn.RGCNConv, num_relations=2, num_bases=1, num_blocks=1),
    "must divide both widths": lambda: build(nn.RGCNConv, num_relations=2, num_blocks=4),
    r"edge_type must have shape \(2,\)": lambda: build(nn.RGCNConv, num_relations=2)(X, EDGES, [0]),
    "edge_type is 2 at edge 1": lambda: build(nn.RGCNConv, num_relations=2)(X, EDGES, [0, 2]),
    "edge_type is -1 at edge 0": lambda: build(nn.RGCNConv, num_relations=2)(X, EDGES, [-1, 0]),
    "edge_type .*integer": lambda: build(nn.RGCNConv, num_relations=2)(X, EDGES, X[0, :2]),
    "eps is 4. Linen reads": lambda: linen.GraphNorm(4),
    "eps must not be negative": lambda: nn.GraphNorm(4, -1.0),
    "sorted": lambda: nn.global_sum_pool(X, np.int32([1, 0, 1]), sorted=True),
    "Pass size": lambda: jax.jit(nn.global_max_pool)(X, np.zeros(3, np.int32)),
    "one graph for each node": lambda: nn.global_sum_pool(X, np.zeros(2, np.int32)),
    r"\[nodes\] or \[nodes, features\]": lambda: nn.global_sum_pool(X[None], None),
}


@pytest.mark.parametrize("message", REFUSALS)
def test_refusal(message):
    with pytest.raises((ValueError, TypeError), match=message):
        jax.eval_shape(REFUSALS[message])


@pytest.mark.parametrize("case", [case for case in MAIN + FURTHER if case.kind != "APPNP"], ids=str)
@pytest.mark.slow
def test_a_parameter_of_the_wrong_shape_is_named(case):
    structure, module, parameters = nnx.graphdef(case.nnx_layer()), case.linen_layer(), case.parameters()
    arguments = case.arguments(case.inputs(), layer_cases.EDGES)
    for path in (path for path in parameters if not path.startswith("nn/")):
        value = parameters[path]
        for wrong in [value[None], value[..., :1]] if value.ndim and value.shape[-1] > 1 else [value[None]]:
            tree = traverse_util.unflatten_dict(parameters | {path: wrong}, sep="/")
            with pytest.raises(ValueError, match=f"parameter {path} must have shape"):
                nnx.merge(structure, tree)(*arguments)
            with pytest.raises(errors.ScopeParamShapeError, match=f'"{path.split("/")[-1]}"'):
                module.apply({"params": tree}, *arguments)


@pytest.mark.parametrize("layer", [build(nn.GCNConv), nn.APPNP(1, 0.1)], ids=["GCNConv", "APPNP"])
def test_a_negative_degree_is_refused(layer):
    graph, weight = jgs.prepare(EDGES, 3), np.float32([1, -2.5])
    for call in (
        lambda: layer(X, EDGES, weight),
        lambda: jax.eval_shape(lambda x: layer(x, graph, weight), X),
    ):
        with pytest.raises(ValueError, match=r"node 2 a degree of -1\.5"):
            call()
    assert np.isfinite(layer(X, EDGES, np.float32([-0.5, -1]))).all()
    assert np.isnan(jax.jit(layer.__call__)(X, EDGES, weight)[2]).all()


def test_padding_and_replaced_loops_add_nothing_to_a_degree():
    layer, edges = nn.APPNP(1, 0.1), np.int32([[1, 1, -1, 3], [1, 1, 1, 1]])
    assert np.isfinite(layer(X, edges, np.float32([-5, 2, -5, -5]))).all()
    with pytest.raises(ValueError, match="node 1 a degree of -1,"):
        layer(X, edges, np.float32([5, -1, 5, 5]))


def test_weights_that_are_not_normalised_may_be_negative():
    out = nn.APPNP(1, 0.0, normalize=False)(X, EDGES, np.float32([1, -2.5]))
    assert out[:, 0].tolist() == [0, 1, -2.5]


@pytest.mark.parametrize(
    ("module", "first"), [("nn", "in_features, out_features"), ("linen", "out_features")]
)
def test_help_shows_a_layers_own_arguments_first(module, first):
    text = str(inspect.signature(getattr(jgs, module).GCNConv))
    assert text.startswith(f"({first}, *, add_self_loops=None,") and "kernel_init=glorot_uniform()," in text
