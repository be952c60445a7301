"""Runs every case of every suite: loads all, compiles all, and then checks and times one call at a time."""

import collections
import concurrent.futures
import contextlib
import functools
import importlib
import math
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import numpy as np

from bench import compiling, machine, suites, timing
from bench.base import Entry, Problem, Workload
from bench.cases import Case
from bench.results import Record, Result

_OUT_OF_MEMORY = (
    "resource_exhausted",
    "out of memory",
    "memoryerror",
    "failed to allocate",
    "can't allocate",
)


class Runner:
    """`repeats` has every entry, with the number of extra runs whose bits are compared."""

    def __init__(self, repeats: Mapping[Entry, int], workers: int, say: Callable[[str], None]) -> None:
        self._repeats, self._say = repeats, say
        self._on_gpu, self._memory = jax.default_backend() == "gpu", machine.Memory()
        self._problems: dict[Case, Problem] = {}
        self._wanted: dict[Case, tuple[str, Any]] = {}  # what results are compared with, and its name
        self.unreadable: dict[str, str] = {}  # datasets, with the reason

        self._cases = list(dict.fromkeys(entry.case for entry in repeats))
        datasets = dict.fromkeys(case.dataset for case in self._cases)
        say(f"Loading {'; '.join(datasets)}")
        with concurrent.futures.ThreadPoolExecutor(machine.cores()) as threads:
            list(threads.map(self._load, datasets))
        self._entries = [entry for entry in repeats if entry.case in self._problems]
        jobs = {
            entry: self._problems[entry.case]
            for entry in self._entries
            if entry.contender.ahead and not entry.contender.eager and not self._reason_to_skip(entry)
        }
        self._compiled = compiling.compile_ahead(jobs, workers, say, self._warm_up)

    def records(self) -> Iterator[Record]:
        """Yields each case once all its contenders have run."""
        results, waiting = {}, collections.Counter(entry.case for entry in self._entries)
        for entry in sorted(self._entries, key=self._running_order):
            case, problem = entry.case, self._problems[entry.case]
            results[entry] = {"name": entry.name, "group": entry.contender.group} | self._attempt(entry)
            waiting[case] -= 1
            if not waiting[case]:
                self._wanted.pop(case, None)
                record = {"case": vars(case), "graph": None, "floor_bytes": None, "gathered_bytes": None}
                of_case = [results[each] for each in self._entries if each.case == case]
                yield record | problem.describe() | {"results": of_case}
                self._say(f"{len(waiting) - len(+waiting)}/{len(waiting)} {case}")

    def _load(self, dataset: str) -> None:
        try:
            for case in (case for case in self._cases if case.dataset == dataset):
                self._problems[case] = problem = suites.PROBLEMS[case.op](case)
                if (expected := problem.expected()) is not None:
                    self._wanted[case] = "float64", expected
        except (OSError, ValueError, ImportError) as error:
            self.unreadable[dataset] = str(error)
            self._say(f"{dataset} is left out: {error}")

    def _running_order(self, entry: Entry) -> tuple[Any, ...]:
        """A sort key. JAX never gives memory back, so it comes last on the large problems of a GPU."""
        is_large = self._on_gpu and self._problems[entry.case].is_large
        takes_card, is_jgs = is_large and not entry.contender.eager, entry.contender.group == "jgs"
        return is_large, takes_card, entry.case.dataset, str(entry.case), is_jgs

    def _warm_up(self, is_cold: bool) -> None:
        for entry in sorted(self._entries, key=self._running_order):
            problem = self._problems[entry.case]
            with contextlib.suppress(Exception):  # It shows again when the entry runs.
                if entry.contender.slow_start and problem.is_cold == is_cold and not entry.missing:
                    workload = entry.build(problem)
                    arguments = workload.arguments()
                    if entry.contender.eager:
                        workload.call(*arguments)

    def _reason_to_skip(self, entry: Entry, peak_bytes: int = 0) -> Result | None:
        if entry.missing:
            return {"status": "missing", "reason": f"{entry.missing[0]} is not installed"}
        on_torch = "torch" in entry.contender.needs
        if on_torch and self._on_gpu and not importlib.import_module("torch").cuda.is_available():
            return {"status": "missing", "reason": "this PyTorch has no CUDA"}
        needed = peak_bytes or entry.contender.copies * self._problems[entry.case].message_bytes
        if needed > (room := self._memory.room(on_torch)):
            reason = f"needs about {needed / 1e9:.3g} GB, with room for {room / 1e9:.3g} GB"
            return {"status": "does not fit", "reason": reason}
        return None

    def _attempt(self, entry: Entry) -> Result:
        try:
            if not entry.contender.eager:
                self._memory.release_torch()
                if self._problems[entry.case].is_large:
                    self._memory.reserve()
            return self._reason_to_skip(entry) or self._run(entry)
        except Exception as error:
            reason = compiling.describe(error)
            is_too_large = any(sign in reason.lower() for sign in _OUT_OF_MEMORY)
            return {"status": "does not fit" if is_too_large else "failed", "reason": reason}

    def _run(self, entry: Entry) -> Result:
        contender, problem = entry.contender, self._problems[entry.case]
        workload = entry.build(problem)
        executable = compiling.Executable(workload.call, workload.checked_call, {})
        if not contender.eager:
            if entry in self._compiled:
                executable = self._compiled.pop(entry)
            else:
                executable = compiling.compile_workload(
                    workload, None if contender.ahead else workload.arguments()
                )
            if skipped := self._reason_to_skip(entry, executable.figures.get("peak_bytes", 0)):
                return skipped
        with_torch = self._on_gpu and "torch" in contender.needs
        arguments = checked = jax.block_until_ready(workload.arguments())
        if workload.checked_argument:
            checked = jax.block_until_ready((*arguments[:-1], workload.checked_argument()))

        start = time.perf_counter()
        outputs = timing.wait(executable.call(*checked), for_torch=with_torch)
        first_call = executable.figures.get("compile_s", 0) + time.perf_counter() - start
        if executable.checked_call:
            outputs = executable.checked_call(*checked)
        result = {"first_call_s": first_call} | self._check(entry, workload.comparable(outputs))
        del outputs, checked

        send = functools.partial(executable.call, *arguments)
        if workload.steps:
            result |= timing.measure_loop(send, workload.steps)
        else:
            result |= timing.measure(send, on_gpu=self._on_gpu, with_torch=with_torch)
        if contender.group != "jgs":
            result.pop("kernels", None)
        if self._repeats[entry] and not contender.eager:
            result |= _compare_runs(problem, workload, send, self._repeats[entry])
        return result | executable.figures | workload.figures()

    def _check(self, entry: Entry, found: Any) -> Result:
        problem = self._problems[entry.case]
        if entry.case not in self._wanted:
            if entry.contender.group != "jgs":
                self._wanted[entry.case] = entry.name, found
            return {"status": "ok"}
        judge, wanted = self._wanted[entry.case]
        error = problem.error(found, wanted)
        result = {"status": "ok", "error": error if math.isfinite(error) else None}
        if error <= problem.tolerance:
            return result
        reason = f"differs from {judge} by {error:.2g}, above {problem.tolerance:g}"
        return result | {"status": "wrong", "reason": reason}


def _compare_runs(problem: Problem, workload: Workload, send: Callable[[], Any], repeats: int) -> Result:
    """All bits are compared, and the size of the differences is measured on the part that is checked."""
    hashes, errors, first = set(), [], None
    for _ in range(repeats):
        outputs = send()
        hashes.add(tuple(hash(np.asarray(leaf).tobytes()) for leaf in jax.tree.leaves(outputs)))
        found = workload.comparable(outputs)
        first = found if first is None else first
        errors.append(problem.error(found, first))
    largest = max(errors) if np.isfinite(errors).all() else None
    return {"repeats": repeats, "distinct_results": len(hashes), "run_to_run": largest}
