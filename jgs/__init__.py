"""Fast, deterministic message passing for graph neural networks in JAX."""

import importlib as _importlib
from typing import Any as _Any

from jgs._backends import available_backends
from jgs._backends import library as _library
from jgs._backends.export import export_safety_checks
from jgs._fuse import EdgeArray, FusionReport, FusionSite, fuse, fusion_report
from jgs._graph import Graph, check_edges, optimize, prepare
from jgs._neighbors import Neighbors, knn_graph, radius_graph
from jgs._ops.arrays import scatter, scatter_add, take_along_axis
from jgs._ops.attention import dot_product_attention, gat_attention, gatv2_attention
from jgs._ops.matmul import gather_segment_matmul
from jgs._ops.message_passing import edge_dot, gather_scatter, gather_segment_reduce
from jgs._ops.propagate import propagate
from jgs._ops.segments import (
    gather,
    segment_max,
    segment_mean,
    segment_min,
    segment_reduce,
    segment_softmax,
    segment_sum,
)
from jgs._ops.undirected import to_undirected
from jgs._sampling import Sample, choose_max_nodes, sample_negatives, sample_neighbors

_library.register_early()

__version__ = "0.1.0"

__all__ = [
    "EdgeArray",
    "FusionReport",
    "FusionSite",
    "Graph",
    "Neighbors",
    "Sample",
    "available_backends",
    "check_edges",
    "choose_max_nodes",
    "dot_product_attention",
    "edge_dot",
    "export_safety_checks",
    "fuse",
    "fusion_report",
    "gat_attention",
    "gather",
    "gather_scatter",
    "gather_segment_matmul",
    "gather_segment_reduce",
    "gatv2_attention",
    "knn_graph",
    "optimize",
    "prepare",
    "propagate",
    "radius_graph",
    "sample_negatives",
    "sample_neighbors",
    "scatter",
    "scatter_add",
    "segment_max",
    "segment_mean",
    "segment_min",
    "segment_reduce",
    "segment_softmax",
    "segment_sum",
    "take_along_axis",
    "to_undirected",
]

# Imported on first use, since some need packages that are optional or slow to load.
_MODULES = ("datasets", "distributed", "hlo", "linen", "loader", "nn")


def __getattr__(name: str) -> _Any:
    if name in _MODULES:
        return _importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
