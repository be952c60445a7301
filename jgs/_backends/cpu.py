"""The C++ kernels in `csrc/`, called through XLA's foreign function interface.

The handlers take their operands in a fixed order, with an empty array for an absent one. Only the operand
that an aggregation gathers is read in a half type; the others are converted here.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, ShapeDtypeStruct, lax

from jgs._backends import cpu_library
from jgs._dtypes import accumulator
from jgs._structure import AttentionInputs, Edges, LogSumExp, Ordering, Reduce, Score, Winners

# These four mirror csrc/problems.h.
REDUCTIONS = ("sum", "mean", "max", "min")
SCORES = ("gat", "gatv2", "dot")
PANEL_WIDTH = 32
DEPTH_MULTIPLE = 8

# Up to this many edges, a sort's arrays fit the second-level cache and one step is enough.
_DIRECT_SORT_EDGES = 1 << 15
# A longer list is dealt into at most 2**8 buckets, whose write positions all stay in the first-level cache,
_BUCKET_BITS = 8
# by at most this many tasks.
_SORT_CHUNKS = 64
# A task finds the bounds of 2 ** this many rows.
_BOUNDS_SHIFT = 12

# Fusing saves writing the aggregated rows and reading them back, which is slow once they outgrow the caches,
_FUSED_MATMUL_LEAST_BYTES = 4 << 20
# but reads the whole matrix for each tile of rows, which is fast only from the second-level cache.
_FUSED_MATRIX_MOST_BYTES = 256 << 10

_ABSENT = np.zeros(0, np.int32)


def unavailable(platform: str) -> str | None:
    if platform != "cpu":
        return f"The C++ kernels run on CPU only, not on {platform}. Use backend='auto'."
    return cpu_library.problem()


def row_bounds(sorted_rows: Array, num_rows: int) -> list[Array]:
    """Where each row starts and stops in `[E]` rows that ascend."""
    bounds, lists = ShapeDtypeStruct((num_rows,), np.int32), sorted_rows[None].astype(np.int32)
    return _call("row_bounds", [bounds, bounds], [lists, None], num_rows=num_rows, shift=_BOUNDS_SHIFT)


def order(rows: Array, columns: Array | None, num_rows: int) -> Ordering:
    """Stably sorts int32 edges `[..., E]` by row. Those whose row is out of range go last, as padding."""
    *batch_shape, num_edges = rows.shape
    batch = math.prod(batch_shape)
    lists = [None if ends is None else ends.reshape(batch, num_edges) for ends in (rows, columns)]
    shift = max((num_rows - 1).bit_length() - _BUCKET_BITS, 0)

    def step(target: str, shapes: Sequence[tuple[int, ...] | None], *operands: Array | None) -> list[Any]:
        results = [None if shape is None else ShapeDtypeStruct(shape, np.int32) for shape in shapes]
        return _call(target, results, [*lists, *operands], num_rows=num_rows, shift=shift)

    records = bucket_starts = None
    if num_edges > _DIRECT_SORT_EDGES:
        buckets = ((num_rows - 1) >> shift) + 2
        chunks = min(num_edges // (_DIRECT_SORT_EDGES // 2), _SORT_CHUNKS)
        (counts,) = step("bucket_count", [(batch, chunks, buckets)])
        records, bucket_starts = step("bucket_fill", [(batch, num_edges, 3), (batch, buckets)], counts)
    per_row = (*batch_shape, num_rows)
    shapes = [per_row, per_row, rows.shape, None if columns is None else rows.shape, rows.shape]
    return Ordering(*step("order", shapes, records, bucket_starts))


def aggregate(
    edges: Edges,
    x: Array | None,
    weight: Array | None,
    winners: Winners | None,
    *,
    reduce: Reduce,
    empty_value: float,
    count_ties: bool,
    dtype: np.dtype,
) -> tuple[Array, Array | None]:
    if x is None and weight is None:
        weight = jnp.ones((edges.num_edges, 1 if winners is None else winners.best.shape[1]), dtype)
    heads, depth = _heads_and_depth(x, weight)
    shape = (edges.num_destinations, heads, depth)
    wide = accumulator(dtype)
    out, ties = _aggregate(
        edges,
        x,
        weight,
        winners,
        None,
        [ShapeDtypeStruct(shape, dtype), ShapeDtypeStruct(shape, wide) if count_ties else None],
        reduce,
        empty_value,
    )
    return out, ties


def fusion_pays(edges: Edges, x: Array, kernel: Array, precision: lax.Precision) -> bool:
    wide = accumulator(x.dtype)
    aggregated_bytes = edges.num_destinations * kernel.shape[0] * wide.itemsize
    return (
        aggregated_bytes >= _FUSED_MATMUL_LEAST_BYTES
        and kernel.size * wide.itemsize <= _FUSED_MATRIX_MOST_BYTES
    )


def aggregate_matmul(
    edges: Edges, x: Array, weight: Array | None, kernel: Array, *, reduce: Reduce, precision: lax.Precision
) -> Array:
    """Every `precision` is the full one on CPU."""
    wide = accumulator(x.dtype)
    depth, width = kernel.shape
    panels = _pad_last(kernel.astype(wide), PANEL_WIDTH).reshape(depth, -1, PANEL_WIDTH).swapaxes(0, 1)
    result = ShapeDtypeStruct((edges.num_destinations, width), wide)
    out, _ = _aggregate(edges, x, weight, None, panels, [result, None], reduce, 0)
    return out.astype(x.dtype)


def edge_dot(edges: Edges, a: Array | None, b: Array, winners: Winners | None, *, dtype: np.dtype) -> Array:
    mask_reads_sources = winners is not None and (winners.flipped or winners.x is not None)
    if a is not None:
        ends = edges.walk()
    else:
        ends = (edges.senders if mask_reads_sources else None, edges.receivers, None)
    # A plain gather only copies, so it can do that in the result's type.
    computed = np.dtype(dtype) if a is None and winners is None else accumulator(dtype)
    _, heads, depth = b.shape
    (out,) = _call(
        "edge_dot",
        [ShapeDtypeStruct((edges.num_edges, heads), computed)],
        [*ends, *_cast(computed, a, b), *_winner_operands(winners, computed)],
        num_sources=edges.num_sources,
        num_destinations=edges.num_destinations,
        heads=heads,
        depth=depth,
        flipped=winners is not None and winners.flipped,
    )
    return out.astype(dtype)


def attend(edges: Edges, inputs: AttentionInputs, *, score: Score) -> tuple[Array, LogSumExp]:
    depth = inputs.messages.shape[-1]
    inputs = _widen(inputs, score)
    like = ShapeDtypeStruct((edges.num_destinations, *inputs.messages.shape[1:]), inputs.key.dtype)
    per_head = like.update(shape=(*like.shape[:2], 1))
    out, largest, total = _attention_pass("attend", edges, inputs, score, [like, per_head, per_head])
    empty = total == 0
    return out[..., :depth], LogSumExp(
        jnp.where(empty, jnp.inf, largest), jnp.where(empty, 0, jnp.log(total))
    )


def attend_backward(
    edges: Edges, inputs: AttentionInputs, out: Array, lse: LogSumExp, cotangent: Array, *, score: Score
) -> AttentionInputs:
    padded = _widen(inputs, score)
    wide = padded.key.dtype
    out, cotangent = (_pad_last(array.astype(wide), DEPTH_MULTIPLE) for array in (out, cotangent))
    like = jax.tree.map(lambda array: ShapeDtypeStruct(array.shape, wide), padded)
    # The kernel never visits padding, nor any edge after a false `sorted=True`.
    ordering = edges.by_destination
    assert ordering is not None
    unvisited = jnp.where(jnp.any(ordering.stop < ordering.start), jnp.nan, 0).astype(wide)
    per_edge = [like.features, like.bias, like.scale]
    query, att, expected, features, bias, scale = _attention_pass(
        "attend_to_destinations",
        edges,
        padded,
        score,
        [
            like.query,
            None if like.att is None else like.query,
            ShapeDtypeStruct(lse.top.shape, wide),
            *per_edge,
        ],
        [*lse, cotangent, out],
        {
            3 + place: jnp.full(each.shape, unvisited)
            for place, each in enumerate(per_edge)
            if each is not None
        },
    )
    key, value, _ = _attention_pass(
        "attend_to_sources", edges.T, padded, score, [like.key, like.value, None], [*lse, cotangent, expected]
    )
    gradients = AttentionInputs(key, value, query, att, features, bias, scale)
    return jax.tree.map(lambda gradient, given: gradient[..., : given.shape[-1]], gradients, inputs)


def _widen(inputs: AttentionInputs, score: Score) -> AttentionInputs:
    """Converts to the accumulator's type and pads every depth to whole vectors; zeros change no score."""
    deep = ("value",) if score.kind == "gat" else ("key", "value", "query", "att", "features")
    arrays = _cast(accumulator(inputs.key.dtype), *inputs)
    return AttentionInputs._make(
        _pad_last(array, DEPTH_MULTIPLE) if array is not None and name in deep else array
        for name, array in zip(inputs._fields, arrays, strict=True)
    )


