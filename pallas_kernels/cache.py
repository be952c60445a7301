"""The folder in which generated source and compiled kernels outlive the process.

A file's name holds a hash of all that decides its content, so files never go stale. The cache only saves
time: where it cannot be read or written, kernels are compiled again. Its files are run as machine code, so a
folder that anyone else can write to is not used.
"""

import contextlib
import functools
import os
import re
import uuid
import warnings
from pathlib import Path

VARIABLE = "JGS_KERNEL_CACHE"
# Beyond this, the files that were used longest ago are removed. Nothing else in the folder is.
MOST_BYTES = 256 << 20
_CACHE_FILE = re.compile(r"\.?jgs_\w*-[0-9a-f]{16,}(\.\w+)*")
# The folder is measured at a process's first write, and this often while it writes as much as the bound.
_CHECKS = 16
_written: dict[Path, int] = {}


def path_of(name: str) -> Path | None:
    """None if the variable is set to nothing, which turns the cache off, or if the folder cannot be used."""
    default = os.path.join(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "jgs", "kernels")
    if not (setting := os.environ.get(VARIABLE, default)):
        return None
    folder = Path(os.path.expanduser(setting))
    try:
        folder.mkdir(0o700, parents=True, exist_ok=True)
        if _is_private(folder.stat()):
            return folder / name
    except OSError:
        return None
    _warn_once(folder)
    return None


def _is_private(status: os.stat_result) -> bool:
    return status.st_uid == os.geteuid() and not status.st_mode & 0o022


@functools.cache
def _warn_once(folder: Path) -> None:
    warnings.warn(
        f"jgs does not keep its kernels in {folder}, since someone else can write to it. "
        f"Run `chmod 700` on it, or set {VARIABLE} to a folder of your own.",
        RuntimeWarning,
        stacklevel=2,
    )


def read(name: str) -> bytes:
    """Empty if there is no such file."""
    content = b""
    with contextlib.suppress(OSError):
        if path := path_of(name):
            with path.open("rb") as file:
                content = file.read() if _is_private(os.fstat(file.fileno())) else b""
            os.utime(path)
    return content


def write(name: str, content: bytes) -> None:
    """Other processes see the whole file or none of it."""
    if (path := path_of(name)) and read(name) != content:
        with contextlib.suppress(OSError):
            draft = path.with_name(f".jgs_draft-{uuid.uuid4().hex}")
            draft.touch(0o600)
            draft.write_bytes(content)
            draft.replace(path)
            _written[path.parent] = _written.get(path.parent, MOST_BYTES) + len(content)
            if _written[path.parent] >= MOST_BYTES // _CHECKS:
                _written[path.parent] = 0
                _trim(path.parent)


def _trim(folder: Path) -> None:
    files = []
    for entry in os.scandir(folder):
        if _CACHE_FILE.fullmatch(entry.name):
            with contextlib.suppress(OSError):  # Another process may have removed it.
                files.append((entry.stat().st_mtime_ns, entry.stat().st_size, entry.path))
    room = MOST_BYTES - MOST_BYTES // _CHECKS
    for _, size, path in sorted(files, reverse=True):
        if (room := room - size) < 0:
            Path(path).unlink(missing_ok=True)
