"""What a back end provides: forward kernels only, as functions of JAX arrays.

Kernels are called while a primitive is lowered, so they never meet a transform. No size is zero. Operands
are float16, bfloat16, float32, float64 or 32- or 64-bit integers. They may differ in type within a call,
but share one accumulator type (`jgs._dtypes.accumulator`), in which all arithmetic is done.
`jgs._structure` gives the shapes and the meaning of padding.
"""

from typing import Protocol, runtime_checkable

import numpy as np
from jax import Array, lax

from jgs._structure import AttentionInputs, Edges, LogSumExp, Ordering, Reduce, Score, Winners


class Backend(Protocol):
    """The kernels that every back end has. All operations and their derivatives can be built on them.

    One may also have `while_lowering()`, a context manager that is held while its kernels are lowered.
    """

    def unavailable(self, platform: str) -> str | None:
        """Why this cannot run on `platform` ("cpu", "cuda", ...), with the remedy; None if it can."""

    def aggregate(
        self,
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
        """SpMM: reduces `x[source, h, d] * weight[edge, h]` to `[destinations, H, D]` of `dtype`.

        A factor that is None is 1; without `x`, D is 1. A row without edges is `empty_value`. `winners`
        comes with a floating-point sum only, and a mean is always of floats. With `count_ties`, for a
        floating-point max or min, the second result counts in the accumulator's type the terms that equal
        the first; its value is free for rows that are empty or NaN.
        """

    def edge_dot(
        self, edges: Edges, a: Array | None, b: Array, winners: Winners | None, *, dtype: np.dtype
    ) -> Array:
        """SDDMM: sums `a[source, h, d] * b[destination, h, d]` over d, to `[E, H]`; 0 for padding.

        Without `a`, D is 1 and this gathers `b`.
        """


@runtime_checkable
class FusesAttention(Protocol):
    """Optional. A back end without these has attention composed from `Backend`'s kernels."""

    def attend(self, edges: Edges, inputs: AttentionInputs, *, score: Score) -> tuple[Array, LogSumExp]:
        """The result `[destinations, H, D]` and the scores' log-sum-exp, in the accumulator's type.

        A row with no edges, or only scores of -inf, gives 0. A score of NaN or +inf gives NaN.
        """

    def attend_backward(
        self,
        edges: Edges,
        inputs: AttentionInputs,
        out: Array,
        lse: LogSumExp,
        cotangent: Array,
        *,
        score: Score,
    ) -> AttentionInputs:
        """The gradient of each input that is not None, in the accumulator's type; 0 for padding.

        That of `att` is left as `[destinations, H, D]`, for the caller to sum.
        """


@runtime_checkable
class Sorts(Protocol):
    """Optional. Without this, edges go through XLA's sort."""

    def order(self, rows: Array, columns: Array | None, num_rows: int) -> Ordering:
        """Stably sorts int32 edges `[..., E]` by row. Those whose row is out of range go last."""


@runtime_checkable
class FindsRowBounds(Protocol):
    """Optional. Without this, XLA makes a binary search for each row."""

    def row_bounds(self, sorted_rows: Array, num_rows: int) -> list[Array]:
        """Where each row starts and stops in `[E]` rows that ascend."""


@runtime_checkable
class HasArrayKernels(Protocol):
    """Optional. A back end without these runs the functions of `jgs._ops.arrays` in plain JAX."""

    def take(self, x: Array, indices: Array) -> Array:
        """`x[a, indices[a, k, b], b]`, of any type, where axes 0 and 2 broadcast.

        Negative indices count from the end, and those out of range give 0.
        """

    def add_rows(self, operand: Array, rows: Array, updates: Array) -> Array:
        """Adds `updates` `[K, F]` to the `rows` of `operand` `[N, F]`. A row of -1 is dropped."""


@runtime_checkable
class FusesWeightedGradients(Protocol):
    """Optional. A back end without this makes two passes, an SpMM and an SDDMM."""

    def weighted_gradients(
        self, edges: Edges, x: Array, weight: Array, cotangent: Array
    ) -> tuple[Array, Array]:
        """Those of a weighted sum in `x` and in `weight`, each of its operand's type. D is above 1."""


@runtime_checkable
class FusesSoftmax(Protocol):
    """Optional. A back end without this composes the softmax and its derivative from `Backend`'s kernels."""

    def softmax(self, edges: Edges, values: Array, tangent: Array | None) -> Array:
        """The softmax of `[E, H]` values. With `tangent`, the derivative of the one that gave `values`.

        Padding gets 0. So does a row of only -inf, and one with NaN or +inf gets NaN.
        """


@runtime_checkable
class FusesSoftmaxTotals(Protocol):
    """Optional. A back end without this makes two passes, a max and a sum."""

    def softmax_totals(self, edges: Edges, scores: Array) -> list[Array]:
        """Each destination's top score and its sum of `exp(score - top)`, for `[E, H]` scores.

        Where the top is -inf, the sum is 0. A score of NaN or +inf makes it NaN.
        """


@runtime_checkable
class FusesMatmul(Protocol):
    """Optional. A back end without this aggregates and multiplies in two steps."""

    def fusion_pays(self, edges: Edges, x: Array, kernel: Array, precision: lax.Precision) -> bool:
        """Whether `aggregate_matmul` beats the two steps, judged by shapes and types alone."""

    def aggregate_matmul(
        self,
        edges: Edges,
        x: Array,
        weight: Array | None,
        kernel: Array,
        *,
        reduce: Reduce,
        precision: lax.Precision,
    ) -> Array:
        """Aggregates floating-point `x` `[sources, 1, D]` and multiplies by `kernel` `[D, K]`.

        `weight` is `[E, 1]` and empty rows are 0. The result is `[destinations, K]`, of `x`'s type.
        """
