"""Works out from an edge list's first rows where its edges start and what its columns mean.

Whatever can be read in two ways is refused, with the option of `load` that settles it.
"""

import collections
import dataclasses
import io
import itertools
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Literal

from jgs.datasets._rows import WHITESPACE, Row, count_numbered, is_number, sample_rows, split
from jgs.datasets._text import fault

# Headings, in lower case and without punctuation. The ends may carry "node", "id" and the like.
_END = r"(?:node|vertex)?(?:{})(?:node|vertex|n)?(?:id|name|index)?"
_SOURCE = re.compile(_END.format("source|src|from|sender|origin|start|u|v1|node1|nodea|id1"))
_DESTINATION = re.compile(_END.format("target|tgt|destination|dest|dst|to|receiver|end|v|v2|node2|nodeb|id2"))
_WEIGHT = re.compile(r"(?:edge)?weights?")
_WEIGHT_BY_ANOTHER_NAME = re.compile(r"w|value|strength|count|score|rating|cost|distance|length")
# More lines of words than this above the first pair of numbers are edges between named nodes.
_MOST_TITLE_LINES = 10


@dataclasses.dataclass(frozen=True)
class Options:
    """The edge-list options of `load`, which documents them."""

    header: bool | None = None
    columns: Sequence[int | str] | None = None
    delimiter: str | None = None
    comments: str | None = None
    skip_rows: int = 0
    ids: Literal["auto", "indices", "names"] = "auto"

    def __post_init__(self) -> None:
        def require(holds: bool, option: str, expected: str) -> None:
            if not holds:
                raise ValueError(f"{option} is {getattr(self, option)!r}, but must be {expected}.")

        require(self.header is None or isinstance(self.header, bool), "header", "True, False or None")
        require(
            self.columns is None
            or (
                isinstance(self.columns, list | tuple)
                and len(self.columns) in (2, 3)
                and all(isinstance(column, str) or _is_count(column) for column in self.columns)
            ),
            "columns",
            "(source, destination) or (source, destination, weight), as headings or positions from 0",
        )
        require(
            self.delimiter is None or (isinstance(self.delimiter, str) and len(self.delimiter.encode()) == 1),
            "delimiter",
            "one ASCII character",
        )
        require(isinstance(self.comments, str | None), "comments", "a string of comment characters")
        require(_is_count(self.skip_rows), "skip_rows", "a number of lines")
        require(self.ids in ("auto", "indices", "names"), "ids", "'auto', 'indices' or 'names'")


@dataclasses.dataclass(frozen=True)
class Layout:
    """Where the edges of a file are."""

    delimiter: str
    first_row: Row
    columns: tuple[int, ...]  # source, destination and perhaps weight
    headings: tuple[str, ...]  # of source and destination; empty without a header
    named: bool  # whether ids are names, not integers


def find_layout(text: bytes, original: bytes, path: Path, options: Options) -> Layout:
    """Finds the layout of `text`, which is `original` with its comments emptied."""
    delimiter, rows = sample_rows(text, options.delimiter)
    header, edges = _split_off_header(rows, delimiter, path, options) if rows else (None, [])
    if not edges:
        line = rows[-1].line if rows else original.count(b"\n")
        raise fault(path, line, "the file ends before its first edge. It is empty or truncated.")
    header = header or _commented_header(original, edges[0], delimiter, options)
    if options.columns is not None:
        columns = tuple(_position(column, header, edges[0], path) for column in options.columns)
        if len(set(columns)) < len(columns):
            raise ValueError(f"columns is {options.columns!r}, which names one column twice.")
    elif header is not None:
        columns = _columns_by_heading(header, path)
    else:
        columns = _columns_by_position(edges, path)

    numbered = sum(all(_is_meant_as_number(_field(row, column)) for column in columns[:2]) for row in edges)
    named = options.ids == "names" or (options.ids == "auto" and 2 * numbered < len(edges))
    headings = tuple(_field(header, column) for column in columns[:2]) if header else ()
    return Layout(delimiter, edges[0], columns, headings, named)


def names_both_ends(fields: list[str]) -> bool:
    """Whether these are headings that say which columns are the source and the destination."""
    return bool(_headed(fields, _SOURCE) and _headed(fields, _DESTINATION))


def _split_off_header(
    rows: list[Row], delimiter: str, path: Path, options: Options
) -> tuple[Row | None, list[Row]]:
    """Returns the header, if there is one, and the rows of edges. Titles are dropped."""
    if options.header is False:
        return None, rows
    first_numbered = next((index for index, row in enumerate(rows) if row.starts_with_two_numbers), len(rows))
    width = collections.Counter(len(row.fields) for row in reversed(rows)).most_common(1)[0][0]

    # A header that gives itself away by its words.
    headings = [column for column in options.columns or () if isinstance(column, str)]
    for index, row in enumerate(rows[:first_numbered]):
        if not (set(headings) <= set(row.fields) if headings else _is_worded_header(row, rows[index + 1 :])):
            continue
        if len(row.fields) < width:
            cause = f"the header {row.quoted} has {len(row.fields)} fields, but the rows have {width}."
            raise fault(
                path, row.line, f"{cause} Pass skip_rows={row.line} and columns=(source, destination)."
            )
        if delimiter != WHITESPACE or len(row.fields) == width:  # else it is a sentence
            return row, rows[index + 1 :]

    first_full = next(
        (index for index, row in enumerate(rows) if len(row.fields) == width and len(row.filled) > 1), 0
    )
    if options.header:
        return rows[first_full], rows[first_full + 1 :]
    most_title_lines = 0 if options.ids == "names" else _MOST_TITLE_LINES
    if count_numbered(rows) and first_numbered <= most_title_lines:
        return _header_above_numbers(rows[:first_numbered], rows[first_numbered], path), rows[first_numbered:]
    if _is_header_above_names(rows[first_full], rows[first_full + 1 :], path):
        return rows[first_full], rows[first_full + 1 :]
    if first_full:
        raise _title_or_edge(rows[0], rows[first_full], path)
    return None, rows


