"""With the same weights, outputs and gradients are those of PyTorch Geometric."""

import jax
import numpy as np
import pytest
from layer_cases import CASES, EDGES, SOURCES

import jgs

pyg = pytest.importorskip("torch_geometric.nn", reason="PyTorch Geometric is not installed")
torch = pytest.importorskip("torch")

# From the first part of a path in jgs to PyG's name, where they differ.
_COMMON = {"edge": "lin_edge", "skip": "res"}
NAMES = {
    "GCNConv": {"kernel": "lin.weight"},
    "SAGEConv": {"neighbors": "lin_l", "bias": "lin_l.bias", "root": "lin_r", "projection": "lin"},
    "GINConv": {"epsilon": "eps"},
    "GATConv": {"source": "lin_src", "destination": "lin_dst", **_COMMON},
    "GATv2Conv": {"source": "lin_l", "destination": "lin_r", **_COMMON},
    "TransformerConv": {name: f"lin_{name}" for name in ("query", "key", "value", "edge")}
    | {"root": "lin_skip", "gate": "lin_beta"},
}


def pyg_layer(case):
    build = getattr(pyg, case.kind)
    if case.kind == "APPNP":
        return build(**case.options)
    if case.kind == "GINConv":
        return build(torch.nn.Linear(case.in_features, case.out_features), **case.options)
    return build(case.in_features, case.out_features, bias=case.use_bias, **case.options)


def pyg_parameter(layer, case, path):
    first, *rest = path.split("/")
    shared = case.kind == "GATConv" and first == "source" and isinstance(case.in_features, int)
    name = ".".join(["lin" if shared else NAMES[case.kind].get(first, first), *rest])
    return layer.get_parameter(name.replace("kernel", "weight"))


def as_in_jgs(tensor, path, shape):
    return tensor.T if path.endswith("kernel") else tensor.view(shape)


def assert_close(ours, theirs, name):
    np.testing.assert_allclose(ours, theirs.detach().numpy(), rtol=1e-4, atol=1e-4, err_msg=name)


@pytest.mark.parametrize("case", CASES, ids=str)
def test_layer(case):
    layer = pyg_layer(case)
    with torch.no_grad():
        for path, value in case.parameters().items():
            as_in_jgs(pyg_parameter(layer, case, path), path, value.shape).copy_(torch.tensor(value))

    exists = case.exists
    leaves = {name: torch.tensor(array, requires_grad=True) for name, array in case.inputs().items()}
    inputs = dict(leaves)
    if "edge_data" in leaves:
        inputs["edge_data"] = leaves["edge_data"][exists]
    elif case.options.get("improved"):  # which PyG ignores without weights
        inputs["edge_data"] = torch.ones(exists.sum())
    size = {"size": (SOURCES, case.count)} if case.nodes == "sources" else {}
    expected = layer(*case.arguments(inputs, torch.tensor(EDGES[:, exists]).long()), **size)
    expected.backward(torch.tensor(case.cotangent()))

    out, by_parameter, by_input = case.run()
    assert_close(out, expected, "output")
    for path, gradient in by_parameter.items():
        parameter = pyg_parameter(layer, case, path)
        theirs = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
        assert_close(gradient, as_in_jgs(theirs, path, gradient.shape), path)
    if case.weighted and case.options.get("add_self_loops", True):
        # Edge 3 is a loop that a later one replaces. PyG gives it a gradient, though it has no effect.
        leaves["edge_data"].grad[3] = 0
    for name, gradient in by_input.items():
        assert_close(gradient, leaves[name].grad, name)


@pytest.mark.parametrize("name", ["global_add_pool", "global_mean_pool", "global_max_pool"])
def test_pool(name):
    x, batch = np.random.default_rng(0).normal(size=(5, 2)).astype(np.float32), np.array([0, 0, 2, 2, 2])
    assert_close(
        getattr(jgs.nn, name)(x, batch, 4), getattr(pyg, name)(torch.tensor(x), torch.tensor(batch), 4), name
    )


def test_only_pyg_halves_the_gradient_of_a_maximum_of_zero():
    x, batch = np.float32([[0], [-1]]), np.array([0, 0])
    leaf = torch.tensor(x, requires_grad=True)
    pyg.global_max_pool(leaf, torch.tensor(batch)).backward()
    assert leaf.grad.tolist() == [[0.5], [0]]
    assert jax.grad(lambda x: jgs.nn.global_max_pool(x, batch).sum())(x).tolist() == [[1], [0]]
