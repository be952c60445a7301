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

from jgs.datasets._common import warn_unread
from jgs.datasets._rows import WHITESPACE, Row, count_numbered, is_number, sample_rows, split
from jgs.datasets._text import fault

# These match headings in lower case and without punctuation, such as "src" or "sourcenodeid".
_END = r"(?:node|vertex)?(?:{})(?:node|vertex|n)?(?:id|name|index)?"
_SOURCE = re.compile(_END.format("source|src|from|sender|origin|start|u|v1|node1|nodea|id1"))
_DESTINATION = re.compile(_END.format("target|tgt|destination|dest|dst|to|receiver|end|v|v2|node2|nodeb|id2"))
# The first of these that any heading matches picks the weight.
_WEIGHTS = ("(?:edge)?weights?", "w|value|strength|count|score|rating|cost|distance|length", "sign")
# More lines of words than this above the first pair of numbers are edges between named nodes.
_MOST_TITLE_LINES = 10
_COLUMNS = "(source, destination) or (source, destination, weight), as headings or positions from 0"
TRIPLES_HINT = "If the rows are triples of head, relation and tail, pass columns=(0, 2)."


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
        columns = (0, 1) if self.columns is None else self.columns
        delimiter = WHITESPACE if self.delimiter is None else self.delimiter
        are_columns = isinstance(columns, list | tuple) and len(columns) in (2, 3)
        are_columns = are_columns and all(isinstance(column, str) or _is_count(column) for column in columns)
        for option, holds, expected in (
            ("header", isinstance(self.header, bool | None), "True, False or None"),
            ("columns", are_columns, _COLUMNS),
            ("delimiter", isinstance(delimiter, str) and len(delimiter.encode()) == 1, "one ASCII character"),
            ("comments", isinstance(self.comments, str | None), "a string of comment characters"),
            ("skip_rows", _is_count(self.skip_rows), "a number of lines"),
            ("ids", self.ids in ("auto", "indices", "names"), "'auto', 'indices' or 'names'"),
        ):
            if not holds:
                raise ValueError(f"{option} is {getattr(self, option)!r}, but must be {expected}.")


@dataclasses.dataclass(frozen=True)
class Layout:
    """Where the edges of a file are."""

    delimiter: str
    first_row: Row
    columns: tuple[int, ...]  # source, destination and perhaps weight
    header: Row | None
    named: bool  # whether ids are names, not integers


def find_layout(text: bytes, original: bytes, path: Path, options: Options) -> Layout:
    """Finds the layout of `text`, which is `original` with its comments emptied."""
    delimiter, rows = sample_rows(text, options.delimiter)
    header, edges = _split_off_header(rows, delimiter, path, options) if rows else (None, [])
    if not edges:
        line = rows[-1].line if rows else original.count(b"\n")
        cause = "It is empty or truncated, unless edges start with # or %: then pass comments=''."
        raise fault(path, line, f"the file ends before its first edge. {cause}")
    titles = rows[: rows.index(header or edges[0])]
    if len(titles) > _MOST_TITLE_LINES or any(len(row.filled) == len(edges[0].filled) for row in titles):
        unread = f"lines {titles[0].line} to {titles[-1].line}, which start with {titles[0].quoted}"
        warn_unread(path, [unread], f"If they are titles, pass skip_rows={titles[-1].line}.")
    header = header or _commented_header(original, edges[0], delimiter, options)
    if options.columns is not None:
        columns = tuple(_position(column, header, edges[0], path) for column in options.columns)
        if len(set(columns)) < len(columns):
            raise ValueError(f"columns is {options.columns!r}, which names one column twice.")
    elif header is not None:
        columns = _columns_by_heading(header, path)
    else:
        columns = _columns_by_position(edges, path)

    numbered = sum(all(_is_meant_as_number(row.field(column)) for column in columns[:2]) for row in edges)
    named = options.ids == "names" or (options.ids == "auto" and 2 * numbered < len(edges))
    return Layout(delimiter, edges[0], columns, header, named)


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

    # First look for a row with known headings, such as "source" and "target".
    headings = [column for column in options.columns or () if isinstance(column, str)]
    for index, row in enumerate(rows[:first_numbered]):
        if not (set(headings) <= set(row.fields) if headings else _is_worded_header(row, rows[index + 1 :])):
            continue
        if len(row.fields) < width:
            cause = f"the header {row.quoted} has {len(row.fields)} fields, but the rows have {width}."
            remedy = f"Pass skip_rows={row.line} and columns=(source, destination)."
            raise fault(path, row.line, f"{cause} {remedy}")
        if delimiter != WHITESPACE or len(row.fields) == width:  # else it is a sentence
            return row, rows[index + 1 :]

    first_full = next((i for i, row in enumerate(rows) if len(row.fields) == width and row.filled[1:]), 0)
    most_title_lines = 0 if options.ids == "names" else _MOST_TITLE_LINES
    if not options.header and count_numbered(rows) and first_numbered <= most_title_lines:
        return _header_above_numbers(rows[:first_numbered], rows[first_numbered], path), rows[first_numbered:]
    if options.header or _is_header_above_names(rows[first_full], rows[first_full + 1 :], path):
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
    # Two rows that share a field are more likely edges between named nodes than titles.
    full = [row for row in above if len(row.fields) == len(first_edge.fields)]
    if any(set(one.filled) & set(other.filled) for one, other in itertools.combinations(full, 2)):
        raise _title_or_edge(full[0], first_edge, path)
    if full and full[-1] is above[-1] and full[-1].filled[1:] and not any(map(is_number, full[-1].filled)):
        return full[-1]
    for row in above:
        if any(re.match(r"[-+]?\d", field) for field in row.filled[: 2 if row in full else 1]):
            raise _title_or_edge(row, first_edge, path)
    return None


