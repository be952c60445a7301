"""What the readers and generators share: limits on sizes, weights, warnings and the sorting of edges."""

import importlib
import os
import warnings
from collections.abc import Iterable
from types import ModuleType

import numpy as np

from jgs._graph.indices import caller_level
from jgs._structure import MAX_COUNT


def check_count(count: int, what: str) -> None:
    """Refuses a number of nodes or edges that jgs cannot index."""
    if not 0 <= count <= MAX_COUNT:
        raise ValueError(f"{what} is {count:,}, but jgs takes node and edge counts from 0 to 2^31 - 1.")


def as_weights(values: np.ndarray) -> np.ndarray:
    """Returns float32 weights, infinite where a value is too large; callers refuse those.

    They keep 64 bits if float32 would change whole numbers or merge large values, as it does Unix times.
    """
    with np.errstate(over="ignore"):
        weights = values.astype(np.float32)
    is_large = (abs(weights) >= 2**24) & (abs(weights) < 2**63)
    large, rounded = values[is_large], weights[is_large]
    if not np.isfinite(weights).all() or (rounded.astype(large.dtype) == large).all():
        return weights
    if (values == values.round()).all() or len(np.unique(rounded)) < len(np.unique(large)):
        return values.astype(np.float64) if abs(large).max() <= 2**53 else values.copy()
    return weights


def warn(path: os.PathLike[str], message: str) -> None:
    """Warns about a file or folder, at the line of the user's program."""
    warnings.warn(f"{path}: {message}", stacklevel=caller_level())


def warn_unread(path: os.PathLike[str], unread: Iterable[str], remedy: str) -> None:
    """Names what a file or folder holds and the result lacks, if there is anything."""
    if names := ", ".join(unread):
        warn(path, f"jgs leaves out {names}. {remedy}")


def sorted_edges(sources: np.ndarray, destinations: np.ndarray, *, unique: bool = False) -> np.ndarray:
    """Returns an `edge_index` sorted by destination, then source."""
    keys = pack_edges(sources, destinations)
    return unpack_edges(np.unique(keys) if unique else np.sort(keys))


def pack_edges(sources: np.ndarray, destinations: np.ndarray) -> np.ndarray:
    """Returns one 64-bit key per edge, ordered by destination, then source."""
    return (destinations.astype(np.int64) << 32) | sources


def unpack_edges(keys: np.ndarray) -> np.ndarray:
    """Returns the `edge_index` of keys from `pack_edges`."""
    return np.ascontiguousarray(keys.astype("<i8", copy=False).view("<i4").reshape(-1, 2).T, np.int32)


def import_extra(package: str, purpose: str, alternative: str = "") -> ModuleType:
    """Imports a package of the `datasets` extra, or says how to get it."""
    try:
        return importlib.import_module(package)
    except ImportError as error:
        raise ImportError(
            f"{purpose} needs {package}, which cannot be imported. "
            f"Install jgs with its `datasets` extra, or run `pip install {package}`.{alternative}"
        ) from error
