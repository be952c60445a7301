"""jgs, called as a user calls it."""

import functools
from typing import Any

from jax import Array

import jgs
from bench.cases import Case
from bench.contenders.base import Contender, Form


def _reduce(case: Case, edges: Any, x: Array, weight: Array | None = None, *, backend: str) -> Array:
    return jgs.gather_segment_reduce(x, edges, case.reduce, edge_weight=weight, backend=backend)


def _weighted_message(case: Case, edges: Any, x: Array, weight: Array, *, backend: str) -> Array:
    return jgs.propagate(
        lambda x, _, weight: x * weight, edges, case.reduce, source=x, edge=weight, backend=backend
    )


def _gatv2(case: Case, edges: Any, source: Array, destination: Array, att: Array, *, backend: str) -> Array:
    return jgs.gatv2_attention(source, destination, att[0], edges, backend=backend)


def _matmul(case: Case, edges: Any, x: Array, kernel: Array, *, strategy: str, backend: str) -> Array:
    return jgs.gather_segment_matmul(x, kernel[0], edges, case.reduce, strategy=strategy, backend=backend)


def _edges_last(function: Any) -> Any:
    return lambda case, edges, *operands, backend: function(*operands, edges, backend=backend)


def _ours(op: str, function: Any, form: Form = "graph", name: str = "jgs") -> Contender:
    return Contender(name, "jgs", (op,), function, form)


CONTENDERS = (
    _ours("reduce", _reduce),
    _ours("optimized", _reduce, "optimized"),
    _ours("optimized", _reduce, name="jgs-prepared"),
    _ours("weighted", _reduce),
    _ours("propagate", _weighted_message),
    _ours("propagate", _reduce, name="jgs-weighted"),
    _ours("raw", _reduce, "shuffled"),
    _ours("closed_over", _reduce, "constant"),
    _ours("segment_sum", _edges_last(jgs.segment_sum)),
    _ours("segment_softmax", _edges_last(jgs.segment_softmax)),
    _ours("edge_dot", _edges_last(jgs.edge_dot)),
    _ours("gat", _edges_last(jgs.gat_attention)),
    _ours("gatv2", _gatv2),
    _ours("dot", _edges_last(jgs.dot_product_attention)),
    _ours("matmul", functools.partial(_matmul, strategy="auto")),
    *(
        _ours("matmul", functools.partial(_matmul, strategy=strategy), name=f"jgs-{strategy}")
        for strategy in ("fused", "aggregate_first", "transform_first")
    ),
)
