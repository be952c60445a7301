"""Finds what a name or a path stands for, and calls its reader."""

import dataclasses
import functools
import os
from collections.abc import Callable
from pathlib import Path

from jgs.datasets import _planetoid
from jgs.datasets._dataset import Dataset
from jgs.datasets._generators import communities, power_law, star
from jgs.datasets._npz import read_npz

_STORED = ("github", "slashdot0902", "tolokers", "road-fla")
_GENERATED: dict[str, Callable[[], Dataset]] = {
    "arxiv-like": functools.partial(power_law, 169_343, 2_315_598, 13_000),
    "star": functools.partial(star, 100_000, 2_000_000),
    "reddit-like": functools.partial(power_law, 232_965, 30_000_000, 21_000),
    "products-like": functools.partial(power_law, 2_449_029, 60_000_000, 17_000),
    "communities": communities,
}


def names() -> tuple[str, ...]:
    """Returns the names that `load` knows: the benchmark suite, then `"communities"`."""
    return (*_planetoid.NAMES, *_STORED, *_GENERATED)


def load(name_or_path: str | os.PathLike[str]) -> Dataset:
    """Loads a graph by name, or from a file."""
    if isinstance(name_or_path, str) and name_or_path.lower() in names():
        name = name_or_path.lower()
        return dataclasses.replace(_load_named(name), name=name)
    path = Path(name_or_path).expanduser()
    if not path.exists() or path.is_dir():
        raise FileNotFoundError(
            f"{str(name_or_path)!r} is neither a file nor one of the datasets {', '.join(names())}."
        )
    return dataclasses.replace(read_npz(path), name=path.stem)


def _load_named(name: str) -> Dataset:
    if name in _GENERATED:
        return _GENERATED[name]()
    setting = os.environ.get("JGS_DATA")
    data_folder = Path(setting).expanduser() if setting else None
    if name in _planetoid.NAMES:
        return _planetoid.load_planetoid(name, data_folder)
    file = Path("graphs", f"{name}.npz")
    if data_folder is None or not (data_folder / file).is_file():
        raise FileNotFoundError(
            f"{name} is not downloaded automatically. Put it at {file} in the folder that JGS_DATA names "
            f"(now {setting or 'unset'}); docs/datasets.md says where it comes from."
        )
    return read_npz(data_folder / file)
