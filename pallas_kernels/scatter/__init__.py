"""The kernels that need no ordering of the edges: atomic scatter, and `take_along_axis`."""
