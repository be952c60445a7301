"""Asks Linen and Haiku what they are doing, since their modules keep state outside the message's arguments.

No library is imported here. NNX refuses an update by itself, and Equinox has no hidden state.
"""

import contextlib
import contextvars
import sys
from collections.abc import Iterator
from typing import Any

import jax

from jgs._compiler.invariants import KEY_FOR_EACH_EDGE

_ONE_EDGE = (
    "but it sees only one edge. Apply that module outside propagate, or make it use its running averages."
)
_has_no_modules = contextvars.ContextVar("has_no_modules", default=False)


def _linen_scope() -> Any:
    linen = sys.modules.get("flax.linen.module")
    module = linen and linen._context.module_stack[-1]
    return None if module is None else module.scope


def _ask_haiku(function: str) -> Any:
    """The result of one of Haiku's functions, or None outside `haiku.transform`."""
    haiku = sys.modules.get("haiku")
    try:
        return haiku and getattr(haiku, function)()
    except ValueError:
        return None


def creates_parameters() -> bool:
    """Whether a model is being initialised. A parameter made while tracing a message would leak."""
    if _has_no_modules.get():
        return False
    scope = _linen_scope()
    if scope is not None and scope.is_mutable_collection("params"):
        # `apply(..., mutable=True)` can make none without a key for them.
        return scope.get_flag("initializing", False) or scope.has_rng("params")
    return bool(_ask_haiku("running_init"))


@contextlib.contextmanager
def without_modules() -> Iterator[None]:
    """Promises that no message inside makes a parameter, so that it is fused during initialisation too."""
    token = _has_no_modules.set(True)
    try:
        yield
    finally:
        _has_no_modules.reset(token)


def haiku_keys() -> Any:
    """The state behind `haiku.next_rng_key`, or None. A trace that draws a key leaves its tracers there."""
    return _ask_haiku("maybe_get_rng_sequence_state")


def haiku_keys_if_changed(before: Any) -> Any:
    now = haiku_keys()
    return None if [*map(id, jax.tree.leaves(now))] == [*map(id, jax.tree.leaves(before))] else now


def set_haiku_keys(keys: Any) -> None:
    sys.modules["haiku"].replace_rng_sequence_state(keys)


@contextlib.contextmanager
def refusing_updates(who: str, advice: str) -> Iterator[None]:
    """Raises if a Linen variable or Haiku's state is set inside. Both would let a tracer escape."""
    scope = _linen_scope()

    def variables() -> dict[Any, Any]:
        linen = None if scope is None else scope.root.mutable_variables()
        trees = linen, _ask_haiku("get_current_state")
        return dict(pair for tree in trees for pair in jax.tree.leaves_with_path(tree))

    before = variables()
    yield
    for path, value in variables().items():
        if value is not before.get(path):
            raise ValueError(f"{who} sets the variable {jax.tree_util.keystr(path)}, {advice}")


@contextlib.contextmanager
def creating_parameters() -> Iterator[None]:
    """Such a message is not traced alone. Unless this is `init`, Linen's counters must show any dropout."""
    scope = _linen_scope()

    def draws(counters: dict[Any, Any]) -> int:
        counts = (each for name, each in counters.items() if name != "params")
        return sum(draws(each) if isinstance(each, dict) else each for each in counts)

    root = None if scope is None or scope.get_flag("initializing", False) else scope.root
    before = root and draws(root.rng_counters)
    yield
    if root and draws(root.rng_counters) != before:
        raise ValueError(f"The message draws from a key that all edges share. {KEY_FOR_EACH_EDGE}")


@contextlib.contextmanager
def tracing_message() -> Iterator[None]:
    """Keeps one edge's values out of every library's state."""
    keys = haiku_keys()
    try:
        with refusing_updates("The message", _ONE_EDGE):
            yield
    except getattr(sys.modules.get("flax.errors"), "TraceContextError", ()) as error:
        if "RngCount" in str(error):
            raise ValueError(
                f"The message draws from an nnx.Rngs that all edges share. {KEY_FOR_EACH_EDGE}"
            ) from error
        raise ValueError(f"The message updates an NNX module, {_ONE_EDGE}") from error
    if haiku_keys_if_changed(keys):
        # Later keys come from a branch of the old one that no split inside can have reached.
        set_haiku_keys((jax.random.fold_in(keys[0], 2**31 - 1), ()))
