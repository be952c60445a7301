"""Reads the files that collections of graphs consist of: rows of numbers with commas between them."""

import io
import itertools
import re
import warnings
from pathlib import Path

import numpy as np

from jgs.datasets._rows import as_row, lines, without_filler
from jgs.datasets._text import NUMBER, fault, read_text

_IS_NUMBER = re.compile(rf"{NUMBER}|[-+]?(?:nan|inf|infinity)", re.IGNORECASE).fullmatch
_EMPTY_FIELD = re.compile(rb'(?m)(?:^(?=.)|(?<=,)) *(?:"")?(?=,|$)')


class Numbers:
    """A file's rows as `values`, `[rows, columns]`: int64 if all are written as integers, else float64.

    Args:
        rows: how many rows there must be, and what they stand for, as in `(188, "graphs")`.
        gaps: whether an empty field is NaN. Otherwise it is refused.
    """

    def __init__(self, path: Path, rows: tuple[int, str] | None = None, *, gaps: bool = False) -> None:
        self.path, text = path, read_text(path)
        if gaps:
            if text.strip() and all(line.rstrip().endswith(b",") for _, line in lines(text)):
                warnings.warn(
                    f"{path}: every row ends with a comma, which is read as one more column that is all NaN. "
                    "Remove those commas if the file has no such column.",
                    stacklevel=2,
                )
            if rows and text.count(b"\n") == rows[0]:  # then a blank line is a row of one empty field
                text = re.sub(rb"(?m)^\n", b"nan\n", text)
            text = _EMPTY_FIELD.sub(b"nan", text)
        self._text = without_filler(text, "#%")
        self.values = self._parse() if self._text.strip() else np.zeros((0, 0), np.int64)
        if rows and len(self.values) != rows[0]:
            raise ValueError(
                f"{path} has {len(self.values)} rows, but there are {rows[0]} {rows[1]}. "
                "It is truncated, has a header, or belongs to another data set."
            )

    def _parse(self) -> np.ndarray:
        dtype = np.float64 if self._text.translate(None, b'0123456789+-," \t\n') else np.int64
        try:
            return np.loadtxt(io.BytesIO(self._text), dtype, None, ",", ndmin=2, quotechar='"')
        except ValueError as error:
            raise self._first_bad_row() or ValueError(f"{self.path}: {error}") from None

    def _first_bad_row(self) -> ValueError | None:
        first, width = 0, 0
        for number, line in lines(self._text):
            row, found = as_row(number, line, ","), line.count(b",") + 1
            if not first:
                first, width = number, found
            if len(row.fields) < found or not all(map(_IS_NUMBER, row.fields)):
                cause = "is not a row of numbers with commas between them. Correct or remove it."
            elif found != width:
                cause = f"has {found} fields, but line {first} has {width}. Make them agree."
            else:
                continue
            return fault(self.path, number, f"{row.quoted} {cause}")
        return None

    def refuse(self, is_bad: np.ndarray, cause: str) -> None:
        """Raises `ValueError` with the line of the first row in which anything `is_bad`."""
        if is_bad.any():
            number, line = next(itertools.islice(lines(self._text), np.nonzero(is_bad)[0][0], None))
            raise fault(self.path, number, f"{as_row(number, line, ',').quoted} {cause}")

    def integers(self, columns: int | None = None) -> np.ndarray:
        """The values as int64, which must be whole numbers in so many columns."""
        values = self.values
        if columns is not None:
            self.refuse(np.full(len(values), values.shape[1] != columns), f"must have {columns} field(s).")
            values = values.reshape(-1, columns)
        if values.dtype.kind == "f":
            self.refuse((values != values.round()) | (abs(values) > 2**53), "must hold whole numbers.")
        return values.astype(np.int64, copy=False)

    def floats(self) -> np.ndarray:
        """The values as float32."""
        too_large = np.isfinite(self.values) & (abs(self.values) > np.finfo(np.float32).max)
        self.refuse(too_large, "holds a number that is too large for float32.")
        return self.values.astype(np.float32)

    def as_written(self) -> np.ndarray:
        """The values as int64 if all are written as integers, and otherwise as float32."""
        return self.floats() if self.values.dtype.kind == "f" else self.values
