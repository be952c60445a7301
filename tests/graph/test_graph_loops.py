"""Layers add and remove self-loops. That must not hide that a graph is invalid."""

import jax
import numpy as np
import pytest
from flax import nnx

import jgs

POSITIONS = np.random.default_rng(0).random((12, 3), np.float32)


@pytest.mark.parametrize("name", ["GCNConv", "GATConv"])
@pytest.mark.slow
def test_a_layer_that_scatters_gives_nan_on_a_list_that_overflowed(name):
    neighbors = jax.jit(lambda positions: jgs.radius_graph(positions, 0.9, max_edges=8))(POSITIONS)
    assert neighbors.overflow
    layer = getattr(jgs.nn, name)(3, 2, method="scatter", rngs=nnx.Rngs(0))
    assert np.isnan(layer(POSITIONS, neighbors.graph)).all()
