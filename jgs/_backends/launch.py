"""Runs printed source from a jitted function, through `csrc/launch_handler.cc`."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal

import jax
import numpy as np
from jax import Array, ShapeDtypeStruct, lax

from jgs._backends import library
from jgs._compiler import build
from jgs._structure import Window

# CUDA on a GPU, CUDA on the CPU's stand-in for one, or C++ on XLA's threads.
Target = Literal["cuda", "host", "cpu"]

_ABSENT = np.zeros(0, np.int32)


def launch(
    target: Target,
    source: str,
    grids: dict[str, tuple[int, int]],
    operands: Sequence[Any],
    results: Sequence[ShapeDtypeStruct],
    sizes: Sequence[int],
    aliases: Mapping[int, int] | None = None,
) -> Sequence[Array]:
    """Runs each named kernel in turn, with its number of thread blocks and their size.

    All take one struct, with a pointer to each operand and result and then the `sizes`. An operand may be
    None or a `Window`. C++ has one kernel, whose pair is its number of tasks and the bytes that each touches.
    """
    code = build.start(source, build.FIRST_GPU if target == "cuda" else build.HOST, library.instruction_set())
    offsets = [4 * each.offset if isinstance(each, Window) else 0 for each in operands]
    buffers = [
        each.buffer if isinstance(each, Window) else _ABSENT if each is None else each for each in operands
    ]
    aliases = dict(aliases or {})
    # XLA lets a custom call read and write slices where they lie, but then forgets what it should alias.
    buffers = [
        lax.optimization_barrier(each) if place in aliases else each for place, each in enumerate(buffers)
    ]
    found = jax.ffi.ffi_call(f"jgs_{target}_launch", list(results), input_output_aliases=aliases)(
        *buffers,
        **code._asdict(),
        names=" ".join(grids),
        grids=np.array(list(grids.values()), np.int64).ravel(),
        offsets=np.array(offsets, np.int64),
        sizes=np.array(sizes, np.int64),
    )
    return lax.optimization_barrier(found) if aliases else found
