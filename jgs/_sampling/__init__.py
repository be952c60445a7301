"""Neighbour sampling. A node type is called a `kind`.

On the device, shapes are fixed while tracing: in a hop, each destination makes `fanout` *draws*, each of
which is an edge or padding. `drawing` makes them, and `blocks` numbers their sources and builds the `Graph`.
On the host, `incoming` and `host` do the same in NumPy, and pad the sample afterwards.
"""

from jgs._sampling.negatives import sample_negatives
from jgs._sampling.sample import Sample, choose_max_nodes, sample_neighbors

__all__ = ["Sample", "choose_max_nodes", "sample_negatives", "sample_neighbors"]
