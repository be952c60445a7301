"""Bad options and inputs are refused, with the cause."""

import jax
import numpy as np
import pytest
from flax import nnx
from layer_cases import numpy_init

import jgs
from jgs import linen, nn

X, EDGES = np.ones((3, 4), np.float32), np.array([[0, 1], [1, 2]], np.int32)


def build(kind, in_features=4, **options):
    return kind(in_features, 2, kernel_init=numpy_init(0), rngs=nnx.Rngs(0), **options)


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
    "matching num_nodes": lambda: build(nn.SAGEConv)(X, jgs.prepare(EDGES, (3, 4))),
    r"edge_weight must have shape \(2,\)": lambda: build(nn.GCNConv)(X, EDGES, X[:2]),
    "has no edge_dim": lambda: build(nn.GATConv)(X, EDGES, X[:2]),
    "needs edge_attr": lambda: build(nn.GATConv, edge_dim=4)(X, EDGES),
    "edge_attr must have shape": lambda: build(nn.TransformerConv, edge_dim=4)(X, EDGES, X),
    "Pass size": lambda: jax.jit(nn.global_max_pool)(X, np.zeros(3, np.int32)),
    "one graph for each node": lambda: nn.global_sum_pool(X, np.zeros(2, np.int32)),
    r"\[nodes\] or \[nodes, features\]": lambda: nn.global_sum_pool(X[None], None),
}


@pytest.mark.parametrize("message", REFUSALS)
def test_refusal(message):
    with pytest.raises((ValueError, TypeError), match=message):
        jax.eval_shape(REFUSALS[message])
