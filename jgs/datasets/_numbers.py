"""Reads the files that collections of graphs consist of: rows of numbers with commas between them."""

import re
from pathlib import Path

import numpy as np

from jgs.datasets._common import warn
from jgs.datasets._rows import lines, without_filler
from jgs.datasets._table import Table
from jgs.datasets._text import NUMBER, read_text

_IS_FLOAT = re.compile(rf"(?![-+]?\d{{19,}}$){NUMBER}|[-+]?(?:nan|inf|infinity)", re.IGNORECASE).fullmatch
_EMPTY_FIELD = re.compile(rb'(?m)(?:^(?=.)|(?<=,)) *(?:"")?(?=,|$)')


class Numbers(Table):
    """A file's rows as `values`, `[rows, columns]`: int64 if all are written as integers, else float64.

    Args:
        rows: how many rows there must be, and what they stand for, as in `(188, "graphs")`.
        gaps: whether an empty field is NaN. Otherwise it is refused.
    """

    def __init__(self, path: Path, rows: tuple[int, str] | None = None, *, gaps: bool = False) -> None:
        text = read_text(path)
        if gaps:
            if text.strip() and all(line.rstrip().endswith(b",") for _, line in lines(text)):
                cause = "every row ends with a comma, which is read as one more column that is all NaN."
                warn(path, f"{cause} Remove those commas if the file has no such column.")
            if rows and text.count(b"\n") == rows[0]:  # then a blank line is a row of one empty field
                text = re.sub(rb"(?m)^\n", b"nan\n", text)
            text = _EMPTY_FIELD.sub(b"nan", text)
        nan = ("nan", "NaN") if b"a" in text else ()
        super().__init__(without_filler(text, "#%"), path, ",", nan=nan)
        cause = "is not a row of numbers with commas between them, as many as in the first row. Correct it."

        def number(field: str) -> float:
            if not _IS_FLOAT(field):
                raise ValueError(cause)
            return float(field)

        for column in [column for column, dtype in self.frame.dtypes.items() if dtype.kind not in "if"]:
            codes, fields = self.spellings(column)
            self.frame[column] = np.array(self.convert(codes, fields, number, cause))[codes]
        self.values = self.frame.to_numpy(None if len(self.frame) else np.int64)
        if rows and len(self.values) != rows[0]:
            raise ValueError(
                f"{path} has {len(self.values)} rows, but there are {rows[0]} {rows[1]}. "
                "It is truncated, has a header, or belongs to another data set."
            )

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
        return self.values.astype(np.float32, order="C")

    def as_written(self) -> np.ndarray:
        """The values as int64 if all are written as integers, and otherwise as float32."""
        return self.floats() if self.values.dtype.kind == "f" else np.array(self.values, order="C")
