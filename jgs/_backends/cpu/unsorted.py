"""Sums of a few numbers for each edge, such as degrees and forces, which are faster without a sort."""

import math

import numpy as np
from jax import Array, ShapeDtypeStruct

from jgs._backends.cpu.calls import call
from jgs._structure import Edges
from jgs._structure.dtypes import accumulator

# This mirrors csrc/unsorted.cc.
WIDEST = 8


def pays(edges: Edges, x: Array | None, weight: Array | None, dtype: np.dtype) -> bool:
    """Whether the edges are still to be sorted, and the terms are few and need no product."""
    if not edges.can_skip_sort or (x is not None and weight is not None):
        return False
    terms = weight if x is None else x
    assert terms is not None
    converts_table = terms.dtype != accumulator(dtype) and len(terms) > edges.num_edges
    return math.prod(terms.shape[1:]) <= WIDEST and not converts_table


def add_up(edges: Edges, x: Array | None, weight: Array | None) -> Array:
    """`Backend.aggregate` for one of `x` and `weight`, in the accumulator's type."""
    terms = x if weight is None else weight[..., None]
    assert terms is not None
    given = edges.ordering.given if edges.ordering and x is None else None
    wide = accumulator(terms.dtype)
    return call(
        "sum_unsorted",
        [ShapeDtypeStruct((edges.num_destinations, *terms.shape[1:]), wide)],
        [
            edges.destinations if given is None else given,
            None if x is None else edges.sources,
            terms.astype(wide),
        ],
        num_sources=edges.num_sources,
        width=math.prod(terms.shape[1:]),
    )[0]
