"""Finds what a name or a path stands for, and calls its reader."""

from __future__ import annotations

import dataclasses
import functools
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Literal

from jgs.datasets import _planetoid
from jgs.datasets._dataset import Dataset
from jgs.datasets._edge_list import read_edge_list
from jgs.datasets._generators import communities, power_law, star
from jgs.datasets._layout import Options
from jgs.datasets._matrix_market import has_banner, read_matrix_market
from jgs.datasets._metis import read_if_metis
from jgs.datasets._networkx import without_attributes
from jgs.datasets._npz import read_npz
from jgs.datasets._other_formats import refuse_other_formats
from jgs.datasets._text import COMPRESSED_SUFFIXES, read_text

_STORED = ("github", "slashdot0902", "tolokers", "road-fla", "ogbl-ddi", "wiki-squirrel")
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


def load(
    name_or_path: str | os.PathLike[str],
    *,
    header: bool | None = None,
    columns: Sequence[int | str] | None = None,
    delimiter: str | None = None,
    comments: str | None = None,
    skip_rows: int = 0,
    ids: Literal["auto", "indices", "names"] = "auto",
) -> Dataset:
    """Loads a graph by name, or from an edge list, a Matrix Market file, a METIS file or an `.npz`.

    docs/datasets.md lists the named graphs and the rules of each format. Whatever a file holds and the result
    lacks is named in a warning. The keywords are for edge lists, and are needed only where a message asks for
    one, or for the few files that cannot be told from another valid edge list.

    Args:
        name_or_path: one of `names()`, or a file. A `Path` is always a file.
        header: whether a row of headings precedes the edges.
        columns: `(source, destination)` or `(source, destination, weight)`, as headings or positions.
        delimiter: the character between fields; `" "` stands for any run of spaces and tabs. By default it is
            found among tab, `;`, `,`, `|` and `" "`.
        comments: the characters that start a comment line; by default `#` and `%`.
        skip_rows: the number of lines to ignore at the top.
        ids: `"auto"` relabels as described above. `"indices"` keeps integer ids as they are, so that unused
            ids are isolated nodes. `"names"` compares ids as text, so that `007` and `7` differ.

    Raises:
        ValueError: the file is damaged or ambiguous. The message gives the line, the cause and, where one
            settles it, an option.
        OSError: the data cannot be found or downloaded. The message says which files to put where.

    >>> load("communities").num_nodes
    1000
    """
    options = Options(header, columns, delimiter, comments, skip_rows, ids)
    if isinstance(name_or_path, str) and name_or_path.lower() in names():
        name = name_or_path.lower()
        _refuse_options(options, f"{name} is a named dataset")
        return dataclasses.replace(_load_named(name), name=name)
    path = Path(name_or_path).expanduser()
    if not path.exists() or path.is_dir():
        raise FileNotFoundError(
            f"{str(name_or_path)!r} is neither a file nor one of the datasets {', '.join(names())}."
        )
    plain = path.with_suffix("") if path.suffix.lower() in COMPRESSED_SUFFIXES else path
    return dataclasses.replace(_load_file(path, plain.suffix.lower(), options), name=plain.stem)


def _load_file(path: Path, suffix: str, options: Options) -> Dataset:
    if suffix == ".npz":
        _refuse_options(options, f"{path} is an .npz file")
        return read_npz(path)
    text = read_text(path)
    # A Matrix Market file read as an edge list would give its sizes as an edge.
    if suffix == ".mtx" or has_banner(text):
        _refuse_options(options, f"{path} is a Matrix Market file")
        return read_matrix_market(text, path)
    if options == Options():  # any option says that the file is an edge list
        refuse_other_formats(text, path)
        if graph := read_if_metis(text, path, suffix):
            return graph
    text, options = without_attributes(text, path, options)
    return read_edge_list(text, path, options)


def _refuse_options(options: Options, reason: str) -> None:
    given = [option for option, default in vars(Options()).items() if getattr(options, option) != default]
    if given:
        raise ValueError(f"Only edge lists take {' and '.join(given)}, and {reason}. Leave that out.")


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
