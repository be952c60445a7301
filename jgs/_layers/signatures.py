"""What `help()` shows as a layer's arguments. NNX's metaclass would hide them, and Linen adds its own."""

import inspect
from typing import Any

# Nearly every layer takes these, so they come last.
_COMMON = (
    "use_bias",
    "kernel_init",
    "bias_init",
    "param_dtype",
    "dtype",
    "method",
    "backend",
    "rngs",
    "name",
)


class _Name(str):
    """A default that prints as a name, where the function or the type would print with its address."""

    __repr__ = str.__str__


class Constructor:
    """As `__signature__`, it gives a class the arguments of `__init__`, and leaves an instance its call's."""

    def __get__(self, instance: Any, owner: Any) -> inspect.Signature | None:
        if instance is not None:
            return None
        _, *arguments = inspect.signature(owner.__init__).parameters.values()
        shown = [_readable(each) for each in arguments if each.name != "parent"]
        return inspect.Signature(sorted(shown, key=_rank))


def _readable(argument: inspect.Parameter) -> inspect.Parameter:
    default = argument.default
    if callable(default) and default is not argument.empty:
        default = _Name(getattr(default, "__name__", default))
    kind = argument.KEYWORD_ONLY if argument.name == "name" else argument.kind
    return argument.replace(kind=kind, default=default, annotation=argument.empty)


def _rank(argument: inspect.Parameter) -> tuple[int, int]:
    is_common = argument.kind is argument.KEYWORD_ONLY and argument.name in _COMMON
    return argument.kind, _COMMON.index(argument.name) if is_common else -1
