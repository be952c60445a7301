"""Reads folders that hold many graphs, in the layouts of TUDataset and of the Open Graph Benchmark (OGB)."""

from __future__ import annotations

import itertools
import os
import re
from pathlib import Path
from typing import Any

import numpy as np

from jgs._structure import MAX_COUNT
from jgs.datasets._common import check_count, pack_edges, unpack_edges, warn, warn_unread
from jgs.datasets._dataset import Dataset
from jgs.datasets._numbers import Numbers
from jgs.datasets._text import COMPRESSED_SUFFIXES

_TU_MARK, _OGB_MARK = "_graph_indicator.txt", "num-node-list.csv"
# Hidden files, notes, and the folders that PyG keeps a data set in.
_NO_DATA = re.compile(r"\.|readme|release|licen[cs]e|(raw|processed)$", re.IGNORECASE).match
# OGB's data sets of one graph, as its loaders and its archives name their folders.
_UNDIRECTED, _DIRECTED = "products|proteins|ppa|ppassoc|collab|ddi", "arxiv|citation(2|-v2)?|wikikg(2|-v2)?"
_OGB_GRAPHS = re.compile(f"(ogb[nl].)?((?P<undirected>{_UNDIRECTED})|{_DIRECTED})", re.IGNORECASE).fullmatch


def load_graphs(
    path: str | os.PathLike[str],
    *,
    use_node_attr: bool | None = None,
    use_edge_attr: bool | None = None,
    add_reverse_edges: bool | None = None,
) -> list[Dataset]:
    """Loads a `Dataset` for each graph of a TUDataset folder, or of one in OGB's raw CSV layout.

    The graphs are those that PyG gives for the same files. Whatever they lack is named in a warning.
    docs/datasets.md says which file becomes which field. Nothing is downloaded.

    Args:
      path: the folder with the files, or the one that has it as `raw`. Each file may be compressed.
      use_node_attr: for TUDataset, True puts the continuous attributes in `x`, before the one-hot labels.
        False leaves them out, and so does None, with a warning.
      use_edge_attr: likewise for `edge_attr`.
      add_reverse_edges: for the Open Graph Benchmark (OGB), whether each edge is followed by its reverse. The
        files do not say, so by default it follows the task and the folder's name.

    Raises:
      ValueError: a file is damaged, or disagrees with another. The message gives the file and the line.
      FileNotFoundError: the folder is in neither layout, or lacks a file.
    """
    given = Path(path).expanduser()
    for folder in filter(Path.is_dir, (given, given / "raw")):
        files = _Files(folder)
        names = [file.name[: key.index(_TU_MARK)] for key, file in files.items() if key.endswith(_TU_MARK)]
        if len(names) > 1:
            raise ValueError(f"{folder} holds the data sets {', '.join(names)}. Give each its own folder.")
        if names:
            if add_reverse_edges:
                raise ValueError(f"add_reverse_edges is for OGB, but {folder} is a TUDataset. Leave it out.")
            graphs = _read_tu(files, names[0], use_node_attr, use_edge_attr)
        elif _OGB_MARK in files:
            graphs = _read_ogb(files, add_reverse_edges)
        else:
            continue
        rest = sorted({*given.iterdir(), *folder.iterdir()} - files.used)
        unread = (str(file.relative_to(given)) for file in rest if not _NO_DATA(file.name))
        warn_unread(given, unread, "Read what you need of that yourself, as with numpy.loadtxt.")
        return graphs
    raise FileNotFoundError(
        f"{given} is not a folder with TUDataset's NAME{_TU_MARK} or OGB's {_OGB_MARK}.gz, in itself or "
        "in raw/. Download the data set and unpack it there."
    )


