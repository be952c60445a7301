"""Names the graph formats that an edge-list reader would misread, and says how to load each."""

import re
from pathlib import Path

from jgs.datasets._text import HEAD_BYTES

_CONVERT = "Convert it with `networkx.write_edgelist(networkx.{}, new_path, delimiter='\\t')`."
# Each format's name, the pattern that its files start with, and the remedy.
_FORMATS = (
    (
        "DIMACS",
        rb"(?:c.*\n|\n)*p\s+\w+\s+\d+\s+\d+.*\n(?:[cn].*\n|\n)*[ae]\s",
        "Pass comments='cnp' and columns=(1, 2), or columns=(1, 2, 3) if a weight follows the two nodes.",
    ),
    (
        "NetworkX's adjacency list",
        rb"#.*\n# GMT ",
        _CONVERT.format("read_adjlist(path, create_using=networkx.DiGraph)")
        + " Use read_multiline_adjlist if write_multiline_adjlist wrote it.",
    ),
    ("GML", rb"(?:(?:Creator|Version|#).*\n|\n)*graph\s*\[", _CONVERT.format("read_gml(path, label='id')")),
    ("GraphML", rb"(?s)\s*(?=<).*<graphml\b", _CONVERT.format("read_graphml(path)")),
    ("GEXF", rb"(?s)\s*(?=<).*<gexf\b", _CONVERT.format("read_gexf(path)")),
    ("Pajek", rb"(?i)(?:[*%].*\n|\n)*\*vertices.*\n\s*\d", _CONVERT.format("read_pajek(path)")),
)


def refuse_other_formats(text: bytes, path: Path) -> None:
    """Raises `ValueError` if the text starts as one of these formats does."""
    for name, start, remedy in _FORMATS:
        if re.match(start, text[:HEAD_BYTES]):
            raise ValueError(f"{path} is in {name} format, not a plain edge list. {remedy}")
