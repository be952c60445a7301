"""The operations: the shapes of their operands and their references. `bench.contenders` computes them.

This is what jgs runs for each name of `--op`:

- `reduce` is `gather_segment_reduce` on a prepared `Graph`.
- `optimized` is `reduce` after `jgs.optimize`. Its contender `jgs-prepared` is the same without it.
- `raw` is `reduce` from a shuffled `edge_index`, sort included, and `gather_scatter` that function on the
  same input.
- `sorted` and `shuffled` are `reduce` and `raw`, with the peers of the groups `atomic` and `kernels`.
- `segment_sum` and `segment_softmax` run on `[E, F]` and `[E, 8]`, with sorted ids.
- `gat` and `gatv2` are fused attention with 8 heads of 16.
- `matmul` is `gather_segment_matmul` with each strategy. `jgs-aggregate_first` is the two separate steps.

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
    reference: Callable[..., reference.Outcome]
    reductions: tuple[str, ...] = ("sum",)
    width: int | None = None  # where --feature does not apply
    by_column: bool = True  # whether the positions on axis 1 are independent, so that a few can be checked
    # The largest error that counts as right in float32. A peer's running sum over a hub needs this much.
    tolerance: float = 2e-3


def _aggregation(case: Case) -> tuple[Operand, ...]:
    return Operand("source", (case.feature,)), Operand("destination", (case.feature,))


_SOURCE_HEADS = Operand("source", (HEADS, HEAD_WIDTH))
_DESTINATION_HEADS = Operand("destination", (HEADS, HEAD_WIDTH))

OPS = {
    **dict.fromkeys(
        ("reduce", "optimized", "raw", "gather_scatter", "sorted", "shuffled"),
        Op(_aggregation, reference.reduce, REDUCTIONS),
    ),
    "segment_sum": Op(
        lambda case: (Operand("edge", (case.feature,)), _aggregation(case)[1]), reference.reduce
    ),
    "segment_softmax": Op(lambda case: (Operand("edge", (HEADS,)),) * 2, reference.softmax, width=HEADS),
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
}


def make_case(
    op: str,
    dataset: str,
    feature: int,
    reduce: str = "sum",
    dtype: str = "float32",
    backward: bool = False,
    out_feature: int | None = None,
) -> Case:
    """A case in which whatever does not apply to the op has one fixed value."""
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


def traffic(case: Case, size: Size) -> dict[str, int | None]:
    """The bytes that must move at least once, and those of the source rows that the edges read."""
    passes, itemsize = 1 + case.backward, jnp.dtype(case.dtype).itemsize
    signature = OPS[case.op].signature(case)
    gathered = sum(math.prod(operand.trailing) for operand in signature[:-1] if operand.place == "source")
    indices = size.nodes + (size.edges if gathered else 0)
    values = sum(math.prod(operand.shape(size)) for operand in signature)
    return {
        "floor_bytes": passes * (values * itemsize + indices * _INDEX_BYTES),
        "gathered_bytes": passes * gathered * size.edges * itemsize or None,
    }
