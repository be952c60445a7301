"""Asks Linen and Haiku what they are doing, since their modules keep state outside the message's arguments.

Neither library is imported here. NNX and Equinox need no such care.
"""

import contextlib
import sys
from collections.abc import Iterator
from typing import Any

import jax

_ONE_EDGE = (
    "but it sees only one edge. Apply that module outside propagate, or make it use its running averages."
)


def _linen_scope() -> Any:
    linen = sys.modules.get("flax.linen.module")
    module = linen and linen._context.module_stack[-1]
    return None if module is None else module.scope


def creates_parameters() -> bool:
    """Whether a model is being initialised. A parameter made while tracing a message would leak."""
    scope, haiku = _linen_scope(), sys.modules.get("haiku")
    if scope is not None and scope.is_mutable_collection("params"):
        return True
    try:
        return bool(haiku and haiku.running_init())
    except ValueError:  # This is outside `haiku.transform`.
        return False


@contextlib.contextmanager
def refusing_updates(who: str = "The message", advice: str = _ONE_EDGE) -> Iterator[None]:
    """Raises if a Linen variable is set inside. Linen itself would let one edge's value escape."""
    scope = _linen_scope()

    def variables() -> dict[Any, Any]:
        return dict(jax.tree.leaves_with_path({} if scope is None else scope.root.mutable_variables()))

    before = variables()
    yield
    for path, value in variables().items():
        if value is not before.get(path):
            raise ValueError(f"{who} sets the variable {jax.tree_util.keystr(path)}, {advice}")
