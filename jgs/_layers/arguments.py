"""Checks of the options and the array shapes that several layers take."""

from typing import Any

from jax import Array
from jax.typing import ArrayLike

from jgs import Graph, _backends
from jgs._graph.indices import as_count
from jgs._layers.sparse_features import is_sparse
from jgs._ops.arguments import as_constant, as_data, as_reduce


def check_method(method: str, backend: str) -> None:
    if method not in ("segment", "scatter"):
        raise ValueError(f"Unknown method {method!r}. Use 'segment' or 'scatter'.")
    _backends.check_name(backend)
    if method == "scatter" and backend == "cpu":
        raise ValueError(
            "backend='cpu' has no scatter kernels. Use method='segment', or backend='auto' or 'xla'."
        )


def check_reduction(value: Any, name: str) -> None:
    try:
        as_reduce(value)
    except ValueError as error:
        raise ValueError(str(error).replace("reduce", name, 1)) from None


def check_fraction(value: float, name: str) -> None:
    if not 0 <= as_constant(value, name) <= 1:
        raise ValueError(f"{name} must be between 0 and 1, got {value!r}.")


def check_positive(value: int, name: str) -> None:
    if as_count(value, name) == 0:
        raise ValueError(f"{name} must be at least 1, got 0.")


def as_matrix(x: ArrayLike, name: str) -> Array:
    array: Any = x if is_sparse(x) else as_data(x, name)
    if array.ndim != 2:
        remedy = f"Pass {name}[:, None]." if array.ndim == 1 else "Use jax.vmap for a batch."
        raise ValueError(f"{name} must have shape [nodes, features], got {array.shape}. {remedy}")
    return array


def read_edge_attr(edge_attr: Array | None, edge_dim: int | None, graph: Graph) -> Array | None:
    """Returns `edge_attr` as `[E, edge_dim]`, or None for a layer without `edge_dim`."""
    if edge_attr is None:
        if edge_dim is not None:
            raise ValueError(f"The layer has edge_dim={edge_dim}, so it needs edge_attr.")
        return None
    if edge_dim is None:
        raise ValueError("edge_attr is given, but the layer has no edge_dim. Build it with one.")
    rows = edge_attr[:, None] if edge_attr.ndim == 1 else edge_attr
    if rows.shape != (graph.num_edges, edge_dim):
        raise ValueError(
            f"edge_attr must have shape [edges={graph.num_edges}, edge_dim={edge_dim}], "
            f"got {edge_attr.shape}."
        )
    return rows
