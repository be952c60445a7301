"""What the cases that bring their own operands have in common: one compiled call, checked and then timed."""

import math
import time
from collections.abc import Callable, Sequence
from typing import Any

import jax

from bench import contenders, timing
from bench.compiling import Compiler, describe, is_out_of_memory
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
    """The entry's result in a record. `error_of` compares the call's outputs with those of `judge`."""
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
        result |= timing.measure(
            lambda: jax.block_until_ready(executable.call(*arguments)), on_gpu=jax.default_backend() == "gpu"
        )
    except Exception as error:
        status = "does not fit" if is_out_of_memory(describe(error)) else "failed"
        return result | {"status": status, "reason": describe(error)}
    if result["group"] != "jgs":
        result.pop("kernels", None)
    result |= {name: getattr(executable, name) for name in ("compile_s", "temp_bytes", "peak_bytes")}
    result["error"] = difference if math.isfinite(difference) else None
    if difference <= tolerance:
        return result | {"status": "ok"}
    return result | {"status": "wrong", "reason": f"differs from {judge} by {difference:.2g}"}
