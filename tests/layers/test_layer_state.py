"""The parameter trees, which checkpoints store and which therefore never change."""

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest
from flax import nnx
from layer_cases import EDGES, GATV2, MAIN, by_path, numpy_init

import jgs

TREES = {
    "GCNConv": {"kernel": (4, 3), "bias": (3,)},
    "SAGEConv": {
        "neighbors/kernel": (4, 3),
        "root/kernel": (2, 3),
        "projection/kernel": (4, 4),
        "projection/bias": (4,),
        "bias": (3,),
    },
    "GINConv": {"epsilon": (), "nn/kernel": (4, 3), "nn/bias": (3,)},
    "GATConv": {
        "source/kernel": (4, 6),
        "destination/kernel": (2, 6),
        "att_src": (2, 3),
        "att_dst": (2, 3),
        "att_edge": (2, 3),
        "edge/kernel": (2, 6),
        "skip/kernel": (2, 6),
        "bias": (6,),
    },
    "GATv2Conv": {
        "source/kernel": (4, 6),
        "source/bias": (6,),
        "destination/kernel": (4, 6),
        "destination/bias": (6,),
        "att": (2, 3),
        "edge/kernel": (2, 6),
        "skip/kernel": (4, 6),
        "bias": (6,),
    },
    "TransformerConv": {
        "query/kernel": (2, 6),
        "query/bias": (6,),
        "key/kernel": (4, 6),
        "key/bias": (6,),
        "value/kernel": (4, 6),
        "value/bias": (6,),
        "edge/kernel": (2, 6),
        "root/kernel": (2, 6),
        "root/bias": (6,),
        "gate/kernel": (18, 1),
    },
    "APPNP": {},
}


def shapes(tree):
    return {path: leaf.shape for path, leaf in by_path(tree).items()}


@pytest.mark.parametrize("case", MAIN, ids=str)
def test_trees(case):
    assert shapes(nnx.state(case.nnx_layer())) == TREES[case.kind]
    arguments = case.arguments(case.inputs(), EDGES)
    variables = jax.eval_shape(case.linen_layer().init, jax.random.key(0), *arguments)
    assert shapes(variables) == {f"params/{path}": shape for path, shape in TREES[case.kind].items()}


def test_dropout_adds_only_its_random_stream():
    stream = {"edge_dropout/rngs/key": (), "edge_dropout/rngs/count": ()}
    assert shapes(nnx.state(GATV2.nnx_layer(dropout=0.5))) == TREES["GATv2Conv"] | stream


def test_initial_values():
    layer = jgs.nn.SAGEConv(30, 30, param_dtype=jnp.bfloat16, rngs=nnx.Rngs(0))
    values = by_path(nnx.state(layer))
    assert all(value.dtype == jnp.bfloat16 for value in values.values())
    root, neighbors, bias = (np.float32(values[path]) for path in ("root/kernel", "neighbors/kernel", "bias"))
    assert not np.array_equal(root, neighbors) and not bias.any()
    assert np.abs(root).max() == pytest.approx((6 / 60) ** 0.5, rel=0.02)  # Glorot's limit
    assert jgs.nn.GINConv(nnx.relu, eps=0.5, train_eps=True).epsilon[...] == 0.5


def test_equal_layers_share_a_compilation():
    first, second = (jgs.nn.GCNConv(4, 3, kernel_init=numpy_init(0), rngs=nnx.Rngs(0)) for _ in range(2))
    assert nnx.graphdef(first) == nnx.graphdef(second)


def test_orbax_restores(tmp_path):
    layer = GATV2.nnx_layer(dropout=0.5)
    structure, abstract = nnx.split(
        nnx.eval_shape(lambda: jgs.nn.GATv2Conv(4, 3, **GATV2.options, dropout=0.5, rngs=nnx.Rngs(1)))
    )
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "layer", nnx.state(layer))
        checkpointer.wait_until_finished()
        restored = nnx.merge(structure, checkpointer.restore(tmp_path / "layer", abstract))
    call = nnx.jit(lambda layer: layer(*GATV2.arguments(GATV2.inputs(), EDGES)))
    np.testing.assert_array_equal(call(restored), call(layer))  # with the same dropout, too


def test_dropout_can_be_changed_after_building():
    arguments = GATV2.arguments(GATV2.inputs(), EDGES)
    layer, plain = GATV2.nnx_layer(dropout=0.5), GATV2.nnx_layer()
    assert not np.allclose(layer(*arguments), plain(*arguments))
    layer.dropout = 0.0
    np.testing.assert_array_equal(layer(*arguments), plain(*arguments))
    with pytest.raises(ValueError, match="dropout"):
        layer.dropout = 1.5
