"""The suite `training`: loops that include loading or sampling, by wall time.

All tasks load, and all contenders compile, side by side. Then each contender runs once at a learning rate of
0, which is compared with float64, and the contenders of a case take turns to be timed.
"""

import concurrent.futures
import contextlib
import importlib
import math
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np

import jgs
from bench import contenders, tasks, timing
from bench.cases import Case
from bench.compiling import describe
from bench.contenders.base import Entry
from bench.results import Record, Result

EPOCH = Case("gin_epoch", "NCI109", 64)
SAMPLED = {
    "gpu": Case("sampled_sage", "products-like", 128),
    "cpu": Case("sampled_sage", "arxiv-like", 128),
}
TASKS: dict[str, Callable[[Case], Any]] = {"gin_epoch": tasks.Molecules, "sampled_sage": tasks.Neighbourhoods}

_ROUNDS, _LEARNING_RATE = 7, 1e-3
# Of the largest value. A GPU multiplies matrices in TF32.
_TOLERANCE = {"gpu": 1e-2, "cpu": 1e-4}


def records(entries: Sequence[Entry], leave_out: Callable[[str, Exception], None]) -> Iterator[Record]:
    """Runs the contenders of each case. `leave_out` is told of a data set that cannot be loaded."""
    if not entries:
        return
    # Threads that import packages with cycles at the same time can see them half made.
    jgs.available_backends()
    for module in ("optax", "jgs.nn", "jraph"):
        with contextlib.suppress(Exception):  # A failure shows when its contender runs.
            importlib.import_module(module)
    cases = dict.fromkeys(entry.case for entry in entries)
    with concurrent.futures.ThreadPoolExecutor(len(cases) + len(entries)) as threads:
        loaded = {case: threads.submit(TASKS[case.op], case) for case in cases}
        # The eager contenders compile nothing, and start in this thread meanwhile.
        trials = {entry: _Trial(entry) for entry in entries}
        for entry in sorted(entries, key=lambda entry: contenders.find(entry).eager):
            if contenders.find(entry).eager:
                trials[entry].start(loaded[entry.case])
            else:
                threads.submit(trials[entry].start, loaded[entry.case])
    for case in cases:
        try:
            task = loaded.pop(case).result()
        except (OSError, ValueError, ImportError) as error:
            leave_out(case.dataset, error)
            continue
        own = [trials.pop(entry) for entry in entries if entry.case == case]
        for trial in own:
            trial.check(task.expected)
        for _ in range(_ROUNDS):  # A slow phase of the machine thus falls on all contenders alike.
            for trial in own:
                trial.time()
        yield {
            "case": vars(case),
            "graph": task.description,
            "floor_bytes": None,
            "gathered_bytes": None,
            "results": [
                trial.result | (task.figures if trial.result["name"] == "jgs" else {}) for trial in own
            ],
        }


class _Trial:
    """One contender with its result so far. Once it has failed, it does nothing more."""

    def __init__(self, entry: Entry) -> None:
        self._contender, self._seconds = contenders.find(entry), list[float]()
        self.result: Result = {"name": entry.name, "group": self._contender.group, "status": "ok"}
        if reason := contenders.missing(entry):
            self.result |= {"status": "missing", "reason": reason}

    def _attempt(self, action: Callable[[], Any]) -> tuple[Any, float]:
        """What the action returns, or None, and the seconds that it took."""
        start, outcome = time.perf_counter(), None
        try:
            outcome = action() if self.result["status"] == "ok" else None
        except Exception as error:
            self.result |= {"status": "failed", "reason": describe(error)}
        return outcome, time.perf_counter() - start

    def start(self, task: concurrent.futures.Future[Any]) -> None:
        if not task.exception():
            self._loop, self._start_s = self._attempt(lambda: self._contender.function(task.result()))

    def check(self, expected: np.ndarray) -> None:
        found, seconds = self._attempt(lambda: np.asarray(self._loop.run(0.0)))
        if found is None:
            return
        error = float(np.abs(found - expected).max() / np.abs(expected).max())
        self.result |= {
            "first_call_s": self._start_s + seconds,
            "error": error if math.isfinite(error) else None,
        }
        if not error <= _TOLERANCE[jax.default_backend()]:
            self.result |= {"status": "wrong", "reason": f"differs from float64 by {error:.2g}"}

    def time(self) -> None:
        found, seconds = self._attempt(lambda: self._loop.run(_LEARNING_RATE))
        if found is not None:
            self._seconds.append(seconds / self._loop.steps)
            self.result |= {"wall_s": timing.summary(self._seconds), "device_s": None}
