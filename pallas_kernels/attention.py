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

from pallas_kernels.csr import Csr
from pallas_kernels.reductions import SoftmaxSum, State, Sum
from pallas_kernels.routes.base import Route
from pallas_kernels.rows import EdgeTerm, RowKernel, reduce_rows
from pallas_kernels.tile import Index, Tile, per_lane
from pallas_kernels.tiling import RowTiling

ScoreFunction = Callable[[Any], tuple[Array, Array]]
Loader = Callable[[Tile, Any, Any, Index], dict[str, Any]]

_ON_SOURCES = ("key", "value")
_ON_EDGES = ("features", "bias", "scale")


def _load(tile: Tile, refs: Any, names: tuple[str, ...], index: Index) -> dict[str, Any]:
    return {name: tile.load(getattr(refs, name), index) for name in names}


def _load_att(tile: Tile, refs: Any, row: Index) -> dict[str, Any]:
    return _load(tile, refs, ("att",), Index(jnp.zeros_like(row.at), row.live))


def _widen(tiles: Any, dtype: np.dtype) -> Any:
    return jax.tree.map(lambda values: values.astype(dtype), tiles)


def forward(
    csr: Csr, inputs: Any, score: ScoreFunction, *, dtype: np.dtype, tiling: RowTiling, route: Route
) -> tuple[Array, Array, Array]:
    """The result `[destinations, H, D]`, and the log-sum-exp as the top score and the rest."""
    heads, width = inputs.messages.shape[1:]

    def begin(tile: Tile, refs: Any, outputs: Any, row: Index) -> EdgeTerm:
        held = _load(tile, refs, ("query",), row) | _load_att(tile, refs, row)

        def fetch(source: Index, edge: Index) -> Any:
            return refs._replace(
                **held, **_load(tile, refs, _ON_SOURCES, source), **_load(tile, refs, _ON_EDGES, edge)
            )

        def compute(fetched: Any, edge: Index) -> State:
            at_edge = _widen(fetched, dtype)
            scores, messages = score(at_edge)
            scores = jnp.where(per_lane(edge.live), scores, -np.inf)
            return (
                scores,
                jnp.ones_like(scores),
                messages if at_edge.scale is None else messages * at_edge.scale,
            )

        return EdgeTerm(fetch, compute)

    def finish(tile: Tile, refs: Any, outputs: Any, row: Index, state: State) -> None:
        top, total, weighted = state
        tile.store(outputs[0], row, SoftmaxSum.mean(total, weighted))
        tile.store(outputs[1], row, jnp.where(total == 0, np.inf, top))
        tile.store(outputs[2], row, jnp.where(total == 0, 0, jnp.log(total)))

    kernel = RowKernel(
        "jgs_attention",
        SoftmaxSum(with_messages=True),
        dtype,
        [(heads, 1), (heads, 1), (heads, width)],
        begin,
        finish,
    )
    outputs = tuple(jax.ShapeDtypeStruct((csr.num_rows, heads, size), dtype) for size in (width, 1, 1))
    return reduce_rows(kernel, csr, inputs, outputs, shape=(heads, width), tiling=tiling, route=route)


