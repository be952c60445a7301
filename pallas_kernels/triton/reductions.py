"""How partial results of a sum, a mean, a max or a min merge into one.

A *state* is a pair of tiles: the value so far and, for a max or a min, how many terms have it. Where
nothing stores the second, the compiler drops it.
"""

import triton
import triton.language as tl


@triton.constexpr_function
def is_extremum(reduce: str) -> bool:
    return reduce in ("max", "min")


@triton.jit
def _better(held: tl.tensor, new: tl.tensor, REDUCE: tl.constexpr) -> tl.tensor:
    """NaN wins, which Triton's own max does not promise unless asked. Only float32 has an instruction."""
    if new.dtype == tl.float64:
        beats = new > held if REDUCE == "max" else new < held
        best = tl.where(beats | (new != new), new, held)
    elif REDUCE == "max":
        best = tl.maximum(held, new, tl.PropagateNan.ALL)
    else:
        best = tl.minimum(held, new, tl.PropagateNan.ALL)
    return best


@triton.jit
def merge(states: tl.tuple, REDUCE: tl.constexpr) -> tl.tuple:
    """Joins a tuple of states, element by element and from the left."""
    value, ties = states[0]
    if is_extremum(REDUCE):
        for part in tl.static_range(1, len(states)):
            value = _better(value, states[part][0], REDUCE)
        ties = tl.where(states[0][0] == value, ties, 0)
        for part in tl.static_range(1, len(states)):
            ties += tl.where(states[part][0] == value, states[part][1], 0)
    else:
        for part in tl.static_range(1, len(states)):
            value += states[part][0]
    return value, ties


@triton.jit
def merge_lanes(state: tl.tuple, REDUCE: tl.constexpr) -> tl.tuple:
    """Joins the lanes of one state."""
    values, ties = state
    if is_extremum(REDUCE):
        value = tl.max(values, 0, keep_dims=True) if REDUCE == "max" else tl.min(values, 0, keep_dims=True)
        if values.dtype.is_floating():
            has_nan = tl.max((values != values).to(tl.int32), 0, keep_dims=True) > 0
            value = tl.where(has_nan, float("nan"), value)
    else:
        value = tl.sum(values, 0, keep_dims=True)
    return value, tl.sum(tl.where(values == value, ties, 0), 0, keep_dims=True)