def _is_worded_header(row: Row, below: list[Row]) -> bool:
    """Whether a row names both ends, and not because nodes happen to be called "u" and "v"."""
    ends = {row.fields[column] for column in _headed(row.fields, _SOURCE) + _headed(row.fields, _DESTINATION)}
    return names_both_ends(row.fields) and not any(
        other.fields != row.fields and ends.intersection(other.fields) for other in below
    )


def _header_above_numbers(above: list[Row], first_edge: Row, path: Path) -> Row | None:
    # Titles do not chain as edges between named nodes do.
    full = [row for row in above if len(row.fields) == len(first_edge.fields)]
    if any(set(one.filled) & set(other.filled) for one, other in itertools.combinations(full, 2)):
        raise _title_or_edge(full[0], first_edge, path)
    if above and len(above[-1].fields) == len(first_edge.fields):
        headings = above[-1].filled
        if len(headings) > 1 and not any(map(is_number, headings)):
            return above[-1]
    for row in above:
        same_width = len(row.fields) == len(first_edge.fields)
        if any(re.match(r"[-+]?\d", field) for field in row.filled[: 2 if same_width else 1]):
            raise _title_or_edge(row, first_edge, path)
    return None


def _is_header_above_names(row: Row, below: list[Row], path: Path) -> bool:
    if len(row.filled) < 2:
        cause = f"{row.quoted} has one field, but an edge needs two. If it has two, pass its delimiter=."
        raise fault(path, row.line, cause)
    if not below or any(map(is_number, row.filled)):
        return False
    if any(all(is_number(_field(other, column)) for other in below) for column in range(len(row.fields))):
        return True
    if any(set(row.filled[:2]).intersection(other.filled[:2]) for other in below):
        return False
    raise fault(path, row.line, f"{row.quoted} may be a header or an edge. Pass header=True or header=False.")


def _title_or_edge(row: Row, first_edge: Row, path: Path) -> ValueError:
    return fault(
        path,
        row.line,
        f"{row.quoted} may be a title or a damaged edge. Correct it, or pass skip_rows={first_edge.line - 1} "
        "to skip it; if nodes have names, pass ids='names' and header=False.",
    )


def _commented_header(original: bytes, first_edge: Row, delimiter: str, options: Options) -> Row | None:
    """Returns the comment just above the edges if it names their columns, as SNAP's does."""
    line = first_edge.line - 1
    if line <= options.skip_rows or options.header is False:
        return None
    comment = next(itertools.islice(io.BytesIO(original), line - 1, None)).decode().rstrip()
    fields = split(comment.lstrip(" #%" + (options.comments or "")), delimiter)
    if len(fields) == len(first_edge.fields) and names_both_ends(fields):
        return Row(line, comment, fields)
    return None


def _columns_by_heading(header: Row, path: Path) -> tuple[int, ...]:
    sources, destinations = _headed(header.fields, _SOURCE), _headed(header.fields, _DESTINATION)
    weights = _headed(header.fields, _WEIGHT) or _headed(header.fields, _WEIGHT_BY_ANOTHER_NAME)
    if len(weights) <= 1:
        if len(sources) == len(destinations) == 1:
            return (*sources, *destinations, *weights)
        ends = [column for column, heading in enumerate(header.fields) if heading and column not in weights]
        if len(ends) == 2 and ends[0] not in destinations and ends[1] not in sources:
            return (*ends, *weights)
    raise _unclear_columns(header, path)


def _columns_by_position(edges: list[Row], path: Path) -> tuple[int, ...]:
    width = len(edges[0].fields)
    columns = tuple(column for column in range(width) if any(_field(row, column) for row in edges))
    if len(columns) not in (2, 3):
        raise _unclear_columns(edges[0], path)
    return columns


def _unclear_columns(row: Row, path: Path) -> ValueError:
    return fault(
        path,
        row.line,
        f"it is not clear which fields of {row.quoted} are the source, the destination and the weight. "
        "Pass columns=(source, destination) or (source, destination, weight), as headings or positions.",
    )


def _position(column: int | str, header: Row | None, first_edge: Row, path: Path) -> int:
    if isinstance(column, int):
        return column
    if header is None or header.fields.count(column) != 1:
        row = header or first_edge
        raise fault(path, row.line, f"{row.quoted} has no single heading {column!r}. Correct columns=.")
    return header.fields.index(column)


def _headed(fields: list[str], pattern: re.Pattern[str]) -> list[int]:
    """Returns the columns whose heading matches, leaving aside case, punctuation and a unit."""
    words = (re.sub(r"\(.*\)|\[.*\]|[\W_]", "", field.lower()) for field in fields)
    return [column for column, word in enumerate(words) if pattern.fullmatch(word)]


def _field(row: Row, column: int) -> str:
    return row.fields[column] if column < len(row.fields) else ""


def _is_meant_as_number(field: str) -> bool:
    """Counts 2,000 too, so that such ids are refused and do not pass for names."""
    return is_number(field) or re.fullmatch(r"[1-9]\d{0,2}(?:[,. ]\d{3})+", field) is not None


def _is_count(value: object) -> bool:
    return isinstance(value, int) and value >= 0
