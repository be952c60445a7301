"""The examples in the docstrings of the public functions."""

import doctest

import jax
import jax.numpy as jnp
import pytest

import jgs

NAMESPACE = {"jgs": jgs, "jax": jax, "jnp": jnp}
EXAMPLES = {
    test.name: test
    for name in jgs.__all__
    for test in doctest.DocTestFinder().find(getattr(jgs, name), name, globs=NAMESPACE)
    if test.examples
}


@pytest.mark.parametrize("name", EXAMPLES)
def test_docstring(name):
    failed, attempted = doctest.DocTestRunner().run(EXAMPLES[name], clear_globs=False)
    assert attempted and not failed


def test_everything_public_has_a_docstring_and_the_main_function_an_example():
    assert [name for name in jgs.__all__ if not getattr(jgs, name).__doc__] == []
    assert "gather_segment_reduce" in EXAMPLES
