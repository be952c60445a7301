"""Other people's models, unmodified, have the same loss and gradients under `fuse`.

These take minutes, and run only with `--exhaustive`. They need e3nn-jax and jax-md beside the `test` extra.
"""

import jax
import jax.numpy as jnp
import numpy as np
import programs
import pytest
from fuse_support import EDGES, NODES, RECEIVERS, SENDERS, WIDTH, X, assert_close, kernels, normal

import jgs
from bench import command, published, results

pytestmark = pytest.mark.exhaustive

# A kernel that must be among each model's.
KERNELS = dict.fromkeys(published.MODELS, "propagate") | {
    **dict.fromkeys(("graph_network", "interaction_network", "jraphx_edge"), "segment_reduce"),
    **dict.fromkeys(("jraphx_gcn", "jraphx_sage", "jraphx_gin", "jraphx_gat"), "gather_segment_reduce"),
    "jraphx_transformer": "edge_dot",
}


def small(name):
    for library in published.MODELS[name][1]:
        pytest.importorskip(library, exc_type=ImportError)
    size, width = (256, 64) if name.endswith("network") else (32, 32)
    return published.MODELS[name][0](size, width, layers=3 if name == "nequip" else 2)


@pytest.mark.parametrize("name", published.MODELS)
def test_a_training_step(name):
    model = small(name)
    fused = model._replace(apply=jgs.fuse(model.apply))
    assert KERNELS[name] in kernels(model.apply, model.parameters, *model.data)
    expected, found = (jax.jit(each.training_step)(*model.arguments)[:2] for each in (model, fused))
    assert np.isfinite(expected[1]).all() and expected[1].std() > 1e-5
    assert_close(found[0], expected[0], 2e-4, least=0)
    # Each parameter is compared by itself, so that a large gradient cannot hide a wrong one.
    starts = np.cumsum([leaf.size for leaf in jax.tree.leaves(model.parameters)])[:-1]
    gradients = (np.split(np.asarray(each[1]), starts) for each in (found, expected))
    assert_close(*gradients, 1e-3, least=1e-3 * float(abs(expected[1]).max()))


@programs.needs_pallas
@pytest.mark.parametrize("name", ["graph_network", "painn_training"])
def test_a_training_step_lowers_for_cuda(name):
    model = small(name)
    step = model._replace(apply=jgs.fuse(model.apply, backend="pallas")).training_step
    assert programs.count_kernels(programs.lowered_text(step, *model.arguments, platform="cuda"), "pallas")


def test_jraph_s_graph_convolutions_share_one_sort_for_each_direction():
    import jraph

    def loss(matrices, x, senders, receivers):
        graph = jraph.GraphsTuple(x, None, receivers, senders, None, jnp.array([NODES]), jnp.array([EDGES]))
        for matrix in matrices:
            graph = jraph.GraphConvolution(lambda x, matrix=matrix: x @ matrix, add_self_edges=True)(graph)
        return jnp.sin(graph.nodes).sum()

    args = normal(7, 2, WIDTH, WIDTH) / 4, X, SENDERS, RECEIVERS
    for fused in (jax.grad(jgs.fuse(loss)), jgs.fuse(jax.grad(loss))):
        assert_close(jax.jit(fused)(*args), jax.jit(jax.grad(loss))(*args))
        report = jgs.hlo.inspect(fused, *args)
        assert len(report.sorts) == 2 and not [each for each in report.scatters if WIDTH in each.shape]


def test_the_benchmark_runs_one_case_by_its_name(tmp_path):
    path = tmp_path / "results.json"
    assert command.main(["--suite", "published", "--only", "jraphx_gcn, 256", "--json", str(path)]) == 0
    [record] = results.read(path)["cases"]
    assert {each["name"] for each in results.timed(record) if each["peak_bytes"]} == {"jgs", "jax"}
