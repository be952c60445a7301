"""Graphs as NumPy arrays: the benchmark suite, generators and graph files."""

from jgs.datasets._dataset import Dataset
from jgs.datasets._generators import communities, power_law, star
from jgs.datasets._load import load, names

__all__ = ["Dataset", "communities", "load", "names", "power_law", "star"]
