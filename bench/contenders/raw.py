"""Programs on the shuffled edges of a graph, for which nothing is prepared."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import jgs
from bench import graphs
from bench.cases import Case
from bench.contenders.base import Contender, Workload

_LAYERS = 3
_IN_BOUNDS = "promise_in_bounds"


@functools.lru_cache(1)
def _shuffled(name: str) -> tuple[np.ndarray, dict[str, Any]]:
    graph = graphs.load(name)
    order = np.random.default_rng(0).permutation(len(graph.sources))
    return np.stack([graph.sources[order], graph.destinations[order]]), graph.describe()


def _normal(seed: int, *shape: int) -> Array:
    return jax.random.normal(jax.random.key(seed, impl="rbg"), shape)


def _plain_sum(data: Array, ids: Array, count: int) -> Array:
    return jax.ops.segment_sum(data, ids, count, mode=_IN_BOUNDS)


def _plain_aggregate(x: Array, edges: Array) -> Array:
    return _plain_sum(x.at[edges[0]].get(mode=_IN_BOUNDS, wrap_negative_indices=False), edges[1], len(x))


def _narrow_sum(case: Case, segment_sum: Callable[..., Array]) -> Workload:
    """A few numbers for each edge, as in a count of degrees or a sum of forces."""
    edges, graph = _shuffled(case.dataset)
    shape = (graph["edges"], case.feature)[: 1 + (case.feature > 1)]
    return Workload(
        lambda data, ids: segment_sum(data, ids, graph["nodes"]),
        lambda: (_normal(0, *shape), jnp.asarray(edges[1])),
        graph,
    )


def _layers(case: Case, aggregate: Callable[[Array, Array], Array]) -> Workload:
    """Three sums on the same edges, with their gradient."""
    edges, graph = _shuffled(case.dataset)

    def call(x: Array, edges: Array, cotangent: Array) -> Any:
        def run(x: Array) -> Array:
            for _ in range(_LAYERS):
                x = aggregate(x, edges)
            return x

        out, pullback = jax.vjp(run, x)
        return out, pullback(cotangent)

    shape = graph["nodes"], case.feature
    return Workload(call, lambda: (_normal(0, *shape), jnp.asarray(edges), _normal(1, *shape)), graph)


def _both(op: str, build: Callable[..., Workload], ours: Any, plain: Any) -> list[Contender]:
    def with_jgs(case: Case, backend: str) -> Workload:
        return build(case, functools.partial(ours, backend=backend))

    return [
        Contender("jgs", "jgs", (op,), with_jgs, "own"),
        Contender("jax-scatter", "jax", (op,), lambda case: build(case, plain), "own"),
    ]


CONTENDERS = (
    *_both("unsorted_sum", _narrow_sum, jgs.segment_sum, _plain_sum),
    *_both("raw_layers", _layers, jgs.gather_segment_reduce, _plain_aggregate),
)
