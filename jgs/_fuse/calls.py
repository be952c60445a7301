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

    Those include the variables and arrays that Flax NNX modules update in place, and Haiku's keys.
    """

    def __init__(self, fn: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        self._fn, self._nnx = fn, sys.modules.get("flax.nnx")
        self._tree: Any
        self._definition: Any
        leaves, self._tree = jax.tree.flatten((args, kwargs), self._is_nnx)
        # NNX splits its objects together, so that what they share, such as tied weights, stays shared.
        self._objects = {position: leaf for position, leaf in enumerate(leaves) if self._is_nnx(leaf)}
        self._definition, state = (
            self._nnx.split(self._objects) if self._nnx and self._objects else (None, None)
        )
        others = [None if position in self._objects else leaf for position, leaf in enumerate(leaves)]
        self.arrays, self._rebuild_arguments = _take_arrays((others, state))

    def _is_nnx(self, node: Any) -> bool:
        return self._nnx is not None and isinstance(node, (self._nnx.Variable, self._nnx.Pytree))

    def _held(self, objects: dict[int, Any]) -> dict[Any, Any]:
        """What each variable or array attribute holds, by its path."""
        nnx: Any = self._nnx
        pairs = nnx.to_flat_state(nnx.state(objects)) if objects else ()
        return {
            path: each.get_raw_value() if isinstance(each, nnx.Variable) else each for path, each in pairs
        }

    @property
    def function(self) -> Callable[..., list[Any]]:
        """A new closure each time. Stored on `self`, it would form a cycle that keeps `fn`'s traces alive."""

        def function(*arrays: Any) -> list[Any]:
            leaves, state = self._rebuild_arguments(arrays)
            objects = self._nnx.merge(self._definition, state) if self._nnx and self._objects else {}
            args, kwargs = self._tree.unflatten(objects.get(*pair) for pair in enumerate(leaves))
            before = self._held(objects)
            keys = modules.haiku_keys()
            result = self._fn(*args, **kwargs)
            after = self._held(objects)
            self._updated = [path for path, value in before.items() if after.get(path) is not value]
            updates = [after.get(path) for path in self._updated]
            if new_keys := modules.haiku_keys_if_changed(keys):
                modules.set_haiku_keys(keys)
            self._adds_variables = after.keys() != before.keys()
            results, self._rebuild_results = _take_arrays((result, updates, new_keys))
            return results

        function.__name__ = function.__qualname__ = getattr(self._fn, "__name__", "fn")
        return function

    def finish(self, results: Sequence[Any]) -> Any:
        """What the call returns, given what `function` does. Updates the caller's variables."""
        if self._adds_variables:
            raise ValueError(
                "fn adds or removes Flax variables or arrays of its arguments, which fuse cannot pass on. "
                "Return those values instead."
            )
        result, updates, keys = self._rebuild_results(results)
        if keys:
            modules.set_haiku_keys(keys)
        if self._nnx and updates:
            self._nnx.update(
                self._objects, self._nnx.from_flat_state(zip(self._updated, updates, strict=True))
            )
        return result


def _take_arrays(pytree: Any) -> tuple[list[Any], Callable[[Sequence[Any]], Any]]:
    """The arrays of a pytree, and a function that rebuilds it around others."""
    leaves, tree = jax.tree.flatten(pytree)
    others = [None if is_array(leaf) else leaf for leaf in leaves]

    def rebuild(arrays: Sequence[Any]) -> Any:
        remaining = iter(arrays)
        return jax.tree.unflatten(tree, [next(remaining) if leaf is None else leaf for leaf in others])

    return [leaf for leaf in leaves if is_array(leaf)], rebuild
