"""Reads edge lists (SNAP text, CSV, TSV): numbers their nodes and converts their weights."""

import decimal
import functools
import re
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from jgs.datasets._common import COUNT_LIMIT, as_weights, check_count
from jgs.datasets._dataset import Dataset
from jgs.datasets._layout import TRIPLES_HINT, Options, find_layout, names_both_ends
from jgs.datasets._rows import SPREADSHEET_ERROR, as_row, is_number, without_filler, without_first_lines
from jgs.datasets._table import Table
from jgs.datasets._text import HEAD_BYTES, NUMBER, fault, line_at

# SNAP's `# Nodes: N Edges: E`, and KONECT's `% E N N` below its line such as `% sym unweighted`.
_SIZES = re.compile(rb"(?m)^#\s*Nodes:\s*(\d+)\s+Edges:\s*(\d+)|^% *(?:a?sym|bip)\b.*\n% *(\d+) +\d+")
_BIPARTITE = re.compile(rb"(?m)^[ \t]*%[ \t]*bip\b")
# Weights with a decimal point and with a decimal comma, thousands grouped or not.
_WITH_POINT = re.compile(rf"{NUMBER}|[-+]?[1-9]\d{{0,2}}(?:,\d{{3}})+(?:\.\d*)?")
_WITH_COMMA = re.compile(r"[-+]?(?:\d+|[1-9]\d{0,2}(?:[. ]\d{3})+)(?:,\d+)?(?:[eE][-+]?\d+)?")
_NAMES_HINT = "Correct it, or pass ids='names' if ids are text."


def read_edge_list(original: bytes, path: Path, options: Options) -> Dataset:
    """Reads one edge per line, in the file's order."""
    bipartite = _BIPARTITE.search(original, 0, HEAD_BYTES)
    original = without_first_lines(original, options.skip_rows)
    claimed_nodes, claimed_edges = _claimed_sizes(original, path)
    text = without_filler(original, "#%" if options.comments is None else options.comments)
    layout = find_layout(text, original, path, options)
    table = Table(text, path, layout)

    edge_index, node_ids = _named_nodes(table) if layout.named else _numbered_nodes(table, options.ids)
    # Where lines start with a number, one that starts with a comment mark is no edge.
    if options.comments is None and (layout.named or not is_number(layout.first_row.filled[0])):
        _check_comments_are_not_edges(original, table, () if node_ids is None else node_ids)
    if bipartite and np.isin(*edge_index).any():  # the sources are numbered first, then the destinations
        if options.ids == "indices":
            raise ValueError(f"{path} is bipartite (`% bip`), and its two sides share ids. Pass ids='auto'.")
        ids = np.arange(edge_index.max() + 1) if node_ids is None else node_ids
        edge_index, kept = _relabel(edge_index + np.array([[0], [len(ids)]]), table)
        node_ids = np.tile(ids, 2)[kept]
    # If only the first row lacks a weight, the layout has no weight column, but the table shows one.
    weights = layout.columns[2:] or (() if options.columns else table.stray_numbers())
    edge_weight = _weights(table, weights[0]) if weights else None
    num_edges = edge_index.shape[1]
    check_count(num_edges, f"{path}: the number of edges")
    if num_edges < claimed_edges:
        cause = f"the file ends after {num_edges:,} edges, but its comment says {claimed_edges:,}."
        remedy = "It is truncated: copy it again, or correct the comment."
        raise fault(path, table.row(num_edges - 1).line, f"{cause} {remedy}")
    num_nodes = max(int(edge_index.max()) + 1, claimed_nodes if options.ids == "indices" else 0)
    return Dataset(edge_index=edge_index, num_nodes=num_nodes, edge_weight=edge_weight, node_ids=node_ids)


def _claimed_sizes(text: bytes, path: Path) -> tuple[int, int]:
    """Returns the numbers of nodes and edges that a comment gives, or zeros."""
    if (match := _SIZES.search(text, 0, HEAD_BYTES)) is None:
        return 0, 0
    nodes, edges = int(match[1] or 0), int(match[2] or match[3])
    for count, what in ((nodes, "nodes"), (edges, "edges")):
        check_count(count, f"{path}, line {line_at(text, match.start())}: the number of {what}")
    return nodes, edges


