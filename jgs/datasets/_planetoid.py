"""Cora, Citeseer and Pubmed with the public split of Yang, Cohen and Salakhutdinov (ICML 2016)."""

import collections
import pickle
from pathlib import Path
from typing import Any

import numpy as np
import scipy.sparse

from jgs.datasets._common import sorted_edges, warn_unread
from jgs.datasets._dataset import Dataset
from jgs.datasets._download import download

NAMES = ("cora", "citeseer", "pubmed")
_NODE_PARTS = ("allx", "ally", "tx", "ty", "y", "test.index")
# The public split validates on this many nodes, those after the training nodes.
_VALIDATION_NODES = 500


class _PickledMatrix:
    """Receives a pickled CSR matrix's arrays, which SciPy sees only through its checked constructor."""

    data: np.ndarray
    indices: np.ndarray
    indptr: np.ndarray
    _shape: tuple[int, int]

    def dense(self) -> np.ndarray:
        matrix = scipy.sparse.csr_array((self.data, self.indices, self.indptr), shape=self._shape)
        matrix.check_format(full_check=True)
        return matrix.toarray()


class _RestrictedUnpickler(pickle.Unpickler):
    """Builds arrays, sparse matrices, dictionaries and lists, and imports nothing."""

    def find_class(self, module: str, name: str) -> Any:
        match module, name:
            case "numpy.core.multiarray" | "numpy._core.multiarray", "_reconstruct":
                return np.empty(0).__reduce__()[0]
            case "numpy", "ndarray" | "dtype":
                return getattr(np, name)
            case "scipy.sparse.csr" | "scipy.sparse._csr", "csr_matrix":
                return _PickledMatrix
            case "collections", "defaultdict":
                return collections.defaultdict
            case "__builtin__" | "builtins", "list":
                return list
        raise pickle.UnpicklingError(f"it asks for {module}.{name}, which no Planetoid file needs")


def load_planetoid(name: str, data_folder: Path | None) -> Dataset:
    """Loads from `data_folder / "planetoid"` if the files are there, and otherwise downloads them."""
    parts = ("graph",) if name == "pubmed" else ("graph", *_NODE_PARTS)
    folder = data_folder / "planetoid" if data_folder else None
    files = [f"ind.{name}.{part}" for part in parts]
    if folder is None or not all((folder / file).is_file() for file in files):
        folder = download(files)

    neighbours = _read_part(folder, name, "graph")
    missing = [file for part in _NODE_PARTS if not (folder / (file := f"ind.{name}.{part}")).is_file()]
    node_parts = {} if missing else {part: _read_part(folder, name, part) for part in _NODE_PARTS}
    if 0 < len(missing) < len(_NODE_PARTS):
        warn_unread(folder, [f"the features, labels and masks of {name}"], f"Add {', '.join(missing)}.")
    try:
        arrays = _node_arrays(node_parts, len(neighbours)) if node_parts else {}
        return Dataset(edge_index=_edges(neighbours), num_nodes=len(neighbours), **arrays)
    except (ValueError, IndexError, TypeError, AttributeError) as error:
        raise ValueError(
            f"The files ind.{name}.* in {folder} do not fit together ({error}). Download them again."
        ) from error


def _read_part(folder: Path, name: str, part: str) -> Any:
    path = folder / f"ind.{name}.{part}"
    with path.open("rb") as file:
        try:
            if part == "test.index":
                return np.array(file.read().split(), np.int64)
            value = _RestrictedUnpickler(file, encoding="latin1").load()
            return value.dense() if isinstance(value, _PickledMatrix) else value
        except Exception as error:  # a damaged pickle can raise nearly anything
            raise ValueError(f"{path} is not a Planetoid file: {error}. Download it again.") from error


def _edges(neighbours: dict[int, list[int]]) -> np.ndarray:
    pairs = np.array([(node, other) for node, others in neighbours.items() for other in others]).T
    if pairs.min() < 0 or pairs.max() >= len(neighbours):
        raise ValueError(f"the graph has an edge outside its {len(neighbours)} nodes")
    pairs = pairs[:, pairs[0] != pairs[1]]
    return sorted_edges(pairs.ravel(), pairs[::-1].ravel(), unique=True)


def _node_arrays(parts: dict[str, np.ndarray], num_nodes: int) -> dict[str, Any]:
    test_nodes = parts["test.index"]
    if len(parts["allx"]) != test_nodes.min():
        raise ValueError(f"allx has {len(parts['allx'])} rows, but test nodes start at {test_nodes.min()}")
    # Citeseer's test range has isolated nodes that no file describes: they keep zeros and -1.
    described = np.concatenate([np.arange(len(parts["allx"])), test_nodes])
    x = np.zeros((num_nodes, parts["allx"].shape[1]), np.float32)
    x[described] = np.concatenate([parts["allx"], parts["tx"]])
    y = np.full(num_nodes, -1, np.int32)
    y[described] = np.concatenate([parts["ally"], parts["ty"]]).argmax(axis=1)

    nodes = np.arange(num_nodes)
    train, test = nodes < len(parts["y"]), np.isin(nodes, test_nodes)
    validation = ~train & (nodes < len(parts["y"]) + _VALIDATION_NODES)
    return {"x": x, "y": y, "train_mask": train, "val_mask": validation, "test_mask": test}
