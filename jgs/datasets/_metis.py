"""Reads METIS files: a line `nodes edges [format [weights per node]]`, then each node's neighbours.

The format has no banner, and a ring in it looks like an edge list. So a file counts as METIS only
if it keeps all the rules: a line for each node, and each edge listed at both its ends.
"""

import re
from pathlib import Path

import numpy as np

from jgs.datasets._common import as_weights, pack_edges, unpack_edges
from jgs.datasets._dataset import Dataset
from jgs.datasets._text import HEAD_BYTES

_SUFFIXES = (".graph", ".metis")
_HEADER = re.compile(rb"(?:%.*\n|\n)*[ \t]*(\d+)[ \t]+(\d+)(?:[ \t]+([01]{1,3})(?:[ \t]+(\d+))?)?[ \t]*\n")


def read_if_metis(text: bytes, path: Path, suffix: str) -> Dataset | None:
    """Returns the graph, or `None` if the file may be an edge list."""
    header = _HEADER.match(text)
    if header is None:
        return None
    # Under another extension, only a file with just the right number of lines is worth parsing.
    if suffix not in _SUFFIXES and text.count(b"\n", header.end()) != int(header[1]):
        return None
    try:
        graph = _parse(header, text)
    except (ValueError, OverflowError) as error:
        if suffix not in _SUFFIXES or _is_table(text):
            return None
        raise ValueError(
            f"{path} is not a valid METIS file: {error}. If it is an edge list, give it another extension."
        ) from error
    if suffix not in _SUFFIXES:
        raise ValueError(
            f"{path} has the form of a METIS file. To read it as one, give it the extension .graph; "
            "to read it as an edge list, pass header=False."
        )
    return graph


def _is_table(text: bytes) -> bool:
    """Whether the first lines all have the same number of fields, comments aside."""
    lines = re.sub(rb"[#%].*", b"", text[:HEAD_BYTES]).split(b"\n")[:-1]
    return len({len(line.split()) for line in lines} - {0}) <= 1


def _parse(header: re.Match[bytes], text: bytes) -> Dataset:
    num_nodes, num_edges = int(header[1]), int(header[2])
    has_size, has_node_weights, weighted = (digit == "1" for digit in (header[3] or b"").decode().zfill(3))
    leading = has_size + has_node_weights * int(header[4] or 1)

    body = re.sub(rb"\n%.*", b"", text[header.end() - 1 :])[1:]
    *lines, rest = body.split(b"\n", min(num_nodes, len(body)))
    if len(lines) != num_nodes or rest.strip():
        raise ValueError(f"it does not have one line for each of its {num_nodes:,} nodes")
    rows = [line.split()[leading:] for line in lines]
    x = np.array([line.split()[:leading] for line in lines], np.int64) if leading else None
    counts, odd = np.divmod(np.array([len(row) for row in rows], np.int64), 1 + weighted)
    if odd.any() or counts.sum() != 2 * num_edges or not num_edges:
        raise ValueError(f"it lists {counts.sum():,} neighbours, but {num_edges:,} edges need twice as many")
    fields = np.array([int(field) for row in rows for field in row], np.int64).reshape(-1, 1 + weighted)
    nodes, neighbours = np.repeat(np.arange(num_nodes), counts), fields[:, 0] - 1
    keys = pack_edges(nodes, neighbours)
    order = np.argsort(keys, kind="stable")
    in_range = neighbours.min() >= 0 and neighbours.max() < num_nodes
    if not in_range or (keys[order] != np.sort(pack_edges(neighbours, nodes))).any():
        raise ValueError(f"each edge must be listed at both its ends, with ids from 1 to {num_nodes:,}")
    weights = as_weights(fields[order, 1]) if weighted else None
    return Dataset(edge_index=unpack_edges(keys[order]), num_nodes=num_nodes, edge_weight=weights, x=x)
