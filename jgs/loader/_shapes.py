"""Chooses the few shapes to which a loader pads its batches."""

import numpy as np

# Shapes whose costs differ by less than this share count as one candidate, which bounds the search.
_RESOLUTION = 0.005
# The room that `shapes_up_to` leaves above the trials, in standard deviations.
_DEVIATIONS = 2


def choose_shapes(needs: np.ndarray, most: int) -> np.ndarray:
    """Returns at most `most` ascending shapes that hold a sample of batches with little padding.

    `needs` is `[batches, axes]`: the rows that each batch has of nodes, edges and so on. The batches are
    ranked by their most unusual axis, and candidate `k` is the smallest shape that holds the first `k`. Its
    cost is its rows, with each axis measured by its mean. Dynamic programming finds the candidates with the
    least total cost, when each batch takes the first that holds it. A rare, huge batch thus gets a shape of
    its own.
    """
    ranked = (needs / np.maximum(np.median(needs, axis=0), 1)).max(axis=1).argsort(kind="stable")
    candidates = np.maximum.accumulate(needs[ranked])
    cost = (candidates / np.maximum(needs.mean(axis=0), 1)).sum(axis=1)
    is_kept = np.diff(np.log1p(cost) // _RESOLUTION, append=np.inf) > 0
    candidates, cost = candidates[is_kept], cost[is_kept]
    held = np.bincount(first_fit(candidates, needs), minlength=len(cost)).cumsum()

    # added[i, j] is the cost of the batches that candidate j holds and the smaller candidate i does not.
    added = (held - held[:, None]) * cost
    added[np.tril_indices(len(cost), -1)] = np.inf
    # total[j] is the least cost of the batches that j holds, with j as the largest shape.
    total, smaller = held * cost, []
    for _ in range(min(most, len(cost)) - 1):
        options = total[:, None] + added
        total = options.min(axis=0)
        smaller.append(options.argmin(axis=0))
    chosen = [len(cost) - 1]
    for previous in reversed(smaller):
        chosen.append(previous[chosen[-1]])
    return candidates[np.unique(chosen)]


def shapes_up_to(largest: np.ndarray, needs: np.ndarray, most: int) -> np.ndarray:
    """Like `choose_shapes`, where `needs` are only a few trials. The last shape is `largest`.

    Half of the shapes are fitted to the trials, with room for what those did not show. A batch that passes
    them usually does so by little, so the steps from there to `largest` start small.
    """
    if most == 1:
        return largest[None]
    fitted = choose_shapes(needs, most // 2) + _DEVIATIONS * needs.std(axis=0)
    steps = np.linspace(0, 1, most - len(fitted) + 1)[1:-1, None] ** 2
    between = (fitted[-1] + 1) * np.maximum(largest / (fitted[-1] + 1), 1) ** steps
    return np.minimum(np.ceil(np.vstack([fitted, between, largest])).astype(np.int64), largest)


def first_fit(shapes: np.ndarray, needs: np.ndarray) -> np.ndarray:
    """For each batch, the first of the ascending `shapes` that holds it, or `len(shapes)` if none does."""
    return np.max([np.searchsorted(*axis) for axis in zip(shapes.T, needs.T, strict=True)], axis=0)
