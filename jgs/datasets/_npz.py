"""Reads `.npz` files: arrays named as `Dataset`'s fields, or a SciPy sparse matrix."""

import math
import zipfile
import zlib
from pathlib import Path
from typing import Any

import numpy as np

from jgs.datasets._dataset import Dataset, check_count, import_extra
from jgs.datasets._sparse import check_square, from_matrix

_MASKS = ("train_mask", "val_mask", "test_mask")
_NODE_ARRAYS = ("x", "y", *_MASKS, "node_ids")


def read_npz(path: Path) -> Dataset:
    """Reads either layout, checking the sizes that the file claims before any array is loaded."""
    try:
        with zipfile.ZipFile(path) as archive:
            shapes = _claimed_shapes(archive, path)
        with np.load(path, allow_pickle=False) as arrays:
            if "edge_index" in shapes:
                return _from_arrays(arrays, shapes, path)
            if {"format", "shape", "data"} <= shapes.keys():
                return _from_scipy(arrays, shapes, path)
    except (zipfile.BadZipFile, zlib.error, EOFError) as error:
        raise ValueError(f"{path} is truncated or damaged ({error}). Copy or save it again.") from error
    raise ValueError(
        f"{path} holds the arrays {sorted(shapes)}, but no edge_index. Save it with "
        "numpy.savez(path, edge_index=..., num_nodes=...) or scipy.sparse.save_npz."
    )


def _claimed_shapes(archive: zipfile.ZipFile, path: Path) -> dict[str, tuple[int, ...]]:
    shapes = {}
    for member in archive.infolist():
        if not member.filename.endswith(".npy"):
            continue
        name = member.filename.removesuffix(".npy")
        with archive.open(member) as file:
            if np.lib.format.read_magic(file) == (1, 0):
                shape, _, dtype = np.lib.format.read_array_header_1_0(file)
            else:
                shape, _, dtype = np.lib.format.read_array_header_2_0(file)
        check_count(max(shape, default=0), f"{path}: the length of {name}")
        if dtype.hasobject:
            if name in ("edge_index", "num_nodes", "edge_weight", *_NODE_ARRAYS):
                raise ValueError(
                    f"{path}: {name} holds pickled Python objects, which jgs does not load. "
                    "Save it as numbers or strings, or leave it out."
                )
        elif math.prod(shape) * dtype.itemsize > member.file_size:
            raise EOFError(f"{name} claims the shape {list(shape)} but has {member.file_size} bytes")
        shapes[name] = shape
    return shapes


def _from_arrays(arrays: np.lib.npyio.NpzFile, shapes: dict[str, tuple[int, ...]], path: Path) -> Dataset:
    edge_index = arrays["edge_index"]
    if edge_index.ndim != 2 or len(edge_index) != 2 or edge_index.dtype.kind not in "iu":
        raise ValueError(
            f"{path}: edge_index is {edge_index.dtype} {list(edge_index.shape)}. "
            "Save integers of shape [2, E]; transpose an [E, 2] array."
        )
    lowest, highest = (int(edge_index.min()), int(edge_index.max())) if edge_index.size else (0, -1)
    node_counts = [shapes[name][0] for name in _NODE_ARRAYS if shapes.get(name)]
    if "num_nodes" in shapes:
        stored = arrays["num_nodes"]
        if stored.size != 1 or stored.dtype.kind not in "iu":
            raise ValueError(f"{path}: num_nodes is {stored!r}. Save one integer.")
        num_nodes = stored.item()
    else:
        num_nodes = node_counts[0] if node_counts else highest + 1
    check_count(num_nodes, f"{path}: num_nodes")
    if lowest < 0 or highest >= num_nodes:
        edge = ((edge_index < 0) | (edge_index >= num_nodes)).any(axis=0).argmax()
        raise ValueError(
            f"{path}: edge {edge} is {edge_index[:, edge].tolist()}, but there are {num_nodes} nodes. "
            "Number the nodes from 0, or correct num_nodes."
        )

    lengths = dict.fromkeys(_NODE_ARRAYS, num_nodes) | {"edge_weight": edge_index.shape[1]}
    optional: dict[str, Any] = {name: arrays[name] for name in lengths if name in shapes}
    for name, array in optional.items():
        if array.shape[:1] != (lengths[name],):
            raise ValueError(f"{path}: {name} has shape {list(array.shape)}, but needs {lengths[name]} rows.")
        if name in _MASKS:
            if not np.isin(array, (0, 1)).all():
                raise ValueError(f"{path}: {name} holds values other than 0 and 1. Save a boolean mask.")
            optional[name] = array.astype(bool)
    return Dataset(edge_index=np.ascontiguousarray(edge_index, np.int32), num_nodes=num_nodes, **optional)


def _from_scipy(arrays: np.lib.npyio.NpzFile, shapes: dict[str, tuple[int, ...]], path: Path) -> Dataset:
    if shapes["shape"] != (2,):
        raise ValueError(f"{path}: the sparse array has shape {arrays['shape']}. Save a square matrix.")
    rows, columns = arrays["shape"].tolist()
    check_square(rows, columns, str(path))
    try:
        matrix = import_extra("scipy.sparse", "Reading a sparse matrix").load_npz(path)
        if hasattr(matrix, "check_format"):  # SciPy's conversions trust the indices
            matrix.check_format(full_check=True)
    except (ValueError, KeyError, NotImplementedError) as error:
        raise ValueError(f"{path} is not a valid sparse matrix ({error}). Save it again.") from error
    return from_matrix(matrix, path, weighted=matrix.dtype != bool)
