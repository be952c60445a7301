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
    """Loads a graph by name, or from a file. docs/datasets.md lists the named graphs and their sources.

    **Formats.** A file may be any of these:

    - An edge list (SNAP, KONECT, NetworkX, CSV, TSV) has one directed edge on each line. The edges keep the
      file's order, duplicates included.
    - Matrix Market, in `coordinate` form and of any type but `complex`, gives an edge from row to column for
      each entry. Symmetric and skew-symmetric matrices are expanded. The sizes may stand in a comment.
    - METIS, named `.graph` or `.metis`, gives both directions of each edge, with its weight. Node sizes and
      node weights are left out.
    - An `.npz` from `scipy.sparse.save_npz` gives an edge from row to column for each stored entry, except
      for `False` and for the zeros that pad BSR and DIA.
    - An `.npz` with an `edge_index` has arrays that are named as the fields of `Dataset`. `num_nodes` is
      optional, and other arrays are ignored.
    - An `.npz` may instead have `edges` of shape `[E, 2]`, or a CSR matrix as `adj_data`, `adj_indices`,
      `adj_indptr` and `adj_shape`. `x` may be called `node_features`, `features` or `attr_*`, and `y` may be
      called `node_labels`, `labels` or `target`. `train_masks` and the like, of shape `[splits, N]`, become
      masks of shape `[N, splits]`.

    DIMACS files are refused with the options that read them. GML, GraphML, GEXF, Pajek, NetworkX's adjacency
    lists and dense or complex Matrix Market files are refused with a line of code that converts them.

    Text may be compressed with gzip, bzip2, xz or Zstandard, and is held in memory while it is parsed.
    Matrices must be square. Their edges, and those of METIS, come sorted by destination, then source. A
    header that claims 2^31 nodes or edges, or more data than the file has, is refused before arrays of that
    size are allocated.

    Weights from text are float32, and weights from `.npz` keep their type. There is a warning if float32
    changes whole-number weights or makes different large ones equal, as it does with Unix times.

    **Edge lists.** Titles, a header, comments, blank rows, quotes, any line ending, a byte-order mark,
    UTF-16, Windows-1252 and decimal commas need no options. A file in another one-byte encoding gives the
    right graph, but with misspelt names: save it as UTF-8.

    - Without a header, the columns are source, destination and, if there is a third, weight. A header picks
      them by name (`source`, `from`, `src`; `target`, `to`, `dst`; `weight`, `value`, `count`; and the like),
      and other columns are then ignored.
    - Ids that are exactly 0 to N - 1 are kept. Others, whether sparse, counted from 1 or names, are
      relabelled in sorted order, and `node_ids` holds the originals. Names are trimmed and brought to Unicode
      NFC; case matters.
    - No edge is added, even if a comment such as KONECT's `% sym` calls the graph undirected.
    - Under KONECT's first line `% bip`, source 1 and destination 1 are different nodes. If the two sides
      share ids, all sources are numbered first and the destinations after them, and `node_ids` holds each
      node's id on its own side.
    - NetworkX's attributes, as in `0 1 {'weight': 4}`, give the weight. If only some edges have one, the
      others get 1, as in NetworkX.

    **Files that cannot be told from a valid edge list** load without an error:

    - A plain file that is cut off but still ends in a well-formed edge gives a smaller graph. SNAP's
      `# Nodes: N Edges: E` or KONECT's line of counts makes that an error.
    - A first line of numbers, such as counts or pandas' default headings `0,1`, is read as an edge. Pass
      `skip_rows=1`.
    - Triples whose head, relation and tail are all integers give edges from head to relation, with the tail
      as weight. Pass `columns=(0, 2)`.
    - If users and items are numbered separately, user 1 and item 1 become one node. Put `% bip` on the first
      line.

    The keywords are for edge lists. Apart from those cases, they are needed only where an error asks for one.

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
