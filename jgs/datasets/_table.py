"""Parses delimited text with pandas, and traces a faulty row back to its line."""

import io
import itertools
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from jgs.datasets._common import import_extra
from jgs.datasets._rows import WHITESPACE, Row, as_row, lines, split
from jgs.datasets._text import fault


class Table:
    """A row for each line of `text` that is not empty. The fields in `nan` are read as NaN."""

    def __init__(
        self, text: bytes, path: Path, delimiter: str, as_text: Sequence[int] = (), nan: Sequence[str] = ()
    ) -> None:
        self.pandas = import_extra("pandas", f"Reading {path.name}")
        self.text, self.path, self.delimiter, self._as_text = text, path, delimiter, as_text
        self.frame = self._parse(as_text, nan)
        # pandas reads on to the next quote, however many rows lie between.
        if b'"' in text and len(self.frame) != sum(1 for _ in lines(text)):
            raise self._misshapen_row("a quoted field spans lines")

    def _parse(self, as_text: Sequence[int], nan: Sequence[str] = ()) -> Any:
        # Before 3.1, pandas keeps 17 digits and counts leading zeros among them, unless it is told not to.
        is_tiny = self.pandas.__version__ < "3.1" and re.search(rb"\.(?<![1-9]\.)0{6,}[1-9]", self.text)
        try:
            return self.pandas.read_csv(
                io.BytesIO(self.text),
                sep=r"\s+" if self.delimiter == WHITESPACE else self.delimiter,
                header=None,
                dtype=dict.fromkeys(as_text, object) or None,
                na_filter=bool(nan),
                na_values=nan,
                keep_default_na=False,
                skipinitialspace=True,
                low_memory=False,
                **({"float_precision": "round_trip"} if is_tiny else {}),
            )
        except self.pandas.errors.EmptyDataError:
            return self.pandas.DataFrame()
        except self.pandas.errors.ParserError as error:
            raise self._misshapen_row(str(error)) from error

    def _misshapen_row(self, otherwise: str) -> ValueError:
        first, width = self.row(0).line, 0
        for index, (_, line) in enumerate(lines(self.text)):
            # `split` drops empty fields at the end of a line, so one more field is appended to keep them.
            found = len(split(f"{line.decode()}{self.delimiter}end", self.delimiter)) - 1
            if line.count(b'"') % 2:
                return self.fault(index, "has a quote that is not closed on its line. Close or remove it.")
            if found > (width := width or found):
                return self.fault(index, f"has {found} fields, but line {first} has {width}. Correct one.")
        return ValueError(f"{self.path}: {otherwise}")

    def numbers(self, column: int, kinds: str) -> np.ndarray | None:
        """Returns a column if pandas read it as one of these NumPy kinds."""
        return self.frame[column].to_numpy() if self.frame[column].dtype.kind in kinds else None

    def spellings(self, column: int) -> tuple[np.ndarray, list[str]]:
        """Returns each row's index into a column's distinct fields, and those fields."""
        frame = self.frame if column in self._as_text else self._parse(as_text=(column,))
        codes, distinct = self.pandas.factorize(frame[column].to_numpy())
        return codes, [field.strip() for field in distinct]

    def convert(self, codes: np.ndarray, fields: list[str], convert: Callable, gap: str) -> list:
        """Converts the fields from `spellings`. A `ValueError` or a `gap` is reported at its first line."""
        values = []
        for code, field in enumerate(fields):
            try:
                if not field:
                    raise ValueError(gap)
                values.append(convert(field))
            except ValueError as error:
                raise self.fault(int((codes == code).argmax()), str(error)) from None
        return values

    def row(self, index: int) -> Row:
        """Returns the line of a row."""
        return as_row(*next(itertools.islice(lines(self.text), index, None)), self.delimiter)

    def fault(self, index: int, cause: str) -> ValueError:
        """Returns the error for a fault in one row."""
        row = self.row(index)
        return fault(self.path, row.line, f"{row.quoted} {cause}")

    def refuse(self, is_bad: np.ndarray, cause: str) -> None:
        """Raises the error for the first row in which anything `is_bad`."""
        if is_bad.any():
            raise self.fault(int(np.nonzero(is_bad)[0][0]), cause)
