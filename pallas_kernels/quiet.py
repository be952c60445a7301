"""Keeps the deprecation warnings that concern only these kernels from their users."""

import contextlib
import threading
import warnings
from collections.abc import Iterator

# `warnings.catch_warnings` changes global state.
_lock = threading.RLock()


@contextlib.contextmanager
def ignoring(message: str) -> Iterator[None]:
    with _lock, warnings.catch_warnings():
        warnings.filterwarnings("ignore", message)
        yield
