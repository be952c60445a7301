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


def source_of(
    target: Target, title: str, header: str, arguments: str | None, calls: Mapping[str, str], bounds: object
) -> str:
    """A source in which each named kernel calls one function of a header in `jgs/_compiler/include`.

    `arguments` is their struct, unless the header names it `Arguments`. `bounds` is CUDA's launch bounds.
    """
    includes = "cpu.h" if target == "cpu" else "cuda.h", header
    lines = [f"// {title}. jgs has printed it.", *(f'#include "{each}"' for each in includes)]
    if arguments:
        lines.append(f"using Arguments = {arguments};")
    if target == "cpu":
        [call] = calls.values()
        lines.append(f'extern "C" void jgs_entry(const Arguments& a, int64 task) {{ {call}(a, task); }}')
    else:
        lines += [f"JGS_KERNEL({name}, {bounds}) {{ {call}(a); }}" for name, call in calls.items()]
        lines.append(f"JGS_EXPORT({', '.join(calls)})")
    return "\n".join(lines) + "\n"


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
        lax.optimization_barrier(each) if index in aliases else each for index, each in enumerate(buffers)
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
