"""Reads Matrix Market files with SciPy, after the checks that its parser leaves out."""

import io
import itertools
import re
from pathlib import Path

import numpy as np
import scipy.io

from jgs.datasets._common import as_weights, check_count, pack_edges
from jgs.datasets._dataset import Dataset
from jgs.datasets._sparse import check_square, from_matrix
from jgs.datasets._text import HEAD_BYTES, NUMBER, fault, line_at

# The banner belongs on the first line, but people put notes above it.
_BANNER = re.compile(rb"%MatrixMarket\b(.*)", re.IGNORECASE)
_VALUE_OF_FIELD = {
    "pattern": "",
    "integer": r"[ \t]+[-+]?\d+",
    "real": rf"[ \t]+{NUMBER}",
    "double": rf"[ \t]+{NUMBER}",
    "unsigned-integer": r"[ \t]+\+?\d+",
}
_SYMMETRIES = ("general", "symmetric", "skew-symmetric", "hermitian")
_SIZES = rb"[ \t]*(\d+)[ \t]+(\d+)[ \t]+(\d+)[ \t]*$"
_CONTENT_LINE = re.compile(rb"^[ \t]*[^%\s].*", re.MULTILINE)
_FILLER_LINE = re.compile(rb"\n[ \t]*(?:%.*)?(?=\n)")


def has_banner(text: bytes) -> bool:
    """Whether the text declares itself as Matrix Market."""
    return _BANNER.search(text, 0, HEAD_BYTES) is not None


def read_matrix_market(text: bytes, path: Path) -> Dataset:
    """Reads a square coordinate matrix; a symmetric one is expanded."""
    field, symmetry = _read_banner(text, path)
    size_line = _find_sizes(text, path)
    rows, columns, claimed = map(int, size_line.groups())
    where = f"{path}, line {line_at(text, size_line.start())}"
    check_square(rows, columns, where)
    check_count(claimed, f"{where}: the number of entries")

    def entry_fault(entry: int, cause: str) -> ValueError:
        match = next(itertools.islice(_CONTENT_LINE.finditer(text, size_line.end()), entry, None))
        return fault(path, line_at(text, match.start()), f"{match[0].decode().strip()[:80]!r} {cause}")

    # SciPy reads "1,5" as 1 and ignores spare fields, and it allocates whatever the header claims.
    body = _FILLER_LINE.sub(b"", text[size_line.end() :])
    malformed = re.search(rf"\n(?![ \t]*\d+[ \t]+\d+{_VALUE_OF_FIELD[field]}[ \t]*\n|\Z)".encode(), body)
    if malformed:
        form = "row column" if field == "pattern" else f"row column {field}"
        cause = f"is not of the form `{form}`. The file is truncated, or its banner names the wrong type."
        raise entry_fault(body.count(b"\n", 0, malformed.start()), cause)
    found = body.count(b"\n") - 1
    if found < claimed:
        cause = f"the file ends after {found:,} of {claimed:,} entries. It is truncated; copy it again."
        raise fault(path, line_at(text, len(text) - 1), cause)
    if found > claimed:
        raise entry_fault(claimed, f"is past the {claimed:,} entries that the header gives. Correct that.")

    parsed_field = "pattern" if field == "pattern" else "real"
    header = f"%%MatrixMarket matrix coordinate {parsed_field} {symmetry}\n{rows} {columns} {claimed}"
    try:
        # SciPy refuses a plus sign before a value, and does without the one in an exponent.
        matrix = scipy.io.mmread(io.BytesIO(header.encode() + body.replace(b"+", b"")), spmatrix=False)
    except (ValueError, OverflowError) as error:
        reported = re.match(r"Line (\d+): (.*)", str(error))
        if reported is None:
            raise ValueError(f"{path}: {error}") from error
        cause = f"is out of range; indices run from 1 to {rows}. {reported[2]}"
        raise entry_fault(int(reported[1]) - header.count("\n") - 2, cause) from error

    # The file's entries come first, in its order, and then their mirror images.
    matrix.data = as_weights(matrix.data)
    if not np.isfinite(matrix.data).all():
        raise entry_fault(int(np.isfinite(matrix.data).argmin()), "does not fit float32. Rescale the values.")
    row, column = matrix.row[:claimed], matrix.col[:claimed]
    if symmetry != "general" and (upper := row < column).any() and (lower := row > column).any():
        twice = np.isin(pack_edges(row[upper], column[upper]), pack_edges(column[lower], row[lower]))
        if twice.any():
            cause = f"is also listed the other way round. Keep one triangle, or write general for {symmetry}."
            raise entry_fault(int(np.flatnonzero(upper)[twice.argmax()]), cause)
    return from_matrix(matrix, path, weighted=field != "pattern")


def _read_banner(text: bytes, path: Path) -> tuple[str, str]:
    banner = _BANNER.search(text, 0, HEAD_BYTES)
    match banner[1].decode().lower().split() if banner else []:
        case ["matrix", "coordinate", field, symmetry] if (
            field in _VALUE_OF_FIELD and symmetry in _SYMMETRIES
        ):
            return field, symmetry
        case ["matrix", "array", *_] | ["matrix", _, "complex", _] as words:
            values = "scipy.io.mmread(path, spmatrix=False)"
            values = f"abs({values})" if "complex" in words else values
            remedy = f"Convert it with `scipy.io.mmwrite(new_path, scipy.sparse.coo_array({values}))`."
        case _:
            remedy = "Put that on the first line. If the file is an edge list, give it another extension."
    raise fault(
        path,
        line_at(text, banner.end()) if banner else 1,
        "jgs reads Matrix Market files that start with `%%MatrixMarket matrix coordinate`, then one of "
        f"{', '.join(_VALUE_OF_FIELD)}, then one of {', '.join(_SYMMETRIES)}. {remedy}",
    )


def _find_sizes(text: bytes, path: Path) -> re.Match[bytes]:
    """Finds the line `rows columns entries`, which some collections of graphs put in a comment."""
    first = _CONTENT_LINE.search(text)
    start = first.start() if first else len(text) - 1
    plain = re.compile(_SIZES, re.MULTILINE).match(text, start)
    commented = re.compile(rb"^%+" + _SIZES, re.MULTILINE).search(text, 0, start)
    if plain and commented:
        # The first line may be the sizes or an entry with a value. The number of lines tells which.
        lines = _FILLER_LINE.sub(b"", text[start:]).count(b"\n")
        plain_fits = plain[1] == plain[2] and int(plain[3]) == lines - 1
        return commented if int(commented[3]) == lines and not plain_fits else plain
    if sizes := plain or commented:
        return sizes
    remedy = "Add that line above the entries." if first else "The file is truncated; copy it again."
    raise fault(path, line_at(text, start), f"expected the sizes, as `rows columns entries`. {remedy}")
