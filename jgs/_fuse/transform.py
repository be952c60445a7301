"""`fuse` and `fusion_report`."""

from __future__ import annotations

import functools
import sys
import weakref
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from jgs import _backends
from jgs._compiler import snapshots
from jgs._compiler.modules import creates_parameters, refusing_updates
from jgs._fuse.calls import FlatCall, check_callable, is_array
from jgs._fuse.evaluate import evaluate
from jgs._fuse.report import FusionReport
from jgs._fuse.reporting import make_report
from jgs._fuse.whole_function import plan_function

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

# The back end of each function that `fuse` has returned. An attribute would be copied by `functools.wraps`.
_backend_of: weakref.WeakKeyDictionary[Callable[..., Any], str] = weakref.WeakKeyDictionary()


def fuse(fn: Callable[Arguments, Result], *, backend: str = "auto") -> Callable[Arguments, Result]:
    """Returns `fn` with jgs's kernels in place of its gathers and scatters.

    Values and gradients stay the same up to rounding, whatever the indices. Like
    `jax.grad`, this traces `fn` on every call, so put `jax.jit` around it. `fusion_report` lists the changes.

    Args:
        fn: a function that `jax.jit` could trace. Arrays among its arguments are traced, and everything else
            is static.
        backend: "auto", or one of `available_backends()`. "auto" leaves edges with too little work alone.

    >>> def layer(x, senders, receivers):
    ...     return jax.ops.segment_sum(x[senders], receivers, len(x))
    >>> jax.jit(jgs.fuse(layer))(jnp.eye(2), jnp.array([0, 1]), jnp.array([1, 1])).tolist()
    [[0.0, 0.0], [1.0, 1.0]]
    """
    check_callable(fn)
    _backends.check_name(backend)

    @functools.wraps(fn, updated=())
    def fused(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        call = FlatCall(fn, args, kwargs)
        # A parameter that is made while tracing would leak, and `jet` has no rules for the kernels.
        if creates_parameters() or _is_in_jet(call.arrays):
            return fn(*args, **kwargs)
        with refusing_updates("fn", "but fuse traces it. Put fuse around the module's apply instead."):
            jaxpr, _ = snapshots.trace(call.function, *call.arrays)
        plan = plan_function(jaxpr, backend, is_eager=all(map(_has_value, call.arrays)))
        return call.finish(list(map(_as_array, evaluate(plan, call.arrays))))

    _backend_of[fused] = backend
    return fused


def _has_value(array: Any) -> bool:
    """True outside `jit`, also under `grad`."""
    return not isinstance(array, jax.core.Tracer) or array.to_concrete_value() is not None


def _is_in_jet(arrays: list[Any]) -> bool:
    jet = sys.modules.get("jax.experimental.jet")
    return jet is not None and any(isinstance(array, jet.JetTracer) for array in arrays)


def _as_array(result: Any) -> Any:
    """A constant result is a Python or NumPy value until now."""
    is_on_host = isinstance(result, (int, float, complex, np.generic, np.ndarray))
    return jnp.asarray(result) if is_on_host and is_array(np.asarray(result)) else result


def fusion_report(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> FusionReport:
    """Says which arrays on edges remain under `fuse(fn)`, and what it replaces. Nothing is run.

    Arrays may be given as `jax.ShapeDtypeStruct`s.

    >>> def layer(x, senders, receivers):
    ...     return jax.ops.segment_sum(x[senders], receivers, len(x))
    >>> x, ids = jax.ShapeDtypeStruct((10**5, 128), "float32"), jax.ShapeDtypeStruct((10**6,), "int32")
    >>> report = jgs.fusion_report(layer, x, ids, ids)
    >>> [site.kernel for site in report.fused]
    ['gather_segment_reduce']
    """
    check_callable(fn)
    backend = "auto"
    if any(fused is fn for fused in _backend_of):
        fn, backend = fn.__wrapped__, _backend_of[fn]  # type: ignore[attr-defined]
    call = FlatCall(fn, args, kwargs)
    jaxpr, _ = snapshots.trace(call.function, *call.arrays)
    return make_report(jaxpr, plan_function(jaxpr, backend))
