"""`fuse` and `fusion_report`."""

import functools
import weakref
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import jax

from jgs import _backends
from jgs._calls import FlatCall, check_callable
from jgs._fuse.evaluate import evaluate
from jgs._fuse.matching import plan_function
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
    check_callable(fn)
    _backends.check_name(backend)

    @functools.wraps(fn, updated=())
    def fused(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        call = FlatCall(fn, args, kwargs)
        plan = plan_function(jax.make_jaxpr(call.function)(*call.arrays))
        return call.finish(evaluate(plan, call.arrays, backend))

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
    check_callable(fn)
    original = next((original for fused, original in _originals.items() if fused is fn), fn)
    call = FlatCall(original, args, kwargs)
    return FusionReport(tuple(list_sites(plan_function(jax.make_jaxpr(call.function)(*call.arrays)))))