def _is_header_above_names(row: Row, below: list[Row], path: Path) -> bool:
    if len(row.filled) < 2:
        cause = f"{row.quoted} has one field, but an edge needs two. If it has two, pass its delimiter=."
        raise fault(path, row.line, cause)
    if not below or any(map(is_number, row.filled)):
        return False
    numeric = {i for i in range(len(row.fields)) if all(is_number(other.field(i)) for other in below)}
    recurs = any(set(row.filled[:2]).intersection(other.filled[:2]) for other in below)
    # Words above numbers suggest a header, and names that come again suggest an edge.
    if bool(numeric) != recurs or numeric.intersection(_weight_columns(row)):
        return bool(numeric)
    raise fault(path, row.line, f"{row.quoted} may be a header or an edge. Pass header=True or header=False.")


def _title_or_edge(row: Row, first_edge: Row, path: Path) -> ValueError:
    cause = f"{row.quoted} may be a title or a damaged edge. Correct it, or pass"
    names = "if nodes have names, pass ids='names' and header=False"
    return fault(path, row.line, f"{cause} skip_rows={first_edge.line - 1} to skip it; {names}.")


def _commented_header(original: bytes, first_edge: Row, delimiter: str, options: Options) -> Row | None:
    """Returns the comment just above the edges if it names their columns, as SNAP's does."""
    if (line := first_edge.line - 1) == 0 or options.header is False:
        return None
    comment = next(itertools.islice(io.BytesIO(original), line - 1, None)).decode().rstrip()
    row = Row(line, comment, split(comment.lstrip(" #%" + (options.comments or "")), delimiter))
    return row if len(row.fields) == len(first_edge.fields) and names_both_ends(row.fields) else None


def _columns_by_heading(header: Row, path: Path) -> tuple[int, ...]:
    sources, destinations = _headed(header.fields, _SOURCE), _headed(header.fields, _DESTINATION)
    weights = _weight_columns(header)
    others = [column for column, heading in enumerate(header.fields) if heading and column not in weights]
    ends = sources + destinations if len(sources) == len(destinations) == 1 else others
    if len(weights) > 1 or len(ends) != 2 or ends[0] in destinations or ends[1] in sources:
        raise _unclear_columns(header, path)
    return (*ends, *weights)


def _weight_columns(header: Row) -> list[int]:
    names = _WEIGHTS if len(header.fields) > 2 else _WEIGHTS[:-1]  # Of two columns, "sign" names nodes.
    return next(filter(None, (_headed(header.fields, re.compile(each)) for each in names)), [])


def _columns_by_position(edges: list[Row], path: Path) -> tuple[int, ...]:
    columns = tuple(i for i in range(len(edges[0].fields)) if any(row.field(i) for row in edges))
    if len(columns) not in (2, 3):
        raise _unclear_columns(edges[0], path)
    first, second = ({row.field(i) for row in edges} for i in columns[:2])
    third = {row.field(columns[2]) if len(columns) == 3 else "" for row in edges}
    # In `7 part_of 12` the two integers may be the nodes. So they may in `part_of 7 12`, if they recur.
    for words, ids in ((second, first), (first, second & third)):
        if ids and all(map(str.isdigit, ids | third)) and not any(map(_is_meant_as_number, words)):
            raise _unclear_columns(edges[0], path)
    return columns


def _unclear_columns(row: Row, path: Path) -> ValueError:
    cause = f"it is not clear which fields of {row.quoted} are the source, the destination and the weight."
    return fault(path, row.line, f"{cause} Pass columns={_COLUMNS}. {TRIPLES_HINT}")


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


def _is_meant_as_number(field: str) -> bool:
    """Counts 2,000 too, so that such ids are refused and do not pass for names."""
    return is_number(field) or re.fullmatch(r"[1-9]\d{0,2}(?:[,. ]\d{3})+", field) is not None


def _is_count(value: object) -> bool:
    return isinstance(value, int) and value >= 0
