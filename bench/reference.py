"""Each operation and its gradient in float64 NumPy, on the edges into a few rows.

A reference takes its operands gathered to those edges. It returns the result, and a function from the
result's cotangent to each operand's gradient, still for each edge.
"""

from collections.abc import Callable

import numpy as np
import scipy.sparse

from bench.cases import Case

Pullback = Callable[[np.ndarray], tuple[np.ndarray, ...]]
Outcome = tuple[np.ndarray, Pullback]

NEGATIVE_SLOPE = 0.2


class Rows:
    """Moves values between consecutive runs of edges and the rows that own them."""

    def __init__(self, degree: np.ndarray) -> None:
        self.degree = degree
        self._start = np.concatenate([[0], np.cumsum(degree)])
        count = self._start[-1]
        self._matrix = scipy.sparse.csr_array((np.ones(count), np.arange(count), self._start))

    def to_edges(self, values: np.ndarray) -> np.ndarray:
        return np.repeat(values, self.degree, axis=0)

    def sum(self, values: np.ndarray) -> np.ndarray:
        return (self._matrix @ values.reshape(len(values), -1)).reshape(-1, *values.shape[1:])

    def extreme(self, function: np.ufunc, values: np.ndarray) -> np.ndarray:
        out = np.zeros((len(self.degree), *values.shape[1:]))
        out[self.degree > 0] = function.reduceat(values, self._start[:-1][self.degree > 0])
        return out


def reduce(case: Case, rows: Rows, messages: np.ndarray) -> Outcome:
    if case.reduce in ("sum", "mean"):
        divisor = np.maximum(rows.degree, 1)[:, None] if case.reduce == "mean" else 1
        return rows.sum(messages) / divisor, lambda cotangent: (rows.to_edges(cotangent / divisor),)
    out = rows.extreme(np.maximum if case.reduce == "max" else np.minimum, messages)
    won = messages == rows.to_edges(out)
    return out, lambda cotangent: (won * rows.to_edges(cotangent / np.maximum(rows.sum(won), 1)),)


def matmul(case: Case, rows: Rows, x: np.ndarray, kernel: np.ndarray) -> Outcome:
    total, to_messages = reduce(case, rows, x)
    return total @ kernel[0], lambda cotangent: (
        *to_messages(cotangent @ kernel[0].T),
        (total.T @ cotangent)[None],
    )


def softmax(case: Case, rows: Rows, scores: np.ndarray) -> Outcome:
    # Operands lie in [-1, 1), so no score is large enough to need a shift.
    out = np.exp(scores)
    out /= rows.to_edges(rows.sum(out))
    return out, lambda cotangent: (out * (cotangent - rows.to_edges(rows.sum(out * cotangent))),)


def _attend(case: Case, rows: Rows, scores: np.ndarray, messages: np.ndarray) -> Outcome:
    share, to_scores = softmax(case, rows, scores)

    def pullback(cotangent: np.ndarray) -> tuple[np.ndarray, ...]:
        at_edges = rows.to_edges(cotangent)
        return *to_scores((at_edges * messages).sum(-1)), share[..., None] * at_edges

    return rows.sum(share[..., None] * messages), pullback


def gat(case: Case, rows: Rows, source: np.ndarray, destination: np.ndarray, values: np.ndarray) -> Outcome:
    slope = np.where(source + destination > 0, 1, NEGATIVE_SLOPE)
    out, to_parts = _attend(case, rows, slope * (source + destination), values)

    def pullback(cotangent: np.ndarray) -> tuple[np.ndarray, ...]:
        of_scores, of_values = to_parts(cotangent)
        return of_scores * slope, of_scores * slope, of_values

    return out, pullback


def gatv2(case: Case, rows: Rows, source: np.ndarray, destination: np.ndarray, att: np.ndarray) -> Outcome:
    hidden = source + destination
    slope = np.where(hidden > 0, 1, NEGATIVE_SLOPE)
    hidden *= slope
    out, to_parts = _attend(case, rows, (att * hidden).sum(-1), source)

    def pullback(cotangent: np.ndarray) -> tuple[np.ndarray, ...]:
        of_scores, of_messages = to_parts(cotangent)
        of_sum = of_scores[..., None] * att * slope
        return of_sum + of_messages, of_sum, (of_scores[..., None] * hidden).sum(0, keepdims=True)

    return out, pullback