class _Files(dict[str, Path]):
    """A folder's files, by their names in lower case and without the suffix of a compression."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.used = folder, set[Path | None]()
        # In this order, a plain file replaces the compressed one that it was unpacked from.
        for file in sorted(folder.glob("[!.]*"), key=lambda file: (-len(file.name), file.name)):
            self[(file.stem if file.suffix.lower() in COMPRESSED_SUFFIXES else file.name).lower()] = file

    def find(self, name: str) -> Path | None:
        """Returns the file if it is there. It then counts as used."""
        self.used.add(self.get(name.lower()))
        return self.get(name.lower())

    def read(self, name: str, rows: tuple[int, str] | None = None) -> Numbers:
        if (file := self.find(name)) is None:
            raise FileNotFoundError(f"{self.folder} lacks {name}. Copy or unpack the whole data set again.")
        return Numbers(file, rows)


def _read_tu(files: _Files, name: str, on_nodes: bool | None, on_edges: bool | None) -> list[Dataset]:
    """Nodes and graphs are numbered from 1 throughout. The options say which attributes to read."""
    indicator = files.read(name + _TU_MARK)
    graph_of = indicator.integers(1)[:, 0] - 1
    indicator.refuse(np.diff(graph_of, prepend=0) < 0, "is out of order. Graphs must ascend from 1.")
    num_nodes, num_graphs = len(graph_of), int(graph_of.max(initial=-1)) + 1
    check_count(num_graphs, f"{indicator.path}: the number of graphs")

    adjacency = files.read(f"{name}_A.txt")
    ends = adjacency.integers(2) - 1
    if not len(ends):
        raise ValueError(f"{adjacency.path} is empty. Copy or unpack the data set again.")
    adjacency.refuse((ends < 0) | (ends >= num_nodes), f"names a node outside 1 to {num_nodes}.")
    adjacency.refuse(graph_of[ends[:, 0]] != graph_of[ends[:, 1]], "joins nodes of two different graphs.")

    y: np.ndarray | None = None
    if file := files.find(f"{name}_graph_labels.txt"):
        labels = Numbers(file, (num_graphs, "graphs")).integers()
        y = np.unique(labels, return_inverse=True)[1].reshape(labels.shape)
    elif file := files.find(f"{name}_graph_attributes.txt"):
        y = Numbers(file, (num_graphs, "graphs")).floats()
    if y is not None and y.shape[-1] == 1:
        y = y[:, 0]
    x = _tu_features(files, name, "node", num_nodes, on_nodes)
    edge_attr = _tu_features(files, name, "edge", len(ends), on_edges)

    # As in PyG, loops go, edges are sorted by source, and repeated ones merge and add up their features.
    kept = ends[:, 0] != ends[:, 1]
    keys, merged_into = np.unique(pack_edges(ends[kept, 1], ends[kept, 0]), return_inverse=True)
    edge_index = unpack_edges(keys)[::-1]
    if lost := len(ends) - len(keys):
        warn_unread(adjacency.path, [f"{lost:,} self-loops and repeated edges"], "So does PyG.")
    if edge_attr is not None:
        listed, edge_attr = edge_attr[kept], np.zeros((len(keys), edge_attr.shape[1]), np.float32)
        np.add.at(edge_attr, merged_into, listed)

    graph_of_edge = graph_of[edge_index[0]]
    nodes, edges = (np.bincount(ids, minlength=num_graphs) for ids in (graph_of, graph_of_edge))
    edge_index, ones = edge_index - (nodes.cumsum() - nodes)[graph_of_edge], np.ones_like(nodes)
    return _split(name, nodes, edges, edge_index, x=(x, nodes), edge_attr=(edge_attr, edges), y=(y, ones))


def _tu_features(files: _Files, name: str, kind: str, count: int, use: bool | None) -> np.ndarray | None:
    """The attributes, then each column of labels one-hot, counted from its smallest label."""
    parts, rows = [], (count, f"{kind}s")
    if file := files.find(f"{name}_{kind}_attributes.txt"):
        parts.append(Numbers(file, rows).floats() if use else np.zeros((count, 0), np.float32))
        if use is None:
            warn_unread(files.folder, [file.name], f"Pass use_{kind}_attr=True to read it, or False.")
    if file := files.find(f"{name}_{kind}_labels.txt"):
        for labels in Numbers(file, rows).integers().T:
            parts.append(labels[:, None] == np.arange(labels.min(), labels.max() + 1))
    return np.concatenate(parts, axis=1, dtype=np.float32) if parts else None


def _read_ogb(files: _Files, add_reverse_edges: bool | None) -> list[Dataset]:
    """Nodes are numbered from 0 within each graph."""

    def counts(file: str, rows: tuple[int, str] | None) -> np.ndarray:
        table = files.read(file, rows)
        values = table.integers(1)[:, 0]
        table.refuse((values < 0) | (values > MAX_COUNT), "is not a count from 0 to 2^31 - 1.")
        return values

    def optional(file: str, rows: tuple[int, str]) -> np.ndarray | None:
        path = files.find(file)
        return None if path is None else Numbers(path, rows, gaps="label" in file).as_written()

    folder = files.folder.resolve()
    name = folder.parent.name if folder.name == "raw" else folder.name
    nodes = counts(_OGB_MARK, None)
    edges = counts("num-edge-list.csv", (len(nodes), "graphs"))
    adjacency = files.read("edge.csv", (edges.sum(), "edges"))
    ends = adjacency.integers(2)
    adjacency.refuse((ends < 0) | (ends >= nodes.repeat(edges)[:, None]), "names a node outside its graph.")
    x = optional("node-feat.csv", (nodes.sum(), "nodes"))
    edge_attr = optional("edge-feat.csv", (edges.sum(), "edges"))
    y, y_rows = optional("graph-label.csv", (len(nodes), "graphs")), np.ones_like(nodes)
    if y is None and (y := optional("node-label.csv", (nodes.sum(), "nodes"))) is not None:
        y, y_rows = y[:, 0] if y.shape[1] == 1 else y, nodes
    if add_reverse_edges is None:
        # All of OGB's collections with labels that are numbers are undirected.
        is_collection = y_rows is not nodes and (y is not None or len(nodes) > 1)
        add_reverse_edges = is_collection or _is_undirected(folder, name, default=y is None)
    if add_reverse_edges:
        edges, ends = 2 * edges, np.hstack([ends, ends[:, ::-1]]).reshape(-1, 2)
        edge_attr = None if edge_attr is None else edge_attr.repeat(2, axis=0)
    return _split(name, nodes, edges, ends.T, x=(x, nodes), edge_attr=(edge_attr, edges), y=(y, y_rows))


def _is_undirected(folder: Path, name: str, default: bool) -> bool:
    if known := _OGB_GRAPHS(name):
        return bool(known["undirected"])
    warn(folder, f"nothing says if the graph is directed. Pass add_reverse_edges, now taken as {default}.")
    return default


def _split(name: str, nodes: Any, edges: Any, edge_index: np.ndarray, **fields: Any) -> list[Dataset]:
    """Cuts a collection into graphs. Each field is an array or None, and each graph's number of its rows."""

    def cut(array: np.ndarray, counts: np.ndarray) -> list[Any]:
        return [array[start:stop] for start, stop in itertools.pairwise([0, *counts.cumsum().tolist()])]

    parts = {field: cut(array, counts) for field, (array, counts) in fields.items() if array is not None}
    parts["edge_index"] = [ends.T.astype(np.int32, order="C") for ends in cut(edge_index.T, edges)]
    rows = zip(nodes.tolist(), *parts.values(), strict=True)
    return [Dataset(num_nodes=count, name=name, **dict(zip(parts, row, strict=True))) for count, *row in rows]
