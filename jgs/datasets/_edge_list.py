"""Reads edge lists (SNAP text, CSV, TSV): numbers their nodes and converts their weights."""

import decimal
import functools
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np

from jgs._structure import MAX_COUNT
from jgs.datasets._common import as_weights, check_count, warn_unread
from jgs.datasets._dataset import Dataset
from jgs.datasets._layout import TRIPLES_HINT, Layout, Options, find_layout, names_both_ends
from jgs.datasets._rows import SPREADSHEET_ERROR, as_row, is_number, without_filler, without_first_lines
from jgs.datasets._table import Table
from jgs.datasets._text import HEAD_BYTES, NUMBER, fault, line_at

# SNAP's `# Nodes: N Edges: E`, and KONECT's `% E N N` below its line such as `% sym unweighted`.
_SIZES = re.compile(rb"(?m)^#\s*Nodes:\s*(\d+)\s+Edges:\s*(\d+)|^% *(?:a?sym|bip)\b.*\n% *(\d+) +\d+")
_SYMMETRIC = re.compile(rb"(?m)^[ \t]*%[ \t]*sym\b")
_BIPARTITE = re.compile(rb"(?m)^[ \t]*%[ \t]*bip\b")
# Weights with a decimal point and with a decimal comma, thousands grouped or not.
_WITH_POINT = re.compile(rf"{NUMBER}|[-+]?[1-9]\d{{0,2}}(?:,\d{{3}})+(?:\.\d*)?")
_WITH_COMMA = re.compile(r"[-+]?(?:\d+|[1-9]\d{0,2}(?:[. ]\d{3})+)(?:,\d+)?(?:[eE][-+]?\d+)?")
_NO_ID = "has no node id. The line is incomplete, or the file truncated."
_NAMES_HINT = "Correct it, or pass ids='names' if ids are text."


def read_edge_list(original: bytes, path: Path, options: Options) -> Dataset:
    """Reads one edge per line, in the file's order."""
    bipartite = _BIPARTITE.search(original, 0, HEAD_BYTES)
    original = without_first_lines(original, options.skip_rows)
    claimed_nodes, claimed_edges = _claimed_sizes(original, path)
    text = without_filler(original, "#%" if options.comments is None else options.comments)
    layout = find_layout(text, original, path, options)
    text = without_first_lines(text, layout.first_row.line - 1)
    table = Table(text, path, layout.delimiter, as_text=layout.columns[:2] if layout.named else ())
    if max(layout.columns) >= table.frame.shape[1]:
        raise table.fault(0, f"has no field at position {max(layout.columns)}. Correct it, or columns=.")

    edge_index, node_ids = _named_nodes(table, layout) if layout.named else _numbered(table, layout, options)
    # A line such as `#jax,b` may be an edge, unless the other lines start with a number.
    if options.comments is None and (layout.named or not is_number(layout.first_row.filled[0])):
        _check_comments_are_not_edges(original, path, layout, () if node_ids is None else node_ids)
    if bipartite and np.isin(*edge_index).any():  # the sources are numbered first, then the destinations
        if options.ids == "indices":
            raise ValueError(f"{path} is bipartite (`% bip`), and its two sides share ids. Pass ids='auto'.")
        ids = np.arange(edge_index.max() + 1) if node_ids is None else node_ids
        edge_index, kept = _relabel(edge_index + np.array([[0], [len(ids)]]), table)
        node_ids = np.tile(ids, 2)[kept]
    weights = layout.columns[2:] if options.columns else _weight_among_the_rest(table, layout)
    leave_out = f"To leave weights out, pass columns={layout.columns[:2]}."
    edge_weight = _weights(table, weights[0], leave_out) if weights else None
    num_edges = edge_index.shape[1]
    check_count(num_edges, f"{path}: the number of edges")
    if num_edges < claimed_edges:
        cause = f"the file ends after {num_edges:,} edges, but its comment says {claimed_edges:,}."
        remedy = "It is truncated: copy it again, or correct the comment."
        raise fault(path, table.row(num_edges - 1).line, f"{cause} {remedy}")
    num_nodes = max(int(edge_index.max()) + 1, claimed_nodes if options.ids == "indices" else 0)
    if num_nodes < claimed_nodes:
        isolated = f"{claimed_nodes - num_nodes:,} nodes that its comment counts and that have no edge"
        warn_unread(path, [isolated], "If the ids count from 0, pass ids='indices' to keep them.")
    if _SYMMETRIC.search(original, 0, HEAD_BYTES):
        warn_unread(path, ["the reverse edges that `% sym` implies"], "Append edge_index[::-1] for them.")
    return Dataset(edge_index=edge_index, num_nodes=num_nodes, edge_weight=edge_weight, node_ids=node_ids)


