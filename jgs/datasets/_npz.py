"""Reads `.npz` files: a list of edges or a sparse matrix, with arrays that describe nodes and edges."""

import math
import zipfile
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import numpy.lib.format as npy
import scipy.sparse

from jgs.datasets._common import check_count, warn_unread
from jgs.datasets._dataset import Dataset
from jgs.datasets._sparse import check_square, from_matrix

_MASKS = ("train_mask", "val_mask", "test_mask")
_NODE_ARRAYS = ("x", "y", "pos", *_MASKS, "node_ids")
_EDGE_ARRAYS = ("edge_weight", "edge_attr")
_FIELDS = ("edge_index", "num_nodes", *_EDGE_ARRAYS, *_NODE_ARRAYS)
# What published benchmarks call the fields. They store `edges` as [E, 2] and masks as [splits, N].
_OTHER_NAMES = {
    "edge_index": ("edges",),
    "edge_weight": ("edge_weights", "weights", "weight"),
    "x": ("node_features", "features", "attr_matrix"),
    "y": ("node_labels", "labels", "target"),
    **{mask: (f"{mask}s",) for mask in _MASKS},
}
_TRANSPOSED = ("edges", *(f"{mask}s" for mask in _MASKS))
# Others store a CSR matrix as four arrays, such as adj_data, adj_indices, adj_indptr and adj_shape.
_CSR_PARTS = ("data", "indices", "indptr", "shape")
_SCIPY_NAMES = {*_CSR_PARTS, "format", "row", "col", "coords", "offsets", "_is_array"}
_CSR_PREFIXES = {"edge_index": ("adj_", "adj_matrix."), "x": ("attr_", "attr_matrix."), "y": ("labels_",)}


def read_npz(path: Path) -> Dataset:
    """Reads any of the layouts, checking the sizes that the file claims before any array is loaded."""
    try:
        with zipfile.ZipFile(path) as archive:
            _check_sizes(archive, path)
        with np.load(path, allow_pickle=False) as arrays:
            stored = set(arrays)
            fields, used = _find_fields(arrays, path)
    except (zipfile.BadZipFile, zlib.error, EOFError) as error:
        raise ValueError(f"{path} is truncated or damaged ({error}). Copy or save it again.") from error
    if "edge_index" not in fields:
        raise ValueError(
            f"{path} holds the arrays {sorted(stored)}, but no edge_index. Save it with "
            "numpy.savez(path, edge_index=..., num_nodes=...) or scipy.sparse.save_npz."
        )
    graph = _from_fields(fields, path)
    warn_unread(path, sorted(stored - used), "Read those with numpy.load, or name them as fields of Dataset.")
    return graph


def _check_sizes(archive: zipfile.ZipFile, path: Path) -> None:
    """Checks the shape that each array's header claims."""
    for member in archive.infolist():
        if not member.filename.endswith(".npy"):
            continue
        name = member.filename.removesuffix(".npy")
        with archive.open(member) as file:
            is_short = npy.read_magic(file) == (1, 0)
            shape, _, dtype = (npy.read_array_header_1_0 if is_short else npy.read_array_header_2_0)(file)
        check_count(max(shape, default=0), f"{path}: the length of {name}")
        if not dtype.hasobject and math.prod(shape) * dtype.itemsize > member.file_size:
            raise EOFError(f"{name} claims the shape {list(shape)} but has {member.file_size} bytes")


def _array(arrays: Mapping[str, np.ndarray], name: str, path: Path) -> np.ndarray:
    """Returns a stored array, with its axes as `Dataset` has them."""
    try:
        array = arrays[name]
    except ValueError as error:
        raise ValueError(
            f"{path}: {name} is damaged or holds pickled Python objects, which jgs does not load ({error}). "
            "Save it as numbers or strings, or leave it out."
        ) from error
    read = array.T if name in _TRANSPOSED else array
    if name in ("edge_index", "edges") and (read.shape[:-1] != (2,) or read.dtype.kind not in "iu"):
        raise ValueError(
            f"{path}: {name} is {array.dtype} {list(array.shape)}. Save integers of shape [2, E] under the "
            "name edge_index, or their transpose under the name edges."
        )
    return read


