"""`fuse` and `fusion_report`: tracing the user's function, with its arguments and results."""

import dataclasses
import functools
import sys
import weakref
from collections.abc import Callable, Sequence
from typing import Any, ParamSpec, TypeVar

import jax
import numpy as np

from jgs import _backends
from jgs._fuse.evaluate import evaluate
from jgs._fuse.plan import plan_function
from jgs._fuse.program import AnyJaxpr
from jgs._fuse.report import FusionReport, list_sites

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

_originals: weakref.WeakKeyDictionary[Callable[..., Any], Callable[..., Any]] = weakref.WeakKeyDictionary()


def fuse(fn: Callable[Arguments, Result], *, backend: str = "auto") -> Callable[Arguments, Result]:
    """Returns `fn` with jgs's kernels in place of its gathers and scatters.

    Values stay the same up to rounding, whatever the indices; gradients do for indices in range. Like
    `jax.grad`, this traces `fn` on every call, so put `jax.jit` around it. `fusion_report` lists the changes.

    Args:
        fn: a function that `jax.jit` could trace. Arrays among its arguments are traced, and everything else
            is static.
        backend: "auto", or one of `available_backends()`.

    >>> def layer(x, senders, receivers):
    ...     return jax.ops.segment_sum(x[senders], receivers, len(x))
    >>> jax.jit(jgs.fuse(layer))(jnp.eye(2), jnp.array([0, 1]), jnp.array([1, 1])).tolist()
    [[0.0, 0.0], [1.0, 1.0]]
    """
    _check_callable(fn)
    _backends.check_name(backend)

    @functools.wraps(fn, updated=())
    def fused(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        jaxpr, arrays, outputs = _trace(fn, args, kwargs)
        result, updates = outputs.fill(evaluate(plan_function(jaxpr), arrays, backend))
        variables = _variables((args, kwargs))
        for place, value in updates.items():
            variables[place].set_raw_value(value)
        return result

    _originals[fused] = fn
    return fused


def fusion_report(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> FusionReport:
    """Lists what `fuse(fn)` replaces for these arguments, what it leaves, and why. Nothing is run.

    Arrays may be given as `jax.ShapeDtypeStruct`s.

    >>> def layer(x, senders, receivers):
    ...     return jax.ops.segment_sum(x[senders], receivers, len(x))
    >>> report = jgs.fusion_report(layer, jnp.eye(2), jnp.array([0, 1]), jnp.array([1, 1]))
    >>> [site.kernel for site in report.fused]
    ['gather_segment_reduce']
    """
    _check_callable(fn)
    original = next((original for fused, original in _originals.items() if fused is fn), fn)
    jaxpr, _, _ = _trace(original, args, kwargs)
    return FusionReport(tuple(list_sites(plan_function(jaxpr))))


def _check_callable(fn: Any) -> None:
    if not callable(fn):
        raise TypeError(f"fn must be a function, got {type(fn).__name__}. Pass it without calling it.")


@dataclasses.dataclass
class _Frame:
    """A pytree with its arrays taken out."""

    tree: Any
    leaves: list[Any]  # None in the place of each array

    @classmethod
    def split(cls, pytree: Any) -> tuple["_Frame", list[Any]]:
        leaves, tree = jax.tree.flatten(pytree)
        frame = cls(tree, [None if _is_array(leaf) else leaf for leaf in leaves])
        return frame, [leaf for leaf in leaves if _is_array(leaf)]

    def fill(self, arrays: Sequence[Any]) -> Any:
        remaining = iter(arrays)
        return self.tree.unflatten([next(remaining) if leaf is None else leaf for leaf in self.leaves])


def _is_array(leaf: Any) -> bool:
    if isinstance(leaf, np.ndarray):
        return leaf.dtype.kind not in "OSUmM" and leaf.dtype != jax.dtypes.float0
    return isinstance(leaf, (jax.Array, jax.ShapeDtypeStruct, jax.core.Tracer))


def _variables(pytree: Any) -> list[Any]:
    """The Flax NNX variables in a pytree, which a function may update in place."""
    if (nnx := sys.modules.get("flax.nnx")) is None:
        return []
    nodes = jax.tree.leaves(pytree, is_leaf=lambda node: isinstance(node, nnx.Variable))
    return [node for node in nodes if isinstance(node, nnx.Variable)]


def _trace(fn: Callable[..., Any], args: Any, kwargs: Any) -> tuple[AnyJaxpr, list[Any], _Frame]:
    """The jaxpr, its arguments, and the frame of its results: those of `fn`, and the updated variables."""
    inputs, arrays = _Frame.split((args, kwargs))
    outputs = []

    def flat(*tracers: Any) -> list[Any]:
        own_args, own_kwargs = inputs.fill(tracers)
        before = [(variable, variable.get_raw_value()) for variable in _variables((own_args, own_kwargs))]
        result = fn(*own_args, **own_kwargs)
        updates = {
            place: variable.get_raw_value()
            for place, (variable, value) in enumerate(before)
            if variable.get_raw_value() is not value
        }
        frame, results = _Frame.split((result, updates))
        outputs.append(frame)
        return results

    flat.__name__ = flat.__qualname__ = getattr(fn, "__name__", "fn")
    return jax.make_jaxpr(flat)(*arrays), arrays, outputs[0]
