"""The lines of an edge list: which hold data, and how they split into fields."""

import csv
import io
import itertools
import re
from collections.abc import Iterator
from typing import NamedTuple

from jgs.datasets._text import NUMBER

WHITESPACE = " "
# In order of preference, where several split a file equally well.
_DELIMITERS = ("\t", ";", ",", "|", WHITESPACE)
# The layout is worked out from this many lines, so that a few title lines cannot decide it.
_SAMPLE_LINES = 500
# No edge needs a longer line, and the csv module refuses much longer fields.
_LONGEST_SPLIT_LINE = 100_000
# What follows the "#" in a spreadsheet's failed cell, which must not pass for a comment.
SPREADSHEET_ERROR = r"(?:N/A|NAME\?|(?:DIV/0|NULL|NUM|REF|SPILL|VALUE)!)"
_IS_NUMBER = re.compile(NUMBER).fullmatch


class Row(NamedTuple):
    """A line that is not blank. Empty fields at its end are left off."""

    line: int
    text: str
    fields: list[str]

    @property
    def quoted(self) -> str:
        """The start of the line, for a message."""
        return repr(self.text[:80])

    @property
    def filled(self) -> list[str]:
        """The fields that are not empty."""
        return [field for field in self.fields if field]

    def field(self, column: int) -> str:
        """The field at a position, which is empty past the end of the row."""
        return self.fields[column] if column < len(self.fields) else ""

    @property
    def starts_with_two_numbers(self) -> bool:
        """Whether this looks like an edge between numbered nodes."""
        return sum(map(is_number, self.filled[:2])) == 2


def is_number(field: str) -> bool:
    """Whether a field is a finite decimal number."""
    return _IS_NUMBER(field) is not None


def count_numbered(rows: list[Row]) -> int:
    """Counts the rows that start with two numbers; 0 unless most do, from the first such row on."""
    numbered = [index for index, row in enumerate(rows) if row.starts_with_two_numbers]
    return len(numbered) if numbered and 2 * len(numbered) >= len(rows) - numbered[0] else 0


def without_first_lines(text: bytes, count: int) -> bytes:
    """Empties the first lines. Line numbers stay."""
    *skipped, rest = text.split(b"\n", count)
    return b"\n" * len(skipped) + rest


def without_filler(text: bytes, comments: str) -> bytes:
    """Empties comments and rows of nothing but delimiters. Line numbers stay."""
    markers = "|".join(map(re.escape, comments)) or "(?!)"
    # The look-ahead rules out most lines at their first character, which makes this three times as fast.
    filler = rf"\n(?![0-9])(?:[ \t]*(?:{markers})(?!{SPREADSHEET_ERROR}).*|(?:[ \t,;|]|\"\")+(?=\n))"
    text = re.sub(filler.encode(), b"\n", b"\n" + text)[1:]
    if "#" in comments and b"#" in text:  # after numbers only, since a name may hold the character
        remark = rf"(?m)^([ \t]*\d+[ \t,;|]+\d[-+.\deE \t,;|]*?)[ \t]+#(?!{SPREADSHEET_ERROR}).*"
        text = re.sub(remark.encode(), rb"\1", text)
    return text


def split(line: str, delimiter: str) -> list[str]:
    """Splits one line as pandas does, and trims the fields."""
    if delimiter == WHITESPACE:
        line = line.replace("\t", " ").strip()
    record = next(csv.reader([line[:_LONGEST_SPLIT_LINE]], delimiter=delimiter, skipinitialspace=True), [])
    fields = [field.strip() for field in record]
    while fields and not fields[-1]:
        fields.pop()
    return fields


def lines(text: bytes) -> Iterator[tuple[int, bytes]]:
    """Yields the lines that are not empty, with their numbers."""
    return ((number, line[:-1]) for number, line in enumerate(io.BytesIO(text), 1) if line != b"\n")


def as_row(number: int, line: bytes, delimiter: str) -> Row:
    """Splits a line from `lines`."""
    return Row(number, line.decode(), split(line.decode(), delimiter))


def sample_rows(text: bytes, delimiter: str | None) -> tuple[str, list[Row]]:
    """Returns the delimiter, guessed unless it is given, and the first rows."""
    first_lines = list(itertools.islice(lines(text), _SAMPLE_LINES))
    possible = (each for each in _DELIMITERS if each.isspace() or each.encode() in text)
    samples = {each: [as_row(*line, each) for line in first_lines] for each in delimiter or possible}

    def merit(candidate: str) -> tuple[int, float]:
        rows = samples[candidate]
        share_split = sum(len(row.filled) > 1 for row in rows) / max(len(rows), 1)
        # The share is capped at a half, since spaces would otherwise win by splitting titles and names too.
        return count_numbered(rows), min(share_split, 0.5)

    best = max(samples, key=merit)
    return best, samples[best]
