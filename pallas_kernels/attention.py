"""Attention with an online softmax, for any score function, on the work split of `pallas_kernels.rows`.

A tile holds whole heads, since a score may be a sum over a head's features. The forward pass keeps a running
maximum and denominator beside the accumulator. The backward pass recomputes the scores twice, once by
destination and once by source, so that each gradient is a row's own sum and needs no atomics. It
differentiates the score function inside the kernel.

`inputs` is a named tuple of `[rows, H, D or 1]` arrays, or None: `key` and `value` on the sources, `query` on
the destinations, `att` with one row, and `features`, `bias` and `scale` on the edges. `score(inputs)` maps
their tiles to scores and messages.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from pallas_kernels.plan import RowPlan
from pallas_kernels.reductions import SoftmaxSum, State, Sum
from pallas_kernels.rows import EdgeTerm, RowKernel, Rows, reduce_rows
from pallas_kernels.tile import Index, Tile

ScoreFunction = Callable[[Any], tuple[Array, Array]]

_ON_SOURCES = ("key", "value")
_ON_EDGES = ("features", "bias", "scale")


def _load(tile: Tile, refs: Any, names: tuple[str, ...], index: Index) -> dict[str, Any]:
    return {name: tile.load(getattr(refs, name), index) for name in names}


def _load_att(tile: Tile, refs: Any, row: Index) -> dict[str, Any]:
    return _load(tile, refs, ("att",), Index(jnp.zeros_like(row.at), row.live))


def _widen(tiles: Any, dtype: np.dtype) -> Any:
    return jax.tree.map(lambda values: values.astype(dtype), tiles)


def forward(
    rows: Rows, inputs: Any, score: ScoreFunction, *, dtype: np.dtype, plan: RowPlan, interpret: bool
) -> tuple[Array, Array]:
    """The result `[destinations, H, D]` and the log-sum-exp `[destinations, H, 1]`, both of `dtype`."""
    heads, width = (inputs.key if inputs.value is None else inputs.value).shape[1:]

    def begin(tile: Tile, refs: Any, outputs: Any, row: Index) -> EdgeTerm:
        held = _load(tile, refs, ("query",), row) | _load_att(tile, refs, row)

        def fetch(column: Index, edge: Index) -> Any:
            return refs._replace(
                **held, **_load(tile, refs, _ON_SOURCES, column), **_load(tile, refs, _ON_EDGES, edge)
            )

        def compute(fetched: Any, edge: Index) -> State:
            at_edge = _widen(fetched, dtype)
            scores, messages = score(at_edge)
            return (
                scores,
                jnp.ones_like(scores),
                messages if at_edge.scale is None else messages * at_edge.scale,
            )

        return EdgeTerm(fetch, compute)

    def finish(tile: Tile, refs: Any, outputs: Any, row: Index, state: State) -> None:
        top, total, weighted = state
        tile.store(outputs[0], row, weighted / jnp.where(total == 0, 1, total))
        tile.store(outputs[1], row, jnp.where(total == 0, np.inf, top + jnp.log(total)))

    kernel = RowKernel(
        "jgs_attention", SoftmaxSum(), dtype, [(heads, 1), (heads, 1), (heads, width)], begin, finish
    )
    outputs = tuple(jax.ShapeDtypeStruct((len(rows.start), heads, size), dtype) for size in (width, 1))
    return reduce_rows(
        kernel, rows, len(inputs.key), inputs, outputs, shape=(heads, width), plan=plan, interpret=interpret
    )


def backward(
    rows: Rows,
    inputs: Any,
    cotangent: Array,
    summary: Array,
    score: ScoreFunction,
    *,
    by_source: bool,
    plan: RowPlan,
    interpret: bool,
) -> dict[str, Array]:
    """One of the two passes, which returns its share of the gradients by name.

    By source these are `key` and `value`. By destination they are `query`, `att` for each destination, and
    the per-edge inputs, whose padding is left unwritten. `summary` is from `summarise`.
    """
    dtype, shape = cotangent.dtype, cotangent.shape[1:]
    row_names = _ON_SOURCES if by_source else ("query", "att")
    summed = [name for name in row_names if getattr(inputs, name) is not None]
    stored = [name for name in _ON_EDGES if getattr(inputs, name) is not None and not by_source]

    def begin(tile: Tile, all_refs: Any, outputs: Any, row: Index) -> EdgeTerm:
        refs, cotangent, summary = all_refs

        def of_destination(index: Index) -> dict[str, Any]:
            lse, expected = (tile.load(summary, index, feature=place) for place in (0, 1))
            packed = summary.shape[2] > 2
            query = tile.load(summary, index, feature=2) if packed else tile.load(refs.query, index)
            return {"query": query, "upstream": (tile.load(cotangent, index), lse, expected)}

        def of_source(index: Index) -> dict[str, Any]:
            return _load(tile, refs, _ON_SOURCES, index)

        of_row, of_column = (of_source, of_destination) if by_source else (of_destination, of_source)
        held = of_row(row) | _load_att(tile, refs, row)

        def fetch(column: Index, edge: Index) -> Any:
            loaded = held | of_column(column) | _load(tile, refs, _ON_EDGES, edge)
            upstream = loaded.pop("upstream")
            return refs._replace(**loaded), upstream

        def compute(fetched: Any, edge: Index) -> State:
            gradients = _edge_gradients(score, *_widen(fetched, dtype))
            for name in stored:
                tile.store(outputs[name], edge, getattr(gradients, name))
            return tuple(getattr(gradients, name) for name in summed)

        return EdgeTerm(fetch, compute)

    def finish(tile: Tile, refs: Any, outputs: Any, row: Index, state: State) -> None:
        for name, total in zip(summed, state, strict=True):
            tile.store(outputs[name], row, total)

    shapes = [getattr(inputs, name).shape[1:] for name in summed]
    outputs = {name: jax.ShapeDtypeStruct(getattr(inputs, name).shape, dtype) for name in stored}
    outputs |= {
        name: jax.ShapeDtypeStruct((len(rows.start), *part), dtype)
        for name, part in zip(summed, shapes, strict=True)
    }
    name = "jgs_attention_backward_" + ("sources" if by_source else "destinations")
    return reduce_rows(
        RowKernel(name, Sum(len(summed)), dtype, shapes, begin, finish),
        rows,
        len(inputs.query if by_source else inputs.key),
        (inputs, cotangent, summary),
        outputs,
        shape=shape,
        plan=plan,
        interpret=interpret,
    )


def summarise(query: Array, out: Array, lse: Array, cotangent: Array) -> Array:
    """The scalars that the backward pass needs of each destination and head, packed into one memory sector.

    They are the log-sum-exp, the cotangent's product with the result, and `query` if that is a scalar.
    """
    scalars = [lse, (cotangent * out).sum(-1, keepdims=True)]
    if query.shape[2] == 1:
        scalars += [query.astype(lse.dtype), jnp.zeros_like(lse)]
    return jnp.concatenate(scalars, axis=-1)


def _edge_gradients(score: ScoreFunction, at_edge: Any, upstream: tuple[Array, Array, Array]) -> Any:
    cotangent, lse, expected = upstream
    (scores, messages), pull_back = jax.vjp(score, at_edge)
    probability = jnp.exp(scores - lse)
    weight = probability if at_edge.scale is None else probability * at_edge.scale
    agreement = (cotangent * messages).sum(-1, keepdims=True)
    [gradients] = pull_back((weight * agreement - probability * expected, weight * cotangent))
    return gradients._replace(scale=probability * agreement)
