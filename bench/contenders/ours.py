"""jgs, called as a user calls it."""

import functools
from typing import Any

from jax import Array

import jgs
from bench.cases import Case
from bench.operations import in_jax


def _reduce(case: Case, edges: Any, x: Array, *, backend: str) -> Array:
    return jgs.gather_segment_reduce(x, edges, case.reduce, backend=backend)


def _gatv2(case: Case, edges: Any, source: Array, destination: Array, att: Array, *, backend: str) -> Array:
    return jgs.gatv2_attention(source, destination, att[0], edges, backend=backend)


def _matmul(case: Case, edges: Any, x: Array, kernel: Array, *, strategy: str, backend: str) -> Array:
    return jgs.gather_segment_matmul(x, kernel[0], edges, case.reduce, strategy=strategy, backend=backend)


def _edges_last(function: Any) -> Any:
    return lambda case, edges, *operands, backend: function(*operands, edges, backend=backend)


CONTENDERS = (
    in_jax("jgs", "jgs", ("reduce", "sorted"), _reduce, "graph", slow_start=True),
    in_jax("jgs", "jgs", ("raw", "shuffled"), _reduce, "shuffled"),
    in_jax("jgs", "jgs", ("optimized",), _reduce, "optimized"),
    in_jax("jgs-prepared", "jgs", ("optimized",), _reduce, "graph"),
    in_jax("jgs", "jgs", ("segment_sum",), _edges_last(jgs.segment_sum), "graph"),
    in_jax("jgs", "jgs", ("segment_softmax",), _edges_last(jgs.segment_softmax), "graph"),
    in_jax("jgs", "jgs", ("gat",), _edges_last(jgs.gat_attention), "graph"),
    in_jax("jgs", "jgs", ("gatv2",), _gatv2, "graph"),
    in_jax("jgs", "jgs", ("matmul",), functools.partial(_matmul, strategy="auto"), "graph"),
    *(
        in_jax(f"jgs-{name}", "jgs", ("matmul",), functools.partial(_matmul, strategy=name), "graph")
        for name in ("fused", "aggregate_first", "transform_first")
    ),
)