def _check_comments_are_not_edges(text: bytes, table: Table, node_ids: Iterable[object]) -> None:
    """Refuses to drop a line that may be an edge from a node such as `#jax`, `##ing` or `%`."""
    layout, nodes = table.layout, functools.cache(lambda: set(node_ids))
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
            raise fault(table.path, line_at(text, match.start()), f"{row.quoted} {cause}")


def _named_nodes(table: Table) -> tuple[np.ndarray, np.ndarray]:
    header, columns = table.layout.header, table.layout.columns[:2]
    ends = [(codes, table.convert(codes, fields, _name)) for codes, fields in map(table.spellings, columns)]
    nodes = {name: node for node, name in enumerate(sorted({name for _, names in ends for name in names}))}
    edge_index = np.stack([np.fromiter(map(nodes.get, names), np.int32)[codes] for codes, names in ends])
    headings = [[nodes.get(header.field(column), -1)] for column in columns] if header else []
    if header and (repeated := (edge_index == headings).all(axis=0)).any():
        raise table.fault(int(repeated.argmax()), "repeats the header, as in joined files. Remove it.")
    return edge_index, np.array(list(nodes))


def _name(field: str) -> str:
    if field.startswith("#") and re.fullmatch(SPREADSHEET_ERROR, field[1:]):
        raise ValueError(f"has the spreadsheet error {field} for a node. Correct it.")
    return field


def _numbered_nodes(table: Table, ids: str) -> tuple[np.ndarray, np.ndarray | None]:
    ends = np.stack([_integers(table, column) for column in table.layout.columns[:2]])
    if ids != "indices":
        edge_index, node_ids = _relabel(ends, table)
        return edge_index, None if (node_ids[0], node_ids[-1]) == (0, len(node_ids) - 1) else node_ids
    if ends.min() < 0 or ends.max() >= COUNT_LIMIT - 1:
        outside = ((ends < 0) | (ends >= COUNT_LIMIT - 1)).any(axis=0)
        raise table.fault(int(outside.argmax()), "has an id outside 0 to 2^31 - 2. Pass ids='auto'.")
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
    return np.array(table.convert(codes, fields, integer), np.int64)[codes]


def _integer(field: str, all_floats: bool) -> int:
    """Reads an id, which may be written as a float. Among plain integers, 2.000 may mean 2000."""
    if not is_number(field) or (not all_floats and re.fullmatch(r"[1-9]\d{0,2}\.\d{3}", field)):
        raise ValueError(f"has the id {field!r}, but the others are integers. {_NAMES_HINT}")
    value = decimal.Decimal(field)
    if not -(2**63) <= value < 2**63 or value != value.to_integral_value():
        raise ValueError(f"has the id {field!r}, which is not a 64-bit integer. {_NAMES_HINT}")
    if int(value.as_tuple().exponent) > 0 and abs(value) >= COUNT_LIMIT:
        raise ValueError(f"has the id {field!r}, whose last digits were rounded off. Export ids in full.")
    return int(value)


def _weights(table: Table, column: int) -> np.ndarray:
    leave_out = f"To leave weights out, pass columns={table.layout.columns[:2]}."
    values = table.numbers(column, "iuf")
    # In locales that delimit by semicolons, 1.250 means 1250. A weight between 0 and 1 rules that out.
    may_be_grouped = table.layout.delimiter == ";" and values is not None and values.dtype.kind == "f"
    if values is None or (may_be_grouped and not (abs(values[values != 0]) < 1).any()):
        values = _weights_from_spelling(table, column, leave_out)
    weights = as_weights(values, table.path, f"Subtract the smallest in the file. {leave_out}")
    finite = np.isfinite(weights)
    if not finite.all():
        raise table.fault(int(finite.argmin()), f"has a weight that is not a finite float32. {leave_out}")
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
        if not point and ("," in field or ("." in field and table.layout.delimiter == ";")):
            remedy = "Export weights with no thousands separator, and not with exactly three decimals."
            raise ValueError(f"has {field!r}, whose separator may mark thousands or decimals. {remedy}")
        return float(field.replace(",", ""))

    return np.array(table.convert(codes, fields, weight, f"has no weight, or is cut off. {leave_out}"))[codes]