def _attention_pass(
    name: str,
    edges: Edges,
    inputs: AttentionInputs,
    score: Score,
    results: Sequence[ShapeDtypeStruct | None],
    saved: Sequence[Array] = (),
    initial: Mapping[int, Array] | None = None,
) -> list[Any]:
    reads_edges = any(array is not None for array in (inputs.features, inputs.bias, inputs.scale))
    _, heads, depth = inputs.messages.shape
    return _call(
        name,
        results,
        [*_row_operands(edges.by_destination, reads_edges), *inputs, *saved],
        initial,
        num_columns=edges.num_sources,
        num_edges=edges.num_edges,
        heads=heads,
        depth=depth,
        score=SCORES.index(score.kind),
        constant=np.float64(score.constant),
    )


def _aggregate(
    edges: Edges,
    x: Array | None,
    weight: Array | None,
    winners: Winners | None,
    panels: Array | None,
    results: Sequence[Any],
    reduce: Reduce,
    empty_value: float,
) -> list[Any]:
    wide = accumulator(results[0].dtype)
    heads, depth = _heads_and_depth(x, weight)
    reads_edges = weight is not None or (winners is not None and winners.weight is not None)
    if x is not None:
        (weight,) = _cast(wide, weight)
    return _call(
        "aggregate",
        results,
        [
            *_row_operands(edges.by_destination, reads_edges),
            x,
            weight,
            *_winner_operands(winners, wide),
            np.array([empty_value], wide),
            panels,
        ],
        num_sources=edges.num_sources,
        num_edges=edges.num_edges,
        heads=heads,
        depth=depth,
        reduce=REDUCTIONS.index(reduce),
        flipped=winners is not None and winners.flipped,
    )


