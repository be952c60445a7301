"""Graphs whose nodes do not fit one device. Each device holds some nodes and their incoming edges."""

from jgs.distributed._graph import PartitionedGraph
from jgs.distributed._partition import partition

__all__ = ["PartitionedGraph", "partition"]
