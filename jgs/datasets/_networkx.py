"""Turns the lines of `networkx.write_edgelist`, such as `0 1 {'weight': 4}`, into a plain edge list.

NetworkX's own reader would reorder the edges, skip incomplete lines and cut names at a `#`.
"""

import ast
import dataclasses
import re
from pathlib import Path

from jgs.datasets._common import warn_unread
from jgs.datasets._layout import Options
from jgs.datasets._rows import split, without_filler, without_first_lines
from jgs.datasets._text import HEAD_BYTES, NUMBER, fault, line_at

_ATTRIBUTES = rb"\{(?:'.*)?\} *(?=\n)"


def without_attributes(text: bytes, path: Path, options: Options) -> tuple[bytes, Options]:
    """Returns the plain edge list and the options that read it. Other files pass through unchanged."""
    marks = "#%" if options.comments is None else options.comments
    head = without_filler(without_first_lines(text[:HEAD_BYTES], options.skip_rows), marks)
    first = re.match(rb"\n*(.+?)([\t;,| ]) *" + _ATTRIBUTES, head)
    if first is None or (ends := len(split(first[1].decode(), first[2].decode()))) < 2:
        return text, options
    if ends > 2 and options.columns is None:
        cause = "the names hold the delimiter. Pass delimiter='\\t' to networkx.write_edgelist."
        raise fault(path, line_at(head, first.start(1)), cause)
    if options.columns is None and (other := re.search(rb"': (?<!'weight': )", text)):
        name = text[text.rfind(b"'", 0, other.start()) : other.start() + 1].decode()
        unread = f"attributes other than the weight, such as {name} on line {line_at(text, other.start())}"
        warn_unread(path, [unread], "Read those with networkx.read_edgelist, or pass columns=.")
    columns = options.columns or ((0, 1, 2) if b"'weight': " in text else (0, 1))
    delimiter = options.delimiter or first[2].decode()
    options = dataclasses.replace(options, header=bool(options.header), columns=columns, delimiter=delimiter)
    if len(columns) == 2:
        return re.sub(_ATTRIBUTES, b"", text), options
    text = re.sub(rf"\{{'weight': ({NUMBER})\}}(?=\n)".encode(), rb"\1", text)  # the usual case, at speed
    return re.sub(_ATTRIBUTES, lambda match: _weight(match[0]), text), options


def _weight(attributes: bytes) -> bytes:
    """Returns 1 if there is no weight, as in NetworkX, and a field that is no number if it is unreadable."""
    literal = re.sub(r"\bnp\.\w+\(", "(", attributes.decode())  # NumPy 2 writes np.float64(2.5)
    try:
        return repr(float(ast.literal_eval(literal).get("weight", 1))).encode()
    except (SyntaxError, ValueError, TypeError, AttributeError, OverflowError):
        return b"{...}"
