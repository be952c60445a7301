"""Graphs as NumPy arrays: the benchmark suite, generators, graph files and collections of graphs.

The generators, `load_graphs` and `.npz` files of plain arrays need only NumPy. The `datasets` extra has the
rest: pandas for edge lists, SciPy for sparse matrices and Planetoid's features, and pooch for downloads.
"""

from jgs.datasets._collections import load_graphs
from jgs.datasets._dataset import Dataset
from jgs.datasets._generators import communities, power_law, star
from jgs.datasets._load import load, names

__all__ = ["Dataset", "communities", "load", "load_graphs", "names", "power_law", "star"]
