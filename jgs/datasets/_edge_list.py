"""Reads edge lists (SNAP text, CSV, TSV): numbers their nodes and converts their weights."""

import decimal
import re
from pathlib import Path

import numpy as np

from jgs.datasets._dataset import COUNT_LIMIT, Dataset, check_count
from jgs.datasets._layout import Layout, Options, find_layout, names_both_ends
from jgs.datasets._rows import (
    SPREADSHEET_ERROR,
    is_number,
    split,
    without_filler,
    without_first_lines,
)
from jgs.datasets._table import Table
from jgs.datasets._text import NUMBER, as_weights, fault, line_at

_DEFAULT_COMMENTS = "#%"
_SNAP_SIZES = re.compile(rb"^#\s*Nodes:\s*(\d+)\s+Edges:\s*(\d+)", re.MULTILINE)
# SNAP gives the sizes within its first few lines.
_SNAP_SIZES_WITHIN_BYTES = 1 << 16
# Weights with a decimal point and with a decimal comma, thousands grouped or not.
_WITH_POINT = re.compile(rf"{NUMBER}|[-+]?[1-9]\d{{0,2}}(?:,\d{{3}})+(?:\.\d*)?")
_WITH_COMMA = re.compile(r"[-+]?(?:\d+|[1-9]\d{0,2}(?:[. ]\d{3})+)(?:,\d+)?(?:[eE][-+]?\d+)?")
_NAMES_HINT = "Correct it, or pass ids='names' if ids are text."


def read_edge_list(original: bytes, path: Path, options: Options) -> Dataset:
    """Reads one edge per line, in the file's order."""
    comments = _DEFAULT_COMMENTS if options.comments is None else options.comments
    claimed_nodes, claimed_edges = _claimed_sizes(original, path, options)
    text = without_filler(without_first_lines(original, options.skip_rows), comments)
    layout = find_layout(text, original, path, options)
    if layout.named and options.comments is None:
        _check_comments_are_not_edges(original, path, layout, options.skip_rows)
    table = Table(text, path, layout)

    edge_index, node_ids = _named_nodes(table) if layout.named else _numbered_nodes(table, options.ids)
    edge_weight = _weights(table) if len(layout.columns) == 3 else None
    num_edges = edge_index.shape[1]
    check_count(num_edges, f"{path}: the number of edges")
    if num_edges < claimed_edges:
        raise fault(
            path,
            table.row(num_edges - 1).line,
            f"the file ends after {num_edges:,} edges, but its comment says {claimed_edges:,}. "
            "It is truncated: copy it again, or correct the comment.",
        )
    num_nodes = int(edge_index.max()) + 1
    if options.ids == "indices":
        num_nodes = max(num_nodes, claimed_nodes)
    return Dataset(edge_index=edge_index, num_nodes=num_nodes, edge_weight=edge_weight, node_ids=node_ids)


def _claimed_sizes(original: bytes, path: Path, options: Options) -> tuple[int, int]:
    """Returns the numbers in SNAP's `# Nodes: N Edges: E`, or zeros."""
    match = _SNAP_SIZES.search(original, 0, _SNAP_SIZES_WITHIN_BYTES)
    if match is None or (line := line_at(original, match.start())) <= options.skip_rows:
        return 0, 0
    check_count(int(match[1]), f"{path}, line {line}: the number of nodes")
    check_count(int(match[2]), f"{path}, line {line}: the number of edges")
    return int(match[1]), int(match[2])


def _check_comments_are_not_edges(original: bytes, path: Path, layout: Layout, skip_rows: int) -> None:
    """Refuses to drop a line such as `#jax,#python` from a file of named nodes."""
    for match in re.finditer(rf"\n[ \t]*([#%](?!{SPREADSHEET_ERROR})[^\s#%].*)".encode(), b"\n" + original):
        fields = split(match[1].decode(), layout.delimiter)
        if len(fields) != len(layout.first_row.fields) or names_both_ends(fields):
            continue
        if (line := line_at(original, match.start())) > skip_rows:
            cause = "may be a comment or an edge. Pass comments='#%' for a comment, comments='' for an edge."
            raise fault(path, line, f"{match[1].decode()[:80]!r} {cause}")


