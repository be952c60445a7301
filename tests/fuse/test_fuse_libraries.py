"""Unmodified jraph and jraphx models under `fuse`."""

import jax
import jax.numpy as jnp
import jraph
import numpy as np
import optax
import pytest
from flax import nnx
from fuse_support import EDGES, NODES, RECEIVERS, SENDERS, WIDTH, X, assert_close, kernels, layer, normal
from jraphx.nn.conv import GCNConv, SAGEConv

import jgs

ENDS = np.stack([SENDERS, RECEIVERS])


def graph(x, ends, edges=None, globals_=None):
    sizes = {"n_node": jnp.array([NODES - 5, 5]), "n_edge": jnp.array([EDGES - 9, 9])}
    return jraph.GraphsTuple(
        nodes=x, edges=edges, senders=ends[0], receivers=ends[1], globals=globals_, **sizes
    )


def graph_convolution():
    def model(kernels, x, ends):
        for kernel in kernels:
            convolve = jraph.GraphConvolution(lambda x, kernel=kernel: x @ kernel, add_self_edges=True)
            x = jnp.tanh(convolve(graph(x, ends)).nodes)
        return x

    return model, list(normal(7, 2, WIDTH, WIDTH) / 4)


def graph_network():
    def model(kernels, x, ends):
        updates = [jraph.concatenated_args(lambda x, k=k: jnp.tanh(x @ k[: x.shape[1]])) for k in kernels]
        out = jraph.GraphNetwork(*updates)(graph(x, ends, normal(8, EDGES, WIDTH), normal(9, 2, WIDTH)))
        return out.nodes, out.edges, out.globals

    return model, list(normal(7, 3, 4 * WIDTH, WIDTH) / 8)


def stack_of(convolution, **options):
    def model(layers, x, ends):
        for each in layers:
            x = jnp.tanh(each(x, ends))
        return x

    return lambda: (model, [convolution(WIDTH, WIDTH, rngs=nnx.Rngs(seed), **options) for seed in range(2)])


@pytest.mark.parametrize(
    "build, expected, sorts",
    [
        (graph_convolution, {"gather_segment_reduce"}, 2),
        (graph_network, {"gather", "propagate", "segment_reduce"}, None),
        (stack_of(GCNConv), {"gather_segment_reduce"}, 2),
        (stack_of(SAGEConv), {"gather_segment_reduce"}, 2),
        (stack_of(SAGEConv, aggr="max"), {"gather_segment_reduce"}, None),
    ],
    ids=["GraphConvolution", "GraphNetwork", "GCNConv", "SAGEConv", "SAGEConv max"],
)
def test_same_outputs_and_gradients(build, expected, sorts):
    model, parameters = build()
    args = parameters, X, ENDS

    def loss(*args):
        out = model(*args)
        return sum(jnp.sin(leaf).sum() for leaf in jax.tree.leaves(out)), out

    def gradient(fn):
        return jax.grad(fn, (0, 1), has_aux=True)

    assert set(kernels(loss, *args)) == expected
    original = jax.jit(gradient(loss))(*args)
    for fused in map(jax.jit, (gradient(jgs.fuse(loss)), jgs.fuse(gradient(loss)))):
        assert_close(fused(*args), original)
        report = jgs.hlo.inspect(fused, *args)
        assert report.kernels
        if sorts is not None:  # the layers share one sort in each direction, and no rows are scattered
            assert len(report.sorts) == sorts
            assert not [scatter for scatter in report.scatters if WIDTH in scatter.shape]


def test_a_training_step_still_updates_its_modules_in_place():
    def step(model, optimizer, x):
        gradients = nnx.grad(lambda model: (layer(model(x)) ** 2).sum())(model)
        optimizer.update(model, gradients)

    def train(step):
        rngs = nnx.Rngs(0)
        tied = nnx.Linear(WIDTH, WIDTH, rngs=rngs)
        model = nnx.Sequential(tied, nnx.Dropout(0.5, rngs=rngs), tied)
        optimizer = nnx.Optimizer(model, optax.sgd(1e-3), wrt=nnx.Param)
        for _ in range(2):
            step(model, optimizer, X)
        assert optimizer.step[...] == 2
        return nnx.state(model, nnx.Param)

    original = train(nnx.jit(step))
    assert_close(train(nnx.jit(jgs.fuse(step))), original)
    assert_close(train(jgs.fuse(nnx.jit(step))), original)


def test_new_variables_are_refused_rather_than_lost():
    with pytest.raises(ValueError, match="adds or removes Flax variables"):
        jgs.fuse(lambda model: setattr(model, "seen", nnx.Intermediate(1)))(nnx.Dropout(0.5))
