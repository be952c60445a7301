"""Times a call that is already warm and that returns only when its work is done.

On a GPU, the device time is the sum of the call's kernels by CUPTI, without copies and memsets. If CUPTI
fails, PyTorch is timed by CUDA events.
"""

import functools
import statistics
import sys
import time
from collections.abc import Callable
from typing import Any

# A call is repeated until it has run `_ENOUGH_RUNS` times and filled `_BUDGET_S`, but at most `_MOST_RUNS`.
_ENOUGH_RUNS = 3
_MOST_RUNS = {"gpu": 10, "cpu": 100}  # a few milliseconds of a shared CPU say little
_BUDGET_S = {"gpu": 0.03, "cpu": 0.3}
# A slower call gets two runs: its spread is small, and it would take most of the benchmark's time.
_SLOW_S = {"gpu": 0.03, "cpu": 0.5}
_SINGLE_RUN_S = 0.5  # on a GPU, where atomics into a hub can take this long

Kernels = list[tuple[str, float]]  # names and seconds


def summary(seconds: list[float]) -> dict[str, float]:
    return {
        "median": statistics.median(seconds),
        "min": min(seconds),
        "max": max(seconds),
        "runs": len(seconds),
    }


def measure(call: Callable[[], Any], *, on_gpu: bool, with_torch: bool = False) -> dict[str, Any]:
    """Wall time, and on a GPU the time of the call's kernels."""
    platform = "gpu" if on_gpu else "cpu"
    wall: list[float] = []
    while len(wall) < _MOST_RUNS[platform] and (len(wall) < _ENOUGH_RUNS or sum(wall) < _BUDGET_S[platform]):
        start = time.perf_counter()
        call()
        wall.append(time.perf_counter() - start)
        if (len(wall) == 2 and min(wall) > _SLOW_S[platform]) or (on_gpu and min(wall) > _SINGLE_RUN_S):
            break
    found: dict[str, Any] = {"wall_s": summary(wall), "device_s": None}
    if not on_gpu:
        return found
    try:
        runs = split_runs(_record_kernels(call, len(wall)), len(wall))
        found["device_s"] = summary([sum(seconds for _, seconds in run) for run in runs])
        return found | {"timer": "cupti", "kernels": [(name[:60], seconds) for name, seconds in runs[-1]]}
    except Exception as error:
        _warn_once(f"CUPTI failed ({error}): PyTorch is timed by CUDA events, and JAX has wall times only.")
    if with_torch:
        found |= {"timer": "events", "device_s": summary([_between_events(call) for _ in wall])}
    return found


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


class _Repeated:
    """Poses as a jitted function, so that JAX's profiler calls it directly: to warm up, then to record.

    The profiler's own repetition would keep every run's results alive.
    """

    def __init__(self, call: Callable[[], Any], count: int) -> None:
        self._call, self._count, self._recording = call, count, False

    def __call__(self) -> None:
        for _ in range(self._count if self._recording else 0):
            self._call()
        self._recording = True

    trace = lower = __call__


def _record_kernels(call: Callable[[], Any], count: int) -> Kernels:
    from jax.experimental.mosaic.gpu import profiler

    _, kernels = profiler.Cupti(finalize=False).measure(_Repeated(call, count), aggregate=False)()
    return [(name, milliseconds / 1e3) for name, milliseconds in kernels or ()]


def _between_events(call: Callable[[], Any]) -> float:
    import torch

    start, stop = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    start.record()
    call()
    stop.record()
    stop.synchronize()
    return start.elapsed_time(stop) / 1e3