def _heads_and_depth(x: Array | None, weight: Array | None) -> tuple[int, int]:
    if x is not None:
        return x.shape[1], x.shape[2]
    assert weight is not None
    return weight.shape[1], 1


def _row_operands(ordering: Ordering | None, reads_edges: bool) -> list[Array | None]:
    assert ordering is not None
    return [ordering.start, ordering.stop, ordering.column, ordering.edge if reads_edges else None]


def _winner_operands(winners: Winners | None, dtype: np.dtype) -> list[Array | None]:
    return [None] * 3 if winners is None else _cast(dtype, winners.x, winners.weight, winners.best)


def _cast(dtype: np.dtype, *arrays: Array | None) -> list[Array | None]:
    return [None if array is None else array.astype(dtype) for array in arrays]


def _pad_last(array: Array, multiple: int) -> Array:
    missing = -array.shape[-1] % multiple
    return jnp.pad(array, [(0, 0)] * (array.ndim - 1) + [(0, missing)]) if missing else array


def _call(
    name: str,
    results: Sequence[ShapeDtypeStruct | None],
    operands: Sequence[Array | np.ndarray | None],
    initial: Mapping[int, Array] | None = None,
    **attributes: Any,
) -> list[Any]:
    """Calls a handler. None is an absent operand or result; `initial` gives results to update in place."""
    cpu_library.load()
    initial = initial or {}
    aliases = {len(operands) + place: result for place, result in enumerate(initial)}
    operands = [*operands, *initial.values()]
    absent = ShapeDtypeStruct(_ABSENT.shape, _ABSENT.dtype)
    call = jax.ffi.ffi_call(
        f"jgs_cpu_{name}",
        [absent if result is None else result for result in results],
        input_output_aliases=aliases,
    )
    outputs = call(*(_ABSENT if operand is None else operand for operand in operands), **attributes)
    return [None if result is None else output for result, output in zip(results, outputs, strict=True)]
