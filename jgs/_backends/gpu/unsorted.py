"""Launches the sum of `include/unsorted.h`, which adds up a few numbers for each edge without a sort."""

import math

import numpy as np
from jax import Array, ShapeDtypeStruct

from jgs._backends.launch import Target, launch, source_of
from jgs._compiler.printing import stored_type
from jgs._structure import Edges
from jgs._structure.dtypes import accumulator
from pallas_kernels.tiling import divide_up

_WIDEST = 4
_THREADS, _TERMS_EACH = 512, 4  # as in unsorted.h
_MOST_BLOCKS = 264  # Fewer blocks join more terms in shared memory.
# With fewer edges, a sum's unit is at least 2**10 times finer than the last bit of its greatest term.
_MOST_EDGES = 1 << 27


def pays(edges: Edges, terms: Array, dtype: np.dtype) -> bool:
    is_small = max(edges.num_edges, edges.num_destinations) < _MOST_EDGES
    is_narrow = edges.can_skip_sort and math.prod(terms.shape[1:]) <= _WIDEST
    return is_small and is_narrow and terms.dtype == dtype and accumulator(dtype) == np.float32


def add_up(target: Target, edges: Edges, terms: Array, *, on_sources: bool) -> Array:
    """Sums `[sources, ...]` or `[E, ...]` to `[destinations, ...]`."""
    width = math.prod(terms.shape[1:])
    num_results, num_terms = edges.num_destinations * width, edges.num_edges * width
    for_terms = min(divide_up(num_terms, _THREADS * _TERMS_EACH), _MOST_BLOCKS)
    for_results = divide_up(num_results, _THREADS)
    steps = {"Clear": for_results, "FindTops": for_terms, "Add": for_terms, "Finish": for_results}
    grids = {f"jgs_unsorted_{step.lower()}": (blocks, _THREADS) for step, blocks in steps.items()}
    kind = f"Unsorted<{width}, {stored_type(terms.dtype)}>"
    calls = {name: f"{kind}::{step}" for name, step in zip(grids, steps, strict=True)}
    source = source_of(target, "Sums by unsorted ids", "unsorted.h", f"{kind}::Arguments", calls, _THREADS)
    given = edges.ordering.given if edges.ordering and not on_sources else None
    operands = [edges.destinations if given is None else given, edges.sources if on_sources else None, terms]
    results = [
        ShapeDtypeStruct((edges.num_destinations, *terms.shape[1:]), terms.dtype),
        *(ShapeDtypeStruct((words * num_results,), np.uint32) for words in (2, 1)),
    ]
    sizes = num_results, num_terms, 62 - edges.num_edges.bit_length()
    return launch(target, source, grids, operands, results, sizes)[0]
