"""Compiles a run's programs before anything is timed, since a compiler's own kernels would be counted.

Tracing and lowering hold the GIL, so threads alone cannot use many cores. Worker processes each compile
whole programs and send back the executables. Whatever they do not deliver is compiled here.

Where the compile time is a result, the program gets a new process, whose caches are as empty as a user's.
That holds for `closed_over`, for `--model`, and for the steps on github in the suite `models`. With workers,
those training steps compile after everything else, half as many at a time. All other programs compile side by
side and share caches, so their first call's time is only a rough figure.
"""

import concurrent.futures
import dataclasses
import functools
import multiprocessing
import os
import time
from collections.abc import Callable, Iterable
from typing import Any

import jax
from jax.experimental import serialize_executable

import jgs
from bench.machine import cores
from bench.programs import Program

# XLA compiles on several threads, so a timed compilation takes the place of this many workers.
_WORKERS_PER_TIMED = 2


class CompileError(Exception):
    """A program does not compile. Holds only text, so that it can leave a worker."""


@dataclasses.dataclass(frozen=True)
class Executable:
    call: Any
    compile_s: float  # tracing and lowering included
    temp_bytes: int | None
    peak_bytes: int | None  # arguments, results and temporaries

    @property
    def figures(self) -> dict[str, Any]:
        return {"compile_s": self.compile_s, "temp_bytes": self.temp_bytes, "peak_bytes": self.peak_bytes}


def describe(error: BaseException) -> str:
    first_line = (str(error).strip() or "no message").splitlines()[0][:400]
    return first_line if isinstance(error, CompileError) else f"{type(error).__name__}: {first_line}"


def _is_out_of_memory(message: str) -> bool:
    signs = ("resource_exhausted", "out of memory", "memoryerror", "failed to allocate", "can't allocate")
    return any(sign in message.lower() for sign in signs)


def failure(error: Exception) -> dict[str, str]:
    """The status and the reason of a contender that raised `error`."""
    reason = describe(error)
    return {"status": "does not fit" if _is_out_of_memory(reason) else "failed", "reason": reason}


def compile_program(
    program: Program, edges: Any = None, *, closes_over: bool = False, cold: bool = False
) -> Executable:
    """`edges` replace the first argument, or are closed over. If `cold`, JAX's caches are emptied first."""
    try:
        function, shapes = program.recipe(*program.arguments)
        if closes_over:
            function, shapes = functools.partial(function, edges), shapes[1:]
        elif edges is not None:
            shapes = edges, *shapes[1:]
        if cold or closes_over:
            jax.clear_caches()
        options: Any = None if program.is_timed else {"xla_gpu_autotune_level": 0}
        start = time.perf_counter()
        compiled = jax.jit(function).lower(*shapes).compile(options)
        seconds = time.perf_counter() - start
    except Exception as error:
        raise CompileError(describe(error)) from error
    if (memory := compiled.memory_analysis()) is None:
        return Executable(compiled, seconds, None, None)
    peak = memory.temp_size_in_bytes + memory.argument_size_in_bytes + memory.output_size_in_bytes
    return Executable(compiled, seconds, memory.temp_size_in_bytes, peak)


def _start_worker() -> None:
    # What the autotuner borrows must go back to the card at once, since all workers share it.
    os.environ["XLA_PYTHON_CLIENT_ALLOCATOR"] = "platform"
    jgs.available_backends()


def _compile_in_worker(program: Program) -> Executable:
    executable = compile_program(program)
    return dataclasses.replace(executable, call=serialize_executable.serialize(executable.call))


def _processes(count: int) -> concurrent.futures.Executor:
    return concurrent.futures.ProcessPoolExecutor(count, multiprocessing.get_context("spawn"), _start_worker)


def _compile_in_new_process(program: Program) -> Executable:
    with _processes(1) as process:
        return process.submit(_compile_in_worker, program).result()


class Compiler:
    def __init__(self, workers: int, say: Callable[[str], None]) -> None:
        self._say, self._workers = say, workers
        self._timed: list[Program] = []
        self._done: dict[Program, Executable | CompileError] = {}
        self._pool = _processes(workers) if workers else None
        if self._pool is not None:
            for _ in range(workers):  # They start up while the graphs load.
                self._pool.submit(int)

    def compile_ahead(self, programs: Iterable[Program], meanwhile: Callable[[], None]) -> None:
        """Compiles programs whose compile time is not reported. Calls `meanwhile` while any workers run."""
        wanted = list(dict.fromkeys(programs))
        self._say(f"Compiling {len(wanted)} programs")
        if self._pool is not None:
            with self._pool as pool:
                self._collect_from(pool, _compile_in_worker, wanted, meanwhile)
        with concurrent.futures.ThreadPoolExecutor(cores()) as threads:
            list(
                threads.map(self._compile_here, [program for program in wanted if program not in self._done])
            )

    def compile_timed(self, programs: Iterable[Program]) -> None:
        """Compiles programs whose compile time is reported. Without workers, that waits until first use."""
        wanted = self._timed = list(dict.fromkeys(programs))
        if wanted and self._workers:
            self._say(f"Compiling {len(wanted)} programs in a process each")
            with concurrent.futures.ThreadPoolExecutor(-(-self._workers // _WORKERS_PER_TIMED)) as threads:
                self._collect_from(threads, _compile_in_new_process, wanted, lambda: None)

    def __getitem__(self, program: Program) -> Executable:
        if program not in self._done:
            self._compile_here(program)
        if isinstance(outcome := self._done[program], CompileError):
            raise CompileError(str(outcome))
        return outcome

    def _compile_here(self, program: Program) -> None:
        try:
            self._done[program] = compile_program(program, cold=program in self._timed)
        except CompileError as error:
            self._done[program] = CompileError(str(error))

    def _collect_from(
        self,
        pool: concurrent.futures.Executor,
        build: Callable[[Program], Executable],
        programs: list[Program],
        meanwhile: Callable[[], None],
    ) -> None:
        jgs.available_backends()  # registers the custom calls that the executables name
        try:
            futures = {pool.submit(build, program): program for program in programs}
        except concurrent.futures.BrokenExecutor as error:
            self._say(f"The workers did not start, so this process compiles: {describe(error)}")
            futures = {}
        meanwhile()
        problems = []
        for count, future in enumerate(concurrent.futures.as_completed(futures), 1):
            try:
                executable = future.result()
                payload, in_tree, out_tree = executable.call
                loaded = serialize_executable.deserialize_and_load(
                    payload, in_tree, out_tree, execution_devices=jax.devices()[:1]
                )
                self._done[futures[future]] = dataclasses.replace(executable, call=loaded)
            except CompileError as error:
                # The autotuner may have run short of memory only because of the other workers.
                if _is_out_of_memory(str(error)) or "autotun" in str(error).lower():
                    problems.append(describe(error))
                else:
                    self._done[futures[future]] = error
            except Exception as error:
                problems.append(describe(error))
            if count % 100 == 0:
                self._say(f"Compiled {count} of {len(futures)}")
        if problems:
            self._say(
                f"{len(problems)} programs are compiled again in this process. First cause: {problems[0]}"
            )
