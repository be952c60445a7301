"""Message passing for graph neural networks in JAX."""
