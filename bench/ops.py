"""The operations: the shapes of their operands and their references. Contenders are listed elsewhere.

This is what jgs runs for each name of `--op`:

- `reduce` is `gather_segment_reduce` on a prepared `Graph`, and `weighted` the same with `[E]` weights, for a
  sum or a mean.
- `propagate` is that weighted sum as a message of `jgs.propagate`. Its contender `jgs-weighted` is the op
  `weighted`.
- `optimized` is `reduce` after `jgs.optimize`. Its contender `jgs-prepared` is the same without it.
- `raw` is `reduce` from a shuffled `edge_index`, sort included, and `gather_scatter` that function on the
  same input.
- `sorted` and `shuffled` are `reduce` and `raw`, with the peers of the groups `atomic` and `kernels`.
- `closed_over` is `raw` with `edge_index` as a constant of the program, for its compile time.
- `segment_sum` and `segment_softmax` run on `[E, F]` and `[E, 8]`, with sorted ids.
- `edge_dot` runs on two arrays of `[N, F]`.
- `gat`, `gatv2` and `dot` are fused attention with 8 heads of 16.
- `matmul` is `gather_segment_matmul` with each strategy. `jgs-aggregate_first` is the two separate steps.

`--model gcn` and `sage` are a training step: three `jgs.nn` layers of 128 on a `Graph`, cross-entropy and
optax's Adam. `--model fuse` is the same step for a GCN in plain JAX under `jgs.fuse`, where neither side is
told of any order.

A new op is one entry in `OPS`, with its operands' shapes and a function of `bench.reference`.
"""

import dataclasses
import math
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp

from bench import reference
from bench.cases import Case
from bench.graphs import Place, Size

HEADS, HEAD_WIDTH = 8, 16
MODEL_WIDTH = 128
REDUCTIONS = ("sum", "mean", "max", "min")
_INDEX_BYTES = 4


class Operand(NamedTuple):
    place: Place
    trailing: tuple[int, ...] = ()

    def shape(self, size: Size) -> tuple[int, ...]:
        return (size.rows(self.place), *self.trailing)


@dataclasses.dataclass(frozen=True)
class Op:
    # The operands, then the result.
    signature: Callable[[Case], tuple[Operand, ...]]
    # None for a training step, which is compared with a peer's.
    reference: Callable[..., reference.Outcome] | None
    reductions: tuple[str, ...] = ("sum",)
    width: int | None = None  # where --feature does not apply
    by_column: bool = True  # whether the positions on axis 1 are independent, so that a few can be checked
    # The largest error that counts as right in float32. A peer's running sum over a hub needs this much.
    tolerance: float = 2e-3


def _aggregation(case: Case) -> tuple[Operand, ...]:
    return Operand("source", (case.feature,)), Operand("destination", (case.feature,))


def _training_step(case: Case) -> tuple[Operand, ...]:
    """The result that is compared is the gradient of the first kernel."""
    return Operand("source", (MODEL_WIDTH,)), Operand("shared", (MODEL_WIDTH, MODEL_WIDTH))


_SOURCE_HEADS = Operand("source", (HEADS, HEAD_WIDTH))
_DESTINATION_HEADS = Operand("destination", (HEADS, HEAD_WIDTH))
# A GPU multiplies matrices in TF32 by default, which flips some ReLUs. A wrong model's error is about 1.
_MODEL = Op(_training_step, None, width=MODEL_WIDTH, by_column=False, tolerance=0.25)
_WEIGHTED = Op(
    lambda case: (_aggregation(case)[0], Operand("edge"), _aggregation(case)[1]),
    reference.weighted,
    ("sum", "mean"),
)

