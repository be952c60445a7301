"""Searches for neighbours in float64 NumPy, by trying everything."""

import itertools

import numpy as np


def close_pairs(positions, radius, cell, pbc, batch):
    """Maps `(destination, source, *shift)` to the distance. `cell` and `pbc` are for each system."""
    found, positions = {}, np.asarray(positions, np.float64)
    for system in set(batch.tolist()) - {-1}:
        [members] = np.nonzero(batch == system)
        lattice = np.where(pbc[system][:, None], cell[system], 0).astype(np.float64)
        inverse = np.linalg.pinv(lattice) * pbc[system]
        apart = positions[members][None] - positions[members][:, None]
        nearest = -np.round(apart @ inverse).astype(int)
        reach = np.floor(radius * np.linalg.norm(inverse, axis=0) + 0.5).astype(int)
        images = np.array(list(itertools.product(*(range(-each, each + 1) for each in reach))))
        shifts = nearest[:, :, None] + images
        distances = np.linalg.norm(apart[:, :, None] + shifts @ lattice, axis=-1)
        for i, j, image in np.argwhere(distances < radius):
            if i != j or shifts[i, j, image].any():
                found[members[i], members[j], *shifts[i, j, image]] = distances[i, j, image]
    return found


def nearest_points(x, k, queries, batch, query_batch, excludes_itself):
    """`[queries, k]`, with -1 where there are too few."""
    distances = ((np.float64(queries)[:, None] - np.float64(x)) ** 2).sum(-1)
    distances[(query_batch[:, None] != batch) | (batch < 0) | np.isnan(distances)] = np.inf
    if excludes_itself:
        np.fill_diagonal(distances, np.inf)
    distances = np.pad(distances, ((0, 0), (0, k)), constant_values=np.inf)
    ranked = distances.argsort(1, kind="stable")[:, :k]
    return np.where(np.take_along_axis(distances, ranked, 1) < np.inf, ranked, -1)
