"""Graphs as NumPy arrays: the benchmark suite, generators, graph files and collections of graphs.

Text files and downloads need the `datasets` extra.
"""

from jgs.datasets._collections import load_graphs
from jgs.datasets._dataset import Dataset
from jgs.datasets._generators import communities, power_law, star
from jgs.datasets._load import load, names

__all__ = ["Dataset", "communities", "load", "load_graphs", "names", "power_law", "star"]
