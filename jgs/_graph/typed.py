"""Checks the dictionaries that describe a graph with several types of nodes and edges."""

import contextlib
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any

# An edge type: `(source type, name, destination type)`.
Relation = tuple[str, str, str]


def as_relations(keys: Iterable[Any], name: str) -> list[Relation]:
    for key in (keys := list(keys)):
        if not isinstance(key, tuple) or len(key) != 3 or not all(isinstance(part, str) for part in key):
            raise TypeError(
                f"{name} has {key!r}, but an edge type is a tuple of three strings: (source type, relation, "
                "destination type)."
            )
    return keys


def node_types(relations: Iterable[Relation]) -> list[str]:
    return sorted({end for relation in relations for end in relation[::2]})


def as_dictionary(
    value: Any, name: str, known: Collection[Any] | None = None, needed: Iterable[Any] = ()
) -> dict[Any, Any]:
    """Refuses a key that is not `known`, and the lack of one that is `needed`."""
    if not isinstance(value, Mapping):
        raise TypeError(
            f"{name} must be a dictionary with an entry for each type, got {type(value).__name__}."
        )
    for key in value:
        if known is not None and key not in known:
            raise ValueError(f"{name} has the unknown type {key!r}. The types are {list(known)}.")
    for key in needed:
        if key not in value:
            raise ValueError(f"{name} lacks the type {key!r}, and has {list(value)}.")
    return dict(value)


@contextlib.contextmanager
def naming(key: Any) -> Iterator[None]:
    """Adds a node type or a relation to the refusals that are raised inside, unless it is None."""
    try:
        yield
    except (TypeError, ValueError) as error:
        if key is None or type(error) not in (TypeError, ValueError):
            raise
        raise type(error)(f"For {key!r}: {error}").with_traceback(error.__traceback__) from None
