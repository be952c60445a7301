"""Launches CUDA source from a jitted function, through `csrc/launch_handler.cc`."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax import Array, ShapeDtypeStruct

from jgs._backends.cpu import library
from jgs._compiler import build
from jgs._structure import Window

_ABSENT = np.zeros(0, np.int32)


def launch(
    source: str,
    grids: dict[str, tuple[int, int]],
    operands: Sequence[Any],
    results: Sequence[ShapeDtypeStruct],
    sizes: Sequence[int],
    *,
    on_host: bool,
) -> Sequence[Array]:
    """Runs each named kernel in turn, with its number of thread blocks and their size.

    All take one struct, with a pointer to each operand and result and then the `sizes`. An operand may be
    None or a `Window`. `on_host` runs them on the CPU's stand-in for a GPU.
    """
    code = build.start(source, build.HOST if on_host else build.FIRST_GPU, library.instruction_set())
    offsets = [4 * each.offset if isinstance(each, Window) else 0 for each in operands]
    buffers = [
        each.buffer if isinstance(each, Window) else _ABSENT if each is None else each for each in operands
    ]
    return jax.ffi.ffi_call("jgs_host_launch" if on_host else "jgs_cuda_launch", list(results))(
        *buffers,
        **code._asdict(),
        names=" ".join(grids),
        grids=np.array(list(grids.values()), np.int64).ravel(),
        offsets=np.array(offsets, np.int64),
        sizes=np.array(sizes, np.int64),
    )