def _named_nodes(table: Table) -> tuple[np.ndarray, np.ndarray]:
    spellings = [table.spellings(column) for column in table.layout.columns[:2]]
    ends = [(codes, table.convert(codes, fields, _name, "node id")) for codes, fields in spellings]
    names = sorted({name for _, values in ends for name in values})
    node_of_name = {name: node for node, name in enumerate(names)}
    edge_index = np.stack(
        [np.array([node_of_name[name] for name in values], np.int32)[codes] for codes, values in ends]
    )
    headings = table.layout.headings
    if headings and all(heading in node_of_name for heading in headings):
        source, destination = (node_of_name[heading] for heading in headings)
        repeated = (edge_index[0] == source) & (edge_index[1] == destination)
        if repeated.any():
            raise table.fault(int(repeated.argmax()), "repeats the header, as in joined files. Remove it.")
    return edge_index, np.array(names)


def _name(field: str) -> str:
    if field.startswith("#") and re.fullmatch(SPREADSHEET_ERROR, field[1:]):
        raise ValueError(f"has the spreadsheet error {field} for a node. Correct it.")
    return field


def _numbered_nodes(table: Table, ids: str) -> tuple[np.ndarray, np.ndarray | None]:
    ends = np.stack([_integers(table, column) for column in table.layout.columns[:2]])
    lowest, highest = ends.min(), ends.max()
    if ids == "indices":
        if lowest < 0 or highest >= COUNT_LIMIT - 1:
            outside = ((ends < 0) | (ends >= COUNT_LIMIT - 1)).any(axis=0)
            raise table.fault(int(outside.argmax()), "has an id outside 0 to 2^31 - 2. Pass ids='auto'.")
        return ends.astype(np.int32), None
    if lowest >= 0 and highest < ends.size:  # a table by id is no larger than the edges, and beats hashing
        present = np.zeros(highest + 1, bool)
        present[ends] = True
        if present.all():
            return ends.astype(np.int32), None
        return (np.cumsum(present, dtype=np.int32) - 1)[ends], np.flatnonzero(present)
    codes, node_ids = table.pandas.factorize(ends.ravel(), sort=True)
    return codes.reshape(2, -1).astype(np.int32), node_ids


def _integers(table: Table, column: int) -> np.ndarray:
    if (values := table.numbers(column, "i")) is not None:
        return values
    codes, fields = table.spellings(column)
    return np.array(table.convert(codes, fields, _integer, "node id"), np.int64)[codes]


def _integer(field: str) -> int:
    """Reads an id, which `numpy.savetxt` and spreadsheets may have written as a float."""
    if not is_number(field):
        raise ValueError(f"has the id {field!r}, but the others are integers. {_NAMES_HINT}")
    value = decimal.Decimal(field)
    if not -(2**63) <= value < 2**63 or value != value.to_integral_value():
        raise ValueError(f"has the id {field!r}, which is not a 64-bit integer. {_NAMES_HINT}")
    if int(value.as_tuple().exponent) > 0 and abs(value) >= COUNT_LIMIT:
        raise ValueError(f"has the id {field!r}, whose last digits were rounded off. Export ids in full.")
    return int(value)


def _weights(table: Table) -> np.ndarray:
    column = table.layout.columns[2]
    values = table.numbers(column, "iuf")
    # Semicolons come from places where 1.250 is a thousand and more. A fraction rules that out.
    if values is None or (
        table.layout.delimiter == ";"
        and values.dtype.kind == "f"
        and not (abs(values[values != 0]) < 1).any()
    ):
        values = _weights_from_spelling(table, column)
    weights = as_weights(values)
    finite = np.isfinite(weights)
    if not finite.all():
        raise table.fault(int(finite.argmin()), "has a weight that is not a finite float32. Correct it.")
    return weights


def _weights_from_spelling(table: Table, column: int) -> np.ndarray:
    """Reads weights by the decimal mark that one of them proves, as 0,5 does and 1,250 does not."""
    codes, fields = table.spellings(column)
    point = any(_WITH_POINT.fullmatch(field) and not _WITH_COMMA.fullmatch(field) for field in fields)
    comma = any(_WITH_COMMA.fullmatch(field) and not _WITH_POINT.fullmatch(field) for field in fields)

    def weight(field: str) -> float:
        if not (_WITH_COMMA if comma and not point else _WITH_POINT).fullmatch(field):
            raise ValueError(
                f"has the weight {field!r}. Write a plain number such as 1250.5, "
                "or pass columns=(source, destination) to leave weights out."
            )
        if comma and not point:
            return float(field.replace(".", "").replace(" ", "").replace(",", "."))
        if not point and ("," in field or ("." in field and table.layout.delimiter == ";")):
            raise ValueError(
                f"has the weight {field!r}, whose separator may mark thousands or decimals. "
                "Export weights with no thousands separator, and not with exactly three decimals."
            )
        return float(field.replace(",", ""))

    return np.array(table.convert(codes, fields, weight, "weight"))[codes]
