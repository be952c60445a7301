"""Reads folders that hold many graphs, in the layouts of TUDataset and of the Open Graph Benchmark (OGB)."""

import os
from pathlib import Path

import numpy as np

from jgs.datasets._common import check_count, pack_edges, unpack_edges
from jgs.datasets._dataset import Dataset
from jgs.datasets._numbers import Numbers
from jgs.datasets._text import COMPRESSED_SUFFIXES

_TU_MARK, _OGB_MARK = "_graph_indicator.txt", "num-node-list.csv"


def load_graphs(
    path: str | os.PathLike[str],
    *,
    use_node_attr: bool = False,
    use_edge_attr: bool = False,
    add_reverse_edges: bool | None = None,
) -> list[Dataset]:
    """Loads a collection of graphs from a TUDataset folder, or from one in OGB's raw CSV layout.

    The graphs are those that PyG gives for the same files, so each `y` has a leading axis of length 1.

    The result is a list with a `Dataset` for each graph. Nothing is downloaded.

    **A TUDataset** needs `NAME_A.txt` and `NAME_graph_indicator.txt`.

    - `x` is `NAME_node_labels.txt`, one-hot in float32, and `edge_attr` likewise `NAME_edge_labels.txt`.
      Where there are attributes but no labels, the features have width 0 unless the option asks for them.
    - `y` is `NAME_graph_labels.txt` as classes from 0, or without that file `NAME_graph_attributes.txt`. This
      is the one difference from PyG, which takes the attributes if a folder has both.
    - Edges are sorted by source, without self-loops. Repeated edges merge and add up their features.
    - A `NAME_A.txt` that is cut off at the end of a line cannot be recognised unless the edges have labels.

    **The Open Graph Benchmark (OGB)** needs `edge.csv`, `num-node-list.csv` and `num-edge-list.csv`.

    - `x` is `node-feat.csv`, in int64 if it is written as integers and otherwise in float32. `edge_attr` is
      likewise `edge-feat.csv`.
    - `y` is likewise `graph-label.csv`, as `[1, T]`, with NaN for an empty field. A comma at the end of a row
      is followed by such a field, and there is a warning if every row has one. Labels that are words, as in
      ogbg-code2, are refused.
    - Edges keep the file's order. A reverse edge has the same features as the edge before it.
    - Splits, node labels and further node files are not read. `numpy.loadtxt("split/scaffold/train.csv.gz",
      int)` gives the positions of a split's graphs.

    Args:
      path: the folder with the files, or the one that has it as `raw`. Each file may be compressed.
      use_node_attr: for TUDataset, puts the continuous attributes in `x`, before the one-hot labels.
      use_edge_attr: likewise for `edge_attr`.
      add_reverse_edges: for OGB, whether each edge is followed by its reverse. By default it is.

    Raises:
      ValueError: a file is damaged, or disagrees with another. The message gives the file and the line.
      FileNotFoundError: the folder is in neither layout, or lacks a file.
    """
    given = Path(path).expanduser()
    for folder in filter(Path.is_dir, (given, given / "raw")):
        files = _Files(folder)
        names = sorted(name.removesuffix(_TU_MARK) for name in files if name.endswith(_TU_MARK))
        if len(names) > 1:
            raise ValueError(f"{folder} holds the data sets {', '.join(names)}. Give each its own folder.")
        if names:
            if add_reverse_edges:
                raise ValueError(f"add_reverse_edges is for OGB, but {folder} is a TUDataset. Leave it out.")
            return _read_tu(files, names[0], use_node_attr, use_edge_attr)
        if _OGB_MARK in files:
            named = folder.resolve()
            name = named.parent.name if named.name == "raw" else named.name
            return _read_ogb(files, name, add_reverse_edges is None or add_reverse_edges)
    raise FileNotFoundError(
        f"{given} is not a folder with TUDataset's NAME{_TU_MARK} or OGB's {_OGB_MARK}.gz, in itself or "
        "in raw/. Download the data set and unpack it there."
    )


