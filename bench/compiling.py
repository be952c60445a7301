"""Compiles a run's programs side by side, before anything is timed.

Tracing and lowering hold the GIL, so worker processes each compile whole programs and send back the
executables. What they do not deliver is compiled in the main process when its turn comes.
"""

import concurrent.futures
import functools
import multiprocessing
import os
import tempfile
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import jax
from jax.experimental import serialize_executable

import jgs
from bench import suites
from bench.base import Entry, Problem, Workload
from pallas_kernels import cache

_MOST_COLD = 6  # XLA compiles a whole model on several threads, and its autotuner needs room on the GPU.


class Executable(NamedTuple):
    call: Any
    checked_call: Any  # None unless the workload has one
    figures: dict[str, Any]  # fields of the contender's result


def describe(error: BaseException) -> str:
    first_line = (str(error).strip() or "no message").splitlines()[0][:400]
    return f"{type(error).__name__}: {first_line}"


def compile_workload(workload: Workload, arguments: tuple[Any, ...] | None = None) -> Executable:
    arguments = _shapes(workload) if arguments is None else arguments
    start = time.perf_counter()
    call = jax.jit(workload.call).lower(*arguments).compile()
    figures: dict[str, Any] = {"compile_s": time.perf_counter() - start}
    if memory := call.memory_analysis():
        figures["temp_bytes"] = temporary = memory.temp_size_in_bytes
        figures["peak_bytes"] = temporary + memory.argument_size_in_bytes + memory.output_size_in_bytes
    return Executable(
        call, workload.checked_call and _compile_check(workload.checked_call, arguments), figures
    )


def _shapes(workload: Workload) -> tuple[Any, ...]:
    return workload.shapes() if workload.shapes else jax.eval_shape(workload.arguments)


def _compile_check(call: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
    untuned: Any = {"xla_gpu_autotune_level": 0}
    return jax.jit(call).lower(*arguments).compile(untuned)


def _start_worker() -> None:
    # What the autotuner borrows must go back to the card at once, since all workers share it.
    os.environ["XLA_PYTHON_CLIENT_ALLOCATOR"] = "platform"
    jgs.available_backends()


def _processes(count: int) -> concurrent.futures.Executor:
    return concurrent.futures.ProcessPoolExecutor(count, multiprocessing.get_context("spawn"), _start_worker)


def _in_worker(problem: Problem, name: str, backend: str | None, part: str = "both") -> Executable:
    """A contender cannot be pickled, so it is found by its name. `part` may also be "timed" or "checked"."""
    [contender] = (each for each in suites.CONTENDERS if each.name == name and problem.case.op in each.ops)
    workload, pack = Entry(problem.case, contender, backend).build(problem), serialize_executable.serialize
    if part == "checked":
        return Executable(
            None, workload.checked_call and pack(_compile_check(workload.checked_call, _shapes(workload))), {}
        )
    call, checked, figures = compile_workload(
        workload._replace(checked_call=None) if part == "timed" else workload
    )
    return Executable(
        pack(call), checked and pack(checked), figures | {"cold": True} if problem.is_cold else figures
    )


def _without_kernels(*job: Any) -> Executable:
    """Reads no kernel from the cache, but adds its own. The main process would build them all again."""
    shared = os.environ.get(cache.VARIABLE, "")
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        os.environ[cache.VARIABLE] = folder
        executable = _in_worker(*job)
        os.environ[cache.VARIABLE] = shared
        for path in Path(folder).glob("jgs_*"):
            cache.write(path.name, path.read_bytes())
    return executable


def _in_new_process(*job: Any) -> Executable:
    """Its caches are as empty as a user's."""
    with _processes(1) as process:
        return process.submit(_without_kernels, *job).result()


def _in_two_processes(spare: concurrent.futures.Executor, *job: Any) -> Executable:
    """The check is not tuned, so it need not take one of the few places at the GPU."""
    check = spare.submit(_in_new_process, *job, "checked")
    return _in_new_process(*job, "timed")._replace(checked_call=check.result().checked_call)


def _load(packed: Any) -> Any:
    load: Any = serialize_executable.deserialize_and_load
    return packed and load(*packed, execution_devices=jax.devices()[:1])


def compile_ahead(
    jobs: Mapping[Entry, Problem], workers: int, say: Callable[[str], None], meanwhile: Callable[[bool], None]
) -> dict[Entry, Executable]:
    """Calls `meanwhile(is_cold)` while the workers are busy. With none, only cold problems are compiled."""
    jgs.available_backends()  # registers the custom calls that the executables name
    done = {}
    for is_cold in (False, True):
        # The suite `published` ends with its slowest programs, which must not be the last to start.
        entries = [entry for entry in reversed([*jobs]) if jobs[entry].is_cold == is_cold]
        if not entries or not (workers or is_cold):
            continue
        count = min(workers or 1, _MOST_COLD) if is_cold else workers
        say(f"Compiling {len(entries)} programs, {count} at a time")
        threads = concurrent.futures.ThreadPoolExecutor
        with threads(count) as spare, threads(count) if is_cold else _processes(count) as pool:
            task: Callable[..., Executable] = _in_new_process if is_cold else _in_worker
            if is_cold and workers:
                task = functools.partial(_in_two_processes, spare)
            futures = [pool.submit(task, jobs[each], each.contender.name, each.backend) for each in entries]
            if workers:
                meanwhile(is_cold)
            for entry, future in zip(entries, futures, strict=True):
                try:
                    call, checked, figures = future.result()
                    done[entry] = Executable(_load(call), _load(checked), figures)
                    if is_cold:
                        say(f"{entry.name} compiled in {figures['compile_s']:.0f} s: {entry.case}")
                except Exception as error:  # The cause may be the other workers, which share the memory.
                    say(f"{entry.name} is left to this process, after {describe(error)}: {entry.case}")
    return done
