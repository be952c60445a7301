"""Runs requests: load, compile, then time, with each phase over before the next begins."""

import collections
import concurrent.futures
import contextlib
import dataclasses
import importlib
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np

from bench import arrays, checking, contenders, graphs, machine, ops, programs, training, workloads
from bench.cases import Case, Request
from bench.compiling import Compiler, failure
from bench.contenders.base import Entry
from bench.results import Record
from bench.workspace import Workspace

# Above this many edges JAX needs the whole card, so PyTorch runs on all such graphs first.
_LARGE_EDGES = 10_000_000


def _slowest_first(entry: Entry) -> tuple[bool, bool]:
    return entry.case.op not in ops.MODELS, not entry.case.backward


def _gigabytes(count: float) -> str:
    return f"{count / 1e9:.3g} GB"


class Runner:
    def __init__(self, requests: Sequence[Request], workers: int, say: Callable[[str], None]) -> None:
        self._say = say
        self._compiler = Compiler(workers, say)
        self._platform = jax.default_backend()
        self._memory = machine.Memory()
        # Requests for the same case are served together.
        self._repeats: dict[Entry, int] = {}
        self._times_compile: set[Entry] = set()
        for request in requests:
            for entry in contenders.entries(request, self._platform):
                self._repeats[entry] = max(self._repeats.get(entry, 0), request.repeats)
                if request.times_compile:
                    self._times_compile.add(entry)
        # These entries need no graph from the runner. Each maps to the module that runs it.
        self._standalone: dict[Entry, Any] = {
            entry: module
            for entry in self._repeats
            for module in (arrays, workloads)
            if module.covers(entry.case)
        }
        self._training_entries = [entry for entry in self._repeats if entry.case.op in training.TASKS]
        for entry in (*self._standalone, *self._training_entries):
            del self._repeats[entry]
        self._graphs: dict[str, graphs.HostGraph] = {}
        self.unreadable: dict[str, str] = {}  # datasets, with the reason
        self._expected: dict[Case, list[np.ndarray] | None] = {}

    def prepare(self) -> None:
        """Loads the graphs, compiles the programs and computes the references."""
        names = list(dict.fromkeys(entry.case.dataset for entry in self._repeats))
        self._say(f"Loading {', '.join(names) or 'no graphs'}")
        with concurrent.futures.ThreadPoolExecutor(machine.cores()) as threads:
            for name, future in [(name, threads.submit(graphs.load, name)) for name in names]:
                try:
                    self._graphs[name] = future.result()
                except (OSError, ValueError, ImportError) as error:
                    self._leave_out(name, error)
            self._entries = [entry for entry in self._repeats if entry.case.dataset in self._graphs]
            cases = dict.fromkeys(entry.case for entry in self._entries)
            references = {
                case: threads.submit(checking.expected, case, self._graphs[case.dataset].sample)
                for case in cases
            }
            # The slowest to compile go first, so that no worker ends long after the others.
            wanted = [
                module.program(entry)
                for entry, module in self._standalone.items()
                if not contenders.missing(entry)
            ]
            wanted += [
                program
                for entry in sorted(self._entries, key=_slowest_first)
                if not self._reason_to_skip(entry, compiled=False)
                for program in programs.needed_by(entry, self._size(entry))
            ]
            timed = {
                programs.contend(entry, self._size(entry))
                for entry in self._times_compile.intersection(self._entries)
            }
            ahead = (program for program in wanted if program not in timed)
            self._compiler.compile_ahead(ahead, meanwhile=self._start_peers)
            self._expected = {case: future.result() for case, future in references.items()}
        self._compiler.compile_timed(program for program in wanted if program in timed)

    def records(self) -> Iterator[Record]:
        """Yields each case once all its contenders have run."""
        for record in training.records(self._training_entries, self._leave_out):
            yield record
            self._say(str(Case(**record["case"])))
        for case, module in {entry.case: module for entry, module in self._standalone.items()}.items():
            yield module.record([entry for entry in self._standalone if entry.case == case], self._compiler)
            self._say(str(case))
        waiting = collections.Counter(entry.case for entry in self._entries)
        total, results, watched = len(waiting), {}, {}
        workspace, current = None, None
        for entry in sorted(self._entries, key=self._running_order):
            case = entry.case
            if workspace is None or case.dataset != current:
                workspace = None  # frees the previous graph first
                workspace, current = Workspace(self._graphs[case.dataset], self._compiler), case.dataset
            results[entry], watched[entry] = self._run(entry, workspace)
            waiting[case] -= 1
            if not waiting[case]:
                del waiting[case]
                own = [each for each in self._entries if each.case == case]
                record = self._record(case, [(results.pop(each), watched.pop(each)) for each in own])
                yield record
                self._say(f"{total - len(waiting)}/{total} {case}")

    def _leave_out(self, dataset: str, error: Exception) -> None:
        self.unreadable[dataset] = str(error)
        self._say(f"{dataset} is left out: {error}")

    def _size(self, entry: Entry) -> graphs.Size:
        return self._graphs[entry.case.dataset].size

    def _running_order(self, entry: Entry) -> tuple[Any, ...]:
        """A sort key. Small graphs run first, and on a GPU eager peers run before JAX takes the memory."""
        edges, is_jax = self._size(entry).edges, not contenders.find(entry).eager
        if self._platform == "cpu":
            return edges, entry.case.dataset, str(entry.case)
        large = edges > _LARGE_EDGES
        return large, large and is_jax, edges, entry.case.dataset, is_jax

    def _start_peers(self) -> None:
        """Imports and warms up contenders while the workers compile. An error shows again when one runs."""
        entries = *self._entries, *self._standalone
        for module in dict.fromkeys(name for entry in entries for name in contenders.find(entry).needs):
            with contextlib.suppress(Exception):
                importlib.import_module(module)
        for entry, runner in self._standalone.items():
            if runner is workloads and entry.backend:
                with contextlib.suppress(Exception):
                    workloads.warm_up(entry)
        slow = [entry for entry in self._entries if contenders.find(entry).slow_start]
        last_first = sorted(slow, key=self._running_order, reverse=True)
        for entry in {entry.case.feature: entry for entry in last_first}.values():  # the first of each width
            with contextlib.suppress(Exception):
                Workspace(self._graphs[entry.case.dataset], self._compiler).warm_up(entry)

    def _reason_to_skip(self, entry: Entry, compiled: bool) -> tuple[str, str] | None:
        """The status and the reason if the entry is not to run."""
        case, contender, size = entry.case, contenders.find(entry), self._size(entry)
        if reason := contenders.missing(entry):
            return "missing", reason
        if contender.eager and not compiled:
            return None
        on_torch = "torch" in contender.needs
        if on_torch and self._platform == "gpu" and not importlib.import_module("torch").cuda.is_available():
            return "missing", "this PyTorch has no CUDA"
        needed = contender.copies * ops.message_bytes(case, size)
        if not contender.eager:
            needed = max(needed, ops.traffic(case, size)["floor_bytes"] or 0)
            if compiled and contender.form not in programs.BOUND_TO_EDGES and needed <= self._memory.room():
                needed = self._compiler[programs.contend(entry, size)].peak_bytes or needed
        if needed > (room := self._memory.room(on_torch)):
            return "does not fit", f"needs about {_gigabytes(needed)}, with room for {_gigabytes(room)}"
        return None

    def _run(self, entry: Entry, workspace: Workspace) -> tuple[dict[str, Any], list[np.ndarray] | None]:
        contender = contenders.find(entry)
        result = {"name": entry.name, "group": contender.group}
        try:
            if not contender.eager:
                self._memory.release_torch()
                if self._size(entry).edges > _LARGE_EDGES:
                    self._memory.reserve()
            if skipped := self._reason_to_skip(entry, compiled=True):
                return result | {"status": skipped[0], "reason": skipped[1]}, None
            measured, watched = workspace.run(entry, self._repeats[entry])
            return result | {"status": "ok"} | measured, watched
        except Exception as error:
            return result | failure(error), None

    def _record(self, case: Case, outcomes: list[tuple[dict[str, Any], list[np.ndarray] | None]]) -> Record:
        graph, wanted, judge = self._graphs[case.dataset], self._expected[case], None
        if wanted is None:  # An op without a float64 reference is compared with the first peer that ran.
            peers = (outcome for outcome in outcomes if outcome[0]["group"] != "jgs" and outcome[1])
            judge, wanted = next(peers, (None, None))
        for result, watched in outcomes:
            if watched is None or wanted is None or result is judge:
                continue
            error, limit = checking.error(watched, wanted), checking.tolerance(case)
            result["error"] = error if math.isfinite(error) else None
            if error > limit:
                against = judge["name"] if judge else "float64"
                result |= {
                    "status": "wrong",
                    "reason": f"differs from {against} by {error:.2g}, above {limit:g}",
                }
        return {
            "case": dataclasses.asdict(case),
            "graph": graph.describe(),
            **ops.traffic(case, graph.size),
            "results": [result for result, _ in outcomes],
        }