def _weight_among_the_rest(table: Table, layout: Layout) -> Sequence[int]:
    """Returns the column of weights, if there is one, and names any others that hold data."""
    frame, header, weights = table.frame, layout.header, layout.columns[2:]
    rest = [i for i in frame if i not in layout.columns and frame[i].ne("").any()]
    if 0 in rest and any(np.array_equal(frame[0], frame.index + first) for first in (0, 1)):
        rest.remove(0)  # It only numbers the rows.
    # If only the first row lacks a weight, the layout has no weight column, but the table shows one.
    for i in rest:
        if not weights and i >= len((header or layout.first_row).fields):
            weights = (i,) if any(re.match(r"[-+.]*\d", str(x)) for x in frame[i].unique()) else ()
    unread = (f"column {(header and header.field(i)) or i!r}" for i in rest if i not in weights)
    warn_unread(table.path, unread, "Pass columns=(source, destination), and a weight if any.")
    return weights


def _claimed_sizes(text: bytes, path: Path) -> tuple[int, int]:
    """Returns the numbers of nodes and edges that a comment gives, or zeros."""
    if (match := _SIZES.search(text, 0, HEAD_BYTES)) is None:
        return 0, 0
    nodes, edges = int(match[1] or 0), int(match[2] or match[3])
    for count, what in ((nodes, "nodes"), (edges, "edges")):
        check_count(count, f"{path}, line {line_at(text, match.start())}: the number of {what}")
    return nodes, edges


def _check_comments_are_not_edges(text: bytes, path: Path, layout: Layout, names: Iterable[object]) -> None:
    """Refuses to drop a line that may be an edge from a node such as `#jax`, `##ing` or `%`."""
    nodes = functools.cache(lambda: set(names))
    for match in re.finditer(rf"\n[ \t]*([#%](?!{SPREADSHEET_ERROR}).*)".encode(), b"\n" + text):
        row = as_row(0, match[1], layout.delimiter)
        source, destination, *weight = map(row.field, layout.columns)
        fits = len(row.fields) == len(layout.first_row.fields)
        # `# a,b` is an edge that was commented out, although b is a node.
        known = source in nodes() or (destination in nodes() and " " not in row.field(0))
        as_name = len(row.fields) > 1 and re.match(r"[#%]+[^\s#%]", row.text)
        may_be_edge = (fits or known) if as_name else (fits and known and not "".join(weight).isalpha())
        if may_be_edge and not names_both_ends(row.fields):
            cause = "may be a comment or an edge. Pass comments='#%' for a comment, comments='' for an edge."
            raise fault(path, line_at(text, match.start()), f"{row.quoted} {cause}")


def _named_nodes(table: Table, layout: Layout) -> tuple[np.ndarray, np.ndarray]:
    header, columns = layout.header, layout.columns[:2]
    ends = [(end[0], table.convert(*end, _name, _NO_ID)) for end in map(table.spellings, columns)]
    nodes = {name: node for node, name in enumerate(sorted({name for _, names in ends for name in names}))}
    edge_index = np.stack([np.fromiter(map(nodes.get, names), np.int32)[codes] for codes, names in ends])
    headings = [[nodes.get(header.field(column), -1) if header else -1] for column in columns]
    table.refuse((edge_index == headings).all(axis=0), "repeats the header, as in joined files. Remove it.")
    return edge_index, np.array(list(nodes))


def _name(field: str) -> str:
    if field.startswith("#") and re.fullmatch(SPREADSHEET_ERROR, field[1:]):
        raise ValueError(f"has the spreadsheet error {field} for a node. Correct it.")
    return field


