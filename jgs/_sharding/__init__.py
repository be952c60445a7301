"""Runs the operations on a mesh: with the batch, the features or the edges split between devices."""
