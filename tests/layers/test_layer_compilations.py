"""Outside `jit`, a layer compiles once for each size of graph, and never uses a stale compilation."""

import functools
import logging

import jax
import numpy as np
import pytest
from flax import linen, nnx, traverse_util
from layer_cases import EDGE_CONV, EDGES, FURTHER, GCN, GIN, MAIN

import jgs


@pytest.fixture
def compilations(caplog):
    def count(function, *arguments):
        caplog.clear()
        with jax.log_compiles(), caplog.at_level(logging.WARNING):
            function(*arguments)
        return sum(message.startswith("Compiling") for message in caplog.messages)

    return count


def as_function(case, library):
    if library == "nnx":
        return case.nnx_layer()
    variables = {"params": traverse_util.unflatten_dict(jax.device_put(case.parameters()), sep="/")}
    return lambda *arguments: case.linen_layer().apply(variables, *arguments)


def each_layer():
    for case in MAIN + FURTHER:
        for library in ("nnx", "linen"):
            is_usual = (case, library) in [(GCN, "nnx"), (GIN, "linen"), (EDGE_CONV, "nnx")]
            yield pytest.param(case, library, marks=() if is_usual else pytest.mark.exhaustive)


@pytest.mark.parametrize(("case", "library"), list(each_layer()), ids=str)
def test_one_compilation_for_a_new_size(case, library, compilations):
    def arguments(more):
        inputs = {
            name: np.pad(array, [(0, more), (0, 0)][: array.ndim]) for name, array in case.inputs().items()
        }
        return case.arguments(jax.device_put(inputs), jax.device_put(np.pad(EDGES, [(0, 0), (0, more)])))

    more = 20 if library == "nnx" else 30  # NNX and Linen share their compilations.
    as_function(case, library)(*arguments(more))
    assert compilations(as_function(case, library), *arguments(more + 1)) == 1
    assert compilations(as_function(case, library), *arguments(more + 1)) == 0


def test_changes_to_a_layer_and_to_its_function_are_seen():
    x, edges, factor = np.float32([[1], [2]]), np.int32([[0], [1]]), [1]
    layer = jgs.nn.GINConv(lambda rows: rows * factor[0])
    assert layer(x, edges).tolist() == [[1], [3]]
    layer.eps, factor[0] = 1.0, 10
    assert layer(x, edges).tolist() == [[20], [50]]


def test_a_wrapped_dropout_draws_anew_and_follows_the_mode():
    x, layer = np.ones((64, 1), np.float32), jgs.nn.GINConv(nnx.Dropout(0.5, rngs=nnx.Rngs(0)))
    assert not np.array_equal(layer(x, EDGES[:, :0]), layer(x, EDGES[:, :0]))
    layer.eval()
    np.testing.assert_array_equal(layer(x, EDGES[:, :0]), x)


def test_a_linen_model_that_builds_its_own_network(compilations):
    """The parts of such a `Sequential` belong to the model, and not to the layer."""

    class Model(linen.Module):
        @linen.compact
        def __call__(self, x, is_training):
            parts = linen.Dense(3), linen.BatchNorm(not is_training), linen.relu
            return jgs.linen.GINConv(linen.Sequential(parts))(x, EDGES)

    x = GIN.inputs()["x"]
    variables = jax.jit(Model().init, static_argnums=2)(jax.random.key(0), x, True)
    for is_training in (True, False):
        apply = functools.partial(Model().apply, is_training=is_training, mutable="batch_stats")
        same = functools.partial(np.testing.assert_allclose, rtol=1e-4, atol=1e-5)
        jax.tree.map(same, apply(variables, x), jax.jit(apply)(variables, x))
    assert compilations(apply, variables, x) == 0
    assert compilations(apply, variables, np.vstack([x, x])) == 1
