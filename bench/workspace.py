"""One graph on the device, with its operands, and the running of one contender on it."""

import functools
import time
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax import Array

import jgs
from bench import checking, contenders, ops, programs, timing
from bench.cases import Case
from bench.compiling import Compiler, compile_program
from bench.contenders import libraries, models
from bench.contenders.base import Entry, Form, Matrix, Sorted
from bench.graphs import WATCHED_ROWS, HostGraph
from bench.ops import Operand


class Workspace:
    def __init__(self, graph: HostGraph, compiler: Compiler) -> None:
        self._graph, self._size, self._compiler = graph, graph.size, compiler
        self._on_gpu = jax.default_backend() == "gpu"
        self._sorted = Sorted(*jax.device_put((graph.sources, graph.destinations, graph.row_start)))
        self._edges: dict[Form, Any] = {"sorted": self._sorted}
        self._masks: dict[tuple[str, bool], Array] = {}

    def edges(self, form: Form) -> Any:
        if form not in self._edges:
            sources, destinations, row_start = self._sorted
            if form == "matrix":
                ones = jax.device_put(np.ones(self._size.edges, np.float32))
                self._edges[form] = Matrix(ones, sources, row_start)
            elif form == "optimized":
                graph, start = jax.block_until_ready(self.edges("graph")), time.perf_counter()
                self._edges[form] = jax.block_until_ready(jgs.optimize(graph))
                self._optimize_s = time.perf_counter() - start
            elif form == "pairs":
                self._edges[form] = jax.device_put(np.stack([self._graph.sources, self._graph.destinations]))
            else:
                self._edges[form] = self._compiler[programs.arrange(form, self._size)].call(
                    sources, destinations
                )
        return self._edges[form]

    def warm_up(self, entry: Entry) -> None:
        """Calls an eager contender once, on zeros."""
        zeros = (np.zeros(each.shape(self._size), entry.case.dtype) for each in ops.operands(entry.case))
        call, extra, _ = self._bind_eager(entry, jax.device_put(tuple(zeros)))
        call(extra(False))

    def run(self, entry: Entry, repeats: int) -> tuple[dict[str, Any], list[np.ndarray]]:
        """Returns what was measured, and the watched rows of the first call's results."""
        case, contender = entry.case, contenders.find(entry)
        operands = tuple(self._fill(case, operand, seed) for seed, operand in enumerate(ops.operands(case)))
        call, extra, found = (self._bind_eager if contender.eager else self._bind_jax)(entry, operands)
        first = jax.block_until_ready((extra(True), operands, self.edges(contender.form)))[0]
        start = time.perf_counter()
        outputs = timing.wait(call(first), for_torch=self._on_gpu and contender.eager)
        found["first_call_s"] = found.get("compile_s", 0) + time.perf_counter() - start
        watched = self._watch(case, outputs, is_jgs=contender.group == "jgs")
        del first, outputs

        timed = functools.partial(call, jax.block_until_ready(extra(False)))
        found |= timing.measure(timed, on_gpu=self._on_gpu, with_torch=contender.eager)
        if contender.group != "jgs":
            found.pop("kernels", None)
        if repeats and not contender.eager:
            found |= self._compare_runs(case, timed, repeats)
        return found, watched

    def _compare_runs(self, case: Case, call: Callable[[], Any], repeats: int) -> dict[str, Any]:
        """All bits are compared, and the size of the differences is measured on the watched rows."""
        checksums, rows = set(), []
        for _ in range(repeats):
            outputs = call()
            checksums.add(self._checksums(case, outputs))
            rows.append(self._watch(case, outputs, is_jgs=False))
            del outputs
        largest = max(checking.error(each, rows[0]) for each in rows)
        return {
            "repeats": repeats,
            "distinct_results": len(checksums),
            "run_to_run": largest if np.isfinite(largest) else None,
        }

    def _bind_jax(self, entry: Entry, operands: tuple[Array, ...]) -> tuple[Any, Any, dict[str, Any]]:
        """Returns `call`, `extra` and the figures of the compilation. One run is `call(extra(for_check))`.

        `extra` gives a model's state or a cotangent. For the check, that is zero outside the sample.
        """
        case, form = entry.case, contenders.find(entry).form
        program, edges = programs.contend(entry, self._size), self.edges(form)
        is_bound = form in programs.BOUND_TO_EDGES
        executable = (
            compile_program(program, edges, closes_over=form == "constant")
            if is_bound
            else self._compiler[program]
        )
        arguments = (operands,) if form == "constant" else (edges, operands)

        def extra(for_check: bool) -> Any:
            if case.op in ops.MODELS:
                return jax.device_put(models.initial_state(case))
            return self._cotangent(case, for_check)

        facts = executable.figures | ({"optimize_s": self._optimize_s} if form == "optimized" else {})
        return lambda last: executable.call(*arguments, last), extra, facts

    def _bind_eager(self, entry: Entry, operands: tuple[Array, ...]) -> tuple[Any, Any, dict[str, Any]]:
        contender = contenders.find(entry)
        bound = contender.function(entry.case, self.edges(contender.form), *operands)
        convert: Any = libraries.tensor if "torch" in contender.needs else np.asarray

        def extra(for_check: bool) -> Any:
            cotangent = self._cotangent(entry.case, for_check)
            return None if cotangent is None else convert(cotangent)

        return bound, extra, {}

    def _cotangent(self, case: Case, for_check: bool) -> Array | None:
        return (
            self._fill(case, ops.results(case)[0], checking.COTANGENT_SEED, for_check)
            if case.backward
            else None
        )

    def _fill(self, case: Case, operand: Operand, seed: int, sample_only: bool = False) -> Array:
        shape, sample = operand.shape(self._size), self._graph.sample
        if (key := (operand.place, sample_only)) not in self._masks:
            rows = np.zeros(shape[0], bool)
            rows[checking.support(operand, sample) if sample_only else ...] = True
            self._masks[key] = jax.device_put(rows)
        columns, checked = np.zeros(shape[1:2], bool), checking.columns(case, sample) if sample_only else None
        columns[... if checked is None else checked] = True
        return self._compiler[programs.fill(shape, case.dtype)].call(
            np.uint32(seed), self._masks[key], columns
        )

    def _read(self, array: Array, rows: np.ndarray) -> tuple[Array, Array]:
        program = programs.read(array.shape, array.dtype.name)
        return self._compiler[program].call(array, np.resize(rows, WATCHED_ROWS).astype(np.int32))

    def _checksums(self, case: Case, outputs: Sequence[Array]) -> tuple[int, ...]:
        return tuple(int(self._read(array, np.zeros(1))[1]) for array in outputs[: len(ops.results(case))])

    def _watch(self, case: Case, outputs: Sequence[Any], is_jgs: bool) -> list[np.ndarray]:
        sample, found = self._graph.sample, []
        columns = checking.columns(case, sample)
        for result, array in zip(ops.results(case), outputs, strict=False):
            if tuple(array.shape) != result.shape(self._size):
                raise ValueError(f"a result has shape {tuple(array.shape)}, not {result.shape(self._size)}")
            rows = sample.watched[result.place]
            if isinstance(array, Array):
                part = np.asarray(self._read(array, rows)[0])[: len(rows)]
            else:
                part = (
                    array[rows]
                    if isinstance(array, np.ndarray)
                    else array.detach()[rows.tolist()].cpu().numpy()
                )
            found.append(
                (part if columns is None or not result.trailing else part[:, columns]).astype(np.float64)
            )
        if not is_jgs and case.reduce in ("max", "min"):
            found[0][sample.degree == 0] = 0  # Peers differ on empty rows.
        return found