OPS = {
    "reduce": Op(_aggregation, reference.reduce, REDUCTIONS),
    "optimized": Op(_aggregation, reference.reduce, REDUCTIONS),
    "raw": Op(_aggregation, reference.reduce, REDUCTIONS),
    "gather_scatter": Op(_aggregation, reference.reduce, REDUCTIONS),
    "sorted": Op(_aggregation, reference.reduce, REDUCTIONS),
    "shuffled": Op(_aggregation, reference.reduce, REDUCTIONS),
    "closed_over": Op(_aggregation, reference.reduce, REDUCTIONS),
    "weighted": _WEIGHTED,
    "propagate": _WEIGHTED,
    "segment_sum": Op(
        lambda case: (Operand("edge", (case.feature,)), _aggregation(case)[1]), reference.reduce
    ),
    "segment_softmax": Op(lambda case: (Operand("edge", (HEADS,)),) * 2, reference.softmax, width=HEADS),
    "edge_dot": Op(lambda case: (*_aggregation(case), Operand("edge")), reference.edge_dot, by_column=False),
    "gat": Op(
        lambda case: (
            Operand("source", (HEADS,)),
            Operand("destination", (HEADS,)),
            _SOURCE_HEADS,
            _DESTINATION_HEADS,
        ),
        reference.gat,
        width=HEADS * HEAD_WIDTH,
    ),
    "gatv2": Op(
        lambda case: (
            _SOURCE_HEADS,
            _DESTINATION_HEADS,
            Operand("shared", (HEADS, HEAD_WIDTH)),
            _DESTINATION_HEADS,
        ),
        reference.gatv2,
        width=HEADS * HEAD_WIDTH,
    ),
    "dot": Op(
        lambda case: (_DESTINATION_HEADS, _SOURCE_HEADS, _SOURCE_HEADS, _DESTINATION_HEADS),
        reference.dot,
        width=HEADS * HEAD_WIDTH,
    ),
    "matmul": Op(
        lambda case: (
            Operand("source", (case.feature,)),
            Operand("shared", (case.feature, case.out_feature or case.feature)),
            Operand("destination", (case.out_feature or case.feature,)),
        ),
        reference.matmul,
        ("sum", "mean"),
        by_column=False,
        tolerance=1e-2,  # TF32
    ),
    "gcn": _MODEL,
    "sage": _MODEL,
    "fuse": _MODEL,
}
MODELS = tuple(name for name, op in OPS.items() if op is _MODEL)


def make_case(
    op: str,
    dataset: str,
    feature: int = MODEL_WIDTH,
    reduce: str = "sum",
    dtype: str = "float32",
    backward: bool = False,
    out_feature: int | None = None,
) -> Case:
    """A case in which whatever does not apply to the op has one fixed value."""
    if op in MODELS:
        return Case(op, dataset, MODEL_WIDTH)
    if len(OPS[op].reductions) == 1:
        reduce = OPS[op].reductions[0]
    if reduce not in OPS[op].reductions:
        raise ValueError(f"--op {op} takes --reduce {' or '.join(OPS[op].reductions)}, got {reduce}.")
    out_feature = (out_feature or feature) if op == "matmul" else None
    return Case(op, dataset, OPS[op].width or feature, reduce, dtype, backward, out_feature)


def operands(case: Case) -> tuple[Operand, ...]:
    return OPS[case.op].signature(case)[:-1]


def results(case: Case) -> tuple[Operand, ...]:
    """The result, then the operands' gradients if the case has them."""
    *inputs, output = OPS[case.op].signature(case)
    return (output, *inputs) if case.backward else (output,)


def message_bytes(case: Case, size: Size) -> int:
    """The size of one array of E x F."""
    return size.edges * case.feature * jnp.dtype(case.dtype).itemsize


def traffic(case: Case, size: Size) -> dict[str, int | None]:
    """The bytes that must move at least once, and those of the source rows that the edges read."""
    if case.op in MODELS:
        return {"floor_bytes": None, "gathered_bytes": None}
    passes, itemsize = 1 + case.backward, jnp.dtype(case.dtype).itemsize
    signature = OPS[case.op].signature(case)
    gathered = sum(math.prod(operand.trailing) for operand in signature[:-1] if operand.place == "source")
    indices = size.nodes + (size.edges if gathered else 0)
    values = sum(math.prod(operand.shape(size)) for operand in signature)
    return {
        "floor_bytes": passes * (values * itemsize + indices * _INDEX_BYTES),
        "gathered_bytes": passes * gathered * size.edges * itemsize or None,
    }
