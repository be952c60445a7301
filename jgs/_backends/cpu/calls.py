"""Calls the C++ handlers, which take their operands in a fixed order and an empty array for an absent one."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax import Array, ShapeDtypeStruct

from jgs._backends import library
from jgs._structure import Ordering, Window
from jgs._structure.dtypes import is_float

_ABSENT = np.zeros(0, np.int32)


def call(
    name: str,
    results: Sequence[ShapeDtypeStruct | None],
    operands: Sequence[Array | np.ndarray | None],
    initial: Sequence[Array] = (),
    **attributes: Any,
) -> list[Any]:
    """Calls a handler. None is an absent operand or result; the first results update `initial` in place."""
    library.load()
    aliases = {len(operands) + index: index for index in range(len(initial))}
    # jaxlib 0.10 may copy a whole table to give it an axis of size 1, but flattens it for free. The handlers
    # read the shapes of index arrays only.
    operands = [each.ravel() if each is not None and is_float(each.dtype) else each for each in operands]
    operands += initial
    absent = ShapeDtypeStruct(_ABSENT.shape, _ABSENT.dtype)
    handler = jax.ffi.ffi_call(
        f"jgs_cpu_{name}",
        [absent if result is None else result for result in results],
        input_output_aliases=aliases,
    )
    outputs = handler(*(_ABSENT if operand is None else operand for operand in operands), **attributes)
    return [None if result is None else output for result, output in zip(results, outputs, strict=True)]


def row_operands(ordering: Ordering | None, reads_edge: bool, *, visits: bool = False) -> list[Any]:
    """What `ReadRows` takes. With `visits`, the rows come in the order that `optimize` has found, if any."""
    assert ordering is not None
    parts: list[Any]
    if visits and (visit := ordering.visit):
        parts = [visit.start, visit.stop, visit.source, visit.edge if reads_edge else None, visit.row]
    else:
        start, stop, *_ = ordering.windows or ordering
        parts = [start, stop, ordering.source, ordering.edge if reads_edge else None, None]
    offsets = [part.offset if isinstance(part, Window) else 0 for part in parts]
    layout = np.array([len(ordering.start), *offsets], np.int32)
    return [layout, *(part.buffer if isinstance(part, Window) else part for part in parts)]
