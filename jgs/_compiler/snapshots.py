"""Traces a function so that no later change to a NumPy array that it closes over is seen or missed.

A jaxpr holds the user's own array. Caches keep that jaxpr, and would compare the changed array with itself.
Of a float64 array it holds a float32 copy instead, which JAX gives to every trace for as long as it lives.
"""

import weakref
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr

from jgs._compiler.program import AnyJaxpr, open_jaxpr

# A jitted function is compiled again unless it gets the very same jaxpr. None stands for the key itself.
_copies: weakref.WeakKeyDictionary[AnyJaxpr, AnyJaxpr | None] = weakref.WeakKeyDictionary()


def trace(function: Callable[..., Any], *arguments: Any) -> tuple[AnyJaxpr, Any]:
    """A jaxpr that has its own copy of each NumPy array, and the shapes of the results.

    `function` must be a new object, since JAX remembers what an old one closed over.
    """
    jaxpr, shapes = jax.make_jaxpr(function, return_shape=True)(*arguments)
    return _with_copies(jaxpr), shapes


def _with_copies(held: Any) -> Any:
    """Takes a jaxpr or any parameter of an equation. Returns the same object if it holds no NumPy array."""
    if type(held) is tuple:
        copies = tuple(map(_with_copies, held))
        return held if _are_same(copies, held) else copies
    if not isinstance(held, (Jaxpr, ClosedJaxpr)):
        return held
    if held not in _copies:
        _copies[held] = _copy(held)
    return _copies[held] or held


def _copy(jaxpr: AnyJaxpr) -> AnyJaxpr | None:
    body, old, equations = open_jaxpr(jaxpr), getattr(jaxpr, "consts", ()), []
    for equation in body.eqns:
        params = {name: _with_copies(held) for name, held in equation.params.items()}
        is_same = _are_same(params.values(), equation.params.values())
        equations.append(equation if is_same else equation.replace(params=params))
    constants = [np.array(each) if isinstance(each, np.ndarray) else each for each in old]
    if _are_same(equations, body.eqns) and _are_same(constants, old):
        return None
    body = body.replace(eqns=equations)
    return ClosedJaxpr(body, constants) if isinstance(jaxpr, ClosedJaxpr) else body


def _are_same(these: Any, those: Any) -> bool:
    return all(this is that for this, that in zip(these, those, strict=True))
