"""Flax NNX modules as the arguments of a fused function."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from fuse_support import WIDTH, X, assert_close, layer

import jgs

nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)


@pytest.mark.slow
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


class Counter(nnx.Module):
    def __init__(self):
        self.steps, self.history = jnp.zeros(()), nnx.data([jnp.zeros(())])
        self.linear = nnx.Linear(16, 16, rngs=nnx.Rngs(0))

    def __call__(self, x):
        self.steps += 1
        self.history[0] += 2
        return jax.ops.segment_sum(jnp.tanh(self.linear(x)[jnp.array([0, 1, 1])]), jnp.array([1, 1, 0]), 2)


@pytest.mark.parametrize("defaults", [{"ref": False}, {"hijax": True}, {"ref": True}], ids=str)
def test_plain_arrays_of_a_module_that_is_given_twice_are_updated(defaults):
    def twice(one, other, x):
        return one(other(x))

    with nnx.var_defaults(**defaults):
        models, x = (Counter(), Counter()), jnp.ones((2, 16))
    found = jgs.fuse(twice)(models[0], models[0], x)
    np.testing.assert_allclose(found, twice(models[1], models[1], x), 1e-5)
    assert [(each.steps, each.history[0]) for each in models] == [(2, 4)] * 2
