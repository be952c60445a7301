"""Checks and then times one compiled call, for the cases of `bench.arrays` and `bench.workloads`."""

import math
import time
from collections.abc import Callable, Sequence
from typing import Any

import jax

from bench import contenders, timing
from bench.compiling import Compiler, failure
from bench.contenders.base import Entry
from bench.programs import Program


def run(
    entry: Entry,
    program: Program,
    compiler: Compiler,
    operands: Callable[[], Sequence[Any]],
    error_of: Callable[[Any], float],
    tolerance: float,
    judge: str,
) -> dict[str, Any]:
    """Returns the entry's result. `error_of` compares outputs with the reference, whose name is `judge`."""
    result: dict[str, Any] = {"name": entry.name, "group": contenders.find(entry).group}
    if reason := contenders.missing(entry):
        return result | {"status": "missing", "reason": reason}
    try:
        executable, arguments = compiler[program], jax.block_until_ready(operands())
        start = time.perf_counter()
        outputs = jax.block_until_ready(executable.call(*arguments))
        result["first_call_s"] = executable.compile_s + time.perf_counter() - start
        difference = error_of(outputs)
        del outputs
        result |= timing.measure(lambda: executable.call(*arguments), on_gpu=jax.default_backend() == "gpu")
    except Exception as error:
        return result | failure(error)
    if result["group"] != "jgs":
        result.pop("kernels", None)
    result |= executable.figures
    result["error"] = difference if math.isfinite(difference) else None
    if difference <= tolerance:
        return result | {"status": "ok"}
    return result | {"status": "wrong", "reason": f"differs from {judge} by {difference:.2g}"}
