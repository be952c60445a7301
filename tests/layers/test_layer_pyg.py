"""With the weights that `load_pyg_state` copies, outputs and gradients are those of PyTorch Geometric."""

import inspect
import re
from pathlib import Path

import jax
import numpy as np
import pytest
from flax import nnx
from layer_cases import CASES, EDGES, FURTHER, SOURCES, VARIANTS, by_path, run_layer

import jgs

pyg = pytest.importorskip("torch_geometric.nn", reason="PyTorch Geometric is not installed")
torch = pytest.importorskip("torch")


def randomized(module):
    """No parameter is left at 0 or 1, where a mix-up of two would go unseen."""
    torch.manual_seed(0)
    for parameter in module.parameters():
        parameter.data += 0.3 * torch.rand_like(parameter)
    return module


def pyg_layer(case):
    torch.manual_seed(1)
    build, options = getattr(pyg, case.kind), dict(case.options)
    if case.kind == "APPNP":
        return build(**options)
    if case.kind == "GraphNorm":
        return build(case.in_features)
    if case.wrapped_width:
        return build(torch.nn.Linear(case.wrapped_width, case.out_features), **options)
    options |= {"deg": torch.tensor(options["deg"])} if case.kind == "PNAConv" else {"bias": case.use_bias}
    return build(case.in_features, case.out_features, **options)


def loaded(layer, state):
    jgs.nn.load_pyg_state(layer, state)
    return layer


def pyg_arguments(case, leaves):
    """PyG gets only the edges that exist."""
    inputs, exists = dict(leaves), case.exists
    if "edge_data" in leaves:
        inputs["edge_data"] = leaves["edge_data"][exists]
    elif case.options.get("improved"):  # which PyG ignores without weights
        inputs["edge_data"] = torch.ones(exists.sum())
    x, second, *rest = case.arguments(inputs, EDGES)
    if case.kind == "GraphNorm":
        return x, torch.tensor(second), *rest
    rest = [torch.tensor(rest[0][exists])] if case.kind == "RGCNConv" else rest
    return x, torch.tensor(EDGES[:, exists]).long(), *rest


def gradients_as_state(layer):
    def gradient(tensor):
        if not tensor.requires_grad:
            return tensor
        return torch.zeros_like(tensor) if tensor.grad is None else tensor.grad

    return {key: gradient(tensor) for key, tensor in layer.state_dict(keep_vars=True).items()}


def assert_close(ours, theirs, name):
    theirs = theirs.detach().numpy() if torch.is_tensor(theirs) else theirs
    np.testing.assert_allclose(ours, theirs, rtol=1e-4, atol=1e-4, err_msg=name)


@pytest.mark.parametrize("case", CASES + FURTHER + VARIANTS, ids=str)
def test_layer(case):
    theirs = randomized(pyg_layer(case))
    leaves = {name: torch.tensor(array, requires_grad=True) for name, array in case.inputs().items()}
    size = {"size": (SOURCES, case.count)} if case.nodes == "sources" else {}
    expected = theirs(*pyg_arguments(case, leaves), **size)
    expected.backward(torch.tensor(case.cotangent()))

    out, by_parameter, by_input = run_layer(case, loaded(case.nnx_layer(), theirs.state_dict()))
    assert_close(out, expected, "output")
    for path, gradient in by_path(nnx.state(loaded(case.nnx_layer(), gradients_as_state(theirs)))).items():
        assert_close(by_parameter[path], gradient, path)
    if case.weighted and case.options.get("add_self_loops", True):
        # Edge 3 is a loop that a later one replaces. PyG gives it a gradient, though it has no effect.
        leaves["edge_data"].grad[3] = 0
    for name, gradient in by_input.items():
        assert_close(gradient, leaves[name].grad, name)


@pytest.mark.parametrize("case", [case for case in CASES if "AT" in case.kind or "Tr" in case.kind], ids=str)
def test_attention_weights(case):
    theirs, inputs = randomized(pyg_layer(case)), case.inputs()
    size = {"size": (SOURCES, case.count)} if case.nodes == "sources" else {}
    arguments = pyg_arguments(case, jax.tree.map(torch.tensor, inputs))
    expected, (their_edges, their_weights) = theirs(*arguments, **size, return_attention_weights=True)

    layer, graph = loaded(case.nnx_layer(), theirs.state_dict()), jgs.prepare(EDGES, (SOURCES, case.count))
    out, (edges, weights) = layer(*case.arguments(inputs, graph), return_attention_weights=True)
    exists = (edges >= 0).all(0)
    assert_close(out, expected, "output")
    np.testing.assert_array_equal(edges[:, exists], their_edges)
    assert_close(weights[exists], their_weights, "weights")


@pytest.mark.parametrize("kind", ["GINConv", "EdgeConv"])
@pytest.mark.parametrize("container", ["Sequential", "MLP"])
def test_a_padded_batch_norm(kind, container):
    """A step of training, and then inference with the running statistics that were loaded."""
    width, rngs = 8 if kind == "EdgeConv" else 4, nnx.Rngs(0)
    parts = torch.nn.Linear(width, 5), torch.nn.BatchNorm1d(5), torch.nn.ReLU(), torch.nn.Linear(5, 3)
    network = pyg.MLP([width, 5, 3]) if container == "MLP" else torch.nn.Sequential(*parts)
    theirs = randomized(getattr(pyg, kind)(network))
    first, last = nnx.Linear(width, 5, rngs=rngs), nnx.Linear(5, 3, rngs=rngs)
    ours = getattr(jgs.nn, kind)(nnx.Sequential(first, nnx.BatchNorm(5, rngs=rngs), nnx.relu, last))

    x, exists = CASES[0].inputs()["x"], CASES[0].exists
    edges, padded = np.where(exists, EDGES, -1), np.pad(x, [(0, 3), (0, 0)])
    mask = {"mask": np.arange(len(padded)) < SOURCES} if kind == "GINConv" else {}
    for mode in ("train", "eval"):
        getattr(theirs, mode)(), getattr(ours, mode)()
        out = loaded(ours, theirs.state_dict())(padded, edges, **mask)
        assert_close(out[:SOURCES], theirs(torch.tensor(x), torch.tensor(EDGES[:, exists]).long()), mode)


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


def test_the_migration_page_lists_every_argument_that_has_another_name():
    page = (Path(__file__).parents[2] / "docs" / "migrating.md").read_text()
    table = page.partition("### Where the layers differ")[2].split("\n\n")[2]
    listed = set(re.findall(r"`\**(\w+)`", " ".join(row.split("|")[1] for row in table.splitlines())))
    for name in (each for each in jgs.nn.__all__ if inspect.isclass(getattr(jgs.nn, each))):
        ours, theirs = getattr(jgs.nn, name), getattr(pyg, name)
        for own, other in (ours.__init__, theirs.__init__), (ours.__call__, theirs.forward):
            missing = inspect.signature(other).parameters.keys() - inspect.signature(own).parameters.keys()
            assert missing <= listed | {"kwargs"}, name
