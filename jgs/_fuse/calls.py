"""Turns a call with any arguments into a function of arrays that JAX can trace."""

import sys
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from jgs._compiler import modules


def check_callable(fn: Any) -> None:
    if not callable(fn):
        raise TypeError(f"fn must be a function, got {type(fn).__name__}. Pass it without calling it.")


def is_array(leaf: Any) -> bool:
    if isinstance(leaf, np.ndarray):
        return leaf.dtype.kind not in "OSUmM" and leaf.dtype != jax.dtypes.float0
    return isinstance(leaf, (jax.Array, jax.ShapeDtypeStruct, jax.core.Tracer))


class FlatCall:
    """`function(*arrays)` makes the call, with all that is not an array held static, and returns arrays.

    Those include the new values of Flax NNX variables that are updated in place, and Haiku's keys.
    """

    def __init__(self, fn: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        self._fn, self._arguments = fn, (args, kwargs)
        self.arrays, self._rebuild_arguments = _take_arrays(self._arguments)

    @property
    def function(self) -> Callable[..., list[Any]]:
        """A new one each time. If it were kept, the cycle would keep `fn` and its traces alive."""

        def function(*arrays: Any) -> list[Any]:
            own_args, own_kwargs = own = _share_like(self._arguments, self._rebuild_arguments(arrays))
            before = [(variable, variable.get_raw_value()) for variable in _variables(own)]
            keys = modules.haiku_keys()
            result = self._fn(*own_args, **own_kwargs)
            updates = {
                place: variable.get_raw_value()
                for place, (variable, value) in enumerate(before)
                if variable.get_raw_value() is not value
            }
            if new_keys := modules.haiku_keys_if_changed(keys):
                modules.set_haiku_keys(keys)
            self._adds_variables = len(_variables(own)) != len(before)
            results, self._rebuild_results = _take_arrays((result, updates, new_keys))
            return results

        function.__name__ = function.__qualname__ = getattr(self._fn, "__name__", "fn")
        return function

    def finish(self, results: Sequence[Any]) -> Any:
        """What the call returns, given what `function` does. Updates the caller's variables."""
        if self._adds_variables:
            raise ValueError(
                "fn adds or removes Flax variables of its arguments, which fuse cannot pass on. Return those "
                "values instead."
            )
        result, updates, keys = self._rebuild_results(results)
        if keys:
            modules.set_haiku_keys(keys)
        variables = _variables(self._arguments)
        for place, value in updates.items():
            variables[place].set_raw_value(value)
        return result


def _take_arrays(pytree: Any) -> tuple[list[Any], Callable[[Sequence[Any]], Any]]:
    """The arrays of a pytree, and a function that rebuilds it around others."""
    leaves, tree = jax.tree.flatten(pytree)
    others = [None if is_array(leaf) else leaf for leaf in leaves]

    def rebuild(arrays: Sequence[Any]) -> Any:
        remaining = iter(arrays)
        return jax.tree.unflatten(tree, [next(remaining) if leaf is None else leaf for leaf in others])

    return [leaf for leaf in leaves if is_array(leaf)], rebuild


def _is_variable(node: Any) -> bool:
    nnx = sys.modules.get("flax.nnx")
    return nnx is not None and isinstance(node, nnx.Variable)


def _variables(pytree: Any) -> list[Any]:
    return list(filter(_is_variable, jax.tree.leaves(pytree, is_leaf=_is_variable)))


def _share_like(original: Any, copy: Any) -> Any:
    """A variable that is used in two places, as tied weights are, is two in a pytree's copy. Joins them."""
    first_copies: dict[int, Any] = {}
    originals = iter(_variables(original))
    return jax.tree.map(
        lambda node: first_copies.setdefault(id(next(originals)), node) if _is_variable(node) else node,
        copy,
        is_leaf=_is_variable,
    )
