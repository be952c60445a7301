"""The folder in which generated source and compiled Triton kernels outlive the process.

A file's name holds a hash of all that decides its content, so files never go stale. The cache only saves
time: where it cannot be read or written, kernels are compiled again.
"""

import contextlib
import os
import uuid
from pathlib import Path

VARIABLE = "JGS_KERNEL_CACHE"


def path_of(name: str) -> Path | None:
    """None if the variable is set to nothing, which turns the cache off."""
    default = os.path.join(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "jgs", "kernels")
    folder = os.environ.get(VARIABLE, default)
    return Path(os.path.expanduser(folder), name) if folder else None


def read(name: str) -> bytes:
    """Empty if there is no such file."""
    with contextlib.suppress(OSError):
        if path := path_of(name):
            return path.read_bytes()
    return b""


def write(name: str, content: bytes) -> None:
    """Other processes see the whole file or none of it."""
    if (path := path_of(name)) and read(name) != content:
        with contextlib.suppress(OSError):
            path.parent.mkdir(parents=True, exist_ok=True)
            draft = path.with_name(f".{uuid.uuid4().hex}")
            draft.write_bytes(content)
            draft.replace(path)
