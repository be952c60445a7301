"""Flax NNX modules as the arguments of a fused function."""

import optax
import pytest
from fuse_support import WIDTH, X, assert_close, layer

import jgs

nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)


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
