"""Neighbour sampling on the device, with shapes that are fixed while tracing.

A hop gives each destination `fanout` *slots*, each of which holds an edge or padding. `drawing` fills the
slots, and `blocks` numbers their sources and makes a `Graph` of them.
"""

from jgs._sampling.negatives import sample_negatives
from jgs._sampling.sample import Sample, choose_max_nodes, sample_neighbors

__all__ = ["Sample", "choose_max_nodes", "sample_negatives", "sample_neighbors"]
