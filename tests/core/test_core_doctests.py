"""The docstrings of everything public, and the examples in them."""

import doctest
import importlib

import jax
import jax.numpy as jnp
import pytest

import jgs


@pytest.fixture(params=["jgs", *(f"jgs.{name}" for name in jgs._MODULES)])
def module(request):
    if request.param in ("jgs.nn", "jgs.linen"):
        pytest.importorskip("flax.nnx", exc_type=ImportError)
    return importlib.import_module(request.param)


@pytest.mark.slow
def test_the_examples_run(module):
    namespace = {"jgs": jgs, "jax": jax, "jnp": jnp, **vars(module)}
    finder, runner = doctest.DocTestFinder(), doctest.DocTestRunner()
    for name in module.__all__:
        for test in finder.find(getattr(module, name), name, globs=namespace):
            runner.run(test)
    assert runner.tries and not runner.failures


def test_everything_public_has_a_docstring(module):
    assert [name for name in module.__all__ if not getattr(module, name).__doc__] == []
