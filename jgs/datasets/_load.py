"""Finds what a name or a path stands for, and calls its reader."""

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
    """Loads a graph by name, or from a file.

    Real graphs of the suite are looked for under the folder that `JGS_DATA` names; Planetoid is
    otherwise downloaded, Pubmed without features or labels. A file may be an edge list, Matrix
    Market or METIS (any of them compressed or not), or `.npz`. The options are for edge lists, and
    are needed only where an error asks for one.

    Args:
      name_or_path: one of `names()`, or a file. A `Path` is always a file.
      header: whether a row of headings precedes the edges.
      columns: `(source, destination)` or `(source, destination, weight)`, as headings or positions.
      delimiter: the character between fields; `" "` stands for any run of spaces and tabs.
      comments: the characters that start a comment line; by default `#` and `%`.
      skip_rows: the number of lines to ignore at the top.
      ids: `"auto"` relabels nodes unless their ids are exactly 0 to N - 1; `"indices"` keeps
        integer ids as they are; `"names"` compares ids as text.

    Raises:
      ValueError: the file is damaged or ambiguous. The message gives the line and the cause.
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
