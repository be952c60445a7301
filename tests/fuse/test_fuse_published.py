"""Other people's models, unmodified, have the same loss and gradients under `fuse`.

A model is skipped if its library is missing. `pip install e3nn-jax==0.21.0 jax-md==0.2.29` gets them all.
"""

import jax
import numpy as np
import pytest
from fuse_support import assert_close

import jgs
from bench import published

SMALL = {"size": 64, "width": 16, "layers": 2}


def case(library, build, kernel, *marks, **options):
    name = options.get("name", build.__name__)
    return pytest.param(library, build, kernel, SMALL | options, id=name, marks=marks)


@pytest.mark.parametrize(
    "library, build, kernel, options",
    [
        case("jraph", published.graph_network, "segment_reduce", size=256),
        case("jraph", published.interaction_network, "segment_reduce", size=256),
        case("jraphx", published.jraphx_layers, "gather_segment_reduce", name="GCNConv"),
        case("jraphx", published.jraphx_layers, "gather_segment_reduce", name="SAGEConv"),
        case("jraphx", published.jraphx_layers, "gather_segment_reduce", name="GINConv"),
        case("jraphx", published.jraphx_layers, "gather_segment_reduce", name="GATConv"),
        case("jraphx", published.jraphx_layers, "propagate", name="GATv2Conv"),
        case("jraphx", published.jraphx_layers, "propagate", name="TransformerConv"),
        case("jraphx", published.jraphx_layers, "segment_reduce", name="EdgeConv"),
        case("scipy", published.painn, "propagate"),
        case("e3nn_jax", published.e3nn_convolution, "propagate"),
        case("jax_md", published.nequip, "propagate", width=32, layers=3),
    ],
)
def test_a_training_step(library, build, kernel, options):
    pytest.importorskip("jax_md", reason="These tests are slow, and run only where all the libraries are.")
    pytest.importorskip(library)
    found = set()

    def fuse(model):
        def fused(*args):
            found.update(site.kernel for site in jgs.fusion_report(model, *args).fused)
            return jgs.fuse(model)(*args)

        return fused

    def loss_and_gradients(wrap):
        step, args = build(wrap=wrap, **options)
        loss, gradients, _ = jax.jit(step)(*args)
        return loss, np.concatenate([np.ravel(each) for each in jax.tree.leaves(gradients)])

    with jax.default_matmul_precision("highest"):
        expected = loss_and_gradients(lambda model: model)
        assert np.isfinite(expected[1]).all() and expected[1].any()
        assert_close(loss_and_gradients(fuse), expected, 2e-4, least=0)
    assert kernel in found