def backward(
    csr: Csr,
    reverse: Csr,
    inputs: Any,
    out: Array,
    lse: tuple[Array, Array],
    cotangent: Array,
    score: ScoreFunction,
    *,
    tiling: RowTiling,
    route: Route,
) -> dict[str, Array]:
    """The gradients by name. That of `att` has a row for each destination; padding is left unwritten."""
    # The second pass gathers a few scalars of each destination and head, so the first packs them into one
    # memory sector: the log-sum-exp, the cotangent's product with the result, and `query` if it is a scalar.
    packs_query = inputs.query.shape[2] == 1
    summary = jax.ShapeDtypeStruct((*out.shape[:2], 4), out.dtype)

    def of_source(tile: Tile, refs: Any, outputs: Any, index: Index) -> dict[str, Any]:
        return _load(tile, refs["inputs"], _ON_SOURCES, index)

    def summarise(tile: Tile, refs: Any, outputs: Any, row: Index) -> dict[str, Any]:
        query, cotangent = tile.load(refs["inputs"].query, row), tile.load(refs["cotangent"], row)
        scalars = (
            *(tile.load(term, row) for term in refs["lse"]),
            (cotangent * tile.load(refs["out"], row)).sum(-1, keepdims=True),
        )
        for place, scalar in enumerate((*scalars, query) if packs_query else scalars):
            tile.store(outputs["summary"], row, scalar, feature=place, reread=True)
        return {"query": query, "upstream": (cotangent, *scalars)}

    def of_destination(tile: Tile, refs: Any, outputs: Any, index: Index) -> dict[str, Any]:
        scalars = [tile.load(refs["summary"], index, feature=place) for place in range(3 + packs_query)]
        query = scalars.pop() if packs_query else tile.load(refs["inputs"].query, index)
        return {"query": query, "upstream": (tile.load(refs["cotangent"], index), *scalars)}

    def run(side: str, csr: Csr, more_inputs: Any, stored: Any, *how: Any) -> dict[str, Array]:
        kernel, summed = _backward_pass(f"jgs_attention_backward_{side}", inputs, score, out.dtype, *how)
        outputs = stored | {
            name: jax.ShapeDtypeStruct((csr.num_rows, *getattr(inputs, name).shape[1:]), out.dtype)
            for name in summed
        }
        refs = {"inputs": inputs, "cotangent": cotangent} | more_inputs
        shape = out.shape[1], out.shape[2]
        return reduce_rows(kernel, csr, refs, outputs, shape=shape, tiling=tiling, route=route)

    given = [name for name in _ON_EDGES if getattr(inputs, name) is not None]
    stored = {name: jax.ShapeDtypeStruct(getattr(inputs, name).shape, out.dtype) for name in given}
    saved = {"out": out, "lse": lse}
    gradients = run(
        "destinations",
        csr,
        saved,
        stored | {"summary": summary},
        ("query", "att"),
        summarise,
        of_source,
    )
    packed = {"summary": gradients.pop("summary")}
    return gradients | run("sources", reverse, packed, {}, _ON_SOURCES, of_source, of_destination)


def _backward_pass(
    name: str,
    inputs: Any,
    score: ScoreFunction,
    dtype: np.dtype,
    on_rows: tuple[str, ...],
    of_row: Loader,
    of_other_end: Loader,
) -> tuple[RowKernel, list[str]]:
    """A kernel that sums the gradients named `on_rows`, and stores each per-edge one that has an output."""
    summed = [name for name in on_rows if getattr(inputs, name) is not None]

    def begin(tile: Tile, refs: Any, outputs: Any, row: Index) -> EdgeTerm:
        held = of_row(tile, refs, outputs, row) | _load_att(tile, refs["inputs"], row)

        def fetch(source: Index, edge: Index) -> Any:
            loaded = (
                held
                | of_other_end(tile, refs, outputs, source)
                | _load(tile, refs["inputs"], _ON_EDGES, edge)
            )
            upstream = loaded.pop("upstream")
            return refs["inputs"]._replace(**loaded), upstream

        def compute(fetched: Any, edge: Index) -> State:
            gradients = _edge_gradients(score, *_widen(fetched, dtype))
            for name in _ON_EDGES:
                tile.store(outputs.get(name), edge, getattr(gradients, name))
            return tuple(jnp.where(per_lane(edge.live), getattr(gradients, name), 0) for name in summed)

        return EdgeTerm(fetch, compute)

    def finish(tile: Tile, refs: Any, outputs: Any, row: Index, state: State) -> None:
        for name, total in zip(summed, state, strict=True):
            tile.store(outputs[name], row, total)

    shapes = [getattr(inputs, name).shape[1:] for name in summed]
    return RowKernel(name, Sum(len(summed)), dtype, shapes, begin, finish), summed


def _edge_gradients(score: ScoreFunction, at_edge: Any, upstream: tuple[Array, ...]) -> Any:
    cotangent, top, rest, expected = upstream
    (scores, messages), pull_back = jax.vjp(score, at_edge)
    # The compiler may round the score differently here than in the forward kernel, and a huge one could then
    # pass the top by enough to overflow.
    below_top = scores - top
    probability = jnp.exp(jnp.where(below_top > 0, 0, below_top) - rest)
    weight = probability if at_edge.scale is None else probability * at_edge.scale
    agreement = (cotangent * messages).sum(-1, keepdims=True)
    [gradients] = pull_back((weight * agreement - probability * expected, weight * cotangent))
    return gradients._replace(scale=probability * agreement)