def _numbered(table: Table, layout: Layout, options: Options) -> tuple[np.ndarray, np.ndarray | None]:
    ends = np.stack([_integers(table, column) for column in layout.columns[:2]])
    # Many tools start a file with `nodes edges`, and a matrix with `rows columns entries`.
    counts = re.fullmatch(rf"(\d+) (?:\1 )?{ends.shape[1] - 1}", " ".join(layout.first_row.filled))
    if counts and ends.shape[1] > 2 and options.header is layout.header is None and not options.skip_rows:
        remedy = f"Pass skip_rows={layout.first_row.line} or header=False."
        if int(counts[1]) - int(ends[:, 1:].max()) in (0, 1):
            raise table.fault(0, f"may be the numbers of nodes and edges, or an edge. {remedy}")
    if options.ids != "indices":
        edge_index, node_ids = _relabel(ends, table)
        return edge_index, None if (node_ids[0], node_ids[-1]) == (0, len(node_ids) - 1) else node_ids
    outside = (ends < 0) | (ends >= MAX_COUNT)
    table.refuse(outside.T, "has an id outside 0 to 2^31 - 2. Pass ids='auto'.")
    return ends.astype(np.int32), None


def _relabel(ends: np.ndarray, table: Table) -> tuple[np.ndarray, np.ndarray]:
    """Returns the rank of each integer among those that occur, and those integers."""
    if ends.min() < 0 or (highest := ends.max()) >= ends.size:
        codes, ids = table.pandas.factorize(ends.ravel(), sort=True)
        return codes.reshape(2, -1).astype(np.int32), ids
    present = np.zeros(highest + 1, bool)  # For ids this small, a table is faster than hashing.
    present[ends] = True
    ranks = ends.astype(np.int32) if present.all() else (np.cumsum(present, dtype=np.int32) - 1)[ends]
    return ranks, np.flatnonzero(present)


def _integers(table: Table, column: int) -> np.ndarray:
    if (values := table.numbers(column, "i")) is not None:
        return values
    codes, fields = table.spellings(column)
    integer = functools.partial(_integer, all_floats=all("." in field for field in fields))
    return np.array(table.convert(codes, fields, integer, _NO_ID), np.int64)[codes]


def _integer(field: str, all_floats: bool) -> int:
    """Reads an id, which may be written as a float. Among plain integers, 2.000 may mean 2000."""
    if not is_number(field) or (not all_floats and re.fullmatch(r"[1-9]\d{0,2}\.\d{3}", field)):
        raise ValueError(f"has the id {field!r}, but the others are integers. {_NAMES_HINT}")
    value = decimal.Decimal(field)
    if not -(2**63) <= value < 2**63 or value != value.to_integral_value():
        raise ValueError(f"has the id {field!r}, which is not a 64-bit integer. {_NAMES_HINT}")
    if int(value.as_tuple().exponent) > 0 and abs(value) > MAX_COUNT:
        raise ValueError(f"has the id {field!r}, whose last digits were rounded off. Export ids in full.")
    return int(value)


def _weights(table: Table, column: int, leave_out: str) -> np.ndarray:
    values = table.numbers(column, "iuf")
    # In locales that delimit by semicolons, 1.250 means 1250. A weight between 0 and 1 rules that out.
    may_be_grouped = table.delimiter == ";" and values is not None and values.dtype.kind == "f"
    if values is None or (may_be_grouped and not (abs(values[values != 0]) < 1).any()):
        values = _weights_from_spelling(table, column, leave_out)
    weights = as_weights(values)
    table.refuse(~np.isfinite(weights), f"has a weight that is not a finite float32. {leave_out}")
    return weights


def _weights_from_spelling(table: Table, column: int, leave_out: str) -> np.ndarray:
    """Infers the decimal mark from the weights that can be read in only one way: 0,5 but not 1,250."""
    codes, fields = table.spellings(column)
    point = any(_WITH_POINT.fullmatch(field) and not _WITH_COMMA.fullmatch(field) for field in fields)
    comma = any(_WITH_COMMA.fullmatch(field) and not _WITH_POINT.fullmatch(field) for field in fields)

    def weight(field: str) -> float:
        if not (_WITH_COMMA if comma and not point else _WITH_POINT).fullmatch(field):
            raise ValueError(f"has the weight {field!r}, which is no number. {TRIPLES_HINT} {leave_out}")
        if comma and not point:
            return float(field.replace(".", "").replace(" ", "").replace(",", "."))
        if not point and ("," in field or ("." in field and table.delimiter == ";")):
            remedy = "Export weights with no thousands separator, and not with exactly three decimals."
            raise ValueError(f"has {field!r}, whose separator may mark thousands or decimals. {remedy}")
        return float(field.replace(",", ""))

    return np.array(table.convert(codes, fields, weight, f"has no weight, or is cut off. {leave_out}"))[codes]
