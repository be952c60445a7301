"""The parameter trees, which checkpoints store and which therefore never change."""

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest
from flax import nnx
from layer_cases import EDGES, FURTHER, GATV2, GCN, GIN, MAIN, by_path, numpy_init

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
    "GINEConv": {
        "epsilon": (),
        "edge/kernel": (2, 4),
        "edge/bias": (4,),
        "nn/kernel": (4, 3),
        "nn/bias": (3,),
    },
    "ResGatedGraphConv": {
        "key/kernel": (4, 3),
        "key/bias": (3,),
        "query/kernel": (6, 3),
        "query/bias": (3,),
        "value/kernel": (6, 3),
        "value/bias": (3,),
        "root/kernel": (2, 3),
        "bias": (3,),
    },
    "EdgeConv": {"nn/kernel": (8, 3), "nn/bias": (3,)},
    "PNAConv": {
        "edge/kernel": (2, 4),
        "edge/bias": (4,),
        "pre_0/kernel": (2, 12, 4),
        "pre_0/bias": (2, 4),
        "pre_1/kernel": (2, 4, 4),
        "pre_1/bias": (2, 4),
        "post_0/kernel": (2, 20, 3),
        "post_0/bias": (2, 3),
        "output/kernel": (6, 6),
        "output/bias": (6,),
        "avg_deg_lin": (),
        "avg_deg_log": (),
    },
    "RGCNConv": {"kernel": (2, 4, 3), "coefficients": (3, 2), "root/kernel": (2, 3), "bias": (3,)},
    "GraphNorm": {"scale": (4,), "bias": (4,), "mean_scale": (4,)},
}


def shapes(tree):
    return {path: leaf.shape for path, leaf in by_path(tree).items()}


@pytest.mark.parametrize("case", MAIN + FURTHER, ids=str)
def test_trees(case):
    assert shapes(nnx.state(case.nnx_layer())) == TREES[case.kind]
    arguments = case.arguments(case.inputs(), EDGES)
    variables = jax.eval_shape(lambda key: case.linen_layer().init(key, *arguments), jax.random.key(0))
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


def test_an_activation_option_may_be_an_array():
    def result(slope):
        options = {"pre_layers": 2, "act": "leaky_relu", "act_kwargs": {"negative_slope": slope}}
        layer = jgs.nn.PNAConv(2, 2, ["sum"], ["identity"], [0, 1], **options, rngs=nnx.Rngs(0))
        return layer(np.array([[1.0, -2.0], [-1.0, 2.0]]), np.array([[0, 1], [0, 1]]))

    np.testing.assert_array_equal(result(np.array(0.5)), result(0.5))
    assert not np.allclose(result(0.5), result(0.0))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("dtype", [np.float64, np.int64])
def test_numpy_features_of_64_bits_give_no_warning(dtype):
    layer = jgs.nn.GCNConv(2, 2, rngs=nnx.Rngs(0))
    assert layer(np.ones((2, 2), dtype), np.array([[0], [1]])).dtype == np.float32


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


GCN_STATE = {"lin.weight": np.arange(12).reshape(3, 4), "bias": np.ones(3)}


def test_a_loaded_state_takes_the_type_of_the_layer():
    layer = GCN.nnx_layer(param_dtype=jnp.bfloat16)
    jgs.nn.load_pyg_state(layer, GCN_STATE)
    assert layer.kernel.dtype == jnp.bfloat16
    np.testing.assert_array_equal(np.float32(layer.kernel[...]), GCN_STATE["lin.weight"].T)


@pytest.mark.parametrize(
    ("state", "message"),
    [
        ({"lin.weight": GCN_STATE["lin.weight"]}, "lacks bias"),
        (GCN_STATE | {"bias": np.ones(4)}, r"bias has shape \(4,\), but the layer needs \(3,\)"),
        (GCN_STATE | {"res.weight": np.ones(3)}, "no parameter for res.weight"),
    ],
)
def test_a_state_that_does_not_fit_changes_nothing(state, message):
    layer = GCN.nnx_layer()
    with pytest.raises(ValueError, match=message):
        jgs.nn.load_pyg_state(layer, state)
    np.testing.assert_array_equal(layer.kernel[...], GCN.parameters()["kernel"])


def test_a_state_with_other_constants_or_modules_is_refused():
    with pytest.raises(ValueError, match="does not agree with the layer's eps"):
        jgs.nn.load_pyg_state(jgs.nn.GINConv(nnx.relu), {"eps": np.float32([0.5])})
    state = {"eps": np.zeros(1), "nn.0.weight": np.ones((3, 4)), "nn.2.weight": np.ones((3, 3))}
    with pytest.raises(ValueError, match=r"those in state_dict are nn\.0, nn\.2"):
        jgs.nn.load_pyg_state(GIN.nnx_layer(), state)
    with pytest.raises(TypeError, match="layer by layer"):
        jgs.nn.load_pyg_state(nnx.Sequential(GCN.nnx_layer()), GCN_STATE)