class _Files(dict[str, Path]):
    """A folder's files, by their names without the suffix of a compression. Hidden ones are left out."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        # In this order, a plain file takes the place of the compressed one that it was unpacked from.
        for file in sorted(folder.glob("[!.]*"), reverse=True):
            self[file.stem if file.suffix.lower() in COMPRESSED_SUFFIXES else file.name] = file

    def __missing__(self, name: str) -> Path:
        raise FileNotFoundError(f"{self.folder} lacks {name}. Copy or unpack the whole data set again.")


def _read_tu(files: _Files, name: str, use_node_attr: bool, use_edge_attr: bool) -> list[Dataset]:
    """Nodes and graphs are numbered from 1 through the whole collection."""
    indicator = Numbers(files[name + _TU_MARK])
    graph_of = indicator.integers(1)[:, 0] - 1
    indicator.refuse(np.diff(graph_of, prepend=0) < 0, "is out of order. Graphs must ascend from 1.")
    num_nodes, num_graphs = len(graph_of), int(graph_of.max(initial=-1)) + 1
    check_count(num_graphs, f"{indicator.path}: the number of graphs")

    adjacency = Numbers(files[f"{name}_A.txt"])
    ends = adjacency.integers(2) - 1
    if not len(ends):
        raise ValueError(f"{adjacency.path} is empty. Copy or unpack the data set again.")
    adjacency.refuse((ends < 0) | (ends >= num_nodes), f"names a node outside 1 to {num_nodes}.")
    adjacency.refuse(graph_of[ends[:, 0]] != graph_of[ends[:, 1]], "joins nodes of two different graphs.")

    y: np.ndarray | None = None
    if file := files.get(f"{name}_graph_labels.txt"):
        labels = Numbers(file, (num_graphs, "graphs")).integers()
        y = np.unique(labels, return_inverse=True)[1].reshape(labels.shape)
    elif file := files.get(f"{name}_graph_attributes.txt"):
        y = Numbers(file, (num_graphs, "graphs")).floats()
    if y is not None and y.shape[-1] == 1:
        y = y[:, 0]
    x = _tu_features(files, name, "node", num_nodes, use_node_attr)
    edge_attr = _tu_features(files, name, "edge", len(ends), use_edge_attr)

    # As in PyG, loops go, edges are sorted by source, and repeated ones merge and add up their features.
    kept = ends[:, 0] != ends[:, 1]
    keys, merged_into = np.unique(pack_edges(ends[kept, 1], ends[kept, 0]), return_inverse=True)
    edge_index = unpack_edges(keys)[::-1]
    if edge_attr is not None:
        listed, edge_attr = edge_attr[kept], np.zeros((len(keys), edge_attr.shape[1]), np.float32)
        np.add.at(edge_attr, merged_into, listed)

    graph_of_edge = graph_of[edge_index[0]]
    nodes, edges = (np.bincount(ids, minlength=num_graphs) for ids in (graph_of, graph_of_edge))
    return _split(name, nodes, edges, edge_index - (nodes.cumsum() - nodes)[graph_of_edge], x, edge_attr, y)


def _tu_features(files: _Files, name: str, kind: str, count: int, use_attributes: bool) -> np.ndarray | None:
    """The attributes, then each column of labels one-hot, counted from its smallest label."""
    parts, rows = [], (count, f"{kind}s")
    if file := files.get(f"{name}_{kind}_attributes.txt"):
        parts.append(Numbers(file, rows).floats() if use_attributes else np.zeros((count, 0), np.float32))
    if file := files.get(f"{name}_{kind}_labels.txt"):
        for labels in Numbers(file, rows).integers().T:
            one_hot = np.zeros((count, np.ptp(labels) + 1), np.float32)
            one_hot[np.arange(count), labels - labels.min()] = 1
            parts.append(one_hot)
    return np.concatenate(parts, axis=1) if parts else None


def _read_ogb(files: _Files, name: str, add_reverse_edges: bool) -> list[Dataset]:
    """Nodes are numbered from 0 within each graph."""

    def counts(file: str, rows: tuple[int, str] | None) -> np.ndarray:
        table = Numbers(files[file], rows)
        values = table.integers(1)[:, 0]
        table.refuse((values < 0) | (values >= 2**31), "is not a count from 0 to 2^31 - 1.")
        return values

    def optional(file: str, rows: tuple[int, str]) -> np.ndarray | None:
        is_label = file == "graph-label.csv"
        return Numbers(files[file], rows, gaps=is_label).as_written() if file in files else None

    nodes = counts(_OGB_MARK, None)
    edges = counts("num-edge-list.csv", (len(nodes), "graphs"))
    adjacency = Numbers(files["edge.csv"], (edges.sum(), "edges"))
    ends = adjacency.integers(2)
    adjacency.refuse((ends < 0) | (ends >= nodes.repeat(edges)[:, None]), "names a node outside its graph.")
    x = optional("node-feat.csv", (nodes.sum(), "nodes"))
    edge_attr = optional("edge-feat.csv", (edges.sum(), "edges"))
    y = optional("graph-label.csv", (len(nodes), "graphs"))
    if add_reverse_edges:
        edges, ends = 2 * edges, np.hstack([ends, ends[:, ::-1]]).reshape(-1, 2)
        edge_attr = None if edge_attr is None else edge_attr.repeat(2, axis=0)
    return _split(name, nodes, edges, ends.T, x, edge_attr, y)


def _split(
    name: str,
    nodes: np.ndarray,
    edges: np.ndarray,
    edge_index: np.ndarray,
    x: np.ndarray | None,
    edge_attr: np.ndarray | None,
    y: np.ndarray | None,
) -> list[Dataset]:
    """Cuts the arrays of a whole collection into graphs with these numbers of nodes and edges."""
    node_bounds, edge_bounds = ([0, *counts.cumsum().tolist()] for counts in (nodes, edges))
    return [
        Dataset(
            edge_index=edge_index[:, edge_bounds[i] : edge_bounds[i + 1]].astype(np.int32, order="C"),
            num_nodes=num_nodes,
            x=None if x is None else x[node_bounds[i] : node_bounds[i + 1]],
            edge_attr=None if edge_attr is None else edge_attr[edge_bounds[i] : edge_bounds[i + 1]],
            y=None if y is None else y[i : i + 1],
            name=name,
        )
        for i, num_nodes in enumerate(nodes.tolist())
    ]
