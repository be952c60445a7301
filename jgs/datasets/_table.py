"""Parses the rows of an edge list with pandas, and traces a faulty row back to its line."""

import io
import itertools
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from jgs.datasets._common import import_extra
from jgs.datasets._layout import Layout
from jgs.datasets._rows import WHITESPACE, Row, as_row, lines, split, without_first_lines
from jgs.datasets._text import fault

_NO_ID = "has no node id. The line is incomplete, or the file truncated."


class Table:
    """The rows of edges, parsed by pandas. It finds the line of a row only when one is at fault."""

    def __init__(self, text: bytes, path: Path, layout: Layout) -> None:
        self.pandas = import_extra("pandas", "Reading an edge list")
        self.path, self.layout = path, layout
        self.text = without_first_lines(text, layout.first_row.line - 1)

        self._named_columns = layout.columns[:2] if layout.named else ()
        self._frame = self._parse(as_text=self._named_columns)
        if max(layout.columns) >= self._frame.shape[1]:
            raise self.fault(0, f"has no field at position {max(layout.columns)}. Correct it, or columns=.")
        # pandas reads on to the next quote, however many edges lie between.
        if b'"' in self.text and len(self._frame) != sum(1 for _ in lines(self.text)):
            raise self._misshapen_row("a quoted field spans lines")

    def numbers(self, column: int, kinds: str) -> np.ndarray | None:
        """Returns a column if pandas read it as one of these NumPy kinds."""
        return self._frame[column].to_numpy() if self._frame[column].dtype.kind in kinds else None

    def stray_numbers(self) -> tuple[int, ...]:
        """Returns the columns that hold a number, to the right of the header or else of the first row."""
        spare = self._frame.columns[len((self.layout.header or self.layout.first_row).fields) :]
        cells = {column: self._frame[column].unique() for column in spare}
        return tuple(column for column in spare if any(re.match(r"[-+.]*\d", str(x)) for x in cells[column]))

    def spellings(self, column: int) -> tuple[np.ndarray, list[str]]:
        """Returns each row's index into a column's distinct fields, and those fields."""
        frame = self._frame if column in self._named_columns else self._parse(as_text=(column,))
        codes, distinct = self.pandas.factorize(frame[column].to_numpy())
        return codes, [field.strip() for field in distinct]

    def _parse(self, as_text: tuple[int, ...]) -> Any:
        try:
            return self.pandas.read_csv(
                io.BytesIO(self.text),
                sep=r"\s+" if self.layout.delimiter == WHITESPACE else self.layout.delimiter,
                header=None,
                dtype=dict.fromkeys(as_text, object),
                na_filter=False,
                skipinitialspace=True,
                low_memory=False,
            )
        except self.pandas.errors.ParserError as error:
            raise self._misshapen_row(str(error)) from error

    def _misshapen_row(self, otherwise: str) -> ValueError:
        delimiter, first = self.layout.delimiter, self.layout.first_row
        # `split` drops empty fields at the end of a line, so one more field is appended to keep them.
        width = len(split(f"{first.text}{delimiter}end", delimiter))
        for number, line in lines(self.text):
            found = len(split(f"{line.decode()}{delimiter}end", delimiter))
            if line.count(b'"') % 2:
                cause = "has a quote that is not closed on its line. Close or remove it."
            elif found > width:
                cause = f"has {found - 1} fields, but line {first.line} has {width - 1}. Make them agree."
            else:
                continue
            return fault(self.path, number, f"{as_row(number, line, delimiter).quoted} {cause}")
        return ValueError(f"{self.path}: {otherwise}")

    def row(self, index: int) -> Row:
        """Returns the line of an edge."""
        return as_row(*next(itertools.islice(lines(self.text), index, None)), self.layout.delimiter)

    def fault(self, index: int, cause: str) -> ValueError:
        """Returns the error for a fault in one edge."""
        row = self.row(index)
        return fault(self.path, row.line, f"{row.quoted} {cause}")

    def convert(self, codes: np.ndarray, fields: list[str], convert: Callable, gap: str = _NO_ID) -> list:
        """Converts the fields from `spellings`. A `ValueError` is reported at the field's first line."""
        values = []
        for code, field in enumerate(fields):
            try:
                if not field:
                    raise ValueError(gap)
                values.append(convert(field))
            except ValueError as error:
                raise self.fault(int((codes == code).argmax()), str(error)) from None
        return values