def _find_fields(arrays: Mapping[str, np.ndarray], path: Path) -> tuple[dict[str, Any], set[str]]:
    """Returns the fields under their names in `Dataset`, and the names of the arrays that they come from."""
    stored, fields, used = set(arrays), dict[str, Any](), set[str]()
    if "edge_index" in stored:
        return {name: _array(arrays, name, path) for name in _FIELDS if name in stored}, set(_FIELDS)
    if {"format", "shape", "data"} <= stored:
        return {"edge_index": _matrix(arrays, "", path)}, _SCIPY_NAMES
    for field in _FIELDS:
        names = [name for name in (field, *_OTHER_NAMES.get(field, ())) if name in stored]
        prefixes = [start for start in _CSR_PREFIXES.get(field, ()) if f"{start}indptr" in stored]
        if len(names + prefixes) > 1:
            raise ValueError(f"{path}: each of {names + prefixes} may be {field}. Save only one of them.")
        used.update(names, (prefix + part for prefix in prefixes for part in _CSR_PARTS))
        if names:
            fields[field] = _array(arrays, names[0], path)
        elif prefixes:
            fields[field] = _matrix(arrays, prefixes[0], path, square=field == "edge_index")
    return fields, used


def _from_fields(fields: dict[str, Any], path: Path) -> Dataset:
    if scipy.sparse.issparse(matrix := fields["edge_index"]):
        if other := [name for name in _EDGE_ARRAYS if name in fields]:
            raise ValueError(f"{path} has a matrix and {other[0]}. Save an edge_index in the same order.")
        graph = from_matrix(matrix, path, weighted=matrix.dtype != bool)
        fields = fields | {name: value for name, value in vars(graph).items() if value is not None}
    edge_index = fields["edge_index"]
    lowest, highest = (int(edge_index.min()), int(edge_index.max())) if edge_index.size else (0, -1)
    node_counts = [fields[name].shape[0] for name in _NODE_ARRAYS if name in fields and fields[name].ndim]
    if "num_nodes" in fields:
        stored = np.asarray(fields["num_nodes"])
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

    lengths = dict.fromkeys(_NODE_ARRAYS, num_nodes) | dict.fromkeys(_EDGE_ARRAYS, edge_index.shape[1])
    optional = {name: fields[name] for name in lengths if name in fields}
    for name, array in optional.items():
        if array.shape[:1] != (lengths[name],):
            raise ValueError(f"{path}: {name} has shape {list(array.shape)}, but needs {lengths[name]} rows.")
        if scipy.sparse.issparse(array):
            optional[name] = array.toarray()
        if name in _MASKS:
            if not np.isin(array, (0, 1)).all():
                raise ValueError(f"{path}: {name} holds values other than 0 and 1. Save a boolean mask.")
            optional[name] = array.astype(bool)
    return Dataset(edge_index=np.ascontiguousarray(edge_index, np.int32), num_nodes=num_nodes, **optional)


def _matrix(arrays: Mapping[str, np.ndarray], prefix: str, path: Path, *, square: bool = True) -> Any:
    """Reads the CSR matrix whose arrays have this prefix. An empty prefix means a file from `save_npz`."""
    if missing := {f"{prefix}{part}" for part in _CSR_PARTS if prefix} - set(arrays):
        raise ValueError(f"{path} lacks {' and '.join(sorted(missing))}. Save the whole CSR matrix.")
    shape = _array(arrays, f"{prefix}shape", path)
    if shape.shape != (2,):
        raise ValueError(f"{path}: the sparse array has shape {shape}. Save a square matrix.")
    rows, columns = shape.tolist()
    if square:
        check_square(rows, columns, str(path))
    try:
        parts = tuple(arrays[prefix + part] for part in _CSR_PARTS[:3] if prefix)
        matrix = scipy.sparse.csr_array(parts, (rows, columns)) if prefix else scipy.sparse.load_npz(path)
        if hasattr(matrix, "check_format"):  # SciPy's conversions trust the indices
            matrix.check_format(full_check=True)
    except (ValueError, TypeError, KeyError, NotImplementedError) as error:
        raise ValueError(f"{path} is not a valid sparse matrix ({error}). Save it again.") from error
    return matrix
