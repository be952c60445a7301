"""Times a call that is already warm.

On a GPU, the device time of a short call is the sum of its kernels, copies and memsets, as JAX's profiler
records them. That of a long call is the wall time of calls sent back to back.
"""

import functools
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax

from bench.results import LONG_CALL_S

# A call is repeated until it has run `_ENOUGH_RUNS` times and filled `_BUDGET_S`, but at most `_MOST_RUNS`.
_ENOUGH_RUNS = 3
_MOST_RUNS = {"gpu": 10, "cpu": 100}  # a few milliseconds of a shared CPU say little
_BUDGET_S = {"gpu": 0.03, "cpu": 0.3}
# A slower call gets two runs: its spread is small, and it would take most of the benchmark's time.
_SLOW_S = {"gpu": 0.03, "cpu": 0.5}
_SINGLE_RUN_S = 0.5  # on a GPU, where atomics into a hub can take this long
_QUEUED_CALLS = 8
_LOOP_RUNS = 7
_MOST_KERNELS = 32  # in a result; a whole model has thousands

Kernels = list[tuple[str, float]]  # names and seconds


def summary(seconds: list[float]) -> dict[str, float]:
    return {
        "median": statistics.median(seconds),
        "min": min(seconds),
        "max": max(seconds),
        "runs": len(seconds),
    }


def wait(outputs: Any, *, for_torch: bool = False) -> Any:
    """Returns once the device has computed `outputs`. `for_torch` is for PyTorch on a GPU."""
    if for_torch:
        sys.modules["torch"].cuda.synchronize()
    return jax.block_until_ready(outputs)


def measure(send: Callable[[], Any], *, on_gpu: bool, with_torch: bool = False) -> dict[str, Any]:
    """Wall time, and on a GPU the device time. `send` starts a call and returns its outputs."""

    def call(count: int = 1) -> None:
        for _ in range(count - 1):
            send()
        wait(send(), for_torch=on_gpu and with_torch)

    platform = "gpu" if on_gpu else "cpu"
    wall: list[float] = []
    while len(wall) < _MOST_RUNS[platform] and (len(wall) < _ENOUGH_RUNS or sum(wall) < _BUDGET_S[platform]):
        wall.append(_seconds(call))
        if (len(wall) == 2 and min(wall) > _SLOW_S[platform]) or (on_gpu and min(wall) > _SINGLE_RUN_S):
            break
    found: dict[str, Any] = {"wall_s": summary(wall), "device_s": None}
    if not on_gpu:
        return found
    try:
        runs = split_runs(_record_kernels(call, len(wall)), len(wall))
    except Exception as error:
        _warn_once(f"The profiler failed ({error}), so calls are compared by wall time.")
        return found
    device, timer = [sum(seconds for _, seconds in run) for run in runs], "profiler"
    if statistics.median(device) >= LONG_CALL_S:
        count = _QUEUED_CALLS if min(wall) < _SLOW_S[platform] else 1
        device, timer = [_seconds(lambda: call(count)) / count for _ in wall[:_ENOUGH_RUNS]], "queue"
    longest = sorted(runs[-1], key=lambda kernel: -kernel[1])[:_MOST_KERNELS]
    kernels = [(name[:60], seconds) for name, seconds in runs[-1] if (name, seconds) in longest]
    return found | {"timer": timer, "device_s": summary(device), "kernels": kernels}


def measure_loop(run: Callable[[], Any], steps: int) -> dict[str, Any]:
    """The wall time of one step of a loop that waits for its own results."""
    return {"wall_s": summary([_seconds(run) / steps for _ in range(_LOOP_RUNS)]), "device_s": None}


def _seconds(call: Callable[[], Any]) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


@functools.cache
def _warn_once(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


def split_runs(kernels: Kernels, count: int) -> list[Kernels]:
    """The kernels of each run; where the runs launched different numbers, one run that is their mean."""
    if not kernels:
        raise RuntimeError("it recorded no kernels")
    length, rest = divmod(len(kernels), count)
    if rest:
        return [[("all kernels", sum(seconds for _, seconds in kernels) / count)]]
    return [kernels[start : start + length] for start in range(0, len(kernels), length)]


def _record_kernels(call: Callable[[], Any], count: int) -> Kernels:
    """All that any library runs on the GPU's streams, copies and memsets included, in order."""
    options = jax.profiler.ProfileOptions()
    options.python_tracer_level, options.host_tracer_level, options.enable_hlo_proto = 0, 0, False
    with tempfile.TemporaryDirectory() as folder:
        with jax.profiler.trace(folder, profiler_options=options):
            for _ in range(count):
                call()
        [path] = Path(folder).rglob("*.xplane.pb")
        return on_streams(jax.profiler.ProfileData.from_file(str(path)))


def on_streams(profile: Any) -> Kernels:
    """A device's other lines repeat those of its streams, grouped by XLA's operations."""
    events = [
        (event.start_ns, event.name, event.duration_ns / 1e9)
        for plane in profile.planes
        if plane.name.startswith("/device:GPU")
        for line in plane.lines
        if line.name.startswith("Stream")
        for event in line.events
    ]
    return [(name, seconds) for _, name, seconds in sorted(events)]
